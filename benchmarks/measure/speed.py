"""Time training steps of grpo.py, its unoptimised path and TRL, in alternating runs, each in a fresh process.

python -m benchmarks.measure.speed --workloads default --contenders plainrl trl:8 trl:48 trl:16:continuous
"""

import importlib.util
import json
import multiprocessing
import os
import re
import resource
import sys
import tempfile
import traceback
from collections import defaultdict
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from statistics import median
from typing import Any
from unittest.mock import patch

from benchmarks.measure.workloads import QWEN_05B, WORKLOADS, build_arguments, train_without_saving
from plainrl.hardware import get_compute_dtype

TRAINER_PATTERN = re.compile(r"(plainrl|plain)(:\d+)?|trl:\d+(:(generate|continuous|vllm|no-huge-pages))?")
# NVIDIA's peak TFLOPS, by torch's device name and the training precision, for dense matrices with float32
# accumulation. Data sheets often give the value for sparse matrices, which is twice as large.
PEAK_TFLOPS = {
    ("Tesla T4", "float32"): 8.1,
    ("NVIDIA L4", "bfloat16"): 121,
    ("NVIDIA A10", "bfloat16"): 125,
    ("NVIDIA L40S", "bfloat16"): 362,
    ("NVIDIA GeForce RTX 3090", "bfloat16"): 71,
    ("NVIDIA GeForce RTX 4090", "bfloat16"): 165,
    ("NVIDIA A100-PCIE-40GB", "bfloat16"): 312,
    ("NVIDIA A100-SXM4-40GB", "bfloat16"): 312,
    ("NVIDIA A100-SXM4-80GB", "bfloat16"): 312,
    ("NVIDIA A100 80GB PCIe", "bfloat16"): 312,
    ("NVIDIA H100 PCIe", "bfloat16"): 756,
    ("NVIDIA H100 80GB HBM3", "bfloat16"): 989,
    ("NVIDIA H200", "bfloat16"): 989,
}


def get_device_name() -> str:
    import torch

    return torch.cuda.get_device_name() if torch.cuda.is_available() else f"{torch.get_num_threads()} CPU threads"


def measure_trainer(trainer: str, arguments: dict[str, Any]) -> dict[str, Any]:
    """Train once. Return each step's metrics, the peak memory in bytes, the device and the precision."""
    import torch

    import grpo

    name, *options = trainer.split(":")
    precision = str(get_compute_dtype(grpo.Args(**arguments).precision)).removeprefix("torch.")
    arguments = arguments | {"precision": precision}  # the same for every trainer
    args = grpo.Args(**arguments)
    if name == "trl":
        from benchmarks.measure.trl_peer import TrlTrainer

        micro_batch_size = min(int(options[0]), args.prompts_per_step * args.group_size)
        trl_trainer = TrlTrainer(args, micro_batch_size, options[1] if options[1:] else "generate")
        trl_trainer.train()
        steps = trl_trainer.timer.steps
    else:
        tokens = int(options[0]) if options else args.micro_batch_tokens
        steps, _ = train_without_saving(
            "grpo", arguments | dict(micro_batch_tokens=tokens, share_prefix=name == "plainrl")
        )
    if torch.cuda.is_available():
        steps = steps[1:] or steps  # the first step loads kernels
        memory = torch.cuda.max_memory_allocated()
    else:
        memory = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return {"steps": steps, "memory": memory, "on": get_device_name(), "precision": precision}


def send_result(pipe: Connection, function: Callable[..., Any], arguments: tuple[Any, ...]) -> None:
    os.dup2(2, 1)  # stdout is for the table
    try:
        pipe.send((function(*arguments), None))
    except (Exception, SystemExit) as error:
        if not isinstance(error, SystemExit):
            traceback.print_exc()
        pipe.send((None, f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"))


def run_in_fresh_process(function: Callable[..., Any], *arguments: Any, timeout: float | None = None) -> Any:
    """Return `function(*arguments)`. Raise ChildProcessError if it raises, crashes or exceeds `timeout` seconds."""
    context = multiprocessing.get_context("spawn")
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=send_result, args=(sender, function, arguments))
    process.start()
    sender.close()  # so that a crash closes the pipe
    try:
        if not receiver.poll(timeout):
            raise ChildProcessError(f"timed out after {timeout:.0f} s")
        result, error_message = receiver.recv()
        process.join(5)  # vLLM's exit hooks can hang
    except EOFError:
        process.join()
        raise ChildProcessError(f"the process exited with status {process.exitcode}") from None
    finally:
        process.kill()
        process.join()
    if error_message:
        raise ChildProcessError(error_message)
    return result


def count_update_flops(workload: dict[str, Any], completion_count: float, shape: dict[str, int] = QWEN_05B) -> float:
    """An update's FLOPs without prefix sharing: 6 per weight and token, plus causal attention."""
    tokens = workload["prompt_tokens"] + workload["max_new_tokens"]
    width = shape["hidden_size"]
    key_width = width * shape["num_key_value_heads"] // shape["num_attention_heads"]
    layer_weights = width * (2 * width + 2 * key_width + 3 * shape["intermediate_size"])
    body = shape["num_hidden_layers"] * layer_weights * tokens
    attention = shape["num_hidden_layers"] * width * tokens**2
    head = shape["vocab_size"] * width * workload["max_new_tokens"]
    return 6 * completion_count * (body + attention + head)


def summarize_runs(runs: list[dict[str, Any]]) -> dict[str, Any]:
    """Medians over the steps of a trainer's runs, and its peak memory in GB."""
    steps = [step for run in runs for step in run["steps"]]
    return {
        "times": [step["time/step"] for step in steps],
        "step": median(step["time/step"] for step in steps),
        "generate": median(step["time/generate"] for step in steps),
        "update": median(step["time/step"] - step["time/generate"] for step in steps),
        "tokens": median(step["generated_tokens"] for step in steps),
        "memory": max(run["memory"] for run in runs) / 1e9,
    }


def compute_update_throughput(
    runs: list[dict[str, Any]], workload: dict[str, Any], shape: dict[str, int]
) -> tuple[float, str]:
    """The update's TFLOPS, and their fraction of the GPU's peak."""
    summary = summarize_runs(runs)
    completion_count = summary["tokens"] / workload["max_new_tokens"]
    tflops = count_update_flops(workload, completion_count, shape) / summary["update"] / 1e12
    peak = PEAK_TFLOPS.get((runs[0]["on"], runs[0]["precision"]))
    return tflops, f"{tflops / peak:.0%}" if peak else "unknown"


def format_table(rows: list[dict[str, Any]]) -> str:
    """A Markdown table, with the rows' keys as its headings."""
    lines = [list(rows[0]), ["---"] * len(rows[0]), *(row.values() for row in rows)]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)


