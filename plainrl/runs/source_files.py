"""A run's source/ directory: the script, its utils/ and the local modules that it imports, as they last ran."""

from pathlib import Path

from plainrl.paths import find_script_root
from plainrl.runs.digests import list_imported_files, map_relative_paths
from plainrl.runs.logs import write_atomically

SOURCE_DIRECTORY = "source"

SourceFiles = dict[str, bytes]  # by path relative to source/


def read_source_files(script: Path) -> SourceFiles:
    root = find_script_root(script)
    files = map_relative_paths(list_imported_files(script), script.resolve().parent)
    files |= map_relative_paths(sorted((root / "utils").rglob("*.py")), root)  # replaces variants/utils/__init__.py
    return {name: file.read_bytes() for name, file in files.items() if not name.startswith("../")}


def write_source_files(run_directory: Path, files: SourceFiles) -> None:
    with write_atomically(run_directory / SOURCE_DIRECTORY) as temporary_path:
        for name, content in files.items():
            (temporary_path / name).parent.mkdir(parents=True, exist_ok=True)
            (temporary_path / name).write_bytes(content)


def is_stored_script(script: Path) -> bool:
    """Whether `script` is in a run's source/ directory."""
    directory = script.resolve().parent
    return directory.name == SOURCE_DIRECTORY and directory.with_name("config.json").exists()
