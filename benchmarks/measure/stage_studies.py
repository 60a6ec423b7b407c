"""Two lab studies over seeds: problems generated from failures against random ones, and a sequence against a mix.

Each seed is `plainrl stages FILE --seed N`, with the stages in one process. Repeat the command to resume.

    python -m benchmarks.measure.stage_studies
"""

import io
import os
from contextlib import redirect_stderr
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

import tyro

import plainrl.cli
from benchmarks.measure.claim_runs import create_process_pool
from plainrl.cli.stages import load_stages
from plainrl.errors import report_input_errors
from plainrl.experiments.comparisons import compute_difference
from plainrl.paths import ROOT
from plainrl.runs.logs import read_metrics
from plainrl.stages.runner import run_stages
from plainrl.stages.transfer import TransferTable


class Study(NamedTuple):
    file: str
    control: str  # the names of stages
    treatments: tuple[str, ...]


STUDIES = [
    Study("examples/generated/failures_or_random.toml", "random", ("sws", "eva")),
    Study("examples/stages/sequence_or_mix.toml", "mix", ("products",)),
]


def execute_in_process(arguments: list[str]) -> int:
    """Run `python -m plainrl ...` in this process, which has already imported torch."""
    plainrl.cli.main(arguments[2:])
    return 0


def run_seed(file: str, seed: int, output_directory: Path) -> tuple[TransferTable, dict[str, int]]:
    """The table of transfer and, for each stage, the tokens that it and the earlier stages of its model generated."""
    os.chdir(ROOT)
    stages_file, stages = load_stages(Path(file), ["--seed", str(seed), "--save-every", "0"])
    with redirect_stderr(io.StringIO()):
        table = run_stages(stages, output_directory, stages_file.metric, execute_in_process)
    assert table
    token_counts = {
        stage.name: sum(row.get("generated_tokens", 0) for row in read_metrics(output_directory / stage.name))
        for stage in stages
    }
    return table, {stage.name: sum(token_counts[other.name] for other in stage.lineage) for stage in stages}


def print_study(study: Study, tables: list[TransferTable], token_counts: list[dict[str, int]]) -> None:
    """Print accuracies in percent. Differences have paired 95% intervals, with a Bonferroni correction."""
    names = list(tables[0].baseline)
    print(f"\n{study.file}, {len(tables)} seeds. Accuracy on {', '.join(names)}:")
    print("  base:", ", ".join(f"{fmean(table.baseline[name] for table in tables):.1%}" for name in names))
    for stage in tables[0].scores:
        cells = [f"{fmean(table.scores[stage][name] for table in tables):.1%}" for name in names]
        print(f"  {stage}: {', '.join(cells)}, after {fmean(counts[stage] for counts in token_counts):,.0f} tokens")

    def get_mean_scores(stage: str) -> dict[int, float]:
        return {seed: fmean(table.scores[stage].values()) for seed, table in enumerate(tables)}

    for stage in study.treatments:
        difference = compute_difference(get_mean_scores(stage), get_mean_scores(study.control), len(study.treatments))
        print(f"  {stage} - {study.control}: {difference.format_interval(100, 1)}, {difference.format_conclusion()}")
    if tables[0].backward_transfer is not None:
        values = {seed: table.backward_transfer or 0.0 for seed, table in enumerate(tables)}
        print(f"  backward_transfer: {compute_difference(values, dict.fromkeys(values, 0.0)).format_interval(100, 1)}")


def main(out: Path = Path("runs/stage_studies"), seeds: int = 8, workers: int = 1) -> None:
    """Run both studies, and print their results.

    Args:
        out: the output directory for the runs
        seeds: the number of seeds, which start at 1
        workers: the number of concurrent seeds, each on one core
    """
    with create_process_pool(workers) as pool:
        for study in STUDIES:
            directory = out.resolve() / Path(study.file).stem
            futures = [pool.submit(run_seed, study.file, n, directory / f"seed-{n}") for n in range(1, seeds + 1)]
            tables, token_counts = zip(*(future.result() for future in futures))
            print_study(study, list(tables), list(token_counts))


if __name__ == "__main__":
    with report_input_errors():
        tyro.cli(main)
