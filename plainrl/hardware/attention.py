"""Attention over a packed row: a forest of prefix trees in depth-first order, in which a token sees its ancestors.

A segment is a run of consecutive tokens of one completion. Its keys are its ancestors followed by itself, so causal
attention that is aligned to the last key needs no mask. That is the alignment of flash attention.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers
from torch import Tensor
from torch.nn.attention.varlen import varlen_attn
from torch.nn.functional import scaled_dot_product_attention
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from plainrl.hardware.devices import has_bfloat16_gpu

ATTENTION_NAME = "grouped_sdpa"  # under which transformers knows the attention function of kernels.py
MAX_BLOCK_TOKENS = 128  # shorter segments share an SDPA call, up to this many queries
MAX_VARLEN_HEAD_DIM = 256

type Segment = tuple[int, list[int]]  # its token count, and the row indices of its ancestors and of itself


class VarlenLayout(NamedTuple):
    """The arguments of one `varlen_attn` call for all segments."""

    key_indices: Tensor  # gathers the keys of each segment
    query_offsets: Tensor  # [segments + 1]
    key_offsets: Tensor  # [segments + 1]
    max_length: int


class Block(NamedTuple):
    """Consecutive segments that one SDPA call computes."""

    query_count: int
    key_indices: Tensor
    distances: Tensor | None  # [queries, keys]: a query's position minus its ancestor's, else -1; None if just causal
    masks: dict[tuple[int | None, torch.dtype], Tensor]  # by window and dtype, so that the layers share them


@dataclass
class BlockLayout:
    """Not a list or a tuple, whose contents torch.compile would guard, and so recompile for each micro-batch."""

    blocks: list[Block]


def get_sliding_windows(model: Any) -> list[int | None] | None:
    """Each layer's window, or None if any layer is not plain causal attention, as a recurrent or chunked one is not."""
    config = model.config.get_text_config()
    layers = transformers.DynamicCache(config=model.config).layers
    if getattr(config, "attention_chunk_size", None) or len(layers) != config.num_hidden_layers:
        return None
    if not {type(layer) for layer in layers} <= {DynamicLayer, DynamicSlidingWindowLayer}:
        return None
    return [getattr(layer, "sliding_window", None) for layer in layers]


def list_attention_modules(model: Any) -> list[Any]:
    return [module for module in model.modules() if getattr(module, "is_causal", None) and hasattr(module, "layer_idx")]


def enable_packed_attention(model: Any) -> None:
    """Give each attention module its window as `packed_window`, if `compute_packed_attention` is valid for all."""
    windows, modules = get_sliding_windows(model), list_attention_modules(model)
    head_dim = getattr(model.config.get_text_config(), "head_dim", None) or 0
    has_configs = all(hasattr(module, "config") for module in modules)
    if windows and has_configs and [module.layer_idx for module in modules] == list(range(len(windows))):
        for module, window in zip(modules, windows) if head_dim <= MAX_VARLEN_HEAD_DIM else []:
            module.packed_window = window


def supports_packed_attention(model: Any) -> bool:
    modules = [module for module in model.modules() if hasattr(module, "packed_window")]
    return bool(modules) and all(module.config._attn_implementation == ATTENTION_NAME for module in modules)


def can_use_varlen(device: torch.device) -> bool:
    """The kernel needs an Ampere or later GPU, and 16-bit inputs."""
    return device.type == "cuda" and has_bfloat16_gpu() and torch.is_autocast_enabled("cuda")


def copy_to_device(array: np.ndarray, device: torch.device) -> Tensor:
    """Pinned memory lets the copy proceed without waiting for the GPU's queue."""
    tensor = torch.from_numpy(array)
    return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)


def build_attention_inputs(segments: Sequence[Segment], device: torch.device) -> dict[str, Any]:
    """The model's keyword arguments for a packed row. transformers passes a 4D mask on without building its own."""
    layout = (build_varlen_layout if can_use_varlen(device) else build_block_layout)(segments, device)
    return {"attention_mask": torch.ones(1, 1, 1, 1, dtype=torch.bool, device=device), "packed_layout": layout}


def build_varlen_layout(segments: Sequence[Segment], device: torch.device) -> VarlenLayout:
    query_lengths, paths = zip(*segments)
    offsets = [np.array([0, *accumulate(lengths)], np.int32) for lengths in (query_lengths, map(len, paths))]
    key_indices = np.concatenate([np.fromiter(path, np.int64, len(path)) for path in paths])
    max_length = 2 ** (max(map(len, paths)) - 1).bit_length()  # rounded up, so that compiled layers see few values
    return VarlenLayout(*(copy_to_device(array, device) for array in (key_indices, *offsets)), max_length)  # type: ignore[call-arg,arg-type]


def build_block_layout(segments: Sequence[Segment], device: torch.device) -> BlockLayout:
    """One dense mask over the entire row would make the cost quadratic in the micro-batch size."""
    groups: list[list[Segment]] = []
    for segment in segments:
        if not groups or sum(length for length, _ in groups[-1]) + segment[0] > MAX_BLOCK_TOKENS:
            groups.append([])
        groups[-1].append(segment)
    return BlockLayout([build_block(group, device) for group in groups])


