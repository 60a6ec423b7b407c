"""The default task: word problems with one operation."""

import random
import re

from plainrl.data.rows import Row
from plainrl.data.tasks import Task

NAMES = ("Ada", "Ben", "Chloe", "Dev", "Elena", "Femi", "Grace", "Hugo", "Iris", "Jon", "Kira", "Leo")
OBJECTS = ("apples", "books", "coins", "marbles", "pencils", "shells", "stamps", "stickers")
QUESTION_TEMPLATES = {
    "+": "{name} has {a} {things} and gets {b} more. How many {things} does {name} have in total?",
    "-": "{name} had {a} {things} and lost {b} of them. How many {things} does {name} have left?",
    "x": "{name} has {b} boxes with {a} {things} in each. How many {things} is that?",
}


def load_rows() -> list[Row]:
    """Generate each calculation once, with a >= b, so a held-out problem is not a paraphrase of a training one."""
    rng = random.Random(0)
    pairs = [(a, b) for a in range(2, 30) for b in range(2, a + 1)]
    problems = [("+", a, b, a + b) for a, b in pairs] + [("-", a, b, a - b) for a, b in pairs if a > b]
    problems += [("x", a, b, a * b) for a, b in pairs if a <= 12]
    rng.shuffle(problems)
    rows = []
    for operator, a, b, answer in problems:
        question = QUESTION_TEMPLATES[operator].format(name=rng.choice(NAMES), things=rng.choice(OBJECTS), a=a, b=b)
        rows.append({"prompt": question, "answer": str(answer), "solution": f"{a} {operator} {b} = {answer}"})
    return rows


def verify_completion(completion: str, row: Row) -> float:
    numbers = re.findall(r"(?:(?<!\d)-)?\d+(?:[.,]\d+)*", completion)
    return float(bool(numbers) and numbers[-1] == row["answer"])


TASKS = {"arithmetic": Task(load_rows, verify_completion, max_new_tokens=20)}
