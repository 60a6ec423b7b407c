"""The task: evaluate three operations from left to right, modulo 23, and write every step.

prompt      7 *5 +3 *2 ?
completion  7 *5 = 12 +3 = 15 *2 = 7
"""

import itertools
import random
import re
from dataclasses import dataclass

MODULUS = 23
OPERATIONS = [f"+{n}" for n in range(1, 7)] + [f"*{n}" for n in range(2, 8)]
EVAL_PROBLEMS = 400


@dataclass
class Problem:
    prompt: str
    solution: str


def create_problem(value: int, operations: tuple[str, ...]) -> Problem:
    prompt = f"{value} {' '.join(operations)} ?"
    solution = str(value)
    for operation in operations:
        operand = int(operation[1:])
        value = (value + operand if operation[0] == "+" else value * operand) % MODULUS
        solution += f" {operation} = {value}"
    return Problem(prompt, solution)


def split_problems() -> tuple[list[Problem], list[Problem]]:
    """Return the training problems and the held-out problems. The split is the same for every seed."""
    chains = itertools.product(range(MODULUS), itertools.permutations(OPERATIONS, 3))
    problems = [create_problem(value, operations) for value, operations in chains]
    random.Random(0).shuffle(problems)
    return problems[EVAL_PROBLEMS:], problems[:EVAL_PROBLEMS]


def is_correct(problem: Problem, text: str) -> bool:
    """Whether `text` has every step, with the correct result. A result may be repeated, as in `*5 = 12 = 12`."""
    return re.sub(r"( = \d+)\1+\b", r"\1", text) == problem.solution
