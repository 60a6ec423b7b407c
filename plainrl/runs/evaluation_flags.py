"""Validate the evaluation's flags, and compute the score that selects best/."""

import math
import re
from collections.abc import Mapping
from typing import Any

from plainrl.errors import InputError

SAMPLED_METRIC = re.compile(r"(?:^|/)(mean|pass|maj)@(\d+)$")
METRIC_NAME = re.compile(r"(dataset/.+/)?(reward|(mean|pass|maj)@\d+)|reward/.+|dataset/.+")


def list_k_values(sample_count: int) -> list[int]:
    """The values of k for which pass@k is reported: the powers of 2 below `sample_count`, and `sample_count`."""
    return [2**power for power in range((sample_count - 1).bit_length())] + [sample_count] if sample_count else []


def get_selection_metric(flags: Mapping[str, Any]) -> str:
    return (flags.get("best_metric") or "reward").removeprefix("eval/")


def validate_evaluation_flags(flags: Mapping[str, Any]) -> None:
    """Raise `InputError` for flags that would evaluate nothing, or name a metric that is never computed."""
    sample_count = flags.get("eval_samples", 0)
    if not flags.get("eval_greedy", True) and not sample_count:
        raise InputError("--no-eval-greedy leaves nothing to evaluate. Set --eval-samples to at least 1.")
    if flags.get("eval_prompt_template") and not (flags["dataset"] or flags["eval_dataset"]):
        raise InputError("--eval-prompt-template builds prompts from a dataset's columns. Add --eval-dataset.")
    if not flags.get("best_metric"):
        return
    metric = get_selection_metric(flags)
    if not flags["eval_every"]:
        raise InputError("--best-metric needs evaluations, but --eval-every is 0. Remove one of them.")
    if not METRIC_NAME.fullmatch(metric):
        raise InputError(
            f"--best-metric is {metric!r}; use reward, reward/NAME, dataset/NAME, mean@N, pass@K or maj@N."
        )
    if match := SAMPLED_METRIC.search(metric):
        k = int(match[2])
        if k not in (list_k_values(sample_count) if match[1] == "pass" else [sample_count]) or k == 0:
            hint = f"Set --eval-samples {k or 1}, or choose another metric."
            raise InputError(f"--best-metric {metric} is not computed with --eval-samples {sample_count}. {hint}")


def get_selection_flags(flags: Mapping[str, Any]) -> set[str]:
    """The flags that a resume may otherwise change, but on which the score of best/ depends."""
    is_sampled = SAMPLED_METRIC.search(get_selection_metric(flags)) or not flags.get("eval_greedy", True)
    return {"eval_samples"} if is_sampled else set()


def get_selection_score(metrics: Mapping[str, float], flags: Mapping[str, Any]) -> float:
    """The value of --best-metric, where higher is better. A supervised script without a reward uses its loss."""
    metric = get_selection_metric(flags)
    if f"eval/{metric}" in metrics:
        return metrics[f"eval/{metric}"]
    if not flags.get("best_metric"):
        return -metrics["eval/loss"]
    if "eval/reward_failures" in metrics:  # too few samples remain for the metric, so this evaluation is not selected
        return -math.inf
    names = [name.removeprefix("eval/") for name in metrics if METRIC_NAME.fullmatch(name.removeprefix("eval/"))]
    raise InputError(f"--best-metric is {metric}, but the evaluation has only {', '.join(names)}. Choose one of those.")
