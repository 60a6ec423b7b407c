"""The torch sampler's KV cache, which is preallocated and updated in place."""

import inspect
from functools import partial
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from plainrl.hardware import supports_packed_attention
from utils.packing import build_model_inputs, build_prefix_trees, pad

type TokenIds = tuple[int, ...]
type PrefixCache = dict[TokenIds, list[Tensor]]  # each layer's keys and values, [tokens, heads, head_dim]


def get_cache_argument_name(model: Any) -> str:
    """transformers is renaming `past_key_values` to `cache`, one model at a time."""
    return "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"


def can_preallocate_cache(model: Any) -> bool:
    """Whether every layer caches only keys and values."""
    layer_types = {type(layer) for layer in transformers.DynamicCache(config=model.config).layers}
    return model.is_backend_compatible() and layer_types <= {DynamicLayer, DynamicSlidingWindowLayer}


def assign_cache_slots(branches: list[tuple[int, int]]) -> list[tuple[int, int]]:
    """Order the next decode step's (row, token) pairs so that as few rows as possible are copied."""
    unmoved = {row: (row, token) for row, token in branches if row < len(branches)}
    moved = (branch for branch in branches if unmoved.get(branch[0]) != branch)
    return [unmoved[row] if row in unmoved else next(moved) for row in range(len(branches))]


class PreallocatedCacheLayer(DynamicLayer):
    """Preallocate key and value buffers of max_length tokens, and return views of the filled positions."""

    def __init__(self, slot_count: int, max_length: int, dtype: torch.dtype) -> None:
        super().__init__()
        self.allocate = lambda like: like.new_empty(slot_count, like.shape[1], max_length, like.shape[3], dtype=dtype)

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        new_states = (key_states, value_states)  # each is [rows, heads, tokens, head_dim]
        if not self.is_initialized:
            self.lazy_initialization(*new_states)
            self.kv_buffers = list(map(self.allocate, new_states))
        start = self.get_seq_length()
        end = start + key_states.shape[2]
        for buffer, states in zip(self.kv_buffers, new_states):
            buffer[: len(states), :, start:end] = states
        self.keys, self.values = (buffer[: len(key_states), :, :end] for buffer in self.kv_buffers)
        return self.keys, self.values


class PreallocatedKVCache(transformers.Cache):
    """The cache of a left-padded batch. Unlike `DynamicCache`, it copies a row only when the row changes its slot."""

    layers: list[Any]

    def __init__(self, slot_count: int, max_length: int, dtype: torch.dtype) -> None:
        create_layer: Any = partial(PreallocatedCacheLayer, slot_count, max_length, dtype)
        super().__init__(layer_class_to_replicate=create_layer)

    def get_filled_buffers(self) -> list[Tensor]:
        return [buffer[:, :, : self.get_seq_length()] for layer in self.layers for buffer in layer.kv_buffers]

    def reorder_cache(self, parents: Any) -> None:
        [moved] = (parents != torch.arange(len(parents), device=parents.device)).nonzero(as_tuple=True)
        sources = parents[moved]
        for buffer in self.get_filled_buffers() if len(moved) else []:
            buffer[moved] = buffer[sources]

    def copy_row(self, row: int, length: int) -> list[Tensor]:
        """A `PrefixCache` entry for the last `length` tokens of `row`."""
        return [buffer[row, :, -length:].transpose(0, 1).clone() for buffer in self.get_filled_buffers()]

    def prefill(
        self, model: Any, sequences: list[TokenIds], prefix_cache: PrefixCache, max_tokens: int, share_prefix: bool
    ) -> None:
        """Fill the leading positions from `prefix_cache` or from prefix trees, if either covers every sequence."""
        lengths = sorted(set(map(len, prefix_cache)), reverse=True)
        states = [next((prefix_cache[ids[:n]] for n in lengths if ids[:n] in prefix_cache), []) for ids in sequences]
        if share_prefix and not all(states) and supports_packed_attention(model):
            states = compute_tree_states(model, sequences, max_tokens)
        if not all(states):
            return
        uncached_count = max(max(1, len(ids) - len(tensors[0])) for ids, tensors in zip(sequences, states))
        cached = [[t[: max(0, len(ids) - uncached_count)] for t in tensors] for ids, tensors in zip(sequences, states)]
        pad_left = partial(nn.utils.rnn.pad_sequence, batch_first=True, padding_side="left")
        padded = (pad_left(list(rows)).transpose(1, 2) for rows in zip(*cached))
        for layer_index, keys in enumerate(padded):
            self.update(keys, next(padded), layer_index)


def compute_tree_states(model: Any, sequences: list[TokenIds], max_tokens: int) -> list[list[Tensor]]:
    """Each sequence's keys and values, computed as prefix trees. They are empty unless trees halve the token count."""
    states: list[list[Tensor]] = [[] for _ in sequences]
    rows = build_prefix_trees({i: (list(ids), len(ids)) for i, ids in enumerate(sequences)}, max_tokens)
    if 2 * sum(len(row.tokens) for row in rows) > len(sequences) * max(map(len, sequences)):
        return states
    for row in rows:
        cache = transformers.DynamicCache()  # without a config, it also keeps the positions outside a sliding window
        model.base_model(**build_model_inputs([row]) | {"use_cache": True, get_cache_argument_name(model): cache})
        tensors = [tensor[0].transpose(0, 1) for keys, values, *_ in cache for tensor in (keys, values)]
        for i, path in row.logit_indices.items():
            indices = pad([path])[0]
            states[i] = [tensor.index_select(0, indices) for tensor in tensors]
    return states
