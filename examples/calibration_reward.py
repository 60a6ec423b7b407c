"""RLCR (Beyond Binary Rewards, arXiv 2507.16806): reward a correct answer and a calibrated confidence.

    reward = c - (q - c)^2,  with c = 1 for a correct answer, else 0, and q the stated confidence

The optimal q is the true probability of being correct, and a wrong answer never outscores a correct one. A completion
in the wrong format gets -1, the minimum of the formula. The authors' code uses (reward + 2) / 2 instead, and 0
for the wrong format; it trains with no KL term and without dividing advantages by their standard deviation.

--reward examples/calibration_reward.py:calibration --system-prompt \\
    "End with <answer>your answer</answer> <confidence>a number from 0 to 1</confidence>."
"""

import re

from plainrl.rewards import math_reward
from plainrl.rewards.thinking import strip_reasoning

SUFFIX_PATTERN = re.compile(
    r"(?>(<answer>.+</answer>))"  # the group is atomic, so a text full of tags is still scanned only once
    r"(?:(?!<confidence>).)*<confidence>\s*(\d+(?:\.\d+)?|\.\d+)\s*</confidence>\s*",
    re.DOTALL,
)


def calibration(solution_str: str, extracted_answer: str, opens_thinking: bool = False) -> float:
    """In verl's convention: one completion per call."""
    reply = strip_reasoning(solution_str, opens_thinking) or ""
    suffix = SUFFIX_PATTERN.fullmatch(reply, max(0, reply.rfind("<answer>")))
    if not suffix or float(suffix[2]) > 1:
        return -1.0
    correct = math_reward.score(suffix[1], str(extracted_answer))
    confidence = float(suffix[2])
    return correct - (confidence - correct) ** 2
