"""What the generators of this directory share. In the lab, a program writes the problems that a teacher model would."""

import random

from plainrl.data.rows import Row
from plainrl.data.tasks import chains
from plainrl.stages import load_pass_rates

PROBLEM_COUNT = 400
FAILURE_THRESHOLD = 0.5  # a problem with a lower pass rate is a failure


def parse_problem(row: Row) -> chains.Problem:
    value, *operations = row["prompt"].split()
    return int(value), tuple(operations)


def sample_new_operation(operations: tuple[str, ...]) -> str:
    """The operations of a chain must be distinct."""
    return random.choice([operation for operation in chains.OPERATIONS if operation not in operations])


def sample_problem(length: int) -> chains.Problem:
    return random.randrange(chains.MODULUS), tuple(random.sample(chains.OPERATIONS, length))


def generate_random_problems(run_directory: str) -> list[Row]:
    """The control: random problems. They are as long as the run's failures, so that they cost as many tokens."""
    failures = [result for result in load_pass_rates(run_directory) if result.pass_rate < FAILURE_THRESHOLD]
    lengths = [len(parse_problem(result.row)[1]) for result in failures]
    return [chains.to_row(sample_problem(length)) for length in random.choices(lengths, k=PROBLEM_COUNT)]
