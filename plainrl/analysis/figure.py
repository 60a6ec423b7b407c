"""Draw an analysis: the pass@k curves, their paired difference, each problem's accuracy and the tokens' shifts."""

import math
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator

from plainrl.experiments.figures import COLOURS
from plainrl.runs.logs import Record

ROLE_COLOURS = {"base": COLOURS[0], "trained": COLOURS[1]}
OUTCOME_STYLES = {
    "both": ("#777777", "o"),
    "gained": (COLOURS[2], "^"),
    "lost": (COLOURS[3], "v"),
    "neither": ("k", "x"),
}


def set_panel_style(panel: Axes) -> None:
    panel.spines[["top", "right"]].set_visible(False)
    panel.grid(alpha=0.25)


def set_k_axis(panel: Axes, k_values: list[int]) -> None:
    panel.set_xscale("log", base=2)
    panel.set_xticks(k_values, map(str, k_values))
    panel.xaxis.set_minor_locator(NullLocator())
    panel.set_xlabel("k, samples for each problem")


def draw_curves(panel: Axes, curves: Record, cot_curves: Record | None) -> None:
    for (role, colour), marker in zip(ROLE_COLOURS.items(), "os"):
        panel.plot(curves["k"], curves[role], color=colour, marker=marker, markersize=4, label=role)
        if cot_curves:
            panel.plot(cot_curves["k"], cot_curves[role], "--", color=colour, label=f"{role}, with a valid chain")
    set_k_axis(panel, curves["k"])
    panel.set(title="pass@k", ylim=(-0.02, 1.02))
    panel.legend(frameon=False)


def draw_difference(panel: Axes, curves: Record) -> None:
    margins = [math.nan if high is None else high - mean for mean, high in zip(curves["difference"], curves["high"])]
    panel.axhline(0, color="black", linewidth=0.8)
    panel.errorbar(curves["k"], curves["difference"], margins, color=COLOURS[1], marker="o", markersize=4, capsize=3)
    set_k_axis(panel, curves["k"])
    panel.set_title("Trained minus base, with the 95% paired interval")


def draw_problems(panel: Axes, problems: list[Record]) -> None:
    """One point for each problem: its fraction of correct samples or, for a non-binary reward, its mean reward."""
    if problems[0]["outcome"] is None:
        x, y = ([problem[role]["mean_reward"] for problem in problems] for role in ROLE_COLOURS)
        panel.scatter(x, y, s=18, color=OUTCOME_STYLES["both"][0], alpha=0.6)
        panel.set_title("Each problem's mean reward")
    else:
        for outcome, (colour, marker) in OUTCOME_STYLES.items():
            selected = [problem for problem in problems if problem["outcome"] == outcome]
            x, y = ([p[role]["correct_count"] / p[role]["sample_count"] for p in selected] for role in ROLE_COLOURS)
            panel.scatter(x, y, s=18, color=colour, marker=marker, alpha=0.6, label=f"{outcome}: {len(selected):,}")
        panel.set(title="Each problem's accuracy", xlim=(-0.04, 1.04), ylim=(-0.04, 1.04))
        panel.legend(loc="center left", bbox_to_anchor=(1, 0.5), frameon=False, handletextpad=0, borderaxespad=0)
    panel.axline((0, 0), slope=1, color="black", linewidth=0.8)
    panel.set(xlabel="Base", ylabel="Trained")


def draw_shifts(panel: Axes, shifts: list[float]) -> None:
    panel.hist(shifts, bins=61, log=True, color=COLOURS[1])
    panel.set(title="The trained model's tokens", xlabel="Log-prob, trained minus base", ylabel="Tokens")


def write_analysis_figure(path: Path, summary: Record, problems: list[Record], shifts: list[float]) -> None:
    """The figure has no text from the user or a model. A panel whose data is missing is omitted."""
    curves = summary["pass_at_k"]
    panel_count = 2 * bool(curves) + 1 + bool(shifts)
    columns = min(2, panel_count)
    rows = math.ceil(panel_count / columns)
    figure = Figure(figsize=(5.4 * columns, 3.8 * rows), dpi=110, layout="constrained")
    panels = (figure.add_subplot(rows, columns, number + 1) for number in range(panel_count))
    if curves:
        draw_curves(next(panels), curves, summary.get("cot_pass_at_k"))
        draw_difference(next(panels), curves)
    draw_problems(next(panels), problems)
    if shifts:
        draw_shifts(next(panels), shifts)
    for panel in figure.axes:
        set_panel_style(panel)
    figure.suptitle(f"{summary['problem_count']:,} problems, {summary['sample_count']:,} samples of each")
    figure.savefig(path)
