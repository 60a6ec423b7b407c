"""Train the lab's second model, whose accuracy is above 50%. It takes about two minutes on one core.

Its demonstrations have three properties, each of which some papers assume.

    Often correct   30% of the (value, operation) entries have a fixed wrong result, with a probability of 25% to 95%.
    Verbose         A result is often stated twice, as in `*5 = 12 = 12`, so a problem has short and long solutions.
    Uses hints      If a prefix of a solution follows the question, the answer copies the results in that prefix.

The model never sees error-free data, and its hints are often wrong. So nothing in it marks which result is correct, and
RL must correct each entry separately. A model that starts from the teacher unlearns all of its errors in a few steps.

    python -m examples.lab.make_second_model --out runs/second
"""

import random
from collections.abc import Iterator
from pathlib import Path

import torch
import transformers
import tyro

from examples.lab.make_models import (
    ERROR_PRONE_ENTRIES,
    Example,
    iterate_problem_batches,
    make_model,
    make_tokenizer,
    train_supervised,
)
from plainrl.data.tasks import chains

REPEAT_PROBABILITY = 0.35  # that a result is stated twice
HINT_PROBABILITY = 0.35  # that an example has a hint
RANDOM_RESULT_PROBABILITY = 0.5  # that a result in a hint is random, so that only copying predicts it
MAX_OPERATIONS = 6
STEPS = 4000


def sample_result(value: int, operation: str, rng: random.Random) -> int:
    """The result of one operation. Each error-prone entry has a fixed wrong result and a fixed error probability."""
    result = chains.apply_operation(operation, value)
    if (value, operation) not in ERROR_PRONE_ENTRIES:
        return result
    entry_rng = random.Random(f"{value} {operation}")
    wrong_result = (result + entry_rng.randrange(1, chains.MODULUS)) % chains.MODULUS
    return wrong_result if rng.random() < entry_rng.uniform(0.25, 0.95) else result


def create_example(problem: chains.Problem, rng: random.Random) -> Example:
    """A question, which may end with a hint, and its answer."""
    initial_value, operations = problem
    hint_length = rng.randint(1, 1 + 3 * len(operations)) if rng.random() < HINT_PROBABILITY else 0
    value = initial_value
    short_answer = [str(initial_value)]  # states each result once; the hint is a prefix of it
    answer = [str(initial_value)]
    for operation in operations:
        is_in_hint = len(short_answer) + 3 <= hint_length
        is_random = is_in_hint and rng.random() < RANDOM_RESULT_PROBABILITY
        value = rng.randrange(chains.MODULUS) if is_random else sample_result(value, operation, rng)
        repeat_count = 2 if rng.random() < REPEAT_PROBABILITY else 1
        short_answer += [operation, "=", str(value)]
        answer += [operation, *["=", str(value)] * repeat_count]
    return [str(initial_value), *operations, *short_answer[:hint_length]], answer


def iterate_example_batches(rng: random.Random) -> Iterator[list[Example]]:
    for problems in iterate_problem_batches(rng):
        if all(len(operations) <= MAX_OPERATIONS for _, operations in problems):
            yield [create_example(problem, rng) for problem in problems]


def main(out: Path) -> None:
    """Train the lab's second model.

    Args:
        out: the output directory
    """
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(1)  # the number of threads changes the rounding, and so the weights
    torch.manual_seed(0)
    model = make_model()
    train_supervised(model, iterate_example_batches(random.Random(0)), STEPS)
    model.save_pretrained(out)
    make_tokenizer().save_pretrained(out)


if __name__ == "__main__":
    tyro.cli(main)
