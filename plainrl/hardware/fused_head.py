"""The output head, the log-softmax and the gather as one autograd function, which reads the logits few times."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from plainrl.hardware.kernels import multiply_transposed


def compute_fused_logprobs(
    states: Tensor, head: nn.Linear, targets: Tensor, temperature: float, with_entropy: bool, use_compile: bool = False
) -> tuple[Tensor, Tensor | None]:
    """The log-prob of each target under softmax(head(states) / temperature), and optionally the entropy."""
    device = states.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else head.weight.dtype
    with torch.autocast(device, enabled=False):
        # As a tensor, a temperature that changes during the run causes no recompilation.
        scale = None if temperature == 1 else torch.full((), 1 / temperature, device=states.device)
        inputs = (states.to(dtype), head.weight.to(dtype), head.bias, targets, scale)
        return FusedHead.apply(*inputs, with_entropy, use_compile)


def compute_statistics(logits: Tensor, scale: Tensor | None, with_entropy: bool) -> tuple[Tensor, Tensor | None]:
    """Each row's log-sum-exp, and optionally its entropy."""
    logits = logits if scale is None else logits * scale
    normalizer = logits.logsumexp(1)
    if not with_entropy:
        return normalizer, None
    logprobs = logits - normalizer[:, None]
    return normalizer, -logprobs.exp().mul_(logprobs).sum(1)


def compute_logit_gradient(
    logits: Tensor, scale: Tensor | None, normalizer: Tensor, offset: Tensor, slope: Tensor | None, dtype: torch.dtype
) -> Tensor:
    """p * (offset + slope * log p), which is the gradient at every token except the target."""
    logprobs = (logits if scale is None else logits * scale) - normalizer[:, None]
    factor = offset[:, None] if slope is None else torch.addcmul(offset[:, None], slope[:, None], logprobs)
    return logprobs.exp_().mul_(factor).to(dtype)


@cache
def compile_kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    return torch.compile(function, fullgraph=True)


def run_kernel(function: Callable[..., Any], use_compile: bool, *arguments: Any) -> Any:
    if not use_compile:
        return function(*arguments)
    for argument in arguments:
        if isinstance(argument, Tensor) and argument.dim():
            torch._dynamo.maybe_mark_dynamic(argument, 0)
    return compile_kernel(function)(*arguments)


class FusedHead(torch.autograd.Function):
    """The logits are float32, and their gradient is written directly in the dtype of the matrix multiplications."""

    @staticmethod
    def forward(
        context: Any,
        states: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        scale: Tensor | None,
        with_entropy: bool,
        use_compile: bool,
    ) -> tuple[Tensor, Tensor | None]:
        logits = multiply_transposed(states, weight, torch.float32)
        if bias is not None:
            logits += bias
        normalizer, entropy = run_kernel(compute_statistics, use_compile, logits, scale, with_entropy)
        logprobs = logits.gather(1, targets[:, None])[:, 0] * (1 if scale is None else scale) - normalizer
        context.save_for_backward(states, weight, targets, scale, logits, normalizer, logprobs, entropy)
        context.use_compile = use_compile
        return logprobs, entropy

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, logprob_gradient: Tensor, entropy_gradient: Tensor | None) -> tuple[Tensor | None, ...]:
        """d log p[t] / d z = onehot(t) - p, and d H / d z = -p * (log p + H), where z is the scaled logits."""
        states, weight, targets, scale, logits, normalizer, logprobs, entropy = context.saved_tensors
        logprob_gradient = logprob_gradient * (1 if scale is None else scale)
        offset, slope = -logprob_gradient, None
        target_gradient = -logprob_gradient * logprobs.expm1()  # more accurate than 1 - p when p is close to 1
        if entropy_gradient is not None:
            slope = -entropy_gradient * (1 if scale is None else scale)
            offset = offset + slope * entropy
            target_gradient += logprobs.exp() * slope * (logprobs + entropy)
        arguments = (logits, scale, normalizer, offset, slope, weight.dtype)
        gradient = run_kernel(compute_logit_gradient, context.use_compile, *arguments)
        gradient.scatter_(1, targets[:, None], target_gradient[:, None].to(gradient.dtype))

        needs_states, needs_weight, needs_bias = context.needs_input_grad[:3]
        states_gradient = multiply_transposed(gradient, weight.T) if needs_states else None
        weight_gradient = multiply_transposed(gradient.T, states.T) if needs_weight else None
        bias_gradient = gradient.sum(0, dtype=torch.float32) if needs_bias else None
        return states_gradient, weight_gradient, bias_gradient, None, None, None, None
