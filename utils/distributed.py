"""Split work across processes, and combine the results."""

from collections import defaultdict

from accelerate import PartialState
from accelerate.utils import gather_object
from torch import Tensor


def get_rank_slice[Item](items: list[Item]) -> list[Item]:
    """This process's contiguous part of `items`."""
    rank = PartialState().process_index
    world_size = PartialState().num_processes
    return items[len(items) * rank // world_size : len(items) * (rank + 1) // world_size]


def gather_tensor_parallel_requests[Item](requests: list[Item], size: int) -> tuple[list[Item], slice]:
    """The requests of the `size` consecutive ranks that form one engine, and the slice that this rank contributed."""
    if size == 1:
        return requests, slice(0, len(requests))
    rank = PartialState().process_index
    rank_requests = gather_object([requests])[rank - rank % size :][:size]
    start = sum(map(len, rank_requests[: rank % size]))
    return [request for part in rank_requests for request in part], slice(start, start + len(requests))


def all_reduce_metrics(metrics: dict[str, Tensor]) -> dict[str, float]:
    """Sum each metric over the processes. A process may lack some of the keys."""
    totals: dict[str, float] = defaultdict(float)
    for rank_metrics in gather_object([{name: value.item() for name, value in metrics.items()}]):
        for name, value in rank_metrics.items():
            totals[name] += value
    return dict(totals)
