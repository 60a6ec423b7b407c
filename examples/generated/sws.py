"""SwS (arXiv 2506.08989): generate problems from the concepts of those that the model failed in a first run.

Each category gets a part of the budget in proportion to its failure rate, as in the authors' code. They extract
concepts and write problems with large models. Our choices for the lab: a category is a chain's set of operators, a
concept is one step of its solution, such as `7 *5`, and a failure is a pass rate under 0.5.

    plainrl stages examples/generated/sws.toml
"""

import random
from collections import defaultdict

from chain_problems import FAILURE_THRESHOLD, PROBLEM_COUNT, parse_problem, sample_new_operation

from plainrl.data.rows import Row
from plainrl.data.tasks import chains
from plainrl.stages import load_pass_rates

type Concept = tuple[int, str]  # a value, and the operation that is applied to it


def allocate_budget[Category](failure_rates: dict[Category, float], problem_count: int) -> dict[Category, int]:
    total = sum(failure_rates.values())
    return {category: round(problem_count * rate / total) for category, rate in failure_rates.items() if rate}


def extract_concepts(problem: chains.Problem) -> list[Concept]:
    value, operations = problem
    concepts = []
    for operation in operations:
        concepts.append((value, operation))
        value = chains.apply_operation(operation, value)
    return concepts


def combine_concepts(concepts: list[Concept], length: int) -> chains.Problem:
    """A chain whose steps are from `concepts`. Where none continues it, the operation is random."""
    start = value = random.choice(concepts)[0]
    operations: tuple[str, ...] = ()
    for _ in range(length):
        candidates = [operation for operand, operation in concepts if operand == value and operation not in operations]
        operations += (random.choice(candidates) if candidates else sample_new_operation(operations),)
        value = chains.apply_operation(operations[-1], value)
    return start, operations


def generate_problems(run_directory: str) -> list[Row]:
    failures: dict[str, list[chains.Problem]] = defaultdict(list)
    problem_counts: dict[str, int] = defaultdict(int)
    for result in load_pass_rates(run_directory):
        problem = parse_problem(result.row)
        category = "".join(sorted({operation[0] for operation in problem[1]}))
        problem_counts[category] += 1
        failures[category] += [problem] if result.pass_rate < FAILURE_THRESHOLD else []
    failure_rates = {category: len(failures[category]) / count for category, count in problem_counts.items()}
    rows = []
    for category, count in allocate_budget(failure_rates, PROBLEM_COUNT).items():
        concepts = [concept for problem in failures[category] for concept in extract_concepts(problem)]
        for _, operations in random.choices(failures[category], k=count):
            rows.append(chains.to_row(combine_concepts(concepts, len(operations))))
    return rows
