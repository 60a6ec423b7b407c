"""Plot each experiment's mean over seeds, with a band from the minimum to the maximum."""

import math
import textwrap
import warnings
from pathlib import Path
from statistics import fmean
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, MaxNLocator

from plainrl.errors import log_message
from plainrl.experiments.experiments import Experiment
from plainrl.experiments.fonts import select_font_families
from plainrl.experiments.text import collapse_whitespace

TITLES = {
    "eval/reward": "Held-out score",
    "eval/reward/task": "Held-out accuracy",
    "reward": "Training reward",
    "entropy": "Entropy, nats per token",
    "completion_length": "Completion length, tokens",
    "kl": "KL to the reference, per token",
}
AXIS_LABELS = {"steps": "Step", "tokens": "Generated tokens", "time": "Seconds of training"}
# The Okabe-Ito palette, which is distinguishable with colour blindness.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
MARKERS = "os^DvP"
LINE_STYLES = ("-", "--", "-.")


def draw_curve(
    panel: Axes, experiment: Experiment, metric: str, axis: str, index: int, has_parent: bool = False
) -> Line2D:
    """Draw the mean and its band. The line is dotted at steps that only some of the seeds have reached.

    A fork has a ring at the last value that it shares with its parent. If `has_parent`, its curve starts there.
    """
    values = experiment.get_values_by_step(metric)
    shared_steps = [step for step in values if experiment.fork_steps and step <= experiment.fork_steps[0]]
    branch_step = max(shared_steps, default=None)
    if has_parent and branch_step is not None:
        values = {step: values[step] for step in values if step >= branch_step}
    positions = experiment.get_values_by_step(axis)
    x = [fmean(positions[step]) for step in values]
    step_values = list(values.values())  # for each step, every seed's value
    colour = COLOURS[index % len(COLOURS)]
    marker = MARKERS[index % len(MARKERS)] if len(x) <= 12 else None
    style = LINE_STYLES[index // len(COLOURS) % len(LINE_STYLES)]

    panel.fill_between(
        x, list(map(min, step_values)), list(map(max, step_values)), color=colour, alpha=0.12, linewidth=0
    )
    panel.plot(x, list(map(fmean, step_values)), ":", color=colour, marker=marker, markersize=4)
    seed_count = max(map(len, step_values))
    complete_means = [fmean(scores) if len(scores) == seed_count else math.nan for scores in step_values]
    [line] = panel.plot(x, complete_means, color=colour, marker=marker, linestyle=style)
    if branch_step is not None:
        branch_point = fmean(positions[branch_step]), fmean(values[branch_step])
        panel.plot(*branch_point, "o", color=colour, markersize=11, fillstyle="none", zorder=3)
    return line


def add_legend(figure: Figure, experiments: list[Experiment], lines: dict[int, Line2D]) -> None:
    """Add a legend and increase the figure's height to fit it. `lines` maps experiment indices to curves."""
    indices = sorted(lines)
    line_width = int(figure.get_figwidth() * 11)  # approximate, in characters
    labels = [textwrap.fill(collapse_whitespace(experiments[index].label), line_width - 8) for index in indices]
    seed_counts = sorted({len(experiment.runs) for experiment in experiments})
    title = f"Mean of {' or '.join(map(str, seed_counts))} seeds; bands span the seeds"
    if seed_counts == [1]:
        title = "One seed each"
    columns = max(1, min(len(labels), line_width // (max(map(len, labels)) + 8)))
    handles = [lines[index] for index in indices]
    legend = figure.legend(handles, labels, loc="outside lower center", ncols=columns, frameon=False, title=title)
    figure.set_figheight(figure.get_figheight() + legend.get_window_extent().height / figure.dpi)


def create_figure(experiments: list[Experiment], metrics: list[str], axis: str) -> Figure:
    columns = 2 if len(metrics) == 4 else min(3, len(metrics))
    rows = math.ceil(len(metrics) / columns)
    figure = Figure(figsize=(max(6.5, 4.8 * columns), 3.5 * rows), dpi=110, layout="constrained")
    lines: dict[int, Line2D] = {}
    directories = {run.run_directory.resolve() for experiment in experiments for run in experiment.runs.values()}
    for panel_number, metric in enumerate(metrics, 1):
        title = TITLES.get(metric, collapse_whitespace(metric))
        panel = figure.add_subplot(rows, columns, panel_number, title=title, xlabel=AXIS_LABELS[axis])
        panel.xaxis.set_major_locator(MaxNLocator(6, integer=axis != "time", steps=[1, 2, 5, 10]))
        if axis == "tokens":
            panel.xaxis.set_major_formatter(EngFormatter(sep=""))
        panel.spines[["top", "right"]].set_visible(False)
        panel.grid(alpha=0.25)
        for index, experiment in enumerate(experiments):
            if experiment.get_values_by_step(metric):
                has_parent = all(run.parent_directory in directories for run in experiment.runs.values())
                lines[index] = draw_curve(panel, experiment, metric, axis, index, has_parent)
    add_legend(figure, experiments, lines)
    return figure


def write_figures(files_by_axis: dict[str, list[Path]], experiments: list[Experiment], metrics: list[str]) -> None:
    """Write one figure for each x-axis, to each of its files."""
    text = collapse_whitespace(" ".join([*metrics, *(experiment.label for experiment in experiments)]))
    families, missing_characters = select_font_families(text)
    if missing_characters and files_by_axis:
        log_message(f"WARNING: no installed font has {missing_characters!r:.60}. Install one, or change the labels.")
    # Labels may contain `$`, so disable math text. Font type 42 is TrueType, which journals require.
    settings: Any = {"text.parse_math": False, "text.usetex": False, "pdf.fonttype": 42, "font.family": families}
    with matplotlib.rc_context(settings), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        for axis, files in files_by_axis.items():
            figure = create_figure(experiments, metrics, axis)
            for file in files:
                figure.savefig(file)


def write_figure(files: list[Path], experiments: list[Experiment], metrics: list[str], axis: str) -> None:
    write_figures({axis: files}, experiments, metrics)
