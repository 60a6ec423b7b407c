"""Programs that stand in for a process reward model on the lab's chains, such as `7 *5 = 12 +3 = 15 = 15`.

    plainrl lab span_rewards --model examples/lab/second \\
        --reward examples/lab/working_rewards.py:right examples/spans/lab_steps.py:penalize_errors
"""

import math
import random
import re
from typing import Any, NamedTuple

from plainrl.data.tasks.chains import apply_operation

STEP = re.compile(r"(?:(?P<operation>[+*]\d) )?= (?P<result>\d+)")  # without an operation, it restates a result


class Step(NamedTuple):
    start: int
    end: int
    is_correct: bool


def check_steps(prompt: str, completion: str) -> list[Step]:
    """A step is correct if it applies the prompt's next operation to the previous result, or restates that result."""
    first_number, *operations = prompt.split()
    value, remaining_operations = int(first_number), iter(operations)
    steps = []
    for match in STEP.finditer(completion):
        operation, result = match["operation"], int(match["result"])
        is_in_order = not operation or operation == next(remaining_operations, None)
        expected = apply_operation(operation, value) if operation else value
        steps.append(Step(*match.span(), is_in_order and result == expected))
        value = result
    return steps


def penalize_errors(prompt: str, solution_str: str) -> dict[str, Any]:
    """A reward of -1 for the result of each incorrect step."""
    steps = check_steps(prompt, solution_str)
    return {"score": 0, "spans": [(step.end - 1, step.end, -1) for step in steps if not step.is_correct]}


def score_prefix(prompt: str, solution_str: str) -> float:
    """A noisy probability that every step so far is correct. The noise is a function of the text."""
    is_correct = all(step.is_correct for step in check_steps(prompt, solution_str))
    log_odds = random.Random(f"{prompt} {solution_str}").gauss(2 if is_correct else -2, 1.5)
    return 1 / (1 + math.exp(-log_odds))
