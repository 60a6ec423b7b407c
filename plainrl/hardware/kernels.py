"""Faster kernels for attention and matrix multiplication. Their results differ only by rounding."""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from timeit import timeit
from types import SimpleNamespace
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention

from plainrl.errors import InputError
from plainrl.hardware.attention import ATTENTION_NAME, compute_packed_attention, enable_packed_attention
from plainrl.hardware.compilation import compile_decoder_layers
from plainrl.hardware.devices import has_bfloat16_cpu, has_flash_attention
from plainrl.hardware.slot_decoder import compute_slot_attention

MATMUL_BACKEND_ENV_VAR = "PLAINRL_MATMUL_BACKEND"
MIN_ONEDNN_SPEEDUP = 1.5  # far from the ratios of 1 and 2 that CPUs have, so that noise does not change the choice


def use_fast_kernels(model: Any, use_compile: bool = False) -> None:
    """Switch `model` to the faster kernels, without affecting other models in the process."""
    if model.is_backend_compatible() and model.get_correct_attn_implementation(None) == "sdpa":
        transformers.AttentionInterface.register(ATTENTION_NAME, compute_grouped_attention)
        transformers.AttentionMaskInterface.register(ATTENTION_NAME, transformers.masking_utils.sdpa_mask)
        model.set_attn_implementation(ATTENTION_NAME)
        enable_packed_attention(model)
    if use_compile:
        compile_decoder_layers(model)
    if is_mkl_slow():
        for layer in get_large_linear_layers(model):
            layer.__class__ = OnednnLinear


def compute_grouped_attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **kwargs: Any
) -> Any:
    """Grouped-query attention. Each tensor is [batch, heads, tokens, head_dim]."""
    if (layout := kwargs.get("packed_layout")) is not None:
        return compute_packed_attention(query, key, value, layout, kwargs.get("scaling"), module.packed_window), None
    if (layout := kwargs.get("slot_layout")) is not None:
        return compute_slot_attention(module, query, key, value, layout, kwargs.get("scaling")), None
    if attention_mask is not None and attention_mask.shape[-1] < key.shape[2]:  # a packed row's placeholder
        raise InputError("this model does not pass the packed layout to its attention. Add --no-share-prefix.")
    queries_per_kv_head = query.shape[1] // key.shape[1]
    # In a decode step, treat a group's heads as queries of one head, which avoids copying the KV cache.
    if queries_per_kv_head > 1 and query.shape[2] == 1:
        queries = query.reshape(*key.shape[:2], queries_per_kv_head, -1)
        output = scaled_dot_product_attention(queries, key, value, attention_mask, scale=kwargs.get("scaling"))
        return output.reshape(len(query), 1, query.shape[1], -1), None
    # Without flash attention, the only kernel that supports grouped queries needs quadratic memory.
    if queries_per_kv_head > 1 and not has_flash_attention():
        key = key.repeat_interleave(queries_per_kv_head, 1)
        value = value.repeat_interleave(queries_per_kv_head, 1)
        module = SimpleNamespace(is_causal=module.is_causal)  # hides num_key_value_groups from transformers
    return transformers.AttentionInterface()["sdpa"](module, query, key, value, attention_mask, **kwargs)


# Matrix multiplication on a CPU ===================================================================


def has_onednn() -> bool:
    """Whether this run is on a CPU, and torch has oneDNN as an alternative to its default, MKL."""
    return not torch.cuda.is_available() and torch.backends.mkldnn.is_available()


def is_mkl_slow() -> bool:
    return get_matmul_backend() == "onednn"


def get_matmul_backend() -> str:
    """The library for float32 matrix multiplications on a CPU: "mkl", which is torch's default, or "onednn".

    They round differently. So the choice is kept in an environment variable, which a run records and a resume restores.
    """
    if not has_onednn():
        return "mkl"
    if MATMUL_BACKEND_ENV_VAR not in os.environ:
        os.environ[MATMUL_BACKEND_ENV_VAR] = "onednn" if measure_onednn_speedup() > MIN_ONEDNN_SPEEDUP else "mkl"
    return os.environ[MATMUL_BACKEND_ENV_VAR]


