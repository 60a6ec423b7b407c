"""Tables of scores with confidence intervals over seeds, and of each experiment's difference from the baseline."""

import csv
import math
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean, stdev

from scipy import stats

from plainrl.experiments.comparisons import Difference, compute_difference
from plainrl.experiments.experiments import Experiment
from plainrl.experiments.scores import Budget
from plainrl.experiments.text import collapse_whitespace, escape_markdown, escape_spreadsheet_cell

FOOTNOTE = """
± is a 95% confidence interval over seeds, for this set of held-out prompts.
Runs with the same seed see the same prompts, so equal sets of seeds are paired. The differences' intervals are
Bonferroni-corrected for the number of comparisons ({comparisons}): if all experiments are equal,
5% of tables show a difference.
An estimated seed count gives 80% power at the observed difference and variance."""


@dataclass
class SummaryRow:
    label: str
    scores: dict[int, float]  # by seed
    step: int | None = None  # the experiment's last step; None if all rows are scored at one budget
    gap: Difference | None = None  # the difference from the baseline, which is the first row
    comparison_step: int | None = None  # set if `gap` was computed at another step than `scores`
    missing_seeds: set[int] = field(default_factory=set)  # without a score; any comparison would have survivorship bias


def compute_margin(scores: list[float]) -> float:
    """The half-width of the 95% Student's t-interval."""
    if len(scores) < 2:
        return math.nan
    return float(stats.t.ppf(0.975, len(scores) - 1)) * stdev(scores) / math.sqrt(len(scores))


def format_mean_with_interval(scores: list[float]) -> str:
    return f"{fmean(scores):.3f}" + (f" ± {compute_margin(scores):.3f}" if len(scores) > 1 else "")


def count_comparisons(rows: list[SummaryRow]) -> int:
    return sum(bool(row.scores) for row in rows[1:])


def build_final_row(experiment: Experiment, metric: str) -> SummaryRow:
    """The scores at the last step that any seed reached. A seed that failed before its final score is missing."""
    curve = experiment.get_values_by_seed(metric)
    if not curve:
        return SummaryRow(experiment.label, {}, missing_seeds=experiment.failed_seeds)
    last_step = max(curve)
    missing_seeds = experiment.seeds - curve[last_step].keys()
    if last_step < experiment.settings.get("steps", 0):
        missing_seeds |= experiment.failed_seeds
    return SummaryRow(experiment.label, curve[last_step], last_step, missing_seeds=missing_seeds)


def get_complete_scores(experiment: Experiment, metric: str) -> dict[int, dict[int, float]]:
    """The values of `metric` as {step: {seed: value}}, for the steps at which every seed has one."""
    curve = experiment.get_values_by_seed(metric)
    return {step: scores for step, scores in curve.items() if scores.keys() == experiment.seeds}


def build_final_rows(experiments: list[Experiment], metric: str) -> list[SummaryRow]:
    """Compare final scores. If either experiment is unfinished, compare at their last common step."""
    curves = [get_complete_scores(experiment, metric) for experiment in experiments]
    rows = [build_final_row(experiment, metric) for experiment in experiments]
    finished = [
        row.step is not None and row.step >= experiment.settings.get("steps", 0)
        for row, experiment in zip(rows, experiments)
    ]
    for row, curve, has_finished in zip(rows[1:], curves[1:], finished[1:]):
        if row.missing_seeds or rows[0].missing_seeds:
            continue
        if has_finished and finished[0]:
            row.gap = compute_difference(row.scores, rows[0].scores, count_comparisons(rows))
        elif step := max(curve.keys() & curves[0].keys(), default=0):
            row.gap = compute_difference(curve[step], curves[0][step], count_comparisons(rows))
            row.comparison_step = step
    return rows


def build_budget_rows(budget: Budget, experiments: list[Experiment]) -> list[SummaryRow]:
    rows = [SummaryRow(experiment.label, budget.score_experiment(experiment)) for experiment in experiments]
    for row, experiment in zip(rows, experiments):
        row.missing_seeds = experiment.seeds - row.scores.keys()
    for row in rows[1:]:
        if not row.missing_seeds and not rows[0].missing_seeds:
            row.gap = compute_difference(row.scores, rows[0].scores, count_comparisons(rows))
    return rows


