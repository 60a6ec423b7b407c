"""Two lab studies over seeds: learned rewards against each other, and rewards for steps against the outcome alone.

python -m benchmarks.measure.reward_studies verifier runs/verifier_study
python -m benchmarks.measure.reward_studies spans runs/span_study

Every policy starts from the lab's second model. Accuracy is the reward `right` of greedy answers to held-out problems.
Repeat a command to resume it. `plainrl plot` and `plainrl view` read the policies' runs, in OUTPUT_DIRECTORY/policies.
"""

import json
import shlex
from collections import defaultdict
from contextlib import redirect_stderr
from pathlib import Path
from statistics import fmean
from typing import Any, Literal

import tyro

from plainrl.cli import run_in_lab
from plainrl.paths import ROOT

type Metrics = list[dict[str, Any]]

RIGHT = "examples/lab/working_rewards.py:right"
COMMON_FLAGS = "--model examples/lab/second --save-every 0 --resume"
TASK_FLAGS = "--dataset chains-easy --eval-dataset chains-test-easy"
POLICY_FLAGS = f"{TASK_FLAGS} --steps 60 --prompts-per-step 16 --learning-rate 5e-4 --eval-every 20 --log-samples 1"
SAMPLING_FLAGS = f"{TASK_FLAGS} --learning-rate 0 --steps 1 --prompts-per-step 1900 --log-samples -1 --eval-every 0"
JUDGE_FLAGS = "--steps 400 --learning-rate 1.5e-3 --lr-schedule linear --warmup-steps 10 --eval-every 0 --eval-dataset"
# Each reward's training command, which the data's path completes, and its --reward, which the model's path completes.
LEARNED_REWARDS = {
    "reward-model": ("reward_model --prompts-per-step 32 --dataset ", ""),
    "verifier": (
        "sft --prompts-per-step 64 --dataset examples/verifiers/lab_verifier.py:load_rows:",
        "examples/verifiers/lab_verifier.py:load_verifier:",
    ),
    "verifier-with-answer": (
        "sft --prompts-per-step 64 --dataset examples/verifiers/soft_verifier.py:load_lab_rows:",
        "examples/verifiers/soft_verifier.py:load_lab_verifier:",
    ),
}
SPAN_COMMANDS = {
    "outcome": f"grpo --reward {RIGHT}",
    "step-errors": f"span_rewards --reward {RIGHT} examples/spans/lab_steps.py:penalize_errors",
    "raw": f"span_rewards --span-credit return --reward {RIGHT} examples/spans/clip_delta.py:raw",
    "clip-delta": f"span_rewards --span-credit return --reward {RIGHT} examples/spans/clip_delta.py:clip_delta",
}


def run_command(command: str, seed: int, run_directory: Path) -> Metrics:
    """Run `plainrl lab COMMAND` in this process, which saves the import time of each run."""
    arguments = [*shlex.split(f"{command} {COMMON_FLAGS}"), "--seed", str(seed), "--run-dir", str(run_directory)]
    arguments = [str(ROOT / argument) if argument.startswith("examples/") else argument for argument in arguments]
    run_directory.parent.mkdir(parents=True, exist_ok=True)
    with run_directory.with_suffix(".log").open("a") as log, redirect_stderr(log):
        run_in_lab(arguments)
    return [json.loads(line) for line in (run_directory / "metrics.jsonl").read_text().splitlines()]


def write_pairs(samples_path: Path) -> Path:
    """Pair each prompt's distinct correct and incorrect completions, so that every learned reward has the same data."""
    completions: dict[tuple[str, str], tuple[dict[str, None], dict[str, None]]] = defaultdict(lambda: ({}, {}))
    for sample in map(json.loads, samples_path.read_text().splitlines()):
        completions[sample["prompt"], sample["answer"]][sample["reward"] < 1][sample["completion"]] = None
    rows = [
        {"prompt": prompt, "answer": answer, "chosen": chosen, "rejected": rejected}
        for (prompt, answer), (correct, incorrect) in completions.items()
        for chosen, rejected in zip(correct, incorrect)
    ]
    pairs_path = samples_path.with_name("pairs.jsonl")
    pairs_path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return pairs_path


def train_learned_rewards(seed: int, output_directory: Path) -> dict[str, str]:
    """Train each reward for equal steps and sequences per step. Return the command of the policy for each reward."""
    samples_directory = output_directory / "samples" / f"seed-{seed}"
    run_command(f"grpo --reward {RIGHT} {SAMPLING_FLAGS}", seed, samples_directory)
    pairs = shlex.quote(str(write_pairs(samples_directory / "samples.jsonl")))
    commands = {"true-reward": f"grpo --reward {RIGHT}"}
    for name, (training_command, reward) in LEARNED_REWARDS.items():
        run_directory = output_directory / name / f"seed-{seed}"
        run_command(f"{training_command}{pairs} {JUDGE_FLAGS}", seed, run_directory)
        model = shlex.quote(str(run_directory / "model"))
        commands[name] = f"grpo --reward-weights 0 1 --reward {RIGHT} {reward}{model}"  # `right` is only logged
    return commands


def print_table(runs: dict[str, dict[int, Metrics]]) -> None:
    """The differences in final accuracy from the first row have paired, Bonferroni-corrected 95% intervals."""
    from plainrl.experiments.comparisons import compute_difference

    def get_accuracies(name: str, step: int) -> dict[int, float]:
        return {seed: 100 * rows[step]["eval/reward/right"] for seed, rows in runs[name].items()}

    baseline = get_accuracies(next(iter(runs)), -1)
    print(f"Accuracy at the start: {fmean(get_accuracies(next(iter(runs)), 0).values()):.1f}%\n")
    print("| Reward | Step 20 | Step 60 | Range | Difference | Tokens per answer |\n|---|---|---|---|---|---|")
    for index, name in enumerate(runs):
        accuracies = get_accuracies(name, -1)
        difference = compute_difference(accuracies, baseline, len(runs) - 1).format_interval(1, 1) if index else ""
        length = fmean(rows[-1]["completion_length"] for rows in runs[name].values())
        early, final = get_accuracies(name, 20).values(), accuracies.values()
        cells = [name, f"{fmean(early):.1f}%", f"{fmean(final):.1f}%", f"{min(final):.0f} to {max(final):.0f}"]
        print("|", " | ".join([*cells, difference, f"{length:.1f}"]), "|")


def main(study: Literal["verifier", "spans"], output_directory: Path, /, seeds: int = 5) -> None:
    """Run a study, and print its table.

    Args:
        study: which rewards to compare
        output_directory: where the runs are saved
        seeds: the number of seeds, which start at 1
    """
    runs: dict[str, dict[int, Metrics]] = {}
    for seed in range(1, max(seeds, 1) + 1):
        commands = train_learned_rewards(seed, output_directory) if study == "verifier" else SPAN_COMMANDS
        for name, command in commands.items():
            run_directory = output_directory / "policies" / name / f"seed-{seed}"
            runs.setdefault(name, {})[seed] = run_command(f"{command} {POLICY_FLAGS}", seed, run_directory)
    print_table(runs)


if __name__ == "__main__":
    tyro.cli(main)
