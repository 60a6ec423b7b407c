"""Digests of the files that a run depends on, so that an edit between seeds or before a resume is detected."""

import ast
import hashlib
import os
import re
import sys
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from plainrl.models.loading import MODEL_FILES, get_cached_model_directory
from plainrl.paths import LIBRARY, find_script_root

UNKNOWN_DIGEST = ""  # placeholder for a digest that could not be computed
MODEL_FLAGS = ("model", "teacher", "reward")
HUB_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")


def compute_digests(args: dict[str, Any], script: Path) -> dict[str, str]:
    """The SHA-256 of the script, its utils/, the library and each file that a flag names. Keys are relative."""
    utils = find_script_root(Path(script)) / "utils"
    files = map_relative_paths(list_imported_files(Path(script)), Path(script).resolve().parent)
    files |= map_relative_paths(sorted(utils.rglob("*.py")), utils.parent)  # replaces variants/utils/__init__.py
    files |= map_relative_paths(
        [path for path in sorted(LIBRARY.rglob("*.py")) if is_training_module(path)], LIBRARY.parent
    )
    digests = {name: compute_digest(file) for name, file in files.items()}
    for flag, values in args.items():
        for position, value in enumerate(values if isinstance(values, list | tuple) else [values], 1):
            if isinstance(value, str | Path) and flag not in ("run_dir", "exp_name"):
                label = f"--{flag.replace('_', '-')}" + (f" {position}" if position > 1 else "")
                digests |= {f"{name} ({label})": sha for name, sha in compute_flag_digests(flag, str(value)).items()}
    return digests


def is_training_module(path: Path) -> bool:
    """The commands and the plots cannot affect a run's results."""
    return path.relative_to(LIBRARY).parts[0] not in ("cli", "experiments", "scripts", "__main__.py")


def is_shared_code(name: str) -> bool:
    return name.startswith(("utils/", "plainrl/"))


def drop_unused_library_modules(digests: dict[str, str]) -> dict[str, str]:
    """Keep only the library modules that this process has imported, so an edit of any other does not affect the run."""
    modules = {name: name.removesuffix(".py").removesuffix("/__init__").replace("/", ".") for name in digests}
    is_unused = {name: name.startswith("plainrl/") and modules[name] not in sys.modules for name in digests}
    return {name: sha for name, sha in digests.items() if not is_unused[name]}


def list_changed_files(old: dict[str, str], new: dict[str, str]) -> list[str]:
    """The names of the files that were edited, added or removed. A library module counts only if both sides have it."""
    names = [name for name in old | new if not name.startswith("plainrl/") or (name in old and name in new)]
    pairs = {name: (old.get(name), new.get(name)) for name in names}
    return [
        name for name, (before, after) in pairs.items() if before != after and UNKNOWN_DIGEST not in (before, after)
    ]


def compute_flag_digests(flag: str, value: str) -> dict[str, str]:
    """Hash the files that `value` names. A path may have a suffix, as in reward.py:function@source or data:split."""
    if (call := re.fullmatch(r"(.*?\.py:\w+):(.+)", value)) and os.path.exists(call[2].partition("@")[0]):
        return compute_flag_digests(flag, call[2]) | compute_flag_digests(flag, call[1])  # FILE.py:FUNCTION:ARGUMENT
    prefixes = [os.path.expanduser(value[: end.start()]) for end in re.finditer(r"[:@]|\Z", value)]
    paths = [Path(prefix).absolute() for prefix in prefixes if os.path.exists(prefix)]
    if not paths:  # a reward name without a hub namespace, such as `math`, is built in
        is_model = flag in MODEL_FLAGS and (flag != "reward" or "/" in prefixes[0])
        return (
            {prefixes[0]: compute_hub_revision_digest(prefixes[0])}
            if is_model and HUB_ID.fullmatch(prefixes[0])
            else {}
        )
    path = paths[-1]
    if path.is_file():
        files = (
            map_relative_paths(list_imported_files(path), path.resolve().parent)
            if path.suffix == ".py"
            else {path.name: path}
        )
    elif flag in MODEL_FLAGS and (path / "config.json").exists():
        files = {file.name: file for file in sorted(path.iterdir()) if MODEL_FILES.fullmatch(file.name)}
    elif flag.endswith("dataset") and not any(path.rglob("metrics.jsonl")):  # skip runs stored under a task's name
        files = {
            name: file
            for name, file in map_relative_paths(sorted(path.rglob("*")), path).items()
            if "/." not in f"/{name}"
        }
    else:
        return {}
    return {name: compute_digest(file) for name, file in files.items()}


def map_relative_paths(files: list[Path], root: Path) -> dict[str, Path]:
    return {Path(os.path.relpath(file, root)).as_posix(): file for file in files if file.is_file()}


def list_imported_files(entry_file: Path) -> list[Path]:
    """`entry_file` and the user's local modules that it imports, directly or transitively."""
    files = [entry_file.resolve()]
    shared = {LIBRARY, find_script_root(entry_file) / "utils"}
    for file in files:  # the loop appends to this list
        with suppress(OSError, SyntaxError, ValueError):  # the code that loads the file reports these
            for node in parse_imports(file.read_bytes()):
                imported = resolve_import(node, file, files[0].parent)
                files += [path for path in imported if path not in files and shared.isdisjoint(path.parents)]
    return files


@cache
def parse_imports(source: bytes) -> list[ast.Import | ast.ImportFrom]:
    return [node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Import | ast.ImportFrom)]


def resolve_import(node: ast.Import | ast.ImportFrom, file: Path, root: Path) -> list[Path]:
    level = getattr(node, "level", 0)  # the number of leading dots in a relative import
    start = file.joinpath(*[".."] * level).resolve() if level else root
    package = start.joinpath(*(getattr(node, "module", None) or "").split("."))
    modules = [package, *(package.joinpath(*alias.name.split(".")) for alias in node.names)]
    return [path for module in modules for path in (Path(f"{module}.py"), module / "__init__.py") if path.is_file()]


def compute_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def compute_hub_revision_digest(name: str) -> str:
    """Hash the commit id of a hub model in the local cache."""
    snapshot_directory = get_cached_model_directory(name)
    return hashlib.sha256(snapshot_directory.name.encode()).hexdigest() if snapshot_directory else UNKNOWN_DIGEST