def format_comparison(row: SummaryRow, baseline: SummaryRow) -> list[str]:
    """The table cells for the difference from `baseline` and for the conclusion."""
    if row is baseline or not row.scores:
        return ["", ""]
    for owner, missing_seeds in [("", row.missing_seeds), ("the baseline's ", baseline.missing_seeds)]:
        if missing_seeds and baseline.scores:
            seeds = f"seed{'s' * (len(missing_seeds) > 1)} {', '.join(map(str, sorted(missing_seeds)))}"
            return ["", f"no verdict: {owner}{seeds} failed or stopped early"]
    if row.gap is None:
        return ["", "too early to compare" if baseline.scores else "the baseline has no score"]
    text = row.gap.format_interval() + (f" at step {row.comparison_step}" if row.comparison_step else "")
    if not row.gap.paired and row.gap.seeds > 1:
        text += ", unpaired"
    return [text, row.gap.format_conclusion()]


def format_summary(rows: list[SummaryRow], heading: str, notes: list[str], for_terminal: bool = False) -> str:
    """Format a Markdown table. `heading` is the header of the score column."""
    escape = collapse_whitespace if for_terminal else escape_markdown
    table = [["Experiment", "Step", "Seeds", heading, "Each seed", "Difference from the first", "Verdict"]]
    for row in rows:
        scores = list(row.scores.values())
        score = format_mean_with_interval(scores) if scores else "none"
        seed_scores = ", ".join(f"{score:.2f}" for score in scores)
        step = "" if row.step is None else str(row.step)
        total_count = len(row.scores.keys() | row.missing_seeds)
        seed_count = str(total_count) if len(scores) == total_count else f"{len(scores)} of {total_count}"
        table.append([row.label, step, seed_count, score, seed_scores, *format_comparison(row, rows[0])])
    if all(row.step is None for row in rows):
        table = [[label, *rest] for label, _, *rest in table]
    lines = [f"| {' | '.join(map(escape, cells))} |" for cells in table]
    lines.insert(1, "|---" * len(table[0]) + "|")
    lines.append(FOOTNOTE.format(comparisons=count_comparisons(rows)))
    if notes:
        lines += ["", *(f"- {escape(note)}" for note in notes)]
    return "\n".join(lines) + "\n"


def write_csv(path: Path, table: list[list[str | float | None]]) -> None:
    """Write `table`, with None and NaN as empty cells."""

    def format_cell(value: str | float | None) -> str | float:
        if isinstance(value, str):
            return escape_spreadsheet_cell(value)
        return "" if value is None or math.isnan(value) else value

    with path.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows(map(format_cell, cells) for cells in table)


def write_summary_csv(path: Path, rows: list[SummaryRow], heading: str) -> None:
    table: list[list[str | float | None]] = [
        ["experiment", "step", "seeds", heading, "margin", "difference", "difference_margin", "compared_at", "verdict"]
    ]
    for row in rows:
        scores = list(row.scores.values())
        statistics = [len(scores), fmean(scores) if scores else None, compute_margin(scores)]
        gap = [row.gap.mean, row.gap.margin] if row.gap else [None, None]
        table.append([row.label, row.step, *statistics, *gap, row.comparison_step, format_comparison(row, rows[0])[1]])
    write_csv(path, table)


def write_curves_csv(path: Path, experiments: list[Experiment], metrics: list[str]) -> None:
    """Write one row per seed and step, for plotting with other tools."""
    table: list[list[str | float | None]] = [["experiment", "seed", "step", "tokens", "time", *metrics]]
    for experiment in experiments:
        for seed, run in sorted(experiment.runs.items()):
            columns = [run.get_values(name) for name in ("tokens", "time", *metrics)]
            steps = run.get_values("steps")
            table += [[experiment.label, seed, step, *(column.get(step) for column in columns)] for step in steps]
    write_csv(path, table)
