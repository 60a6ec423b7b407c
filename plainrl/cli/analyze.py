"""Compare a trained model with its base model: plainrl analyze BASE TRAINED"""

import os
from dataclasses import dataclass
from datetime import datetime
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

import tyro

from plainrl.analysis.flags import EvaluationFlags
from plainrl.cli.eval import handle_errors
from plainrl.errors import InputError, log_message


@dataclass(kw_only=True)
class AnalyzeCommand(EvaluationFlags):
    """Compare two models on the same problems. A flag that you omit has the value of the trained model's run."""

    base: Annotated[str, tyro.conf.Positional, tyro.conf.arg(metavar="BASE")]
    """a run directory, a model directory or a hub id"""
    trained: Annotated[str, tyro.conf.Positional, tyro.conf.arg(metavar="TRAINED")]
    """likewise; both models get its chat template, prompt, reward and limits"""
    samples: Annotated[int, tyro.conf.arg(aliases=["--eval-samples"])] = 256
    """sampled completions for each problem and model"""
    temperature: Annotated[float, tyro.conf.arg(aliases=["--eval-temperature"])] = 0.6
    """of the samples"""
    top_p: Annotated[float, tyro.conf.arg(aliases=["--eval-top-p"])] = 0.95
    """of the samples; 1 keeps every token"""
    noise_floor: bool = True  # sample the base model twice, to count the problems that chance gains and loses
    shift_samples: int = 8  # samples of each problem for the token shifts and the branching factor; 0 skips those
    sparsity: bool = True  # compare the weights, which takes two singular value decompositions of each matrix
    cot_reward: str | None = None  # a binary reward that checks the chain of thought, for CoT-pass@k
    prefix_fractions: tuple[float, ...] = ()  # probe contamination by continuing these fractions of each question
    plan_template: str | None = None  # evaluate again with this prompt template, such as '{prompt}\n\n{plan}'
    out: Path | None = None  # where the results are written; a new directory in runs/ by default


def validate_command(command: AnalyzeCommand) -> None:
    if not (find_spec("matplotlib") and find_spec("scipy")):
        raise InputError("analyze requires matplotlib and scipy. Run `pip install matplotlib scipy`.")
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        raise InputError("analyze runs in one process. Start it without a launcher.")
    if command.samples < 1:
        raise InputError(f"--samples is {command.samples}; make it at least 1.")
    if command.shift_samples < 0:
        raise InputError(f"--shift-samples is {command.shift_samples}; make it at least 0.")
    if not all(0 < fraction < 1 for fraction in command.prefix_fractions):
        raise InputError(f"each of --prefix-fractions must be above 0 and below 1, not {command.prefix_fractions}.")


def main(arguments: list[str]) -> None:
    command = tyro.cli(AnalyzeCommand, args=arguments, prog="plainrl analyze", config=[tyro.conf.DisallowNone])
    validate_command(command)
    from plainrl.analysis.report import format_summary
    from plainrl.analysis.settings import plan_evaluation, resolve_model, validate_output_directory
    from plainrl.data.generated import GeneratedRows

    output_directory = command.out or Path(f"runs/analysis__{datetime.now():%Y%m%d-%H%M%S-%f}")
    validate_output_directory(output_directory)
    base, evaluation = resolve_model(command.base), plan_evaluation(command.trained, command)
    with handle_errors(), GeneratedRows.from_lines(evaluation.generated_lines):
        from plainrl.cli.comparison import ModelComparison

        summary = ModelComparison(base, evaluation, command, output_directory).run()
        print(format_summary(summary))
        log_message(f"Done. summary.json, problems.jsonl and analysis.png are in {output_directory}")
