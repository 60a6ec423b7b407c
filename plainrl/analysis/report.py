"""Format the summary of an analysis for the terminal."""

from plainrl.runs.logs import Record

ROLES = ("base", "trained")


def format_number(value: float | None) -> str:
    return "n/a" if value is None else f"{value:.3f}"


def format_row(label: str, base: float | None, trained: float | None, note: str = "") -> str:
    return f"{label:<24}{format_number(base):>9}{format_number(trained):>9}   {note}".rstrip()


def format_comparison(label: str, point: Record) -> str:
    interval = "" if point["low"] is None else f" ({point['low']:+.3f} to {point['high']:+.3f})"
    return format_row(label, point["base"], point["trained"], f"{point['difference']:+.3f}{interval}")


def format_curves(label: str, curves: Record) -> list[str]:
    names = (*ROLES, "difference", "low", "high")
    return [
        format_comparison(f"{label}@{k}", {name: curves[name][i] for name in names}) for i, k in enumerate(curves["k"])
    ]


def format_coverage(coverage: Record) -> str:
    return ", ".join(f"{name} {coverage[name]:,}" for name in ("both", "gained", "lost", "neither"))


def format_summary(summary: Record) -> str:
    lines = [f"{summary['problem_count']:,} problems, {summary['sample_count']:,} samples of each"]
    lines.append(f"{'':<24}{'base':>9}{'trained':>9}   difference (95% paired interval)")
    lines.append(format_comparison("reward", summary["reward"]))
    for label, name in [("pass", "pass_at_k"), ("CoT-pass", "cot_pass_at_k")]:
        lines += format_curves(label, summary[name]) if summary.get(name) else []
    for name in ("truncated_fraction", "answer_entropy", "branching_factor"):
        lines.append(format_row(name, *(summary[role][name] for role in ROLES)))
    if plan := summary.get("plan"):
        lines.append(format_row("change with the plan", *(plan[role]["change"] for role in ROLES)))
    for probe in summary.get("contamination", []):
        for name in ("exact_match", "rouge_l", "answer_match"):
            lines.append(
                format_row(f"{name} from {probe['prefix_fraction']:.0%}", *(probe[role][name] for role in ROLES))
            )
    if curves := summary["pass_at_k"]:
        crossover_k = curves["crossover_k"]
        lines.append(
            f"The base model is first higher at k = {crossover_k}."
            if crossover_k
            else "The base model is higher at no k."
        )
        lines.append(f"Problems solved: {format_coverage(summary['coverage'])}.")
    if noise := summary["noise_floor"]:
        lines.append(f"  Between two samplings of the base model: {format_coverage(noise)}.")
    if shift := summary["token_shift"]:
        agreement, mean = shift["top1_agreement"], shift["logprob_shift"]
        lines.append(
            f"The trained model's tokens: {agreement:.1%} are the base model's argmax; mean shift {mean:+.3f}."
        )
    for dtype, update in (summary["update"] or {}).items():
        if update:
            rank = format_number(update["relative_rank"])
            lines.append(
                f"In {dtype}, {update['sparsity']:.1%} of the weights are unchanged; mean relative rank {rank}."
            )
    return "\n".join(lines)
