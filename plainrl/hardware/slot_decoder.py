"""Run a model over a preallocated KV cache with one slot per sequence. A GPU replays a decode step as a CUDA graph.

The model's own layers run, and only attention is replaced. All sequences of a call are concatenated in one row.
"""

import copy
from collections.abc import Callable
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from plainrl.errors import InputError
from plainrl.hardware.attention import (
    copy_to_device,
    list_attention_modules,
    run_varlen_kernel,
    supports_packed_attention,
)
from plainrl.hardware.compilation import compile_decoder_layers

KV_CACHE_MEMORY_FRACTION = 1 / 8  # of the GPU. The cache stays allocated during the update, since graphs point to it
CPU_KV_CACHE_BYTES = 2**30
MAX_SLOTS = 1024


class SlotLayout(NamedTuple):
    write_indices: Tensor  # [tokens]: each new token's index in the KV cache
    query_offsets: Tensor  # [sequences + 1]
    key_offsets: Tensor  # [sequences + 1]: the start of each sequence's slot, in ascending order
    key_lengths: Tensor  # [sequences]
    max_query_length: int
    max_key_length: int


def compute_slot_attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, layout: SlotLayout, scale: float | None
) -> Tensor:
    """Write the new keys and values, then attend. The inputs are [1, heads, tokens, head_dim]."""
    query, key, value = (tensor[0].transpose(0, 1).to(module.key_cache.dtype) for tensor in (query, key, value))
    module.key_cache[layout.write_indices] = key
    module.value_cache[layout.write_indices] = value
    offsets = (layout.query_offsets, layout.key_offsets)
    max_lengths = (layout.max_query_length, layout.max_key_length)
    tensors = (query.contiguous(), module.key_cache, module.value_cache)
    return run_varlen_kernel(*tensors, offsets, max_lengths, scale, module.packed_window, layout.key_lengths)[None]


def validate_model(model: Any) -> None:
    config = model.config.get_text_config()
    rope = str(getattr(config, "rope_parameters", ""))
    reasons = {
        "layers other than plain or sliding-window attention": not supports_packed_attention(model),
        "experts, whose routing waits for the host": any("expert" in name for name, _ in model.named_parameters()),
        "rotary frequencies that depend on the sequence length": "dynamic" in rope or "longrope" in rope,
        "latent attention": bool(getattr(config, "kv_lora_rank", None)),
    }
    for reason, applies in reasons.items():
        if applies:
            raise InputError(f"--sampler cuda-graph cannot serve a model with {reason}. Use --sampler vllm or torch.")


class Float32Head(nn.Module):
    """An output head with 16-bit inputs and float32 logits, like the trainer's."""

    def __init__(self, head: nn.Linear) -> None:
        super().__init__()
        self.weight, self.bias = head.weight, head.bias

    def forward(self, states: Tensor) -> Tensor:
        from plainrl.hardware.kernels import multiply_transposed  # that module imports this one

        with torch.autocast(states.device.type, enabled=False):
            logits = multiply_transposed(states[0].to(self.weight.dtype), self.weight, torch.float32)[None]
        return logits if self.bias is None else logits + self.bias


