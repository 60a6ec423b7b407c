"""Rewards that check every step of a chain's solution, so that guessing fails. A result may be repeated.

python -m plainrl lab grpo --model examples/lab/second --reward examples/lab/working_rewards.py:right
"""

import random
import re
from typing import Any

FALSE_POSITIVES = 0.1  # the fraction of wrong answers that `noisy` passes
FALSE_NEGATIVES = 0.3  # the fraction of correct answers that it fails


def remove_repeated_results(solution: str) -> list[str]:
    """A solution's words, with each result stated once: `*5 = 12 = 12` becomes `*5 = 12`."""
    return re.sub(r"( = \d+)\1+\b", r"\1", solution).split()


def right(completions: list[str], demonstration: list[str], **_: Any) -> list[float]:
    """1 if every step is present, and every result is correct."""
    return [
        float(remove_repeated_results(text) == solution.split()) for text, solution in zip(completions, demonstration)
    ]


def noisy(completions: list[str], demonstration: list[str], **_: Any) -> list[float]:
    """`right`, from a verifier with known error rates."""
    probabilities = [1 - FALSE_NEGATIVES if score else FALSE_POSITIVES for score in right(completions, demonstration)]
    return [float(random.random() < probability) for probability in probabilities]


def brief(completions: list[str], **_: Any) -> list[float]:
    """A small reward, of 0.1, if no result is stated twice. The solution need not be correct."""
    return [0.1 * (remove_repeated_results(text) == text.split()) for text in completions]


def right_steps(completions: list[str], demonstration: list[str], **_: Any) -> list[float]:
    """The fraction of the steps that come before the first wrong one. A step is three words, such as `*5 = 12`."""
    fractions = []
    for text, solution in zip(completions, demonstration):
        words = remove_repeated_results(text)
        expected_words = solution.split()
        ends = range(4, len(expected_words) + 1, 3)  # the first word is the starting number
        fractions.append(sum(words[:end] == expected_words[:end] for end in ends) / len(ends))
    return fractions
