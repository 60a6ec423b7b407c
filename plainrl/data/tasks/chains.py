"""The lab's task: a chain of operations, evaluated from left to right, modulo 23.

The prompt `7 *5 +3 *2` has the worked answer `7 *5 = 12 +3 = 15 *2 = 7`. Only its last number is checked.
"""

import random
from collections.abc import Container
from functools import cache, partial

from plainrl.data.rows import Row
from plainrl.data.tasks import Task

Problem = tuple[int, tuple[str, ...]]  # the first number, and the operations

MODULUS = 23  # a prime, so that a multiplication never cancels an earlier error
OPERATIONS = [f"+{n}" for n in range(1, 7)] + [f"*{n}" for n in range(2, 8)]
LENGTHS = range(2, 11)  # operations in a problem
LENGTH_DECAY = 0.72  # the probability of each length relative to the previous length
LEVELS = {"": LENGTHS, "-easy": range(2, 4), "-medium": range(4, 7), "-hard": range(7, 11)}
SPLIT_SIZES = {"chains-test": 500, "chains": 4000}


def apply_operation(operation: str, value: int) -> int:
    number = int(operation[1:])
    return (value + number if operation[0] == "+" else value * number) % MODULUS


def sample_problem(rng: random.Random, excluded: Container[Problem]) -> Problem:
    """Sample distinct operations, so the last one that a model generated identifies its position in the prompt."""
    [length] = rng.choices(LENGTHS, [LENGTH_DECAY**n for n in LENGTHS])
    while True:
        problem = rng.randrange(MODULUS), tuple(rng.sample(OPERATIONS, length))
        if problem not in excluded:
            return problem


@cache
def generate_problems(split: str) -> frozenset[Problem]:
    """Generate a split. The lab's models never trained on `chains-test`: retrain them if that split changes."""
    rng = random.Random(split)
    excluded = frozenset() if split == "chains-test" else generate_problems("chains-test")
    sampled: set[Problem] = set()
    while len(sampled) < SPLIT_SIZES[split]:
        sampled.add(sample_problem(rng, excluded))
    return frozenset(sampled)


def to_row(problem: Problem) -> Row:
    value, operations = problem
    prompt = " ".join([str(value), *operations])
    demonstration = str(value)
    for operation in operations:
        value = apply_operation(operation, value)
        demonstration += f" {operation} = {value}"
    return {"prompt": prompt, "answer": str(value), "demonstration": demonstration}


def load_rows(split: str, lengths: range) -> list[Row]:
    return [to_row(problem) for problem in sorted(generate_problems(split)) if len(problem[1]) in lengths]


def verify_completion(completion: str, row: Row) -> float:
    return float(completion.split()[-1:] == [row["answer"]])


# Each split is a task, and so is each difficulty level of a split.
TASKS = {
    split + level: Task(partial(load_rows, split, lengths), verify_completion, max_new_tokens=36)
    for split in SPLIT_SIZES
    for level, lengths in LEVELS.items()
}