class SlotDecoder:
    """A replica of `model` whose linear layers are in `dtype`. Every other parameter is shared with `model`."""

    def __init__(self, model: Any, dtype: torch.dtype, use_compile: bool) -> None:
        self.device, self.dtype = model.device, dtype
        self.replica = copy.deepcopy(model, {id(parameter): parameter for parameter in model.parameters()})
        self.copies: list[tuple[Tensor, Tensor]] = []  # each converted parameter, and its source
        for module in self.replica.modules():
            vars(module).pop("forward", None)  # the trainer's checkpointing and compilation
            for name, source in list(module.named_parameters()) if isinstance(module, nn.Linear) else []:
                if source.dtype != dtype:
                    setattr(module, name, nn.Parameter(source.detach().to(dtype), requires_grad=False))
                    self.copies.append((getattr(module, name), source))
        self.replica.set_output_embeddings(Float32Head(self.replica.get_output_embeddings()))
        if use_compile:
            compile_decoder_layers(self.replica)
        self.attention_modules = list_attention_modules(self.replica)
        config = model.config.get_text_config()
        head_count = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
        head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
        self.token_shape = (head_count, head_dim)
        self.dummy_mask = torch.ones(1, 1, 1, 1, dtype=torch.bool, device=self.device)  # so transformers builds none
        self.slot_count = self.slot_length = 0
        self.steps: dict[int, Callable[[Tensor], Tensor]] = {}  # by row count

    def load_weights(self) -> None:
        for target, source in self.copies:
            target.copy_(source)

    def reserve_slots(self, sequence_count: int, max_length: int) -> bool:
        """Grow the KV cache within its memory limit. Return whether it was reallocated, which erases it."""
        slot_length = max(self.slot_length, 2 ** (max_length - 1).bit_length())
        token_bytes = 2 * len(self.attention_modules) * int(np.prod(self.token_shape)) * self.dtype.itemsize
        max_bytes = CPU_KV_CACHE_BYTES
        if self.device.type == "cuda":
            max_bytes = int(KV_CACHE_MEMORY_FRACTION * torch.cuda.get_device_properties(self.device).total_memory)
        max_slots = max(1, min(MAX_SLOTS, max_bytes // (token_bytes * slot_length)))
        slot_count = min(max(self.slot_count, 2 ** (sequence_count - 1).bit_length()), max_slots)
        if (slot_count, slot_length) == (self.slot_count, self.slot_length):
            return False
        self.slot_count, self.slot_length, self.steps = slot_count, slot_length, {}
        self.graph_pool = torch.cuda.graph_pool_handle() if self.device.type == "cuda" else None
        shape = (slot_count * slot_length + 1, *self.token_shape)  # padding rows write to the last index
        for module in self.attention_modules:
            module.key_cache = module.value_cache = None  # freed before the new ones are allocated
            module.key_cache = torch.zeros(shape, dtype=self.dtype, device=self.device)
            module.value_cache = torch.zeros(shape, dtype=self.dtype, device=self.device)
        return True

    def run_network(self, network: Any, tokens: Tensor, positions: Tensor, layout: SlotLayout) -> Tensor:
        inputs = dict(position_ids=positions[None], attention_mask=self.dummy_mask, use_cache=False, slot_layout=layout)
        is_16_bit = self.dtype != torch.float32
        with torch.autocast(self.device.type, self.dtype if is_16_bit else None, is_16_bit, cache_enabled=False):
            return network(tokens[None], **inputs)[0][0]

    def prefill(self, sequences: list[tuple[int, int, list[int]]]) -> None:
        """For each (slot, start, ids), cache the keys and values of `ids` at the positions from `start` on."""
        slots, starts, id_lists = zip(*sorted(sequences))
        lengths = np.array(list(map(len, id_lists)))
        key_offsets = np.array([*slots, self.slot_count]) * self.slot_length
        positions = np.concatenate([start + np.arange(length) for start, length in zip(starts, lengths)])
        arrays = [np.concatenate(id_lists), positions, key_offsets[:-1].repeat(lengths) + positions]
        arrays += [np.array(a, np.int32) for a in ([0, *accumulate(lengths)], key_offsets, lengths + starts)]
        tokens, position_ids, *tensors = (copy_to_device(array, self.device) for array in arrays)
        layout = SlotLayout._make([*tensors, int(lengths.max()), self.slot_length])
        with torch.compiler.set_stance("force_eager"):
            self.run_network(self.replica.base_model, tokens, position_ids, layout)

    def copy_slots(self, sources: list[int], targets: list[int], length: int) -> None:
        """Copy the first `length` positions of each source slot to its target slot."""
        source_slots, target_slots = copy_to_device(np.array([sources, targets]), self.device)
        for module in self.attention_modules:
            for cache in (module.key_cache, module.value_cache):
                slots = cache[:-1].unflatten(0, (self.slot_count, self.slot_length))[:, :length]
                slots[target_slots] = slots[source_slots]

    def compute_logits(self, state: Tensor) -> Tensor:
        """One decode step, with static shapes and no host synchronisation.

        `state` is [3, rows]: each row's token, position and slot. A padding row has position 0 and slot `slot_count`.
        """
        tokens, positions, slots = state
        starts = slots * self.slot_length
        query_offsets = torch.arange(len(tokens) + 1, dtype=torch.int32, device=state.device)
        key_offsets = nn.functional.pad(starts, (0, 1), value=self.slot_count * self.slot_length + 1).int()
        layout = SlotLayout(starts + positions, query_offsets, key_offsets, positions.int() + 1, 1, self.slot_length)
        return self.run_network(self.replica, tokens, positions, layout)

    def get_decode_step(self, row_count: int) -> Callable[[Tensor], Tensor]:
        """`compute_logits` for `row_count` rows. On a GPU it replays a graph, whose next call overwrites the result."""
        if self.device.type != "cuda":
            return self.compute_logits
        if row_count not in self.steps:
            self.steps[row_count] = self.capture_graph(row_count)
        return self.steps[row_count]

    def capture_graph(self, row_count: int) -> Callable[[Tensor], Tensor]:
        static_state = torch.zeros(3, row_count, dtype=torch.long, device=self.device)
        static_state[2] = self.slot_count
        self.compute_logits(static_state)  # compiles the layers and initialises cuBLAS, which a capture forbids
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, pool=self.graph_pool, capture_error_mode="thread_local"):  # NCCL has a thread too
            logits = self.compute_logits(static_state)

        def replay_graph(state: Tensor) -> Tensor:
            static_state.copy_(state)
            graph.replay()
            return logits

        return replay_graph
