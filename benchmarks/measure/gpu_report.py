"""Test and time PlainRL on this machine's GPUs, in under ten minutes, and write a Markdown report.

make gpu-report

Each part runs in a separate process, with a timeout. The report lists each part that fails or is skipped.
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from importlib.metadata import distributions
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from benchmarks.measure import features, long_tail, overlap, speed, workloads
from plainrl.experiments.text import escape_markdown

ROOT = Path(__file__).parents[2]
TRAINED_MODEL = "Qwen/Qwen2.5-0.5B-Instruct"
TINY_SHAPE = workloads.QWEN_05B | dict(vocab_size=4096, hidden_size=56, intermediate_size=64, num_hidden_layers=2)
REFERENCE_STEP = dict(prompt_tokens=128, max_new_tokens=256, prompts_per_step=32)
# Each row adds one technique to the row above it: its trainer for `speed.measure_trainer`, and its flags.
TECHNIQUES: dict[str, tuple[str, dict[str, Any]]] = {
    "Unoptimised path, torch sampler": ("plain", {}),
    "+ packed rows and the fused head": ("plainrl", {}),
    "+ --sampler cuda-graph": ("plainrl", dict(sampler="cuda-graph")),
    "+ --compile": ("plainrl", dict(sampler="cuda-graph", compile=True, steps=3)),
}
METHODOLOGY = """Each row is a GRPO run in a fresh process. On a GPU, its first step is not timed.
The update is the step without generation. Its TFLOPS count 6 operations per weight and token, plus causal
attention, as if no prefix were shared. The peak is the data sheet's, for dense {precision}.
Memory is torch's peak allocation, including what vLLM reserves; on a CPU it is the process's peak RSS.
The gap is the mean absolute difference between the sampler's log-probs and the trainer's."""


def round_down_to_power_of_two(number: float) -> int:
    return 2 ** (max(1, int(number)).bit_length() - 1)


def choose_workload_sizes(memory: float, precision: str) -> dict[str, int]:
    """The reference step, reduced to fit `memory` bytes. The byte counts are estimates from the model's shape."""
    fixed_bytes = 9e9  # float32 weights, their gradient and Adam's moments, and a bfloat16 copy of the weights
    bytes_per_token = 3e6 if precision == "bfloat16" else 5e6  # activations, and a chunk of logits
    tokens = round_down_to_power_of_two((0.8 * memory - fixed_bytes) / bytes_per_token)
    tokens = min(max(tokens, 512), 16_384)
    prompt_count = min(tokens // 256, REFERENCE_STEP["prompts_per_step"])  # a GPU with little memory is also slow
    return REFERENCE_STEP | dict(prompts_per_step=prompt_count, micro_batch_tokens=tokens)


@dataclass
class Plan:
    """The GPU, and the workload that is sized for it."""

    gpu_name: str
    gpu_count: int  # with --small, two CPU processes simulate two GPUs
    memory: float  # bytes; 0 on a CPU
    precision: str
    shape: dict[str, int]
    sizes: dict[str, int]
    arguments: dict[str, Any]  # for grpo.py
    tiny_task: dict[str, Any]  # for the trials of the features


def make_plan(small: bool, scratch_directory: Path) -> Plan:
    import torch

    from plainrl.hardware.devices import has_bfloat16_gpu

    precision = "bfloat16" if has_bfloat16_gpu() else "float32"
    if small:
        memory = 0
        shape = TINY_SHAPE
        sizes = dict(prompt_tokens=16, max_new_tokens=8, prompts_per_step=2, micro_batch_tokens=128)
    elif torch.cuda.is_available():
        memory = torch.cuda.get_device_properties(0).total_memory
        shape = workloads.QWEN_05B
        sizes = choose_workload_sizes(memory, precision)
    else:
        sys.exit("torch sees no GPU. To try the report on a CPU, add --small")
    arguments = (
        workloads.create_random_task(sizes["prompt_tokens"], scratch_directory, shape)
        | workloads.NO_OUTPUT_FLAGS
        | sizes
    )
    del arguments["prompt_tokens"]
    arguments |= dict(steps=2, group_size=8, sampler="torch", precision=precision)
    gpu_count = 2 if small else torch.cuda.device_count()
    tiny_task = features.create_task(scratch_directory / "tiny")
    return Plan(speed.get_device_name(), gpu_count, memory, precision, shape, sizes, arguments, tiny_task)


def download_model(model: str) -> str:
    from huggingface_hub import snapshot_download

    if Path(model).is_dir():
        return model
    return snapshot_download(model, allow_patterns=["*.json", "*.safetensors", "*.txt", "*.jinja", "*.model"])


@dataclass
class Report:
    """Run the parts before the deadline, and collect their results."""

    deadline: float
    rows: list[dict[str, str]] = field(default_factory=list)
    findings: list[dict[str, str]] = field(default_factory=list)
    failed: bool = False

    def add_finding(self, part: str, result: str, detail: str) -> None:
        self.findings.append({"Part": escape_markdown(part), "Result": result, "Detail": escape_markdown(detail)})

    def skip(self, part: str, reason: str) -> None:
        self.add_finding(part, "skipped", reason)

    def fail(self, part: str, reason: object) -> None:
        self.add_finding(part, "**failed**", str(reason))
        self.failed = True

    def get_timeout(self, part: str, timeout: float) -> float:
        """Limit `timeout` to the deadline. If under 20 seconds remain, mark the part as skipped and return 0."""
        remaining_seconds = self.deadline - time.monotonic()
        if remaining_seconds < 20:
            self.skip(part, "the deadline has passed; increase --minutes")
            return 0
        print(f"{part} ...", file=sys.stderr, flush=True)
        return min(timeout, remaining_seconds)

    def run_part(self, part: str, timeout: float, function: Callable[..., Any], *arguments: Any) -> Any:
        """Return the function's result. If it fails or is skipped, record the reason and return None."""
        timeout = self.get_timeout(part, timeout)
        if not timeout:
            return None
        try:
            return speed.run_in_fresh_process(function, *arguments, timeout=timeout)
        except ChildProcessError as error:
            self.fail(part, error)
            return None

    def run_tests(self, tests: list[Path], log: Path, timeout: float) -> None:
        """After a timeout, the tests that had finished are still reported."""
        if not find_spec("pytest") or not tests:
            return self.skip("GPU tests", "they need a clone and pytest")
        if not (timeout := self.get_timeout("GPU tests", timeout)):
            return
        command = [sys.executable, "-u", "-m", "pytest", "-v", "--color=no", "-p", "no:cacheprovider"]
        command += map(str, tests)
        environment = os.environ | {"PLAINRL_TEST_GPU": "1"}
        exit_code = None
        with log.open("w") as file, suppress(subprocess.TimeoutExpired):
            process = subprocess.run(command, cwd=ROOT, env=environment, stdout=file, stderr=file, timeout=timeout)
            exit_code = process.returncode
        outcomes = re.findall(r"::(.+?) (PASSED|FAILED|ERROR|SKIPPED)\b", log.read_text(errors="replace"))
        counts = Counter(outcome.lower() for _, outcome in outcomes)
        summary = ", ".join(f"{count} {outcome}" for outcome, count in counts.items()) or "no test finished"
        if exit_code is None:
            summary += f"; the rest timed out after {timeout:.0f} s"
        failed_tests = [name for name, outcome in outcomes if outcome in ("FAILED", "ERROR")]
        if failed_tests or exit_code:
            self.fail("GPU tests", f"{summary}. See {log.name} for {', '.join(failed_tests) or 'the reason'}.")
        else:
            self.add_finding("GPU tests", "passed" if counts["passed"] else "skipped", f"{summary}.")

    def time_trainer(self, part: str, trainer: str, plan: Plan, **flags: Any) -> None:
        timeout = 150 if flags.get("sampler") == "vllm" or flags.get("compile") else 100  # both compile the model
        result = self.run_part(part, timeout, speed.measure_trainer, trainer, plan.arguments | flags)
        if result is None:
            return
        summary = speed.summarize_runs([result])
        tflops, peak_fraction = speed.compute_update_throughput([result], plan.sizes, plan.shape)
        row = {
            "Trainer": part,
            "Generate, s": f"{summary['generate']:.3g}",
            "Tokens per second": f"{summary['tokens'] / summary['generate']:,.0f}",
            "Update, s": f"{summary['update']:.3g}",
            "Update, TFLOPS": f"{tflops:.3g}",
            "Fraction of peak": peak_fraction,
            "Peak memory, GB": f"{summary['memory']:.1f}",
            "Sampler log-prob gap": format_sampler_gap(result),
        }
        self.rows.append(row)

    def time_trainers(self, plan: Plan) -> None:
        for part, (trainer, flags) in TECHNIQUES.items():
            if flags.get("compile") and not plan.memory:
                self.skip(part, "--small compiles nothing")
            else:
                self.time_trainer(part, trainer, plan, **flags)
        if find_spec("trl"):
            length = plan.sizes["prompt_tokens"] + plan.sizes["max_new_tokens"]
            size = round_down_to_power_of_two(plan.sizes["micro_batch_tokens"] / length)
            self.time_trainer(f"TRL, micro-batches of {size}", f"trl:{size}", plan)
            self.time_trainer("TRL with continuous batching", f"trl:{size}:continuous", plan)
        else:
            self.skip("TRL", "it is not installed (`uv pip install --group benchmarks`)")
        if find_spec("vllm"):
            self.time_trainer("PlainRL with --sampler vllm", "plainrl", plan, sampler="vllm")
        else:
            self.skip("vLLM", "it is not installed")

    def check_feature(
        self, feature: features.Feature, plan: Plan, scratch_directory: Path, log_directory: Path
    ) -> None:
        if reason := feature.get_skip_reason(plan.gpu_count, find_spec("vllm") is not None):
            return self.skip(feature.name, reason)
        if timeout := self.get_timeout(feature.name, 300):
            name = feature.check.__name__
            trial = features.Trial(
                plan.tiny_task, scratch_directory / name, log_directory / f"{name}.log", time.monotonic() + timeout
            )
            trial.log.write_text("")
            try:
                self.add_finding(feature.name, "passed", feature.check(trial))
            except features.TrialError as failure:
                self.fail(feature.name, f"{failure} (see {trial.log.name})")

    def check_trained_model(self, model: str, plan: Plan) -> None:
        """A trained model's logits are larger than a random one's, so its log-prob gap is more realistic."""
        timeout = self.get_timeout(f"Downloading {model}", 45)
        if not timeout:
            return
        try:
            model_directory = speed.run_in_fresh_process(download_model, model, timeout=timeout)
        except ChildProcessError as error:
            return self.skip(model, f"it could not be downloaded ({error})")
        sampler = "vllm" if find_spec("vllm") else "torch"
        arguments = plan.arguments | dict(model=model_directory, dataset=("arithmetic",), sampler=sampler)
        arguments |= dict(max_new_tokens=32)
        if result := self.run_part(model, 150, speed.measure_trainer, "plainrl", arguments):
            self.add_finding(
                model, "measured", f"The {sampler} sampler's log-prob gap is {format_sampler_gap(result)}."
            )

    def time_partial_rollouts(self, plan: Plan) -> None:
        """The random model's tokens are w1, w2 and so on. Using some as stop strings gives long-tailed lengths."""
        # Each stop string is a substring of 0.7% of the tokens.
        stop = tuple(f"w{101 + i}" for i in range(1024 // plan.sizes["max_new_tokens"]))
        arguments = plan.arguments | dict(stop=stop, steps=3)
        results = []
        for script in ("grpo", "variants.partial_rollouts"):
            steps = self.run_part(f"A long tail, with {script}", 80, long_tail.measure_script, script, arguments)
            if steps is None:
                return
            results.append(steps[1:])  # the first step loads kernels, and fills the pool
        baseline, partial = (f"{long_tail.compute_tokens_per_second(steps):,.0f}" for steps in results)
        gap = format_sampler_gap({"steps": results[1]})
        self.add_finding(
            "Partial rollouts",
            "measured",
            f"{partial} trained tokens per second against grpo.py's {baseline}, over two steps "
            f"with the torch sampler, on lengths with a long tail. The sampler's log-prob gap is {gap}.",
        )

    def time_async(self, plan: Plan) -> None:
        """A single GPU is shared by the generator and the trainer, and each needs memory for a model."""
        if 0 < plan.memory < 20e9:
            return self.skip("Asynchronous RL", "the GPU has too little memory for a second model")
        result = self.run_part("Asynchronous RL", 100, overlap.measure_async, plan.arguments | dict(lag=1, steps=3))
        if result is None:
            return
        first, *later = result["steps"]  # only the first rollout is on-policy
        gap = format_sampler_gap({"steps": [first]})
        seconds, wait_seconds = (overlap.compute_mean(later, name) for name in ("time/step", "time/trainer_wait"))
        self.add_finding(
            "Asynchronous RL",
            "measured",
            f"At a lag of 1 with the torch sampler, a step takes {seconds:.3g} s, of which the "
            f"trainer waits {wait_seconds:.3g} s. The sampler's log-prob gap is {gap}.",
        )

    def format_markdown(self, plan: Plan | None) -> str:
        paragraphs = ["# PlainRL's GPU report"]
        if plan:
            paragraphs = [f"# PlainRL on {plan.gpu_count} x {plan.gpu_name}", describe_plan(plan)]
        if plan and self.rows:
            paragraphs += [speed.format_table(self.rows), METHODOLOGY.format(precision=plan.precision)]
        return "\n\n".join([*paragraphs, speed.format_table(self.findings)]) + "\n"


def format_sampler_gap(result: dict[str, Any]) -> str:
    last = result["steps"][-1]
    if "sampler_logprob_gap" not in last:
        return "not logged"
    return "not finite" if last["sampler_logprob_gap"] is None else f"{last['sampler_logprob_gap']:.1e}"


def describe_plan(plan: Plan) -> str:
    names = ("torch", "transformers", "vllm", "trl")
    versions = [f"{name} {package.version}" for name in names for package in distributions(name=name)]
    if plan.memory:
        model_description = (
            f"Each GPU has {plan.memory / 1e9:.0f} GB. The timed model is Qwen2.5-0.5B with random weights."
        )
    else:
        model_description = (
            "With --small, a tiny random model runs on the CPU. The results do not predict GPU performance."
        )
    workload = (
        "A step has {prompts_per_step} prompts of {prompt_tokens} tokens, each with {group_size} completions of "
        "{max_new_tokens}, in micro-batches of {micro_batch_tokens:,} tokens."
    ).format(**plan.arguments | plan.sizes)
    return f"{model_description}\n{workload}\nIt runs in {plan.precision}, with {', '.join(versions)}."


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--small", action="store_true", help="a tiny model on the CPU, to check the report itself")
    parser.add_argument("--model", help=f"a trained model for the log-prob gap; {TRAINED_MODEL} on a GPU")
    parser.add_argument("--minutes", type=float, default=9.5, help="parts that would start later are skipped")
    parser.add_argument("--out", type=Path, default=Path("runs/gpu_report.md"), help="the output file")
    args = parser.parse_args()
    log_directory = args.out.with_name(f"{args.out.stem}_logs")
    try:
        log_directory.mkdir(parents=True, exist_ok=True)
        args.out.open("a").close()  # fail now if the path is not writable
    except OSError as error:
        sys.exit(f"error: {error}. Choose another --out.")
    if args.small:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""

    report = Report(deadline=time.monotonic() + 60 * args.minutes)
    with tempfile.TemporaryDirectory() as scratch_directory:
        plan = report.run_part("Setting up", 90, make_plan, args.small, Path(scratch_directory))
        if plan:
            report.time_trainers(plan)
            report.run_tests(sorted(ROOT.glob("tests/test_gpu*.py")), log_directory / "tests.log", timeout=180)
            for feature in features.FEATURES:
                report.check_feature(feature, plan, Path(scratch_directory), log_directory)
            if args.model or not args.small:
                report.check_trained_model(args.model or TRAINED_MODEL, plan)
            else:
                report.skip("A trained model", "--small downloads nothing")
            report.time_partial_rollouts(plan)
            report.time_async(plan)
    text = report.format_markdown(plan)
    args.out.write_text(text, encoding="utf-8")
    print(f"Wrote {args.out}, and the logs in {log_directory}. Paste this into an issue:\n", file=sys.stderr)
    print(text)
    sys.exit(1 if report.failed else 0)


if __name__ == "__main__":
    main()
