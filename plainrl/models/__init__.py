"""Load models, export their weights, and start vLLM engines."""

from typing import TYPE_CHECKING

from plainrl.lazy import create_lazy_getattr

if TYPE_CHECKING:
    from plainrl.models.loading import ModelSource
    from plainrl.models.vllm_engine import create_vllm_engine
    from plainrl.models.weights import create_adapter_writer, iterate_merged_weights

__all__ = ["ModelSource", "create_adapter_writer", "create_vllm_engine", "iterate_merged_weights"]

if not TYPE_CHECKING:
    __getattr__ = create_lazy_getattr(__name__)
