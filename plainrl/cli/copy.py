"""Write an editable copy of a script and of the modules in utils/ that it imports. No file is overwritten.

plainrl copy grpo idea            writes idea/grpo.py and idea/utils/
plainrl copy grpo idea/mine.py    names the script mine.py
plainrl copy all .                writes every script, example and benchmark, and the library, as in a checkout
"""

import argparse
import ast
import shutil
from collections.abc import Iterator
from pathlib import Path

from plainrl.errors import InputError
from plainrl.paths import CORE, LIBRARY, NAMES, ROOT, find_script, format_suggestion

DIRECTORIES = ("variants", "supervised", "papers", "utils", "examples", "benchmarks")


def list_files(directory: str) -> list[Path]:
    return [path for path in (ROOT / directory).rglob("*") if path.is_file() and "__pycache__" not in path.parts]


def get_module_name(file: Path) -> str:
    return ".".join(file.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")


def iterate_imports(file: Path) -> Iterator[str]:
    """Yield the dotted names that `file` imports, including imports inside functions."""
    for node in ast.walk(ast.parse(file.read_bytes())):
        match node:
            case ast.Import(names=names):
                yield from (alias.name for alias in names)
            case ast.ImportFrom(module=module, names=names):
                yield from (f"{module}.{alias.name}" for alias in names)


def find_imported_utils(script: Path) -> list[Path]:
    """The files of utils/ that `script` imports transitively, including the `__init__.py` of their packages."""
    modules = {get_module_name(path): path for path in ROOT.glob("utils/**/*.py")}
    files = [script]
    for file in files:  # breadth-first search: the loop appends to `files`
        for name in iterate_imports(file):
            imported = [path for module, path in modules.items() if f"{name}.".startswith(f"{module}.")]
            files += [path for path in imported if path not in files]
    return files[1:]


def map_target_paths(files: list[Path], directory: Path) -> dict[Path, Path]:
    """Map each target path under `directory` to its source file under ROOT."""
    return {directory / path.relative_to(ROOT): path for path in files}


def copy_files(sources: dict[Path, Path]) -> None:
    """Copy each source to its target. If any target exists with other content, raise before writing anything."""
    for target, source in sources.items():
        if target.is_symlink() or (target.exists() and target.read_bytes() != source.read_bytes()):
            raise InputError(f"{target} exists, and differs from PlainRL's. Choose another directory.")
    for target, source in sources.items():
        if not target.exists():
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source, target)


def write_copy(name: str, destination: Path) -> None:
    if name == "all":
        library_files = [path for path in LIBRARY.rglob("*.py") if not path.is_relative_to(LIBRARY / "scripts")]
        sources = map_target_paths(
            [*CORE, *(path for directory in DIRECTORIES for path in list_files(directory))], destination
        )
        copy_files(sources | {destination / "plainrl" / path.relative_to(LIBRARY): path for path in library_files})
        print(f"Wrote the scripts, examples and library to {destination}. Run the manual's commands there.")
        return
    if name not in NAMES:
        raise InputError(f"unknown algorithm {name!r}.{format_suggestion(name, NAMES)} Run `plainrl` for the list.")
    script = destination if destination.suffix == ".py" else destination / f"{name}.py"
    copy_files({script: find_script(name)} | map_target_paths(find_imported_utils(find_script(name)), script.parent))
    print(f"Wrote {script}, and utils/ next to it. Try it with: python -m plainrl lab {script}")


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser("plainrl copy", description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("name", metavar="NAME", help="an algorithm, or `all`")
    parser.add_argument("destination", metavar="DIRECTORY", type=Path, help="a directory, or the new script's path")
    args = parser.parse_args(argv)
    try:
        write_copy(args.name, args.destination)
    except OSError as error:
        raise InputError(f"{error}. Choose another directory.") from None
