"""Mixed precision: autocast, float32 logits, loss scaling and dithering."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import Conv1D

from plainrl.hardware import get_compute_dtype

DROPPED_BITS = {torch.bfloat16: 16, torch.float16: 13}  # low mantissa bits of a float32 that each dtype rounds away


def autocast(device: torch.device, precision: str) -> torch.autocast:
    """Run matrix multiplications in `precision`, regardless of the weights' dtype."""
    dtype = get_compute_dtype(precision)
    return torch.autocast(device.type, None if dtype == torch.float32 else dtype, enabled=dtype != torch.float32)


def compute_float32_logits(states: Tensor, head: nn.Linear) -> Tensor:
    """Rounding the logits to bfloat16 would change a log-prob by up to 0.1."""
    device = states.device.type
    if not torch.is_autocast_enabled(device):
        return head(states)
    dtype = torch.get_autocast_dtype(device)
    with torch.autocast(device, enabled=False):
        logits = Float32OutputMatmul.apply(states.to(dtype), head.weight.to(dtype))
    return logits if head.bias is None else logits + head.bias


class Float32OutputMatmul(torch.autograd.Function):
    """`states @ weight.T` with 16-bit inputs. A GPU accumulates in float32 anyway, so a float32 output is free."""

    @staticmethod
    def forward(context: Any, states: Tensor, weight: Tensor) -> Tensor:
        context.save_for_backward(states, weight)
        return torch.mm(states, weight.T, torch.float32) if states.is_cuda else states.float() @ weight.float().T

    @staticmethod
    def backward(context: Any, gradient: Any) -> tuple[Tensor, Tensor | None]:
        states, weight = context.saved_tensors
        gradient = gradient.to(weight.dtype)
        return gradient @ weight, gradient.T @ states if context.needs_input_grad[1] else None


def get_loss_scale(args: Any) -> float:
    """Without loss scaling, small gradients underflow in float16."""
    return args.loss_scale if args.precision == "float16" else 1.0


def unscale_gradients(parameters: list[Tensor], args: Any) -> None:
    for parameter in parameters if args.precision == "float16" else []:
        if parameter.grad is not None:
            parameter.grad /= args.loss_scale


def update_loss_scale(is_finite: bool, args: Any) -> None:
    """Divide loss_scale by 8 after a non-finite update; otherwise multiply it by 2 ** (1 / 200), up to 65,536."""
    if args.precision == "float16":
        args.loss_scale = min(2**16, args.loss_scale * 2 ** (1 / 200)) if is_finite else max(1, args.loss_scale / 8)


def dither_weights(model: Any, precision: str) -> None:
    """Fill the mantissa bits that `precision` drops with noise. Every weight still rounds to its original value.

    Adjacent bfloat16 values are about 0.5% apart, and an update is far smaller. A weight that starts on such a value
    would round back to it for dozens of steps. With the noise, a proportional fraction of the weights crosses a
    rounding boundary, so the rounded update is unbiased. Embeddings are read in float32, and get no noise.
    """
    dropped_bits = DROPPED_BITS.get(get_compute_dtype(precision))
    if not dropped_bits:
        return
    generator = torch.Generator().manual_seed(0)  # the same noise in every process and every copy of the model
    half_range = 2 ** (dropped_bits - 1)
    embeddings = model.get_input_embeddings().weight
    for weight in [layer.weight for layer in model.modules() if isinstance(layer, nn.Linear | Conv1D)]:
        if weight.dtype == torch.float32 and not weight.is_meta and weight is not embeddings:  # frozen ones are 16-bit
            bits = weight.detach().view(torch.int32)
            if not (bits & (2**dropped_bits - 1)).any():  # a weight that was stored in higher precision keeps its bits
                noise = torch.randint(1 - half_range, half_range, bits.shape, dtype=torch.int32, generator=generator)
                bits += noise * (weight != 0)
