"""Measure the sparsity and the rank of the difference between two models' weights."""

import math
from collections.abc import Mapping
from pathlib import Path
from statistics import fmean

import torch
from torch import Tensor

from plainrl.analysis.settings import read_run_config
from plainrl.runs.config import resolve_stored_path
from plainrl.runs.logs import Record
from plainrl.runs.migration import get_stored_precision

TOLERANCE = 1e-5  # a weight that differs by at most this is unchanged


def find_initial_weights(base: str, trained: str) -> str | None:
    """The model with which to compare the float32 weights of `trained`, or None if there is none.

    A 16-bit run dithers its float32 weights, and that noise is not an update. RUN/model-0 has the same noise.
    """
    config = read_run_config(trained)
    if not config or config["args"].get("lora_rank") or get_stored_precision(config) == "float32":
        return base
    run_directory = Path(trained).resolve().parent
    if Path(base).resolve().parent == run_directory or read_run_config(base):
        return base  # a run saved it in float32, so its weights were not dithered again
    started_from = resolve_stored_path(config["args"]["model"], run_directory, config)
    if Path(started_from).resolve() == Path(base).resolve() and (run_directory / "model-0").is_dir():
        return str(run_directory / "model-0")
    return None


def compute_relative_rank(base: Tensor, trained: Tensor) -> float:
    """The rank of the difference of two float32 matrices, over their smaller dimension."""
    # Storing a low-rank update rounds each weight, which adds a matrix of full rank and of about this spectral norm.
    noise = torch.finfo(torch.float32).eps * trained.abs().max().item() * sum(map(math.sqrt, trained.shape))
    difference = trained - base
    if not difference.any():
        return 0.0
    rtol = torch.finfo(torch.float32).eps * math.sqrt(max(trained.shape))  # the error of the decomposition itself
    return torch.linalg.matrix_rank(difference, atol=noise, rtol=rtol).item() / min(trained.shape)


@torch.no_grad()
def measure_update(
    base: Mapping[str, Tensor], trained: Mapping[str, Tensor], dtype: torch.dtype, device: torch.device | str = "cpu"
) -> Record:
    """After rounding both models to `dtype`: the fraction of unchanged weights, and each matrix's relative rank."""
    unchanged_count = 0
    matrices = {}
    for name in trained:
        old, new = (weights[name].to(device, dtype).float() for weights in (base, trained))
        count = int(((new - old).abs() <= TOLERANCE).sum())
        unchanged_count += count
        if new.dim() == 2:
            matrices[name] = {"sparsity": count / new.numel(), "relative_rank": compute_relative_rank(old, new)}
    return {
        "sparsity": unchanged_count / sum(weight.numel() for weight in trained.values()),
        "relative_rank": fmean(matrix["relative_rank"] for matrix in matrices.values()) if matrices else None,
        "matrices": matrices,
    }


def has_same_shapes(base: Mapping[str, Tensor], trained: Mapping[str, Tensor]) -> bool:
    return base.keys() == trained.keys() and all(base[name].shape == trained[name].shape for name in base)
