"""Time partial rollouts and grpo.py, on completions whose lengths have a long tail.

python -m benchmarks.measure.long_tail
"""

import sys
from statistics import fmean, median
from typing import Any

from benchmarks.measure.speed import format_table, run_in_fresh_process
from benchmarks.measure.workloads import HASH_REWARD, NO_OUTPUT_FLAGS, train_without_saving


def measure_script(name: str, arguments: dict[str, Any]) -> list[dict[str, Any]]:
    """Train once. Return each step's metrics, with the lengths of the completions that it trained on."""
    steps, samples = train_without_saving(name, arguments | {"log_samples": -1})
    for step in steps:
        step["lengths"] = [len(row["completion_ids"]) for row in samples if row["step"] == step["step"]]
        step.setdefault("decoding_passes", max(step["lengths"]))
    return steps


def sum_metric(steps: list[dict[str, Any]], metric: str) -> float:
    return sum(step[metric] for step in steps)


def compute_tokens_per_second(steps: list[dict[str, Any]]) -> float:
    return sum_metric(steps, "generated_tokens") / sum_metric(steps, "time/step")


def format_row(name: str, steps: list[dict[str, Any]], baseline: list[dict[str, Any]]) -> dict[str, str]:
    lengths = [length for step in steps for length in step["lengths"]]
    return {
        "Trainer": name,
        "Lengths: median, mean, maximum": f"{median(lengths):.0f}, {fmean(lengths):.0f}, {max(lengths)}",
        "Truncated": f"{sum_metric(steps, 'truncated_fraction') / len(steps):.0%}",
        "Decode steps per trained token": f"{sum_metric(steps, 'decoding_passes') / sum(lengths):.2f}",
        "Generate, s": f"{sum_metric(steps, 'time/generate'):.1f}",
        "Update, s": f"{sum_metric(steps, 'time/update'):.1f}",
        "Trained tokens per second": f"{compute_tokens_per_second(steps):.1f}",
        "x speed": f"{compute_tokens_per_second(steps) / compute_tokens_per_second(baseline):.2f}",
    }


def main(
    steps: int = 8,
    prompts_per_step: int = 2,
    group_size: int = 2,
    oversample: float = 3.0,
    max_new_tokens: int = 512,
    seed: int = 1,
    model: str | None = None,
) -> None:
    """Print a row for each script, with sums over its steps. The update skips no completion.

    Args:
        steps: the number of timed steps. Partial rollouts first run untimed steps until the pool is in steady state.
        prompts_per_step: the number of groups that a step trains on
        group_size: the number of completions in a group
        oversample: the number of groups in progress, as a multiple of --prompts-per-step
        max_new_tokens: the maximum completion length, which should truncate few completions
        seed: the seed for the prompts and the samples
        model: overrides the scripts' default model
    """
    sizes = dict(prompts_per_step=prompts_per_step, group_size=group_size, max_new_tokens=max_new_tokens)
    # The reward is noise, so learning_rate=0 keeps the length distribution fixed. It does not affect the update time.
    common_arguments = (
        NO_OUTPUT_FLAGS
        | sizes
        | dict(reward=HASH_REWARD, learning_rate=0, seed=seed)
        | ({"model": model} if model else {})
    )
    # The first steps fill the pool and consume its shortest groups. After them, the pool is in steady state.
    warmup_steps = round(oversample) - 1
    partial_arguments = common_arguments | dict(steps=warmup_steps + steps, oversample=oversample)
    try:
        baseline = run_in_fresh_process(measure_script, "grpo", common_arguments | dict(steps=steps))
        partial = run_in_fresh_process(measure_script, "variants.partial_rollouts", partial_arguments)[warmup_steps:]
    except ChildProcessError as error:
        sys.exit(f"error: {error}")
    print(
        format_table(
            [
                format_row("grpo.py", baseline, baseline),
                format_row(f"partial rollouts, {oversample:g} x", partial, baseline),
            ]
        )
    )


if __name__ == "__main__":
    import tyro

    tyro.cli(main)
