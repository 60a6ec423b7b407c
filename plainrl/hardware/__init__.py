"""Adapt a run to its hardware: dtypes, library settings and faster kernels."""

from plainrl.hardware.attention import build_attention_inputs, supports_packed_attention
from plainrl.hardware.devices import get_compute_dtype, prepare_libraries
from plainrl.hardware.fused_head import compute_fused_logprobs
from plainrl.hardware.graph_sampler import GraphEngine
from plainrl.hardware.kernels import use_fast_kernels, use_packed_weights

__all__ = [
    "GraphEngine",
    "build_attention_inputs",
    "compute_fused_logprobs",
    "get_compute_dtype",
    "prepare_libraries",
    "supports_packed_attention",
    "use_fast_kernels",
    "use_packed_weights",
]
