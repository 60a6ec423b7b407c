"""Compare two models' distributions over the tokens of the same completions."""

import math
from collections import defaultdict
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from plainrl.runs.logs import Record

BRANCHING_MASS = 0.95
TOP_TOKEN_COUNT = 20
DECIMALS = 3  # of the per-token values in samples.jsonl


def compute_branching_factor(logits: Tensor) -> Tensor:
    """The size of the smallest set of tokens whose probability is at least 0.95. [tokens, vocabulary] -> [tokens]"""
    probs = logits.softmax(1)
    # Sorting a whole vocabulary is slow, and most distributions reach the mass within their first few tokens.
    mass = probs.topk(min(256, probs.shape[1])).values.cumsum(1)
    sizes = (mass < BRANCHING_MASS).sum(1) + 1
    is_flat = mass[:, -1] < BRANCHING_MASS
    sizes[is_flat] = (probs[is_flat].sort(1, descending=True).values.cumsum(1) < BRANCHING_MASS).sum(1) + 1
    return sizes


def list_sampled_indices(sample: Record) -> list[int]:
    """The indices in `completion_ids` of the tokens that the model generated, without an episode's observations."""
    return [
        i for i, is_sampled in enumerate(sample.get("sampled") or [1] * len(sample["completion_ids"])) if is_sampled
    ]


def compute_token_mean(samples: list[Record], values: list[list[float]]) -> float:
    """The mean of `values`, which has one list for each sample, over all sampled tokens."""
    return fmean(row[i] for sample, row in zip(samples, values, strict=True) for i in list_sampled_indices(sample))


def add_shifts(sample: Record, trained: list[float], base: list[float], is_base_argmax: list[float]) -> Record:
    """The row of an analysis's samples.jsonl. `trained` and `base` are the log-probs of the completion's tokens."""
    shifts = [trained_logprob - base_logprob for trained_logprob, base_logprob in zip(trained, base, strict=True)]
    values = {"logprobs": trained, "base_logprobs": base, "logprob_shifts": shifts}
    rounded = {name: [round(value, DECIMALS) for value in row] for name, row in values.items()}
    return sample | rounded | {"base_top1": list(map(bool, is_base_argmax))}


def summarize_shifts(
    samples: list[Record],
    trained: list[list[float]],
    base: list[list[float]],
    is_base_argmax: list[list[float]],
    tokenizer: Any,
) -> Record:
    """The mean shift, trained minus base, and the token ids with the largest sum of absolute shifts."""
    shifts_by_id = defaultdict(list)
    for sample, trained_row, base_row in zip(samples, trained, base, strict=True):
        for index in list_sampled_indices(sample):
            shifts_by_id[sample["completion_ids"][index]].append(trained_row[index] - base_row[index])
    totals = {token_id: math.fsum(map(abs, shifts)) for token_id, shifts in shifts_by_id.items()}
    top_ids = sorted(filter(totals.get, totals), key=lambda token_id: -totals[token_id])[:TOP_TOKEN_COUNT]
    shifts = torch.tensor([shift for values in shifts_by_id.values() for shift in values], dtype=torch.float64)
    return {
        "token_count": len(shifts),
        "top1_agreement": compute_token_mean(samples, is_base_argmax),
        "logprob_shift": shifts.mean().item(),
        "top_tokens": [
            {
                "id": token_id,
                "text": tokenizer.decode([token_id]),
                "count": len(shifts_by_id[token_id]),
                "logprob_shift": fmean(shifts_by_id[token_id]),
                "total_absolute_shift": totals[token_id],
            }
            for token_id in top_ids
        ],
    }
