"""Does RL only sharpen what the base model could already do? Train in the lab, and run `plainrl analyze` on each seed.

python -m benchmarks.measure.sharpening runs/sharpening    # measures the seeds that the results file lacks
"""

import json
import shlex
from itertools import pairwise
from pathlib import Path
from statistics import fmean

import tyro
from matplotlib.axes import Axes
from matplotlib.figure import Figure

import plainrl.cli
from plainrl.analysis.figure import ROLE_COLOURS, set_k_axis, set_panel_style
from plainrl.analysis.outcomes import compare_means, compute_coverage
from plainrl.analysis.problems import PROBLEMS_FILE, SUMMARY_FILE
from plainrl.paths import ROOT
from plainrl.runs.logs import Record, append_rows

BASE_MODEL = ROOT / "examples" / "lab" / "second"
REWARD = ROOT / "examples" / "lab" / "working_rewards.py:right"  # checks every step, so guessing rarely succeeds
TRAINING_FLAGS = "--dataset chains --lr-schedule linear --eval-every 0 --save-every 0 --log-samples 0"
ANALYSIS_FLAGS = "--dataset chains-test-easy chains-test-medium chains-test-hard --prompts 60 --no-noise-floor"
SAMPLING_FLAGS = {
    "Temperature 0.6, top-p 0.95": "--temperature 0.6 --top-p 0.95",  # the settings of arXiv 2504.13837
    "Temperature 1": "--temperature 1 --top-p 1",  # the distribution that RL samples from
}
# For each definition of a correct sample: the keys of its curves and of its counts, and its line style.
CRITERIA = {
    "final answer": ("pass_at_k", "correct_count", "-"),
    "every step": ("cot_pass_at_k", "cot_correct_count", "--"),
}


def measure_seed(seed: int, directory: Path) -> list[Record]:
    """Train one model, and analyse it with each of SAMPLING_FLAGS. The seed also fixes the analysis's samples."""
    run_directory = directory / f"seed-{seed}"
    flags = ["--model", str(BASE_MODEL), "--reward", str(REWARD), "--seed", str(seed), "--run-dir", str(run_directory)]
    plainrl.cli.main(["lab", "grpo", *flags, *shlex.split(TRAINING_FLAGS)])
    records = []
    for index, (sampling, sampling_flags) in enumerate(SAMPLING_FLAGS.items()):
        output_directory = run_directory / f"analysis-{index}"
        flags = [*shlex.split(f"{ANALYSIS_FLAGS} {sampling_flags}"), "--reward", "task", "--cot-reward", str(REWARD)]
        plainrl.cli.main(["analyze", str(BASE_MODEL), str(run_directory), *flags, "--out", str(output_directory)])
        summary = json.loads((output_directory / SUMMARY_FILE).read_bytes())
        problems = list(map(json.loads, (output_directory / PROBLEMS_FILE).read_bytes().splitlines()))
        record: Record = {"seed": seed, "sampling": sampling} | {key: summary[key] for key, _, _ in CRITERIA.values()}
        for role in ROLE_COLOURS:
            record[role] = {name: value for name, value in summary[role].items() if name != "model"}
            record[role] |= {key: [problem[role][key] for problem in problems] for _, key, _ in CRITERIA.values()}
        record["sources"] = [problem["source"].removeprefix("chains-test-") for problem in problems]
        records.append(record | {"top1_agreement": summary["token_shift"]["top1_agreement"]})
    return records


def draw_curves(panel: Axes, records: list[Record]) -> None:
    k_values = records[0]["pass_at_k"]["k"]
    for criterion, (key, _, style) in CRITERIA.items():
        for (role, colour), marker in zip(ROLE_COLOURS.items(), "os"):
            by_k = list(zip(*(record[key][role] for record in records)))
            panel.fill_between(k_values, list(map(min, by_k)), list(map(max, by_k)), color=colour, alpha=0.12, lw=0)
            means = list(map(fmean, by_k))
            panel.plot(k_values, means, style, color=colour, marker=marker, markersize=4, label=f"{role}: {criterion}")
    set_k_axis(panel, k_values)
    panel.set(title=records[0]["sampling"], ylabel="pass@k", ylim=(0, 1.02))
    set_panel_style(panel)


def write_figure(path: Path, by_sampling: dict[str, list[Record]]) -> None:
    figure = Figure(figsize=(9.6, 4.4), dpi=110, layout="constrained")
    for panel, records in zip(figure.subplots(1, len(by_sampling)), by_sampling.values()):
        draw_curves(panel, records)
    title = f"{len(records[0]['sources'])} held-out problems. Mean of {len(records)} seeds; bands span the seeds"
    figure.legend(*panel.get_legend_handles_labels(), loc="outside lower center", ncols=4, frameon=False, title=title)
    figure.savefig(path)


def print_criterion(records: list[Record], curve_key: str, count_key: str) -> None:
    for index in (0, -1):
        point = compare_means(*([record[curve_key][role][index] for record in records] for role in ROLE_COLOURS))
        values = ", ".join(f"{name} {value:.3f}" for name, value in point.items() if value is not None)
        print(f"    pass@{records[0][curve_key]['k'][index]}: {values}")
    print(f"    crossover_k: {[record[curve_key]['crossover_k'] for record in records]}")
    base, trained = ([record[role][count_key] for record in records] for role in ROLE_COLOURS)
    pooled_base = [sum(counts) for counts in zip(*base)]
    comparisons = {
        "trained against base": list(zip(base, trained)),
        "trained against the base samples of all seeds": [(pooled_base, counts) for counts in trained],
        "base against base, the noise floor": list(pairwise([*base, base[0]])),
    }
    for label, pairs in comparisons.items():
        coverages = [compute_coverage(*pair) for pair in pairs]
        print(f"    {label}: " + ", ".join(f"{n} {fmean(c[n] for c in coverages):.1f}" for n in ("gained", "lost")))


def print_results(records: list[Record]) -> None:
    print(f"{records[0]['sampling']}: means of {len(records)} seeds, with 95% intervals over the seeds")
    for criterion, (curve_key, count_key, _) in CRITERIA.items():
        print(f"  {criterion}")
        print_criterion(records, curve_key, count_key)
    for name in ("answer_entropy", "branching_factor", "truncated_fraction"):
        print(f"  {name}: " + " to ".join(f"{fmean(r[role][name] for r in records):.3f}" for role in ROLE_COLOURS))
    print(f"  top1_agreement: {fmean(record['top1_agreement'] for record in records):.3f}")


def main(
    directory: Path,
    /,
    seeds: tuple[int, ...] = (1, 2, 3, 4, 5),
    results: Path = ROOT / "benchmarks" / "results" / "sharpening.jsonl",
    figure: Path = ROOT / "docs" / "sharpening.png",
) -> None:
    """Measure whether RL only sharpens. `directory` receives the runs."""
    records = list(map(json.loads, results.read_bytes().splitlines())) if results.exists() else []
    for seed in sorted(set(seeds) - {record["seed"] for record in records}):
        new_records = measure_seed(seed, directory)
        append_rows(results, new_records)
        records += new_records
    by_sampling = {
        name: [r for r in records if r["sampling"] == name and r["seed"] in seeds] for name in SAMPLING_FLAGS
    }
    for selected in by_sampling.values():
        print_results(selected)
    write_figure(figure, by_sampling)


if __name__ == "__main__":
    tyro.cli(main)
