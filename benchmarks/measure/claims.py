"""Test each paper's main claim in the lab, and print the tables of docs/claims.md.

The learning rate is searched with a setup's baseline on SEARCH_SEEDS. Both sides of a claim then use it on SEEDS.
Each run appends a line to the results file, so an interrupted command resumes, and rows share their baselines.

    python -m benchmarks.measure.claims                # every row
    python -m benchmarks.measure.claims --rows DAPO    # one method's rows, with their baselines
"""

import shlex
import sys
from pathlib import Path
from statistics import fmean

import tyro

from benchmarks.measure.claim_list import CLAIMS, METHODS, SEARCHES, Claim
from benchmarks.measure.claim_runs import CURVE_METRICS, Record, ResultStore, Run, create_process_pool
from benchmarks.measure.claim_setups import LEARNING_RATES, SEARCH_SEEDS, SEEDS, SETUPS, TIE_TOLERANCE
from benchmarks.measure.claim_tables import format_command_table, format_verdict_tables, plot_effects
from benchmarks.measure.claim_verdicts import Comparison, evaluate_claims
from plainrl import InputError
from plainrl.errors import report_input_errors


def compute_search_score(setup: str, command: str, learning_rate: float, store: ResultStore) -> float:
    runs = [Run(setup, command, learning_rate, seed) for seed in SEARCH_SEEDS]
    return fmean(record["accuracy"][-1] for record in store.get_records(runs, CURVE_METRICS))


def select_learning_rate(setup: str, store: ResultStore) -> float:
    """A tie selects the lower learning rate, since the higher one may be close to divergence."""
    scores = {
        learning_rate: compute_search_score(setup, SETUPS[setup].baseline, learning_rate, store)
        for learning_rate in LEARNING_RATES
    }
    return min(
        learning_rate for learning_rate, score in scores.items() if score >= max(scores.values()) - TIE_TOLERANCE
    )


def select_command(method: str, setup: str, store: ResultStore) -> str:
    if method not in SEARCHES:
        return METHODS[method]
    search = SEARCHES[method]
    commands = [f"{METHODS[search.method]} {search.flag} {value}" for value in search.values]
    learning_rate = select_learning_rate(setup, store)
    return max(commands, key=lambda command: compute_search_score(setup, command, learning_rate, store))


def get_required_metrics(method: str, setup: str) -> list[str]:
    """Every metric that a claim needs from `method`, so that all of its rows share the same runs."""
    claimed = [claim.metric for claim in CLAIMS if claim.setup == setup and method in (claim.method, claim.baseline)]
    return list(dict.fromkeys(CURVE_METRICS + claimed))


def get_final_runs(method: str, setup: str, store: ResultStore) -> list[Record]:
    command = select_command(method, setup, store)
    learning_rate = select_learning_rate(setup, store)
    records = store.get_records(
        [Run(setup, command, learning_rate, seed) for seed in SEEDS], get_required_metrics(method, setup)
    )
    if len({record["version"] for record in records}) > 1:
        hint = f"Delete its lines in {store.path}, and repeat the command."
        raise InputError(f"the code or the lab changed between the seeds of {method}. {hint}")
    return records


def run_comparison(claim: Claim, store: ResultStore) -> Comparison:
    baseline_runs = get_final_runs(claim.baseline, claim.setup, store)
    method_runs = get_final_runs(claim.method, claim.setup, store)
    return Comparison(claim, method_runs, baseline_runs)


def main(
    rows: tuple[str, ...] = (), results: Path = Path("runs/claims.jsonl"), workers: int = 1, picture: Path | None = None
) -> None:
    """Test each paper's main claim in the lab. Repeat the command to resume after an interruption.

    Args:
        rows: the methods whose claims to test; all if empty. The intervals depend slightly on the selected rows.
        results: a JSONL file with one line per run. Runs that it already contains are not repeated.
        workers: the number of concurrent runs, each on one core
        picture: an image file for the plot of each row's effect, such as claims.png
    """
    known_methods = list(dict.fromkeys(claim.method for claim in CLAIMS))
    if unknown := [row for row in rows if row not in known_methods]:
        raise InputError(f"there is no row {unknown[0]!r}. Choose from: {', '.join(map(shlex.quote, known_methods))}.")
    if workers < 1:
        raise InputError(f"--workers is {workers}, but must be at least 1.")
    claims = [claim for claim in CLAIMS if claim.method in rows or not rows]
    results.parent.mkdir(parents=True, exist_ok=True)
    if not results.exists():
        results.touch()

    pool = create_process_pool(workers)
    try:
        store = ResultStore(results, pool)
        findings = evaluate_claims([run_comparison(claim, store) for claim in claims])
    finally:
        pool.shutdown(cancel_futures=True)
    for (setup, metric), table in format_verdict_tables(findings).items():
        print(f"Setup: {setup}. Metric: {metric}\n\n{table}\n")
    print(format_command_table(findings))
    if picture:
        plot_effects(findings, picture)


if __name__ == "__main__":
    try:
        with report_input_errors():
            tyro.cli(main)
    except KeyboardInterrupt:
        sys.exit("Interrupted. Repeat the command to resume.")
    except OSError as error:
        sys.exit(f"error: {error}. Check --results, and the disk's free space.")
