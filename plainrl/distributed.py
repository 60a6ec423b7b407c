"""Collective operations, which every rank must call: main-process execution, and access to FSDP-sharded weights."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from accelerate import PartialState
from accelerate.utils import gather_object, parse_flag_from_env
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, distribute_tensor

from plainrl.errors import InputError

__all__ = ["broadcast_sharded_weights", "gather_full_tensor", "is_sharded", "run_on_main_process"]


def run_on_main_process[Result](action: Callable[[], Result]) -> Result:
    """Call `action` on the main process only. Every rank returns its result or raises its `InputError`."""
    result: Any = None
    if PartialState().is_main_process:
        try:
            result = action()
        except InputError as error:
            result = error
    result = gather_object([result])[0]
    if isinstance(result, InputError):
        raise result
    return result


def is_sharded() -> bool:
    """Whether the job was launched with an FSDP config."""
    return parse_flag_from_env("ACCELERATE_USE_FSDP") and torch.distributed.is_initialized()


def gather_full_tensor(tensor: Tensor) -> Tensor:
    """Gather an FSDP-sharded tensor, or return an unsharded one as it is. Every rank must call this."""
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def list_tensors(network: nn.Module) -> list[Tensor]:
    return [tensor.detach() for tensor in [*network.parameters(), *network.buffers()]]


@contextmanager
def broadcast_sharded_weights(network: nn.Module) -> Iterator[None]:
    """Wrap the sharding of `network`, then fill its shards from rank 0. Other ranks start with meta tensors."""
    sources = list_tensors(network)
    yield
    device = PartialState().device
    network.to_empty(device=device)
    for target, source in zip(list_tensors(network), sources, strict=True):
        tensor = source.to(device) if PartialState().is_main_process else torch.empty_like(source, device=device)
        torch.distributed.broadcast(tensor, 0)
        target.copy_(shard_like(target, tensor))


def shard_like(target: Tensor, tensor: Tensor) -> Tensor:
    """Return this rank's shard of `tensor`, with the layout of `target`. Every rank must pass the full tensor."""
    if isinstance(target, DTensor):
        return distribute_tensor(tensor, target.device_mesh, target.placements, src_data_rank=None)
    return tensor.to(target.device)
