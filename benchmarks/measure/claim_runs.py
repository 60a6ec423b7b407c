"""Execute the claims' runs, and store each as one line of a results file."""

import hashlib
import io
import itertools
import json
import multiprocessing
import os
import shlex
import sys
import tempfile
from concurrent.futures import Executor, ProcessPoolExecutor
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import plainrl.cli
from benchmarks.measure.claim_setups import (
    ACCURACY_METRIC,
    SAMPLED_METRICS,
    SAMPLING_FLAGS,
    SETUPS,
    SUCCESSES_PLACEHOLDER,
)
from examples import collect_successes
from plainrl import InputError
from plainrl.paths import ROOT

Row = dict[str, Any]  # a step's metrics
Record = dict[str, Any]  # a Run's fields, its update count, its version, and a curve for each metric


class Run(NamedTuple):
    setup: str
    command: str
    rate: float  # the learning rate. Results files store these field names.
    seed: int


Results = dict[Run, Record]

LOGGED_METRICS = {"entropy": "entropy", "length": "completion_length"}  # every record has these curves
CURVE_METRICS = ["accuracy", "tokens", *LOGGED_METRICS]


# One run ==============================================================================================================


def run_lab(command: str, run: Run, directory: Path) -> list[Row]:
    """Run `plainrl lab` in this process. The command's flags override the setup's."""
    script, *command_flags = shlex.split(command)
    flags = [*shlex.split(SETUPS[run.setup].flags), "--learning-rate", str(run.rate), "--seed", str(run.seed)]
    flags += ["--save-every", "0", "--log-samples", "0", "--run-dir", str(directory)]
    with redirect_stderr(io.StringIO()) as output:
        try:
            plainrl.cli.run_in_lab([script, *flags, *command_flags])
        except SystemExit as error:
            sys.exit(f"{output.getvalue()}{error}\nerror: `plainrl lab {command}` failed with the output above.")
    return [json.loads(line) for line in (directory / "metrics.jsonl").read_text().splitlines()]


def prepare_command(run: Run, directory: Path) -> str:
    """Return the run's command. If it replays successes, first collect them with a run of the setup's baseline."""
    if SUCCESSES_PLACEHOLDER not in run.command:
        return run.command
    run_lab(f"{SETUPS[run.setup].baseline} --log-samples -1 --eval-every 0", run, directory / "first")
    with redirect_stdout(io.StringIO()):
        collect_successes.main(directory / "first", directory / "successes.jsonl")
    return run.command.replace(SUCCESSES_PLACEHOLDER, shlex.quote(str(directory / "successes.jsonl")))


def build_curves(rows: list[Row], accuracy: str, logged: dict[str, str]) -> dict[str, list[float]]:
    """One point per evaluation. A logged metric is averaged since the previous one; its first point is step 1's."""
    eval_steps = [row["step"] for row in rows if accuracy in row]
    curves = {"accuracy": [rows[step][accuracy] for step in eval_steps]}
    curves["tokens"] = [sum(row["generated_tokens"] for row in rows[1 : step + 1]) for step in eval_steps]
    intervals = [rows[start + 1 : end + 1] for start, end in itertools.pairwise(eval_steps)]
    for metric, name in logged.items():
        # A supervised step does not log every metric.
        values = [[row[name] for row in interval if name in row] for interval in intervals]
        values = [interval for interval in values if interval]
        curves[metric] = [values[0][0], *map(fmean, values)] if values else []
    return curves


def execute_run(run: Run, metrics: list[str]) -> Record:
    """Requires a fresh process. Each of `metrics` is in CURVE_METRICS, in SAMPLED_METRICS or in metrics.jsonl."""
    os.chdir(ROOT)  # commands contain relative paths in examples/
    logged = LOGGED_METRICS | {name: name for name in metrics if name not in [*CURVE_METRICS, *SAMPLED_METRICS]}
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory)
        rows = run_lab(prepare_command(run, directory), run, directory / "run")
        config = json.loads((directory / "run" / "config.json").read_text())
        args = config["args"]
        curves = build_curves(rows, ACCURACY_METRIC, logged)
        if sampled := [metric for metric in metrics if metric in SAMPLED_METRICS]:
            model = shlex.quote(str(directory / "run" / "model"))
            [row] = run_lab(f"grpo --steps 0 {SAMPLING_FLAGS} --model {model}", run, directory / "samples")
            curves |= {metric: [row[f"eval/{metric}"]] for metric in sampled}
    record = run._asdict() | {"updates": args["steps"] * args["update_epochs"] * args["num_minibatches"]}
    record["version"] = compute_version(run, config["digests"])
    return record | {metric: [round(value, 3) for value in curve] for metric, curve in curves.items()}


def compute_version(run: Run, digests: dict[str, str]) -> str:
    """A digest of the files and the flags, which distinguishes runs of different code versions."""
    script = plainrl.paths.find_script(run.command.split()[0])
    flags = [flag.replace(str(ROOT), "") for flag in plainrl.cli.lab.get_lab_flags(script)]
    shared = {name: digest for name, digest in digests.items() if "successes" not in name}  # differs by seed
    text = json.dumps([SETUPS[run.setup].flags, flags, shared], sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()[:6]


# Many runs ============================================================================================================


def create_process_pool(workers: int) -> Executor:
    """Create one process per run. With a fork server, each process starts with torch already imported."""
    os.environ["OMP_NUM_THREADS"] = "1"
    can_fork = "forkserver" in multiprocessing.get_all_start_methods()
    context = multiprocessing.get_context("forkserver" if can_fork else "spawn")
    context.set_forkserver_preload(["benchmarks.measure.preload"])
    return ProcessPoolExecutor(workers, context, max_tasks_per_child=1)


def read_results(path: Path) -> Results:
    results = {}
    for line_number, line in enumerate(path.read_text().splitlines(), 1):
        try:
            record = json.loads(line)
            results[Run(*(record[name] for name in Run._fields))] = record
        except ValueError, KeyError, TypeError:
            hint = "Delete that line to repeat its run."
            raise InputError(f"line {line_number} of {path} is not a valid record. {hint}") from None
    return results


class ResultStore:
    """The records of a results file. `get_records` executes the runs that are missing from it."""

    def __init__(self, path: Path, pool: Executor) -> None:
        self.path = path
        self.pool = pool
        self.results = read_results(path)

    def get_records(self, runs: list[Run], metrics: list[str]) -> list[Record]:
        missing = [run for run in runs if not set(metrics) <= set(self.results.get(run, ()))]
        futures = {run: self.pool.submit(execute_run, run, metrics) for run in missing}
        for run, future in futures.items():
            record = self.results[run] = future.result()
            with self.path.open("a") as file:
                print(json.dumps(record, separators=(",", ":")), file=file)
            print(f"{run.command}, lr {run.rate}, seed {run.seed}: {record['accuracy'][-1]:.1%}", file=sys.stderr)
        return [self.results[run] for run in runs]
