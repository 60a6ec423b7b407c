"""Warnings and errors about a run, from its metrics."""

import math
from functools import cache

import torch

from plainrl.errors import InputError, log_message
from plainrl.runs.logs import Record

MAX_CONSTANT_REWARD_STEPS = 3
MAX_NON_FINITE_UPDATES = 10


class Alerts:
    """Check each step's metrics for non-finite updates, constant rewards, truncation and stale sampler weights."""

    def __init__(self, previous_rows: list[Record], is_toy_task: bool, dtype: torch.dtype, checks_gap: bool) -> None:
        self.grad_norms = [norm for row in previous_rows for norm in get_gradient_norms(row)]
        self.is_toy_task = is_toy_task
        self.max_logprob_gap = (0.01 if dtype == torch.float32 else 0.3) if checks_gap else math.inf
        self.dtype = dtype
        self.constant_reward_steps = 0  # consecutive steps in which every advantage was 0
        self.log_once = cache(log_message)

    def check(self, metrics: Record, is_last_step: bool) -> None:
        self.grad_norms += get_gradient_norms(metrics)
        is_stuck = self.grad_norms[-MAX_NON_FINITE_UPDATES:] == [None] * MAX_NON_FINITE_UPDATES
        if is_stuck or (is_last_step and None in self.grad_norms and not any(self.grad_norms)):
            reason = "the updates were not finite, so the model learnt nothing from them"
            raise InputError(f"{reason}. Look for huge rewards in samples.jsonl, or lower --learning-rate.")
        is_reward_constant = metrics.get("reward_spread") == 0 and metrics.get("zero_advantage_fraction") == 1
        self.constant_reward_steps = self.constant_reward_steps + 1 if is_reward_constant else 0
        if self.constant_reward_steps >= MAX_CONSTANT_REWARD_STEPS:
            self.log_once(
                f"WARNING: the reward has not varied for {MAX_CONSTANT_REWARD_STEPS} steps, "
                "so it teaches nothing. Check it on samples.jsonl; "
                "raise --max-new-tokens or --group-size; or change the difficulty."
            )
        if metrics.get("truncated_fraction", 0) > 0.9 and not self.is_toy_task:
            flags = "--max-new-tokens" + (", --max-turns or --max-episode-tokens" if "turns" in metrics else "")
            self.log_once(f"WARNING: over 90% of completions are truncated. Raise {flags}.")
        if (gap := metrics.get("sampler_logprob_gap", 0)) > self.max_logprob_gap:
            raise InputError(
                f"sampler_logprob_gap is {gap:.3f}, above the limit of {self.max_logprob_gap} for {self.dtype}. "
                "The sampler's weights may be stale. Use --sampler torch. If your script samples from another "
                "distribution on purpose, log its gap as stale_logprob_gap."
            )


def get_gradient_norms(metrics: Record) -> list[float | None]:
    """The gradient norm of each kind of update in a step. A non-finite norm is None, as in the log."""
    norms = [norm for name, norm in metrics.items() if name in ("grad_norm", "expert_grad_norm")]
    return [norm if norm is not None and math.isfinite(norm) else None for norm in norms]
