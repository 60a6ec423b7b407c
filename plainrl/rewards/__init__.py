"""Reward functions: built-in rewards, user-defined rewards and reward models."""

from typing import TYPE_CHECKING

from plainrl.lazy import create_lazy_getattr

if TYPE_CHECKING:
    from plainrl.rewards.registry import has_label, load_rewards
    from plainrl.rewards.reward import FAILED, Reward
    from plainrl.rewards.spans import sum_spans_by_token
    from plainrl.rewards.verifier import GenerativeVerifier

__all__ = ["FAILED", "GenerativeVerifier", "Reward", "has_label", "load_rewards", "sum_spans_by_token"]

if not TYPE_CHECKING:
    __getattr__ = create_lazy_getattr(__name__)
