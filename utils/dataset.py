"""The order in which training sees the prompts."""

import math
import random
from collections.abc import Iterator, Sequence
from dataclasses import fields
from fractions import Fraction
from itertools import chain
from typing import Any

from plainrl import InputError
from plainrl.data import DataSource, Prompt
from utils.models import get_model_source


class PromptStream:
    """An infinite, shuffled, weighted stream. It depends only on the seed, so a resume needs only the position."""

    def __init__(self, datasets: list[list[Prompt]], weights: Sequence[float], seed: int) -> None:
        self.datasets = datasets
        self.seed = seed
        exact_weights = [Fraction(str(weight)) for weight in weights or map(len, datasets)]
        # Each dataset's fraction of the positions that the preceding datasets do not take.
        self.fractions = [weight / sum(exact_weights[index:]) for index, weight in enumerate(exact_weights)]
        self.orders: dict[int, tuple[int, list[Prompt]]] = {}  # dataset index -> its latest epoch and shuffled prompts

    def __len__(self) -> int:
        return sum(map(len, self.datasets))

    def __iter__(self) -> Iterator[Prompt]:
        return chain.from_iterable(self.datasets)

    def take(self, start: int, count: int) -> list[Prompt]:
        return [self.get_prompt(position) for position in range(start, start + count)]

    def get_prompt(self, position: int) -> Prompt:
        """A dataset takes the positions at which floor(position x fraction) increases, which interleaves evenly."""
        index = 0
        while (drawn_count := int(position * self.fractions[index])) == int((position + 1) * self.fractions[index]):
            position -= drawn_count
            index += 1
        prompts = self.datasets[index]
        epoch, offset = divmod(drawn_count, len(prompts))
        if index not in self.orders or self.orders[index][0] != epoch:
            rng = random.Random(f"{self.seed} {index} {epoch}")
            self.orders[index] = epoch, rng.sample(prompts, len(prompts))
        return self.orders[index][1][offset]


def get_data_source(args: Any) -> DataSource:
    """Validate the dataset weights, and select the flags that the library needs to read the data."""
    weights, count = args.dataset_weights, len(args.dataset)
    if weights and (len(weights) != count or not all(0 < weight < math.inf for weight in weights)):
        raise InputError(f"--dataset-weights needs one positive number for each of the {count} datasets, not {weights}")
    return DataSource(
        **{flag.name: getattr(args, flag.name) for flag in fields(DataSource) if hasattr(args, flag.name)}
    )


def load_prompts(
    args: Any, tokenizer: Any, record: dict[str, Any] | None = None, **options: bool
) -> tuple[PromptStream, list[Prompt]]:
    """The training stream and the evaluation prompts. `record` stores the split, so that a resume keeps it."""
    train_datasets, eval_prompts = get_data_source(args).load_split(tokenizer, record, **options)
    return PromptStream(train_datasets, args.dataset_weights, args.seed), eval_prompts


def compute_max_model_length(prompts: list[Prompt], args: Any) -> int:
    """The maximum number of tokens in a prompt and its completion, in training or evaluation."""
    max_new_tokens = max(args.max_new_tokens, args.eval_max_new_tokens or 0)
    return get_model_source(args).compute_max_length([prompt.ids for prompt in prompts], max_new_tokens)
