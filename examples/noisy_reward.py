"""A verifier with known error rates, for the corrections in variants/nsr.py. Add `task` to log the true score.

python -m variants.nsr --reward examples/noisy_reward.py:noisy task --positive-weight 0.3 --negative-weight 0.7
"""

import random

from plainrl.rewards import math_reward

FALSE_POSITIVES = 0.1  # the fraction of wrong answers that pass
FALSE_NEGATIVES = 0.3  # the fraction of correct answers that fail


def noisy(solution_str: str, extracted_answer: str, opens_thinking: bool = False) -> float:
    is_correct = math_reward.score(solution_str, str(extracted_answer), thinking=opens_thinking)
    return float(random.random() < (1 - FALSE_NEGATIVES if is_correct else FALSE_POSITIVES))
