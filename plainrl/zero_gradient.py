"""Prove that completions with zero advantage add nothing to a loss, so that the update can skip them.

The loss is evaluated on meta tensors, while `ZeroTracer` tracks which results must be 0 wherever the advantage is 0.
If that holds for the loss and all of its metrics, such a completion affects neither the gradient nor the log. The
proof is symbolic, with no numerical test. An unsupported operation fails it, and then no completion is skipped.
"""

import copy
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from plainrl.errors import log_message

__all__ = ["is_loss_provably_zero"]

TRACE_BATCH_SIZE = 7919  # an unusual size, which identifies the batch dimension in a shape

MULTIPLICATIVE_OPS = {"mul", "bitwise_and", "logical_and"}
ZERO_PRESERVING_OPS = {"_to_copy", "alias", "detach", "expand", "view", "slice", "select", "unsqueeze", "squeeze"}
ZERO_PRESERVING_OPS |= {"sum", "mean", "amax", "amin", "any", "cumsum", "flip"}  # along the token dimension


class UnsupportedOperationError(Exception):
    """An operation, by name, whose result may depend on a completion with zero advantage."""


def is_loss_provably_zero(
    evaluate_loss: Callable[[Tensor, Any], list[Tensor]], batch: Any, factors: Sequence[str]
) -> bool:
    """Whether all results of `evaluate_loss(logprobs, batch)` are 0 for a completion whose fields `factors` are 0."""
    meta_batch = copy.copy(batch)
    for name, value in vars(batch).items():
        if isinstance(value, Tensor):
            setattr(meta_batch, name, value.new_empty(TRACE_BATCH_SIZE, *value.shape[1:], device="meta"))
    logprobs = torch.empty_like(meta_batch.sampler_logprobs)
    meta_batch.entropy = torch.empty_like(logprobs)
    try:
        for old_logprobs in (torch.empty_like(logprobs), meta_batch.old_logprobs):  # the loop may still set them
            meta_batch.old_logprobs = old_logprobs
            with ZeroTracer([getattr(meta_batch, name) for name in factors]) as tracer:
                results = evaluate_loss(logprobs, meta_batch)
            if not all(map(tracer.is_zero, results)):
                return report_failed_proof(
                    "the loss or one of its metrics has a term that is not a multiple of the advantage"
                )
    except UnsupportedOperationError as error:
        return report_failed_proof(f"`{error}` in compute_loss may depend on them, as a KL term or a batch mean does")
    except Exception as error:  # data-dependent control flow fails here; a bug fails again in the update
        reason = str(error).partition("\n")[0][:100]
        return report_failed_proof(f"tracing compute_loss raised {type(error).__name__}: {reason}")
    return True


@cache
def report_failed_proof(reason: str) -> bool:
    """Print each reason once, and return False."""
    log_message(f"note: completions with zero advantage are not skipped, because {reason}")
    return False


class ZeroTracer(TorchDispatchMode):
    """Track zero tensors through torch operations. Raise at any that might let one completion affect another."""

    def __init__(self, zeros: list[Tensor]) -> None:
        super().__init__()
        self.zeros = {tensor.untyped_storage() for tensor in zeros}  # a view shares its base's storage

    def is_zero(self, value: Any) -> bool:
        return value.untyped_storage() in self.zeros if isinstance(value, Tensor) else value == 0

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = operation(*args, **kwargs or {})
        name = operation.overloadpacket.__name__
        if self.is_result_zero(operation, name.removesuffix("_"), args, result):
            if not name.endswith("_"):  # an in-place operation may have written to only a part of the storage
                self.zeros.add(result.untyped_storage())
        elif name.endswith("_"):
            self.zeros.discard(result.untyped_storage())
        return result

    def is_result_zero(self, operation: Any, name: str, args: Any, result: Tensor) -> bool:
        tensors = [arg for arg in args if isinstance(arg, Tensor)]
        if not isinstance(args[0], Tensor | int | float) and name not in ("zeros", "ones", "full"):
            raise UnsupportedOperationError(name)  # a list of tensors, as in `cat`
        if not tensors or name in ("zeros_like", "ones_like", "full_like", "lift_fresh"):
            return name == "zeros_like"
        if name == "sum" and result.dim() == 0 and self.is_zero(args[0]):
            return True  # a sum over the batch, to which the skipped completions add 0
        is_pointwise = torch.Tag.pointwise in operation.tags
        if not (is_pointwise or name in ZERO_PRESERVING_OPS) or self.has_cross_row_dependency(
            name, args, tensors, result
        ):
            raise UnsupportedOperationError(name)
        if name in MULTIPLICATIVE_OPS:
            return any(map(self.is_zero, args))
        if name == "where":
            return self.is_zero(args[2]) and (self.is_zero(args[0]) or self.is_zero(args[1]))
        if name in ZERO_PRESERVING_OPS or name == "div":
            return self.is_zero(args[0])
        if not all(map(self.is_zero, tensors)):
            return False
        # Every tensor input is 0, so the operation can be evaluated.
        return not operation(*(torch.zeros(1, dtype=arg.dtype) if isinstance(arg, Tensor) else arg for arg in args))

    def has_cross_row_dependency(self, name: str, args: Any, tensors: list[Tensor], result: Tensor) -> bool:
        if name in ("cumsum", "flip") and args[1] not in (1, -1, [1], [-1]):
            return True
        if result.shape[:1] != (TRACE_BATCH_SIZE,):
            return any(TRACE_BATCH_SIZE in tensor.shape for tensor in tensors)
        uses_batch_sum = any(self.is_zero(tensor) and tensor.shape[:1] != (TRACE_BATCH_SIZE,) for tensor in tensors)
        return uses_batch_sum or TRACE_BATCH_SIZE in result.shape[1:]
