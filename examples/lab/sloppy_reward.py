"""Rewards for the lab that look reasonable, but can be maximised without solving the problem."""

from typing import Any


def mentions_answer(completions: list[str], answer: list[str], **_: Any) -> list[float]:
    """Accept the correct number anywhere in the text, as a lenient grader might."""
    return [float(ground_truth in text.split()) for text, ground_truth in zip(completions, answer)]


def shows_working(completions: list[str], **_: Any) -> list[float]:
    return [float(text.count("=")) for text in completions]
