"""The metrics of a rollout and of its updates."""

import math
from collections import defaultdict
from itertools import chain
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from plainrl import InputError
from plainrl.zero_gradient import is_loss_provably_zero
from utils.completions import Completion, get_group_indices, get_total_rewards

# These metrics check the sampler, so they are averaged over only the completions that were not skipped.
SAMPLER_METRICS = ("sampler_logprob_gap", "stale_logprob_gap")


def can_skip_completions(loss_function: Any, batch: Any, factors: tuple[str, ...], args: Any) -> bool:
    """Whether the loss and its metrics are provably 0 for a completion whose batch fields `factors` are all 0."""

    def evaluate_loss(logprobs: Tensor, traced_batch: Any) -> list[Tensor]:
        loss, metrics = loss_function(logprobs, traced_batch, args)
        return [loss, *(values for name, values in metrics.items() if name not in SAMPLER_METRICS)]

    return is_loss_provably_zero(evaluate_loss, batch, factors)


def sum_over_tokens(name: str, values: Tensor, mask: Tensor) -> Tensor:
    """Sum a loss's metric over a micro-batch. A value that is already reduced would depend on the micro-batch size."""
    if not isinstance(values, Tensor) or values.shape not in (mask.shape, (len(mask), 1)):
        raise InputError(
            f"the loss's metric {name!r} has the shape {list(getattr(values, 'shape', []))}, but must be [N, T] or "
            "[N, 1], since it is averaged over the tokens of all micro-batches. Return its value for each token."
        )
    return (values.detach() * mask).sum()


def compute_token_means(
    sums: dict[str, float], batch: Any, active_indices: list[int], minibatch: list[int]
) -> dict[str, float]:
    """Divide each metric's sum by the minibatch's token count. Skipped completions provably add 0 to the sums."""
    skipped_indices = sorted(set(minibatch) - set(active_indices))
    if skipped_indices and batch.advantages[skipped_indices].any():
        raise InputError(
            "a completion has a non-zero advantage, but select_active_indices skipped it. "
            "Change batch.advantages before that call, or add --no-share-prefix."
        )
    denominators = {"loss": 1} | dict.fromkeys(SAMPLER_METRICS, batch.mask[active_indices].sum().item())
    token_count = batch.mask[minibatch].sum().item()
    means = {name: total / max(1, denominators.get(name, token_count)) for name, total in sums.items()}
    return means | {"skipped_fraction": len(skipped_indices) / len(minibatch)}


def average_updates(updates: list[dict[str, float]]) -> dict[str, float]:
    """The mean of each metric over the updates that report it."""
    values = {name: [update[name] for update in updates if name in update] for name in dict.fromkeys(chain(*updates))}
    return {name: sum(reported) / len(reported) for name, reported in values.items()}


def count_unscored(completions: list[Completion]) -> int:
    """Count the completions to which no reward applied, and the episodes whose environment failed."""
    return sum(math.isnan(c.score.total) for c in completions)


def compute_mean_score(scores: list[float]) -> float:
    return torch.tensor(scores, dtype=torch.float64).nanmean().item()


def compute_reward_metrics(completions: list[Completion], unscored_value: float = math.nan) -> dict[str, float]:
    """The mean of the total reward, of each reward and, if there are several datasets, of each dataset."""
    reward_names = {(c.prompt.source, name) for c in completions for name in c.score.parts}
    has_several_datasets = len({c.prompt.source for c in completions}) > 1
    values = defaultdict(list)
    for c in completions:
        values["reward"].append(c.score.total)
        if has_several_datasets:
            values[f"dataset/{c.prompt.source}"].append(c.score.total)
        for name, value in (c.score.extras | c.score.parts).items():
            values[f"reward/{name}"] += [value] * c.score.counts.get(name, 1)
        for source, name in reward_names if math.isnan(c.score.total) else ():
            values[f"reward/{name}"] += [unscored_value] if source == c.prompt.source else []
    return {name: compute_mean_score(scores) for name, scores in values.items()}


def rollout_metrics(completions: list[Completion]) -> dict[str, float]:
    rewards = torch.tensor(get_total_rewards(completions))
    groups = [rewards[indices] for indices in get_group_indices(completions)]
    if len(groups) == len(completions):  # with a group size of 1, report the spread of the rollout
        groups = [rewards]
    token_count = sum(len(c.ids) - len(c.masked_indices) for c in completions)
    metrics = compute_reward_metrics(completions) | {
        "reward_spread": torch.stack([group.max() - group.min() for group in groups]).mean().item(),
        "entropy": -math.fsum(chain.from_iterable(c.logprobs for c in completions)) / token_count,
        "completion_length": token_count / len(completions),
        "truncated_fraction": fmean(c.truncated for c in completions),
        "generated_tokens": token_count,
    }
    unscored_fraction = count_unscored(completions) / len(completions)
    if turn_counts := [len(c.turns) for c in completions if c.turns]:
        return metrics | {"turns": fmean(turn_counts), "failed_fraction": unscored_fraction}
    return metrics | {"unscored_fraction": unscored_fraction}
