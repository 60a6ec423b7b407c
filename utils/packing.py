"""Pack completions into micro-batches: one row without padding, in which each shared prefix occurs once.

A rollout can have millions of tokens, so nothing here loops over tokens in Python.
"""

import copy
import itertools
import operator
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from accelerate import PartialState
from torch import Tensor

from plainrl.hardware import build_attention_inputs, supports_packed_attention

# Completion index -> its input ids, and the number of final positions whose logits predict the completion.
type Sequences = dict[int, tuple[list[int], int]]


class TokenOutputs(NamedTuple):
    """A network's outputs at the positions that predict the sampled tokens."""

    values: Tensor  # a policy's log-probs, or a critic's values
    entropy: Tensor | None = None  # over the vocabulary, if it was requested


@dataclass
class PackedSequence:
    """Prompts and completions as prefix trees of tokens, in depth-first order."""

    tokens: list[int] = field(default_factory=list)
    positions: list[int] = field(default_factory=list)  # each token's depth in its tree
    # For each run of new tokens: its length, and the indices of its ancestors and itself. Empty if nothing is packed.
    segments: list[tuple[int, list[int]]] = field(default_factory=list)
    logit_indices: dict[int, list[int]] = field(default_factory=dict)  # completion index -> the tokens that predict it


def can_share_prefixes(model: Any, args: Any) -> bool:
    """Whether to pack. A model with recurrent or convolutional layers would mix the sequences of a row."""
    return args.share_prefix and supports_packed_attention(model)


def pack_completions(
    completions: list[Any], indices: list[int], max_tokens: int, share_prefix: bool
) -> list[list[PackedSequence]]:
    """Micro-batches of at most `max_tokens` tokens, or of one completion. Without `share_prefix`, rows are padded."""
    sequences = {i: (completions[i].prompt.ids + completions[i].ids[:-1], len(completions[i].ids)) for i in indices}
    if share_prefix:
        return [[row] for row in build_prefix_trees(sequences, max_tokens)]
    micro_batches: list[list[PackedSequence]] = []
    for i, (ids, logit_count) in sorted(sequences.items(), key=lambda item: -len(item[1][0])):  # so little is padding
        if not micro_batches or (len(micro_batches[-1]) + 1) * len(micro_batches[-1][0].tokens) > max_tokens:
            micro_batches.append([])
        micro_batches[-1].append(PackedSequence(ids, logit_indices={i: list(range(len(ids)))[-logit_count:]}))
    return micro_batches


def build_prefix_trees(sequences: Sequences, max_tokens: int) -> list[PackedSequence]:
    """Sorting makes shared prefixes adjacent. Each sequence then adds only the tokens that the previous one lacks."""
    rows: list[PackedSequence] = []
    previous_ids: list[int] = []
    path: list[int] = []  # the indices of previous_ids in their row
    for ids, i, logit_count in sorted((ids, i, logit_count) for i, (ids, logit_count) in sequences.items()):
        shared_count = get_common_prefix_length(previous_ids, ids)
        if not rows or (shared_count < len(ids) and len(rows[-1].tokens) + len(ids) - shared_count > max_tokens):
            rows.append(PackedSequence())
            shared_count = 0
        row, new_count = rows[-1], len(ids) - shared_count
        path = path[:shared_count] + list(range(len(row.tokens), len(row.tokens) + new_count))
        row.tokens += ids[shared_count:]
        row.positions += range(shared_count, len(ids))
        row.segments += [(new_count, path)] if new_count else []
        row.logit_indices[i] = path[-logit_count:]
        previous_ids = ids
    return rows


def get_common_prefix_length(first: list[int], second: list[int]) -> int:
    mismatch_indices = itertools.compress(itertools.count(), map(operator.ne, first, second, strict=False))
    return next(mismatch_indices, min(len(first), len(second)))


def get_completion_indices(rows: list[PackedSequence]) -> Tensor:
    """The indices of a micro-batch's completions, in the order of `forward_packed`'s outputs."""
    return to_device(to_array([i for row in rows for i in row.logit_indices]))


def build_model_inputs(rows: list[PackedSequence]) -> dict[str, Any]:
    """In a tree, a token attends only to its ancestors. Padded rows need no mask, since the padding comes last."""
    inputs: dict[str, Any] = {"input_ids": pad([to_array(row.tokens) for row in rows]), "use_cache": False}
    if rows[0].segments:
        inputs["position_ids"] = to_device(to_array(rows[0].positions))[None]
        inputs |= build_attention_inputs(rows[0].segments, PartialState().device)
    return inputs


def forward_packed(
    network: Callable[..., TokenOutputs], rows: list[PackedSequence], completions: list[Any], length: int
) -> TokenOutputs:
    """Run `network` on one micro-batch, and unpack its outputs to [n, length, ...]. A shared token is scored once."""
    width = max(len(row.tokens) for row in rows)
    indices = {i: r * width + to_array(path) for r, row in enumerate(rows) for i, path in row.logit_indices.items()}
    logit_indices = np.concatenate(list(indices.values()))
    targets = np.concatenate([to_array(completions[i].ids) for i in indices])
    first, inverse = find_first_occurrences(logit_indices * (targets.max() + 1) + targets)
    values, entropy = network(build_model_inputs(rows), to_device(logit_indices[first]), to_device(targets[first]))
    is_token = np.arange(length) < to_array(list(map(len, indices.values())))[:, None]
    sources, destinations = to_device(inverse), to_device(np.flatnonzero(is_token))

    def unpack(flat: Tensor) -> Tensor:
        padded = flat.new_zeros(is_token.size, *flat.shape[1:])
        return padded.index_copy(0, destinations, flat.index_select(0, sources)).unflatten(0, is_token.shape)

    return TokenOutputs(unpack(values), None if entropy is None else unpack(entropy))


def find_first_occurrences(keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The sorted indices `first` of each key's first occurrence, and `inverse` with keys[first][inverse] == keys."""
    _, first, inverse = np.unique(keys, return_index=True, return_inverse=True)
    sorted_first = np.sort(first)
    return sorted_first, np.searchsorted(sorted_first, first)[inverse]


def pad(rows: list[Any], value: float = 0, width: int = 0) -> Tensor:
    """Pad rows of numbers on the right, as one float32 or int64 tensor on the device."""
    arrays = [row if isinstance(row, np.ndarray) else np.array(list(row)) for row in rows]
    is_float = isinstance(value, float) or any(array.size and array.dtype.kind == "f" for array in arrays)
    padded = np.full((len(rows), width or max(map(len, rows))), value, np.float32 if is_float else np.int64)
    for padded_row, array in zip(padded, arrays):
        padded_row[: len(array)] = array
    return to_device(padded)


def build_length_mask(lengths: list[int]) -> Tensor:
    """[len(lengths), max(lengths)]: row i has lengths[i] ones, followed by zeros."""
    return to_device(np.arange(max(lengths)) < np.array(lengths)[:, None]).float()


def to_array(values: Any) -> np.ndarray:
    return np.fromiter(values, np.int64, len(values))


def to_device(array: np.ndarray) -> Tensor:
    """Pinned memory lets the copy proceed without waiting for the GPU's queue."""
    tensor, device = torch.from_numpy(array), PartialState().device
    return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)


def map_tensors[Batch](batch: Batch, function: Callable[[Tensor], Tensor]) -> Batch:
    """A shallow copy of `batch`, with `function` applied to each tensor attribute."""
    result = copy.copy(batch)
    vars(result).update({name: function(value) for name, value in vars(batch).items() if isinstance(value, Tensor)})
    return result
