"""The examples of supervised/: a prompt with one reply to imitate, or with a chosen and a rejected reply."""

import sys
from collections.abc import Callable
from typing import Any

from plainrl.data import Prompt
from utils.completions import Completion
from utils.dataset import PromptStream, get_data_source
from utils.packing import PackedSequence, pack_completions


def load_examples(
    args: Any, tokenizer: Any, record: dict[str, Any], stage: str, encode: Callable[..., Completion] | None = None
) -> tuple[PromptStream, list[Prompt]]:
    """The training stream and the held-out examples of the script named `stage`, split as for RL.

    A reply is tokenized as the model would generate it, unless `encode(row, reply, tokenizer)` is given.
    """
    train_datasets, held_out = get_data_source(args).load_examples(tokenizer, record, stage, args.max_length, encode)
    return PromptStream(train_datasets, args.dataset_weights, args.seed), held_out


def get_replies(examples: list[Prompt]) -> list[Completion]:
    """The replies of all examples. A pair's chosen reply directly precedes its rejected one."""
    replies = [reply for example in examples for reply in example.row["replies"]]
    return [Completion(reply.prompt, 0, ids=reply.ids, masked_indices=reply.masked_indices) for reply in replies]


def pack_pairs(completions: list[Completion], max_tokens: int, share_prefix: bool) -> list[list[PackedSequence]]:
    """Micro-batches that never split a pair. Each has at most `max_tokens` tokens, or one pair."""
    sizes = {}  # by the index of the pair's first completion
    for i in range(0, len(completions), 2):
        [rows] = pack_completions(completions, [i, i + 1], sys.maxsize, share_prefix)
        sizes[i] = len(rows) * len(rows[0].tokens)
    groups: list[list[int]] = []
    token_count = 0
    for i in sorted(sizes, key=lambda i: -sizes[i]):
        token_count += sizes[i] if share_prefix or not groups else sizes[groups[-1][0]]  # padded to the longest
        if not groups or token_count > max_tokens:
            groups.append([])
            token_count = sizes[i]
        groups[-1] += [i, i + 1]
    return [pack_completions(completions, indices, sys.maxsize, share_prefix)[0] for indices in groups]
