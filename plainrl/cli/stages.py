"""`plainrl stages FILE.toml` runs training stages in order, and prints their table of transfer."""

import argparse
import os
import signal
import subprocess
import sys
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from plainrl.cli.lab import get_lab_flags
from plainrl.errors import InputError, escape_control_characters
from plainrl.paths import LIBRARY, ROOT

if TYPE_CHECKING:
    from plainrl.stages.plan import Stage
    from plainrl.stages.schema import StagesFile

DESCRIPTION = """Run training stages in order. Each starts from the previous one's model. Repeat the command to resume.
Any other flag, such as --model or --seed, applies to every stage, and overrides the file."""
EPILOG = """A file has shared flags, and a command for each stage:

  flags = "--eval-dataset sums_test.csv products_test.csv"

  [[stages]]
  name = "sums"
  command = "grpo --dataset sums_train.csv"

  [[stages]]
  name = "products"
  command = "dapo --dataset products_train.csv"
"""
FORWARDED_SIGNALS = [getattr(signal, name) for name in ("SIGTERM", "SIGUSR1") if hasattr(signal, name)]


def load_stages(path: Path, override_arguments: list[str]) -> tuple[StagesFile, list[Stage]]:
    """Read and check a file of stages."""
    from plainrl.stages.flags import group_flags
    from plainrl.stages.plan import expand_stages
    from plainrl.stages.schema import read_stages_file

    file = read_stages_file(path)
    stages = expand_stages(file, group_flags(override_arguments, "the command line"), get_lab_flags)
    from plainrl.stages.transfer import align_evaluations

    align_evaluations(stages, file.metric)
    return file, stages


def execute_command(launcher: list[str], arguments: list[str]) -> int:
    """Run one stage in a child process. On a signal, wait for it to save and exit, and start no further stage."""
    environment = dict(os.environ)
    if LIBRARY.parent == ROOT:  # make a checkout importable in any working directory
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), environment.get("PYTHONPATH")]))
    try:
        process = subprocess.Popen([*launcher, *arguments], env=environment)
    except OSError as error:
        raise InputError(f"cannot start {launcher[0]}: {error.strerror}. Check `launcher`.") from None
    received_signals = []

    def handle_signal(number: int, _: object) -> None:
        received_signals.append(number)
        if number in FORWARDED_SIGNALS:  # a terminal sends SIGINT to the child too
            process.send_signal(number)

    handlers = {number: signal.signal(number, handle_signal) for number in [signal.SIGINT, *FORWARDED_SIGNALS]}
    try:
        status = process.wait()
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
    return status or (os.EX_TEMPFAIL if received_signals else 0)


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(
        "plainrl stages",
        description=DESCRIPTION,
        epilog=EPILOG,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument("file", type=Path, help="the TOML file")
    parser.add_argument(
        "--out", type=Path, help="the directory of the stages' runs; runs/NAME for NAME.toml by default"
    )
    parser.add_argument("--dry-run", action="store_true", help="print each stage's complete command, and run none")
    args, override_arguments = parser.parse_known_args(argv)
    if override_arguments and argv[0] == override_arguments[0]:  # the flag's value would be taken for the file
        parser.error(f"put the TOML file before {override_arguments[0]}")
    file, stages = load_stages(args.file, override_arguments)

    from plainrl.experiments.commands import format_command
    from plainrl.stages.flags import split_command_line
    from plainrl.stages.runner import StageFailedError, run_stages

    output_directory = args.out or Path("runs", args.file.stem)
    launcher = split_command_line(file.launcher, "`launcher`")
    if args.dry_run:
        for stage in stages:
            command = format_command([*(launcher or ["python"]), *stage.build_arguments(output_directory)])
            print(escape_control_characters(command))
        return
    try:
        table = run_stages(
            stages, output_directory, file.metric, partial(execute_command, launcher or [sys.executable])
        )
    except StageFailedError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(max(error.status, 1))
    except KeyboardInterrupt:
        sys.exit("Stopped. Repeat the command to resume.")
    except OSError as error:
        raise InputError(f"{error}. Check --out, and the disk's free space.") from None
    if table:
        print(table.format_text())
