"""Clip and Delta (arXiv 2410.15115): bound a process reward, so that repeating a correct step earns nothing.

A step's score s becomes u = min(s - eta, 0), and its reward is u less the next step's u, which is 0 past the end.
The reward-to-go of a step is then its own u. `raw` is the control, whose rewards are the scores themselves.

    plainrl lab span_rewards --span-credit return --model examples/lab/second \\
        --reward examples/lab/working_rewards.py:right examples/spans/clip_delta.py:clip_delta

We found no code by the authors, and follow others' summaries. Our choices: eta is the mean score of the group's
steps, GRPO replaces PPO, and a program replaces the process reward model. For your task, replace `score_steps`.
"""

from collections import defaultdict
from itertools import pairwise
from statistics import fmean
from typing import Any

from lab_steps import check_steps


def score_steps(prompt: str, completion: str) -> dict[int, float]:
    """Each step's score, by the character offset of its end."""
    return {step.end: 0.9 if step.is_correct else 0.1 for step in check_steps(prompt, completion)}


def compute_step_rewards(scores: list[float], eta: float) -> list[float]:
    clipped = [min(score - eta, 0) for score in scores]
    return [current - following for current, following in pairwise([*clipped, 0])]


def build_result(step_ends: list[int], rewards: list[float]) -> dict[str, Any]:
    spans = [(end - 1, end, reward) for end, reward in zip(step_ends, rewards)]
    return {"score": 0, "spans": spans, "step_count": len(spans)}


def raw(prompt: str, solution_str: str) -> dict[str, Any]:
    scores = score_steps(prompt, solution_str)
    return build_result(list(scores), list(scores.values()))


def clip_delta(prompts: list[str], completions: list[str], groups: list[int]) -> list[dict[str, Any]]:
    step_scores = list(map(score_steps, prompts, completions, strict=True))
    group_scores: dict[int, list[float]] = defaultdict(list)
    for group, scores in zip(groups, step_scores):
        group_scores[group] += scores.values()
    return [
        build_result(list(scores), compute_step_rewards(list(scores.values()), fmean(group_scores[group] or [0])))
        for group, scores in zip(groups, step_scores)
    ]
