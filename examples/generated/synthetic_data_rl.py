"""Synthetic Data RL (arXiv 2505.17063): generate problems, adapt their difficulty, and keep the hardest solvable ones.

As in the authors' code, a problem that the model solves greedily gets a harder version, and any other an easier one.
There a teacher model writes 500 problems from a task description and retrieved passages. Our choices for the lab: a
program writes 100, and a version adds or removes one operation.

    plainrl stages examples/generated/synthetic_data_rl.toml
"""

import random

from chain_problems import parse_problem, sample_new_operation, sample_problem

from plainrl.data.rows import Row
from plainrl.data.tasks import chains
from plainrl.stages import ProblemResult, load_pass_rates

PROBLEM_COUNT = 100


def generate_problems() -> list[Row]:
    return [chains.to_row(sample_problem(random.choice([3, 4]))) for _ in range(PROBLEM_COUNT)]


def adapt_difficulty(run_directory: str) -> list[Row]:
    rows = []
    for result in load_pass_rates(run_directory):
        value, operations = parse_problem(result.row)
        adapted = (*operations, sample_new_operation(operations)) if result.is_solved_greedily else operations[:-1]
        rows += [result.row, chains.to_row((value, adapted))]
    return rows


def select_lowest_pass_rates(results: list[ProblemResult], count: int) -> list[ProblemResult]:
    candidates = [result for result in results if 0 < result.pass_rate < 1]
    return sorted(candidates, key=lambda result: result.pass_rate)[:count]


def select_problems(run_directory: str) -> list[Row]:
    return [result.row for result in select_lowest_pass_rates(load_pass_rates(run_directory), PROBLEM_COUNT)]
