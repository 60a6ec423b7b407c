"""Reward shaping for a model that is rarely correct: an equation such as 7 - 3 = 4 scores more the earlier it occurs.

--reward math examples/equation_reward.py:equation --reward-weights 1 0.5
"""

import re

EQUATION = re.compile(r"\d ?[-+*/x] ?\d{1,9} ?= ?\d")


def equation(solution_str: str) -> float:
    match = EQUATION.search(solution_str)
    return max(0.1, 1 - match.start() / 200) if match else 0.0
