"""The `calculator` environment."""

import operator
import random
import re
from typing import Any

from plainrl.environments.built_in import Step

OPERATIONS = {"+": operator.add, "-": operator.sub, "*": operator.mul, "x": operator.mul, "/": operator.truediv}
CALCULATION = re.compile(r"(\d{1,15}) *([-+*x/]) *(\d{1,15})")


class Calculator:
    """Multiplications that are too hard for a small model, with a calculator that evaluates its messages."""

    def reset(self, seed: int) -> tuple[str, dict[str, Any]]:
        rng = random.Random(seed)
        a, b = rng.randint(101, 999), rng.randint(11, 99)
        self.answer = str(a * b)
        return f"Write a calculation, and I will work it out for you. Then give the answer. What is {a} * {b}?", {}

    def step(self, action: str) -> Step:
        """Reward 1 if the last number is correct. Any other action must contain a calculation, or the episode ends."""
        text = re.sub(r"(?<=\d),(?=\d{3})", "", action).replace("\N{MULTIPLICATION SIGN}", "*")
        is_correct = re.findall(r"\d+", text)[-1:] == [self.answer]
        calculation = CALCULATION.search(text)
        if is_correct or not calculation:
            return "", float(is_correct), True, False, {}
        a, symbol, b = int(calculation[1]), calculation[2], int(calculation[3])
        result = "undefined" if (symbol, b) == ("/", 0) else OPERATIONS[symbol](a, b)
        return f"The result is {result}. What is your answer?", 0.0, False, False, {}
