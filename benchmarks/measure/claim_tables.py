"""The tables and the figure of docs/claims.md."""

from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.measure.claim_list import Claim
from benchmarks.measure.claim_setups import EQUIVALENCE_MARGIN, SETUPS
from benchmarks.measure.claim_verdicts import INCONCLUSIVE, RELATIVE_METRICS, Comparison, Finding
from plainrl.experiments.figures import COLOURS

METRIC_LABELS = {"decoding_passes": "passes"}
ACCURACY_LABELS = {"higher": "beats", "lower": "trails", "no lower": "matches"}


def describe_claim(claim: Claim) -> str:
    """The claim without its method, such as "beats GRPO"."""
    if claim.metric == "accuracy":
        return f"{ACCURACY_LABELS[claim.direction]} {claim.baseline}"
    sign = ">" if claim.direction == "higher" else "<"
    return f"{METRIC_LABELS.get(claim.metric, claim.metric)} {sign} {claim.baseline}"


def format_markdown_table(rows: list[list[str]]) -> str:
    heading, *body = [f"| {' | '.join(cells)} |" for cells in rows]
    return "\n".join([heading, "|---" * len(rows[0]) + "|", *body])


def format_means(comparison: Comparison, metric: str) -> str:
    """Both sides' final values as method/baseline. A metric that is a fraction is shown in percent."""
    scale = 1 if metric in RELATIVE_METRICS else 100
    return "/".join(f"{scale * mean:.1f}" for mean in comparison.compute_final_means(metric))


def format_cells(finding: Finding) -> dict[str, str]:
    """A row's cells by column heading. Every row has both sides of its tested metric, and of accuracy."""
    comparison = finding.comparison
    claim = comparison.claim
    unit = "%" if claim.metric in RELATIVE_METRICS else ""
    return {
        "Method": claim.method,
        "Claim": describe_claim(claim),
        "Prompts": "/".join(map(str, comparison.get_prompt_counts())),
        "Tokens": "/".join(f"{mean / 1000:.0f}" for mean in comparison.compute_final_means("tokens")),
        "Accuracy": format_means(comparison, "accuracy"),
        METRIC_LABELS.get(claim.metric, claim.metric).capitalize(): format_means(comparison, claim.metric),
        "Difference": finding.effect.format_interval(decimals=1) + unit,
        "Verdict": finding.verdict,
    }


def group_findings(findings: list[Finding]) -> dict[tuple[str, str], list[Finding]]:
    """The findings of each (setup, metric), in the order of SETUPS."""
    groups: dict[tuple[str, str], list[Finding]] = {}
    for finding in sorted(findings, key=lambda finding: list(SETUPS).index(finding.comparison.claim.setup)):
        claim = finding.comparison.claim
        groups.setdefault((claim.setup, claim.metric), []).append(finding)
    return groups


def format_verdict_tables(findings: list[Finding]) -> dict[tuple[str, str], str]:
    """One table per (setup, metric)."""
    tables = {}
    for key, group in group_findings(findings).items():
        rows = [format_cells(finding) for finding in group]
        tables[key] = format_markdown_table([list(rows[0]), *(list(row.values()) for row in rows)])
    return tables


def format_command_table(findings: list[Finding]) -> str:
    """Each method's command, with the learning rate and the hyperparameter that the searches selected."""
    rows = {}
    for finding in findings:
        comparison = finding.comparison
        sides = {
            comparison.claim.baseline: comparison.baseline_runs[0],
            comparison.claim.method: comparison.method_runs[0],
        }
        for name, run in sides.items():
            rows[run["setup"], name] = [run["setup"], name, f"`{run['command']}`", f"{run['rate']:g}"]
    return format_markdown_table([["Setup", "Method", "Command", "Learning rate"], *rows.values()])


def get_verdict_colour(verdict: str) -> str:
    if verdict.startswith("holds"):
        return COLOURS[2]
    if verdict.startswith("reversed"):
        return COLOURS[1]
    return "grey" if verdict.startswith(("none", INCONCLUSIVE)) else COLOURS[0]


def plot_effects(findings: list[Finding], path: Path) -> None:
    """Plot each effect with its confidence interval, in table order. The shaded band is the equivalence margin."""
    findings = [finding for group in group_findings(findings).values() for finding in group]
    fig = Figure(figsize=(10, 1.5 + 0.16 * len(findings)), layout="constrained")
    axes = fig.subplots()
    labels = []
    for row_index, finding in enumerate(findings):
        claim = finding.comparison.claim
        colour = get_verdict_colour(finding.verdict)
        axes.errorbar(finding.effect.mean, row_index, xerr=finding.effect.margin, fmt="o", markersize=3, color=colour)
        axes.text(1.01, row_index, finding.verdict, transform=axes.get_yaxis_transform(), va="center", size=8)
        labels.append(f"{claim.method}: {describe_claim(claim)}")
    axes.set_yticks(range(len(findings)), labels, size=8)
    axes.set_ylim(len(findings), -1)
    axes.set_xlabel("Method minus baseline, in points; length and decoding passes in percent", size=9)
    axes.axvspan(-EQUIVALENCE_MARGIN, EQUIVALENCE_MARGIN, color="black", alpha=0.06, linewidth=0)
    axes.axvline(0, color="black", linewidth=0.5)
    fig.savefig(path, dpi=90)
