"""Three domains for the lab: chains of only additions, of only multiplications, and of both.

The argument is the split, as in `--dataset examples/stages/domains.py:generate_sums:train`.
"""

import random
from itertools import permutations

from plainrl.data.rows import Row
from plainrl.data.tasks import chains

TEST_SIZE = 200
TRAIN_SIZE = 2000


def generate_domain(operators: set[str], split: str) -> list[Row]:
    """Chains of 2 or 3 operations that use exactly these operators. The splits share no problem."""
    sequences = [sequence for length in (2, 3) for sequence in permutations(chains.OPERATIONS, length)]
    sequences = [sequence for sequence in sequences if {operation[0] for operation in sequence} == operators]
    problems = [(value, sequence) for value in range(chains.MODULUS) for sequence in sequences]
    problems = random.Random(0).sample(problems, TEST_SIZE + TRAIN_SIZE)
    return list(map(chains.to_row, {"test": problems[:TEST_SIZE], "train": problems[TEST_SIZE:]}[split]))


def generate_sums(split: str) -> list[Row]:
    return generate_domain({"+"}, split)


def generate_products(split: str) -> list[Row]:
    return generate_domain({"*"}, split)


def generate_mixed(split: str) -> list[Row]:
    return generate_domain({"+", "*"}, split)