def print_report(name: str, results: dict[str, list[dict[str, Any]]]) -> None:
    baseline_runs = next(iter(results.values()))
    baseline = summarize_runs(baseline_runs)
    rows = []
    for trainer, runs in results.items():
        summary = summarize_runs(runs)
        times = summary["times"]
        row = {
            "Trainer": trainer,
            "Steps": len(times),
            "Step, s (range)": f"{summary['step']:.2f} ({min(times):.2f} to {max(times):.2f})",
            "Generate, s": f"{summary['generate']:.2f}",
            "Update, s": f"{summary['update']:.2f}",
            "Tokens": f"{summary['tokens']:,.0f}",
            "Peak, GB": f"{summary['memory']:.1f}",
            "x time": f"{summary['step'] / baseline['step']:.2f}",
            "x memory": f"{summary['memory'] / baseline['memory']:.2f}",
        }
        if name == "gpu-long":  # its prompts are short, so prefix sharing barely inflates the TFLOPS
            tflops, peak_fraction = compute_update_throughput(runs, WORKLOADS[name], QWEN_05B)
            row |= {"Update, TFLOPS": f"{tflops:.3g}", "Fraction of peak": peak_fraction}
        rows.append(row)
    print(f"\n{name}, on {baseline_runs[0]['on']}\n\n{format_table(rows)}\n", flush=True)


def append_measurements(out: Path, workload: str, trainer: str, result: dict[str, Any]) -> None:
    keys = ("time/step", "time/generate", "generated_tokens")
    steps = [{key: round(step[key], 3) for key in keys} for step in result["steps"]]
    row = {"workload": workload, "contender": trainer} | result | {"steps": steps}
    with out.open("a") as file:
        print(json.dumps(row), file=file)


def main(
    workloads: tuple[str, ...] = ("default", "gsm8k"),
    contenders: tuple[str, ...] = ("plainrl", "trl:8", "trl:48"),
    rounds: int = 1,
    steps: int | None = None,
    gsm8k: str | None = None,
    out: Path | None = None,
    precision: str = "auto",
) -> None:
    """Print a table for each workload. Ratios are relative to the first of --contenders.

    Args:
        workloads: names from benchmarks/measure/workloads.py
        contenders: the trainers to time: plainrl[:micro-batch tokens]; plain[:micro-batch tokens] for the
            unoptimised path; or trl:completions per micro-batch[:continuous|vllm|no-huge-pages]. The last
            is TRL as installed, without the huge pages that importing plainrl requests
        rounds: the number of runs of each trainer
        steps: the number of steps per run; overrides the workload's
        gsm8k: a local GSM8K file, instead of the hub's dataset
        out: a JSONL file to which each run's raw measurements are appended
        precision: for every trainer; here auto is float32 on any CPU
    """
    if unknown := set(workloads) - set(WORKLOADS):
        sys.exit(f"error: no workload is named {unknown.pop()}. There are: {', '.join(WORKLOADS)}.")
    if importlib.util.find_spec("trl") is None and any(name.startswith("trl") for name in contenders):
        print("TRL is not installed (`uv pip install --group benchmarks`), so the unoptimised path replaces it.")
        contenders = tuple(dict.fromkeys("plain" if name.startswith("trl") else name for name in contenders))
    if unknown := {name for name in contenders if not TRAINER_PATTERN.fullmatch(name)}:
        sys.exit(f"error: invalid --contenders value {unknown.pop()}. Examples: plainrl, plainrl:512, plain, trl:8.")
    with tempfile.TemporaryDirectory() as scratch_directory:
        for name in workloads:
            arguments = run_in_fresh_process(build_arguments, name, Path(scratch_directory)) | {"precision": precision}
            if steps:
                arguments["steps"] = steps
            if gsm8k and name.startswith("gsm8k"):
                arguments["dataset"] = (gsm8k,)
            results = defaultdict(list)
            for trainer in contenders * rounds:
                environment = {"THP_MEM_ALLOC_ENABLE": "0"} if trainer.endswith(":no-huge-pages") else {}
                try:
                    with patch.dict(os.environ, environment):
                        result = run_in_fresh_process(measure_trainer, trainer, arguments)
                except ChildProcessError as error:  # usually out of memory
                    print(f"{name}: {trainer} failed: {error}")
                    continue
                results[trainer].append(result)
                if out:
                    append_measurements(out, name, trainer, result)
            if results:
                print_report(name, results)


if __name__ == "__main__":
    import tyro

    tyro.cli(main)
