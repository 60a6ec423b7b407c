"""Continue a run from its checkpoint, with its own script, flags and working directory.

plainrl resume runs/mine
plainrl resume runs/mine --steps 500

Other flags go to the script. Only --steps and those for speed, memory, saving and tracking may change;
`plainrl fork` changes the rest. This executes the run's stored code, so resume only runs that you trust.
"""

import argparse
import os
import re
from pathlib import Path

from plainrl.cli import run_script
from plainrl.errors import InputError, log_message
from plainrl.paths import NAMES, find_script, format_suggestion
from plainrl.runs.config import Config, find_working_directory, format_flag, read_config
from plainrl.runs.source_files import SOURCE_DIRECTORY, read_source_files
from plainrl.runs.stored_flags import get_flag_names


def create_parser(command: str, description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        f"plainrl {command}", description=description, formatter_class=argparse.RawTextHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("run", metavar="RUN", type=Path, help="a run's directory")
    parser.add_argument("--script", metavar="FILE", help="an edited script, or an algorithm; the run's own by default")
    return parser


def read_run_config(run_directory: Path) -> Config:
    if not (config := read_config(run_directory)):
        raise InputError(f"{run_directory} is not a run: it has no config.json. Pass a run's directory.")
    return config


def find_stored_script(run_directory: Path, config: Config) -> Path:
    """The script at its original path if it and its modules are unchanged, or else the run's copy of them."""
    stored = run_directory / SOURCE_DIRECTORY / config["script"]
    if not stored.is_file():
        from plainrl.runs.migration import find_unrecorded_script  # it imports NumPy

        return find_unrecorded_script(run_directory, config)
    original = Path(config.get("script_path", ""))
    if not original.is_file():
        return stored
    if read_source_files(original) == read_source_files(stored):
        return original
    reason = f"{original} or a module that it imports has changed since the run, so {stored} is used"
    log_message(f"note: {reason}. Add --script {original} to use the changes.")
    return stored


def select_script(run_directory: Path, config: Config, name: str | None, flags: list[str]) -> Path:
    """The absolute path of the script to run. `name` is the value of --script."""
    for flag in sorted(set(config.get("object_flags", ())) - get_flag_names(flags)):
        hint = "Call train(Args(..., resume=True)) with it, as in the program that started the run."
        raise InputError(f"{format_flag(flag)} of {run_directory} was a Python object. {hint}")
    if name is not None:
        if not find_script(name).is_file():
            raise InputError(f"--script {name} is no file or algorithm.{format_suggestion(name, NAMES)}")
        return find_script(name).resolve()
    digests = config["changes"][-1]["digests"] if config.get("changes") else config.get("digests", {})
    for replaced in [key.removesuffix(" (replaced)") for key in digests if key.endswith(" (replaced)")]:
        hint = "Call train(Args(..., resume=True)) in that program, or pass a script with that edit as --script."
        raise InputError(f"a Python program replaced {replaced} in {run_directory}. {hint}")
    return find_stored_script(run_directory, config).resolve()


def make_path_absolute(argument: str) -> str:
    """Make a path absolute if it exists, as in data.jsonl, reward.py:function or --dataset=data.jsonl."""
    match = re.fullmatch(r"(?P<flag>--[\w-]+=)?(?P<path>[^:@]*[./][^:@]*)(?P<suffix>.*)", argument, re.DOTALL)
    if not match or not os.path.exists(match["path"]):
        return argument
    return f"{match['flag'] or ''}{os.path.abspath(match['path'])}{match['suffix']}"


def continue_run(source_directory: Path, run_directory: Path, script: Path, flags: list[str]) -> None:
    """Run `script` with --resume in `run_directory`, where the relative paths of `source_directory`'s flags resolve."""
    if "run_dir" in get_flag_names(flags):
        raise InputError("--run-dir is set by this command's arguments. Remove it.")
    config = read_run_config(source_directory)
    working_directory = find_working_directory(source_directory, config)
    if working_directory != Path.cwd():
        log_message(f"note: running in {working_directory}, where the run's relative paths are.")
        flags = list(map(make_path_absolute, flags))
        run_directory = run_directory.resolve()
        if run_directory.is_relative_to(working_directory):  # a relative path keeps the project movable
            run_directory = run_directory.relative_to(working_directory)
        os.chdir(working_directory)
    trust_flags = ["--trust-remote-code"] if config["args"].get("trust_remote_code") else []
    run_script(script, [*trust_flags, *flags, f"--run-dir={run_directory}", "--resume"])


def main(argv: list[str]) -> None:
    args, flags = create_parser("resume", __doc__).parse_known_args(argv)
    script = select_script(args.run, read_run_config(args.run), args.script, flags)
    continue_run(args.run, args.run, script, flags)
