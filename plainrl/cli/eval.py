"""Evaluate a model or a run: plainrl eval MODEL. This is a script's own evaluation, with --steps 0."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, fields
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import tyro

from plainrl.analysis.flags import EvaluationFlags
from plainrl.errors import InputError, log_message

if TYPE_CHECKING:
    from plainrl.analysis.settings import Evaluation


@dataclass(kw_only=True)
class EvalCommand(EvaluationFlags):
    """Evaluate a model or a run. An omitted flag has the run's value, or else the default of grpo or multi_turn."""

    model: Annotated[str, tyro.conf.Positional, tyro.conf.arg(metavar="MODEL")]
    """a run directory, a model directory such as RUN/best, or a hub id"""
    greedy: bool = True  # also generate one greedy completion for each problem
    out: Path | None = None  # where the results are written; a new directory in runs/ by default


@contextmanager
def mark_flags_as_given(names: list[str]) -> Iterator[None]:
    """`validate_args` reads sys.argv to distinguish an omitted flag, which it inherits, from one set to its default."""
    original = sys.argv
    sys.argv = [original[0], *(f"--{name}" for name in names)]
    try:
        yield
    finally:
        sys.argv = original


def create_script_args(evaluation: Evaluation) -> Any:
    """The script's validated `Args`, with the values that it inherits from the model's run."""
    args_class = import_module(evaluation.script).Args
    known = {flag.name for flag in fields(args_class)}
    for name, value in evaluation.flags.items():
        if value and name not in known:
            raise InputError(f"{evaluation.script} has no flag --{name.replace('_', '-')}. Remove it.")
    with mark_flags_as_given(list(evaluation.flags)):
        return args_class(**{name: value for name, value in evaluation.flags.items() if name in known})


def run_evaluation(evaluation: Evaluation) -> Path:
    """Run the script, add the per-problem counts to its run directory, and return that directory."""
    from plainrl.analysis.problems import write_evaluation_report
    from plainrl.data.generated import GeneratedRows
    from plainrl.distributed import run_on_main_process

    args = create_script_args(evaluation)
    # The run directory validates its copy of `args` again.
    with mark_flags_as_given(list(evaluation.flags)), GeneratedRows.from_lines(evaluation.generated_lines):
        directory: Path = import_module(evaluation.script).train(args)
    run_on_main_process(lambda: write_evaluation_report(directory, args.model))
    return directory


@contextmanager
def handle_errors() -> Iterator[None]:
    """Like `handle_cli_errors`, whose messages suggest --resume, which an evaluation does not have."""
    from plainrl.runs import handle_cli_errors

    with handle_cli_errors():
        try:
            yield
        except KeyboardInterrupt:
            sys.exit("Stopped. To start again, repeat the command with a new --out.")
        except OSError as error:
            raise InputError(f"{error}. Check that path and the disk's free space.") from None


def main(arguments: list[str]) -> None:
    command = tyro.cli(EvalCommand, args=arguments, prog="plainrl eval", config=[tyro.conf.DisallowNone])
    from plainrl.analysis.settings import plan_evaluation, validate_output_directory

    if command.out and os.environ.get("RANK", "0") == "0":  # rank 0 may have created it before another rank starts
        validate_output_directory(command.out)
    evaluation = plan_evaluation(command.model, command)
    evaluation = evaluation.override_flags(eval_greedy=command.greedy, run_dir=command.out and str(command.out))
    with handle_errors():
        directory = run_evaluation(evaluation)
        log_message(f"Each problem's counts are in {directory / 'problems.jsonl'}")