@torch.no_grad()
def measure_onednn_speedup() -> float:
    """MKL's time over oneDNN's for one layer. The minimum CPU time of one thread does not depend on the load."""
    rows, weight = torch.ones(256, 512), torch.ones(1024, 512)
    functions = [lambda: rows @ weight.T, lambda: create_onednn_linear(weight)(rows)]
    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    with torch.autocast("cpu", enabled=False):
        trials = [[timeit(function, timer=time.thread_time, number=1) for function in functions] for _ in range(8)]
    torch.set_num_threads(thread_count)
    mkl_seconds, onednn_seconds = map(min, zip(*trials))
    return mkl_seconds / max(onednn_seconds, 1e-9)


def get_large_linear_layers(model: Any) -> list[Any]:
    """The linear layers with at least 2**16 weights. For smaller ones, oneDNN's call overhead exceeds its speed-up."""
    return [m for m in model.modules() if type(m) in (nn.Linear, OnednnLinear) and m.weight.numel() >= 2**16]


def create_onednn_linear(weight: Tensor, pack_for_rows: int = 0) -> Callable[..., Tensor]:
    """Return a function for `hidden_states @ weight.T + bias`. It uses two private operators of torch's compiler."""
    if pack_for_rows:
        weight = torch.ops.mkldnn._reorder_linear_weight(weight, pack_for_rows)
    return lambda hidden_states, bias=None: torch.ops.mkldnn._linear_pointwise(
        hidden_states, weight, bias, "none", [], ""
    )


class OnednnLinear(nn.Linear):
    """Run float32 matrix multiplications with oneDNN. Torch already does so for bfloat16 and float16."""

    def forward(self, hidden_states: Tensor) -> Tensor:
        if self.weight.dtype != torch.float32 or torch.is_autocast_enabled("cpu") or not hidden_states.numel():
            return super().forward(hidden_states)
        rows = hidden_states.contiguous().view(-1, self.in_features)
        output = OnednnMatmul.apply(rows, self.weight).view(*hidden_states.shape[:-1], -1)
        return output if self.bias is None else output + self.bias


class OnednnMatmul(torch.autograd.Function):
    """`rows @ weight.T`, and its gradients."""

    @staticmethod
    def forward(context: Any, rows: Tensor, weight: Tensor) -> Tensor:
        context.save_for_backward(rows if weight.requires_grad else None, weight)
        return create_onednn_linear(weight)(rows)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, Tensor | None]:
        rows, weight = context.saved_tensors
        weight_gradient = None if rows is None else create_onednn_linear(rows.T)(gradient.T)
        return create_onednn_linear(weight.T)(gradient), weight_gradient


@contextmanager
def use_packed_weights(model: Any, rows: int, tokens: int, dtype: torch.dtype) -> Iterator[None]:
    """Pack the weights into oneDNN's layout once. Otherwise a small batch repacks them at every decode step.

    Only trainable weights are copied, so the copy fits in the memory of their gradients, which are not allocated yet.
    """
    is_native = dtype == torch.float32 or (dtype == torch.bfloat16 and has_bfloat16_cpu())
    should_pack_weights = has_onednn() and is_native and tokens >= 64
    layers = [layer for layer in get_large_linear_layers(model) if should_pack_weights and layer.weight.requires_grad]
    try:
        for layer in layers:
            vars(layer)["forward"] = create_packed_forward(layer, rows, dtype)
        yield
    finally:
        for layer in layers:
            vars(layer).pop("forward", None)


def create_packed_forward(layer: nn.Linear, rows: int, dtype: torch.dtype) -> Callable[[Tensor], Tensor]:
    linear = create_onednn_linear(layer.weight.detach().to(dtype), rows)
    bias = None if layer.bias is None else layer.bias.to(dtype)
    return lambda hidden_states: linear(hidden_states.to(dtype), bias)


def multiply_transposed(left: Tensor, right: Tensor, output_dtype: torch.dtype | None = None) -> Tensor:
    """`left @ right.T`, without autograd. A GPU accumulates in float32 anyway, so a float32 output is free."""
    if output_dtype not in (None, left.dtype):
        if left.device.type != "cpu":
            return torch.mm(left, right.T, output_dtype)
        left, right = left.to(output_dtype), right.to(output_dtype)
    if left.dtype == torch.float32 and left.device.type == "cpu" and right.numel() >= 2**16 and is_mkl_slow():
        return create_onednn_linear(right)(left)
    return left @ right.T
