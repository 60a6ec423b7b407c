"""Time variants/async_rl.py, grpo.py and TRL, each in a fresh process, on the same cores.

    python -m benchmarks.measure.overlap
    python -m benchmarks.measure.overlap --rows overlap --threads 2+1 1+1 2+2 --trl 0

The workload is speed.py's gsm8k: 2 x 8 completions of 128 tokens, with none skipped. Every step has the same two
questions, of median length, so all steps are comparable. An asynchronous run's first step only fills the pipeline,
and is not timed. Its generator continues during the last step, as in a longer run.
"""

import json
import os
import re
import sys
import tempfile
import time
from importlib.util import find_spec
from pathlib import Path
from statistics import fmean
from typing import Any, Literal

from benchmarks.measure import speed, workloads

THREADS_PATTERN = re.compile(r"([1-9]\d*)\+([1-9]\d*)(?::(\d+))?")
COLUMNS = {
    "Generate, s": "time/generate",
    "Score, s": "time/score",
    "Update, s": "time/update",
    "Trainer waits, s": "time/trainer_wait",
    "Sending, s": "time/send",
    "Tokens": "generated_tokens",
}


def simulate_slow_judge(completion_ids: list[list[int]], **_: Any) -> list[float]:
    """Sleep like a call to a remote judge, without using CPU time."""
    time.sleep(float(os.environ["JUDGE_SECONDS"]))
    return workloads.compute_hash_reward(completion_ids)


def write_median_questions(gsm8k: str, prompt_count: int, scratch_directory: Path) -> str:
    from plainrl.data.loading import load_rows

    questions = sorted((row["prompt"] for row in load_rows(gsm8k)), key=len)
    file = scratch_directory / "questions.jsonl"
    file.write_text(
        "".join(json.dumps({"prompt": text}) + "\n" for text in questions[len(questions) // 2 :][:prompt_count])
    )
    return str(file)


def measure_async(arguments: dict[str, Any], spin_count: str | None = None) -> dict[str, Any]:
    """Return each step's metrics. torch must not be imported yet, since GOMP_SPINCOUNT is read on import."""
    if spin_count:
        os.environ["GOMP_SPINCOUNT"] = spin_count
    # With saving enabled, a run also requests rollouts beyond its last step.
    steps, _ = workloads.train_without_saving("variants.async_rl", arguments | {"save_every": 1})
    return {"steps": steps}


def compute_mean(steps: list[dict[str, float]], key: str) -> float:
    return fmean(step[key] for step in steps)


def print_report(title: str, results: dict[str, list[dict[str, float]]]) -> None:
    baseline = compute_mean(results["grpo.py"], "time/step")
    rows = []
    for trainer, steps in results.items():
        step_times = ", ".join(f"{step['time/step']:.1f}" for step in steps)
        row = {"Trainer": trainer, "Step, s (each)": f"{compute_mean(steps, 'time/step'):.1f} ({step_times})"}
        row |= {name: f"{compute_mean(steps, key):,.1f}" if key in steps[0] else "" for name, key in COLUMNS.items()}
        rows.append(row | {"x speed": f"{baseline / compute_mean(steps, 'time/step'):.2f}"})
    print(f"\n{title}\n\n{speed.format_table(rows)}\n", flush=True)


def time_async(arguments: dict[str, Any], lag: int, threads: tuple[str, ...]) -> dict[str, Any]:
    results = {}
    for setting in threads:
        trainer, generator, spin_count = THREADS_PATTERN.findall(setting)[0]
        async_arguments = dict(
            lag=lag, steps=arguments["steps"] + 1, trainer_threads=int(trainer), generator_threads=int(generator)
        )
        result = speed.run_in_fresh_process(measure_async, arguments | async_arguments, spin_count)
        results[f"`--lag {lag}`, {setting} threads"] = result["steps"][1:]
    return results


def time_sync(trainer: str, arguments: dict[str, Any]) -> list[dict[str, float]]:
    return speed.run_in_fresh_process(speed.measure_trainer, trainer, arguments)["steps"]


def main(
    rows: tuple[Literal["overlap", "judge"], ...] = ("overlap", "judge"),
    threads: tuple[str, ...] = ("2+1",),
    steps: int = 1,
    trl: int = 4,
    cores: int = 2,
    max_new_tokens: int = 128,
    gsm8k: str = "openai/gsm8k:main",
    out: Path | None = None,
) -> None:
    """Print a table for each of --rows. Ratios are relative to grpo.py on the same workload.

    Args:
        rows: overlap uses lag 1; judge uses lag 2, with a judge whose latency equals grpo.py's update time
        threads: thread counts as TRAINER+GENERATOR. With the suffix :N, an idle thread spins N times before it sleeps.
        steps: the number of timed steps in each run
        trl: the number of completions in TRL's micro-batch; 0 skips TRL
        cores: the number of cores that a run's processes share
        max_new_tokens: the length of a completion
        gsm8k: a local GSM8K file, instead of the hub's dataset
        out: a JSONL file to which each table's raw measurements are appended
    """
    if unknown := [setting for setting in threads if not THREADS_PATTERN.fullmatch(setting)]:
        sys.exit(f"error: --threads is {unknown[0]}, but must have the form 2+1 or 2+1:1000.")
    if min(steps, cores) < 1:
        sys.exit(f"error: --steps is {steps} and --cores is {cores}, but both must be at least 1.")
    if trl and "overlap" in rows and not find_spec("trl"):
        print("Skipping TRL, which is not installed. To install it, run `uv pip install --group benchmarks`.")
        trl = 0
    os.environ |= {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": str(cores)}
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:cores])

    def report_results(title: str, results: dict[str, Any]) -> None:
        print_report(title, results)
        if out:
            with out.open("a") as file:
                print(json.dumps({"row": title, "results": results}), file=file)

    with tempfile.TemporaryDirectory() as scratch_directory:
        arguments = workloads.build_arguments("gsm8k", Path(scratch_directory)) | dict(
            steps=steps, max_new_tokens=max_new_tokens
        )
        prompt_count = arguments["prompts_per_step"]
        arguments["dataset"] = (
            speed.run_in_fresh_process(write_median_questions, gsm8k, prompt_count, Path(scratch_directory)),
        )
        baseline = time_sync("plainrl", arguments)
        if "overlap" in rows:
            results = {"grpo.py": baseline} | time_async(arguments, 1, threads)
            if trl:
                results[f"TRL, micro-batches of {trl}"] = time_sync(f"trl:{trl}", arguments)
            report_results(f"Overlap alone, on {cores} cores", results)
        if "judge" in rows:
            seconds = os.environ["JUDGE_SECONDS"] = f"{compute_mean(baseline, 'time/update'):.1f}"
            arguments["reward"] = (f"{__file__}:simulate_slow_judge",)
            results = {"grpo.py": time_sync("plainrl", arguments)} | time_async(arguments, 2, threads)
            report_results(f"A judge that waits {seconds} s, on {cores} cores", results)


if __name__ == "__main__":
    import tyro

    try:
        tyro.cli(main)
    except ChildProcessError as error:
        sys.exit(f"error: a run failed: {error}")
