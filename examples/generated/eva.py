"""eva (arXiv 2411.00062): in each round, generate variations of the prompts on which the model has the most to gain.

This is based on the abstract. Our choices: a prompt's weight is its last group's best reward less its worst, a
variation redraws one operation of a chain, and GRPO replaces the paper's preference optimisation.

    plainrl stages examples/generated/eva.toml
"""

import random

from chain_problems import PROBLEM_COUNT, parse_problem, sample_new_operation

from plainrl.data.rows import Row
from plainrl.data.tasks import chains
from plainrl.stages import load_pass_rates


def compute_probabilities(groups: list[list[float]]) -> list[float]:
    regrets = [max(rewards) - min(rewards) for rewards in groups]
    if not (total := sum(regrets)):
        raise ValueError("no group has unequal rewards")
    return [regret / total for regret in regrets]


def mutate_problem(problem: chains.Problem) -> chains.Problem:
    value, operations = problem
    index = random.randrange(len(operations))
    return value, (*operations[:index], sample_new_operation(operations), *operations[index + 1 :])


def evolve_problems(run_directory: str) -> list[Row]:
    results = load_pass_rates(run_directory)
    probabilities = compute_probabilities([result.group_rewards[-1] for result in results])
    selected = random.choices(results, probabilities, k=PROBLEM_COUNT)
    return [chains.to_row(mutate_problem(parse_problem(result.row))) for result in selected]
