"""The GPU report's trials. Each trains a tiny model from the command line with one feature enabled, and checks it.

The learning rate is high, so stale weights in the sampler cause a far larger log-prob gap than rounding does.
"""

import os
import re
import socket
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks.measure import workloads

ROOT = Path(__file__).parents[2]
SHAPE = dict(vocab_size=512, hidden_size=128, intermediate_size=256, num_hidden_layers=2)
SHAPE |= dict(num_attention_heads=2, num_key_value_heads=2)  # every kernel supports head_dim 64; one head per GPU
LEARNING_RATE = 0.01
MAX_LOGPROB_GAP = 0.03


class TrialError(Exception):
    """A run failed, or gave a wrong result."""


def create_task(scratch_directory: Path) -> dict[str, Any]:
    scratch_directory.mkdir()
    sizes = dict(steps=3, prompts_per_step=2, group_size=4, max_new_tokens=8, micro_batch_tokens=128)
    return (
        workloads.create_random_task(16, scratch_directory, SHAPE)
        | sizes
        | dict(learning_rate=LEARNING_RATE, eval_every=0, log_samples=-1)
    )


def to_cli_arguments(flags: dict[str, Any]) -> list[str]:
    arguments = []
    for name, value in flags.items():
        arguments.append(f"--{name.replace('_', '-')}")
        if value is not True:
            arguments += map(str, value if isinstance(value, tuple) else [value])
    return arguments


def build_launch_arguments(config: str, process_count: int) -> list[str]:
    """The Python arguments for `accelerate launch`, with an unused port."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    flags = dict(
        config_file=ROOT / "examples" / "accelerate" / config, num_processes=process_count, main_process_port=port
    )
    return ["-m", "accelerate.commands.launch", *(f"--{name}={value}" for name, value in flags.items())]


@dataclass
class Trial:
    """One feature's runs, which share a log and a deadline."""

    task: dict[str, Any]
    run_directory: Path
    log: Path
    deadline: float

    def run_python(self, arguments: list[str]) -> None:
        with self.log.open("a") as log:
            environment = os.environ | {"TQDM_DISABLE": "1"}
            process = subprocess.Popen([sys.executable, *arguments], cwd=ROOT, env=environment, stdout=log, stderr=log)
        try:
            exit_code = process.wait(self.deadline - time.monotonic())
        except subprocess.TimeoutExpired:
            raise TrialError("the run timed out") from None
        finally:
            process.terminate()  # the launcher forwards SIGTERM to its workers; SIGKILL would orphan them
            process.wait()
        if exit_code:
            first_error = re.search(r"\b(error|\w+Error): .*", self.log.read_text(errors="replace"))
            raise TrialError(first_error[0][:200] if first_error else f"exit status {exit_code}")

    def train(self, script: str = "grpo.py", launch: list[str] | None = None, **flags: Any) -> workloads.Rows:
        flags = self.task | {"run_dir": self.run_directory} | flags
        self.run_python([*(launch or []), script, *to_cli_arguments(flags)])
        return workloads.read_log(flags["run_dir"])

    def load_weights(self) -> dict[str, Any]:
        from safetensors.numpy import load

        return load((self.run_directory / "model" / "model.safetensors").read_bytes())


def check_sampler_gap(steps: workloads.Rows) -> str:
    """Check that the model was updated before its last rollout, and that the sampler used the updated weights."""
    if not any(step["grad_norm"] for step in steps[:-1]):
        raise TrialError("no update had a finite, non-zero gradient")
    gaps = [step["sampler_logprob_gap"] for step in steps]
    if None in gaps or max(gaps) > MAX_LOGPROB_GAP:
        raise TrialError(f"sampler_logprob_gap is {gaps}, but must be at most {MAX_LOGPROB_GAP} in every step")
    return f"The sampler log-prob gap is at most {max(gaps):.1e} over {len(steps)} steps."


def check_float16(trial: Trial) -> str:
    """Train for extra steps, since updates that overflow are skipped until the loss scale has decreased."""
    return check_sampler_gap(trial.train(precision="float16", steps=5))


def check_lora_in_vllm(trial: Trial) -> str:
    return check_sampler_gap(trial.train(sampler="vllm", lora_rank=8, lora_alpha=32))


def check_tensor_parallel(trial: Trial) -> str:
    return check_sampler_gap(
        trial.train(launch=build_launch_arguments("ddp.yaml", 2), sampler="vllm", tensor_parallel_size=2)
    )


def check_sharded_resume(trial: Trial) -> str:
    """Adam's third step changes a weight by at most about the learning rate, so a wrongly restored shard shows."""
    trial.train(launch=build_launch_arguments("fsdp2.yaml", 2), sampler="vllm", steps=2)
    if not any(trial.run_directory.glob("checkpoint/shards-*")):
        raise TrialError("the checkpoint is not sharded")
    weights_before = trial.load_weights()
    steps = trial.train(sampler="torch", steps=3, resume=True)
    max_change = max(abs(weight - weights_before[name]).max() for name, weight in trial.load_weights().items())
    if not 0 < max_change < 1.1 * LEARNING_RATE:
        raise TrialError(
            f"the step after the resume changed a weight by {max_change:.3g}, at learning rate {LEARNING_RATE}"
        )
    return f"Two processes wrote the shards, and one resumed from them. {check_sampler_gap(steps)}"


def check_multiple_generators(trial: Trial) -> str:
    """At a lag of 0, every generator must have the trainer's newest weights."""
    return check_sampler_gap(trial.train("variants/async_rl.py", lag=0, generators=2, rollout_parts=2))


@dataclass
class Feature:
    name: str
    check: Callable[[Trial], str]  # returns a summary, or raises TrialError
    gpu_count: int = 1
    needs_vllm: bool = False

    def get_skip_reason(self, gpu_count: int, has_vllm: bool) -> str | None:
        if gpu_count < self.gpu_count:
            return f"it needs {self.gpu_count} GPUs, and torch sees {gpu_count}"
        return "vLLM is not installed" if self.needs_vllm and not has_vllm else None


FEATURES = [
    Feature("float16, with loss scaling", check_float16),
    Feature("LoRA adapters in vLLM", check_lora_in_vllm, needs_vllm=True),
    Feature("Tensor-parallel generation", check_tensor_parallel, gpu_count=2, needs_vllm=True),
    Feature("FSDP2, and a resume from its shards", check_sharded_resume, gpu_count=2, needs_vllm=True),
    Feature("Two asynchronous generators", check_multiple_generators, gpu_count=2),
]
