"""Compile a model one decoder layer at a time, so all layers share one compilation and keep their parameter names."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
import transformers
from torch import Tensor, nn

RECOMPILE_LIMIT = 64  # for each combination of gradient mode, network, sliding window and maximum length


def compile_decoder_layers(model: nn.Module) -> None:
    """Replace each layer's `forward`. The hooks of DDP and FSDP stay outside it."""
    torch._dynamo.config.recompile_limit = max(torch._dynamo.config.recompile_limit, RECOMPILE_LIMIT)
    for layer in model.modules():
        if isinstance(layer, transformers.GradientCheckpointingLayer):
            layer.forward = partial(run_layer, layer)


@cache
def get_compiled_forward(layer_class: Any) -> Callable[..., Any]:
    return torch.compile(layer_class.forward)


def run_layer(layer: Any, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
    """A call with a transformers cache stays eager, since the cache's state would cause recompilations."""
    if any(isinstance(argument, transformers.Cache) for argument in (*args, *kwargs.values())):
        return type(layer).forward(layer, hidden_states, *args, **kwargs)
    # The token count differs between micro-batches. Marking it avoids a first compilation for one static size.
    for tensor in (hidden_states, kwargs.get("position_ids"), *(kwargs.get("position_embeddings") or ())):
        if isinstance(tensor, Tensor):
            torch._dynamo.maybe_mark_dynamic(tensor, 1)
    layout = kwargs.get("packed_layout") or kwargs.get("slot_layout")
    for tensor in layout if isinstance(layout, tuple) else ():
        if isinstance(tensor, Tensor):
            torch._dynamo.maybe_mark_dynamic(tensor, 0)
    return get_compiled_forward(layer.__class__)(layer, hidden_states, *args, **kwargs)
