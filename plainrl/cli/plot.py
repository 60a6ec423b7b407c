"""Plot the metrics of runs, with bands over seeds, and compare the experiments' scores.

plainrl plot runs/kl
plainrl plot runs/kl --by tokens --area --labels "No KL" "KL 0.04"
"""

from pathlib import Path
from typing import Literal, get_args

import tyro

from plainrl.cli.show import print_text
from plainrl.errors import InputError
from plainrl.experiments import fits, summary
from plainrl.experiments.experiments import Experiment, find_experiments
from plainrl.experiments.figures import write_figures
from plainrl.experiments.metrics import get_logged_metrics, select_default_metrics
from plainrl.experiments.scores import Axis, choose_budget, find_axis_error


def describe_fit(experiment: Experiment, law: str, score: str) -> str:
    scores = experiment.get_values_by_step(score)
    try:
        has_every_seed = not summary.build_final_row(experiment, score).missing_seeds
        fits.require_condition(has_every_seed, "some seeds failed or stopped early")
        if law == "compute":
            if reason := find_axis_error([experiment], "tokens"):
                raise fits.FitError(reason)
            result = fits.fit_compute_curve(experiment.get_values_by_step("tokens"), scores)
            return f"Compute curve of {experiment.label}: {result} tokens."
        result = fits.fit_entropy_law(experiment.get_values_by_step("entropy"), scores)
        return f"Entropy law of {experiment.label}: {result}."
    except fits.FitError as reason:
        return f"No {law} fit for {experiment.label}: {reason}."


def plot_runs(
    directories: tuple[Path, ...],
    /,
    x: tuple[Axis, ...] | None = None,
    metrics: tuple[str, ...] = (),
    labels: tuple[str, ...] = (),
    score: str | None = None,
    by: Axis | None = None,
    at: float | None = None,
    area: bool = False,
    fit: tuple[Literal["compute", "entropy"], ...] = (),
    out: Path | None = None,
) -> None:
    """Write curves as PNG, PDF and CSV, and a table that compares each experiment with the first.

    Args:
        directories: sweep or run directories, or their parents. The first experiment found is the baseline.
        x: the x-axes; one figure is written for each; by default all that every run logs
        metrics: names from metrics.jsonl; by default the held-out score, reward, entropy, length and KL
        labels: a name for each experiment, in the table's order; by default the settings that differ
        score: the logged metric to compare and fit; by default eval/reward, or reward if there is no evaluation
        by: compare the runs at equal steps, tokens or time, instead of at each run's last step
        at: compare after this many steps, or units of --by; by default the largest value that all runs reached
        area: compare the area under the curve up to that point, divided by the interval's length
        fit: ScaleRL's curve of score against generated tokens, or the law of score against entropy
        out: the output directory; by default the first of the directories
    """
    experiments, notes = find_experiments(list(directories), labels)
    runs = [run for experiment in experiments for run in experiment.runs.values()]
    logged_metrics = get_logged_metrics(experiments)
    default_metrics = select_default_metrics(logged_metrics)
    if not default_metrics and not logged_metrics & {score, *metrics}:
        raise InputError("\n".join(["no run has logged a score. Pass a directory that contains runs.", *notes]))
    score = score or [*default_metrics, *metrics][0]
    if unknown := {score, *metrics} - logged_metrics:
        raise InputError(f"no run has logged {unknown.pop()}. Logged metrics: {', '.join(sorted(logged_metrics))}.")
    panels = list(metrics) or (default_metrics if score in default_metrics else [score, *default_metrics])
    if x is None:
        x = tuple(axis for axis in get_args(Axis) if not find_axis_error(experiments, axis))
    for flag, axis in [("--by", by or "steps"), *(("--x", axis) for axis in x)]:
        if reason := find_axis_error(experiments, axis):
            raise InputError(f"{flag} {axis} cannot be used, since {reason}. Use {flag} steps.")

    if by or area or at is not None:
        budget = choose_budget(runs, score, by or "steps", at, area)
        rows, heading = summary.build_budget_rows(budget, experiments), str(budget)
    else:
        rows, heading = summary.build_final_rows(experiments, score), score
    notes += [describe_fit(experiment, law, score) for law in fit for experiment in experiments]

    out = out or directories[0]
    out.mkdir(parents=True, exist_ok=True)
    write_figures({axis: [out / f"curves_{axis}.png", out / f"curves_{axis}.pdf"] for axis in x}, experiments, panels)
    summary.write_curves_csv(out / "curves.csv", experiments, list(dict.fromkeys([*panels, score])))
    summary.write_summary_csv(out / "summary.csv", rows, heading)
    (out / "summary.md").write_text(summary.format_summary(rows, heading, notes), encoding="utf-8")
    print_text(summary.format_summary(rows, heading, notes, for_terminal=True))
    print_text(f"Wrote the summary as Markdown and CSV, and the curves as PNG, PDF and CSV, in {out}")


def main(argv: list[str]) -> None:
    try:
        tyro.cli(plot_runs, args=argv, prog="plainrl plot")
    except BrokenPipeError:  # raised by the final print, after the files are written
        raise
    except OSError as error:
        raise InputError(f"{error}. Choose another --out.") from None
