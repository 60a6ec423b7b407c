"""Each process's peak memory while a model is loaded and sharded, and while its checkpoint is written.

accelerate launch --config_file examples/accelerate/fsdp2.yaml --num_processes 4 -m benchmarks.measure.sharded_memory

On a CPU, a process's shard is host memory too. On GPUs it is not, so only rank 0's values remain large.
"""

import re
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch
from accelerate.utils import gather_object

import grpo
from benchmarks.measure.workloads import QWEN_05B, create_random_model
from plainrl.distributed import is_sharded, run_on_main_process
from plainrl.runs.checkpoints import Checkpoint


def read_status_gigabytes(field: str) -> float:
    return int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0]) / 1e6


def measure_peak_memory[Result](function: Callable[[], Result]) -> tuple[Result, str]:
    """Return the function's result, and each process's peak increase in resident memory."""
    Path("/proc/self/clear_refs").write_text("5")  # resets VmHWM, the peak resident memory
    before = read_status_gigabytes("VmRSS")
    result = function()
    return result, ", ".join(f"{increase:.2f}" for increase in gather_object([read_status_gigabytes("VmHWM") - before]))


def main(layers: int = 24) -> None:
    """Print one row, for a random model with Qwen2.5-0.5B's width and a vocabulary of 32,000.

    Args:
        layers: the model's depth, which sets its size
    """
    accelerator = grpo.create_accelerator()
    if not is_sharded():
        raise SystemExit(f"This benchmark requires an FSDP2 config.\n{__doc__}")
    with tempfile.TemporaryDirectory() as scratch_directory:
        shape = QWEN_05B | dict(num_hidden_layers=layers, vocab_size=32_000)
        args = grpo.Args(
            model=run_on_main_process(lambda: create_random_model(Path(scratch_directory, "model"), shape))
        )
        policy, loading_peak = measure_peak_memory(
            lambda: grpo.prepare_model(grpo.Policy(grpo.load_model(args, trainable=True), args), accelerator, args)
        )
        optimizer = torch.optim.AdamW(policy.parameters(), fused=True)
        for weight in policy.parameters():
            weight.grad = torch.ones_like(weight)
        optimizer.step()
        checkpoint = Checkpoint(Path(args.model).parent)
        checkpoint.register_state(optimizer)
        _, saving_peak = measure_peak_memory(lambda: checkpoint.write({"step": 1}))
    weight_gigabytes = 4 * sum(weight.numel() for weight in policy.parameters()) / 1e9
    accelerator.print("| Weights, GB | Loading and sharding, GB | Writing the checkpoint, GB |\n|---|---|---|")
    accelerator.print(f"| {weight_gigabytes:.2f} | {loading_peak} | {saving_peak} |")
    accelerator.end_training()


if __name__ == "__main__":
    import tyro

    tyro.cli(main)
