"""Worked answers to a run's prompts, from --expert-dataset or else from --dataset."""

from collections.abc import Iterable
from typing import Any

from plainrl.data import Prompt
from utils.dataset import get_data_source

type Demonstrations = dict[tuple[int, ...], list[list[int]]]  # a prompt's ids -> the ids of each demonstration


def load_demonstrations(held_out: list[Prompt], args: Any, tokenizer: Any) -> list[tuple[Prompt, list[int]]]:
    """Each prompt that is not held out, with its demonstration's ids, including the end-of-turn token."""
    return get_data_source(args).load_demonstrations(tokenizer, args.expert_dataset, args.expert_column, held_out)


def match_demonstrations(
    prompts: Iterable[Prompt], held_out: list[Prompt], args: Any, tokenizer: Any
) -> Demonstrations:
    """The demonstrations of `prompts`."""
    source = get_data_source(args)
    return source.match_demonstrations(tokenizer, args.expert_dataset, args.expert_column, held_out, prompts)