def build_block(segments: list[Segment], device: torch.device) -> Block:
    query_count = sum(length for length, _ in segments)
    key_indices = np.unique(np.concatenate([path for _, path in segments]))
    if len(segments) == 1 and len(key_indices) == query_count:
        return Block(query_count, copy_to_device(key_indices, device), None, {})
    distances = np.full((query_count, len(key_indices)), -1, np.int32)
    for end, (length, path) in zip(accumulate(length for length, _ in segments), segments):
        positions = np.arange(len(path))
        distances[end - length : end, np.searchsorted(key_indices, path)] = positions[-length:, None] - positions
    return Block(query_count, copy_to_device(key_indices, device), copy_to_device(distances, device), {})


def compute_packed_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    layout: VarlenLayout | BlockLayout,
    scale: float | None,
    window: int | None,
) -> Tensor:
    """The inputs are [1, heads, tokens, head_dim], and the output is [1, tokens, heads, head_dim]."""
    if not isinstance(layout, VarlenLayout):
        return compute_block_attention(query, key, value, layout, scale, window)
    dtype = value.dtype  # RoPE may have promoted the query and the key to float32
    # The gather is in float32, so that its backward pass sums a shared prefix's gradients in float32.
    key, value = (t[0].transpose(0, 1).float().index_select(0, layout.key_indices).to(dtype) for t in (key, value))
    query = query[0].transpose(0, 1).to(dtype).contiguous()
    offsets = (layout.query_offsets, layout.key_offsets)
    return run_varlen_kernel(query, key, value, offsets, (layout.max_length, layout.max_length), scale, window)[None]


def run_varlen_kernel(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    offsets: tuple[Tensor, Tensor],
    max_lengths: tuple[int, int],
    scale: float | None,
    window: int | None,
    key_lengths: Tensor | None = None,
) -> Tensor:
    """Causal attention of sequences that are concatenated as [tokens, heads, head_dim]. Pairs are (query, key)."""
    if query.device.type == "cpu":
        return compute_varlen_reference(query, key, value, offsets, scale, window, key_lengths)
    value_dim = value.shape[2]
    if value_dim < key.shape[2]:  # as in multi-head latent attention; the kernel needs equal sizes
        value = torch.nn.functional.pad(value, (0, key.shape[2] - value_dim))
    options: Any = dict(scale=scale, window_size=(window - 1 if window else -1, 0), seqused_k=key_lengths)
    output: Any = varlen_attn(query, key, value, *offsets, *max_lengths, enable_gqa=True, **options)
    return output[..., :value_dim]


def compute_varlen_reference(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    offsets: tuple[Tensor, Tensor],
    scale: float | None,
    window: int | None,
    key_lengths: Tensor | None = None,
) -> Tensor:
    """The result of `varlen_attn`, which has no CPU kernel, one sequence at a time."""
    query_offsets, key_offsets = offsets
    lengths = key_offsets.diff() if key_lengths is None else key_lengths
    outputs = []
    for queries, start, length in zip(
        query.split(query_offsets.diff().tolist()), key_offsets.tolist(), lengths.tolist()
    ):
        positions = torch.arange(length, device=query.device)
        mask = build_mask(positions[-len(queries) :, None] - positions, window, query.dtype)
        keys, values = (tensor[start : start + length].transpose(0, 1) for tensor in (key, value))
        output = scaled_dot_product_attention(queries.transpose(0, 1), keys, values, mask, scale=scale, enable_gqa=True)
        outputs.append(output.transpose(0, 1))
    return torch.cat(outputs)


def build_mask(distances: Tensor, window: int | None, dtype: torch.dtype) -> Tensor:
    is_visible = (distances >= 0) & (distances < window) if window else distances >= 0
    return torch.where(is_visible, 0.0, -math.inf).to(dtype)


@torch.compiler.disable  # the blocks differ in every micro-batch
def compute_block_attention(
    query: Tensor, key: Tensor, value: Tensor, layout: BlockLayout, scale: float | None, window: int | None
) -> Tensor:
    blocks = layout.blocks
    # On a GPU without flash attention, the SDPA kernel that supports grouped heads needs quadratic memory.
    repeat_count = query.shape[1] // key.shape[1] if query.is_cuda else 1
    indices = torch.cat([block.key_indices for block in blocks])
    key_counts = [len(block.key_indices) for block in blocks]
    key, value = (t.repeat_interleave(repeat_count, 1) if repeat_count > 1 else t for t in (key, value))
    dtype = value.dtype
    keys, values = (t.float().index_select(2, indices).to(dtype).split(key_counts, 2) for t in (key, value))
    queries = query.to(dtype).split([block.query_count for block in blocks], 2)
    outputs = []
    for block, block_queries, block_keys, block_values in zip(blocks, queries, keys, values):
        mask = get_block_mask(block, window, dtype)
        options: Any = dict(attn_mask=mask, is_causal=mask is None, enable_gqa=query.shape[1] > key.shape[1])
        output = scaled_dot_product_attention(block_queries, block_keys, block_values, scale=scale, **options)
        outputs.append(output.transpose(1, 2))
    return torch.cat(outputs, 1)


def get_block_mask(block: Block, window: int | None, dtype: torch.dtype) -> Tensor | None:
    """None if plain causal attention is correct."""
    if block.distances is None and block.query_count <= (window or math.inf):
        return None
    if (window, dtype) not in block.masks:
        indices = block.key_indices
        distances = indices[:, None] - indices if block.distances is None else block.distances
        block.masks[window, dtype] = build_mask(distances, window, dtype)
    return block.masks[window, dtype]
