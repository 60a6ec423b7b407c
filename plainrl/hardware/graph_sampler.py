"""Continuous batching over a `SlotDecoder`. The host reads the sampled tokens once per SYNC_INTERVAL decode steps."""

import random
from collections import defaultdict, deque
from collections.abc import Callable, Generator
from dataclasses import dataclass
from itertools import batched
from typing import Any

import numpy as np
import torch
from torch import Tensor

from plainrl.hardware.attention import copy_to_device
from plainrl.hardware.slot_decoder import SlotDecoder, validate_model

SYNC_INTERVAL = 16
MIN_ROW_COUNT = 8  # there is one graph for each power of two from here on
MAX_PREFILL_TOKENS = 16_384

type Output = tuple[list[int], list[float]]


@dataclass
class Sequence:
    """A request in a slot."""

    index: int
    request: Any
    output: Output
    rng: random.Random

    @property
    def ids(self) -> list[int]:
        return self.request.ids + self.output[0]


class GraphEngine:
    """Generate for `GenerationRequest`s. The caller supplies the sampling and the stopping logic.

    `sample_tokens(logits, uniforms, request)` returns tensors of tokens and log-probs, without host synchronisation.
    `append_token(output, token, logprob, request)` extends the output, and returns whether the request is finished.
    """

    def __init__(
        self,
        model: Any,
        dtype: torch.dtype,
        use_compile: bool,
        sample_tokens: Callable[[Tensor, Tensor, Any], tuple[Tensor, Tensor]],
        append_token: Callable[[Output, int, float, Any], bool],
    ) -> None:
        validate_model(model)
        self.decoder = SlotDecoder(model, dtype, use_compile)
        self.sample_tokens = sample_tokens
        self.append_token = append_token
        self.cached_prefixes: dict[int, tuple[int, ...]] = {}  # free slot -> the tokens whose keys and values it keeps

    @torch.no_grad()
    def load_weights(self) -> None:
        self.decoder.load_weights()
        self.cached_prefixes = {}

    @torch.no_grad()
    def stream(self, requests: list[Any], outputs: list[Output]) -> Generator[list[int]]:
        """Extend `outputs` in place. After each synchronisation, yield the indices of the unfinished requests."""
        if not requests:
            return
        if self.decoder.reserve_slots(len(requests), max(len(r.ids) + r.max_tokens for r in requests)):
            self.cached_prefixes = {}
        pending = deque(
            Sequence(i, r, output, random.Random(r.seed)) for i, (r, output) in enumerate(zip(requests, outputs))
        )
        running: dict[int, Sequence] = {}  # by slot
        while pending or running:
            self.admit_sequences(pending, running)
            self.decode_interval(running)
            yield [sequence.index for sequence in (*running.values(), *pending)]

    def admit_sequences(self, pending: deque[Sequence], running: dict[int, Sequence]) -> None:
        """Fill the free slots, and cache all but the last token of each new sequence. Duplicates are computed once."""
        free_slots = [slot for slot in range(self.decoder.slot_count) if slot not in running]
        admitted = [pending.popleft() for _ in range(min(len(free_slots), len(pending)))]
        prefixes = [tuple(sequence.ids[:-1]) for sequence in admitted]
        hits = self.take_cached_slots(prefixes)
        taken = {slot for slot, _ in hits.values()}
        empty_slots = iter(sorted(set(free_slots) - taken, key=lambda slot: (slot in self.cached_prefixes, slot)))
        first_slots: dict[tuple[int, ...], int] = {}
        prefills, copies = [], []
        for i, (sequence, prefix) in enumerate(zip(admitted, prefixes)):
            slot, cached_length = hits.get(i) or (next(empty_slots), 0)
            self.cached_prefixes.pop(slot, None)
            running[slot] = sequence
            if first_slots.setdefault(prefix, slot) != slot:
                copies.append((first_slots[prefix], slot, len(prefix)))
            elif len(prefix) > cached_length:
                prefills.append((slot, cached_length, list(prefix[cached_length:])))
        max_length = max((len(ids) for _, _, ids in prefills), default=1)
        for batch in batched(prefills, max(1, MAX_PREFILL_TOKENS // max_length), strict=False):
            self.decoder.prefill(list(batch))
        if copies:
            sources, targets, lengths = map(list, zip(*copies))
            self.decoder.copy_slots(sources, targets, max(lengths))

    def take_cached_slots(self, prefixes: list[tuple[int, ...]]) -> dict[int, tuple[int, int]]:
        """For each prefix that continues a cached one, by its index: that slot, and the number of cached tokens."""
        slots_by_prefix = defaultdict(list)
        for slot, cached in self.cached_prefixes.items():
            slots_by_prefix[cached].append(slot)
        lengths = sorted(set(map(len, slots_by_prefix)), reverse=True)
        hits = {}
        for i, prefix in enumerate(prefixes):
            if length := next((n for n in lengths if n <= len(prefix) and slots_by_prefix.get(prefix[:n])), 0):
                hits[i] = slots_by_prefix[prefix[:length]].pop(), length
        return hits

    def decode_interval(self, running: dict[int, Sequence]) -> None:
        """Decode several steps without waiting for the device, then remove the finished sequences from `running`."""
        slots = sorted(running)
        sequences = [running[slot] for slot in slots]
        remaining_counts = [s.request.max_tokens - len(s.output[0]) for s in sequences]
        step_count = min(SYNC_INTERVAL, max(remaining_counts))
        # Rows: token, position, slot and last position. A finished row stays at its last position.
        rows = np.zeros((4, max(MIN_ROW_COUNT, 2 ** (len(slots) - 1).bit_length())), np.int64)
        rows[2] = self.decoder.slot_count
        rows[:3, : len(slots)] = np.array([(s.ids[-1], len(s.ids) - 1, slot) for slot, s in zip(slots, sequences)]).T
        rows[3, : len(slots)] = rows[1, : len(slots)] + remaining_counts
        uniforms = np.array([[1 - s.rng.random() for _ in range(step_count)] for s in sequences], np.float32)
        tokens, logprobs = self.run_steps(rows, uniforms, [sequence.request for sequence in sequences])
        for slot, sequence, *samples in zip(slots, sequences, tokens.tolist(), logprobs.tolist()):
            output, request = sequence.output, sequence.request
            if any(self.append_token(output, token, logprob, request) for token, logprob in zip(*samples)):
                del running[slot]
                if request.keep_kv_cache:
                    self.cached_prefixes[slot] = tuple(sequence.ids[:-1])

    def run_steps(self, rows: np.ndarray, uniforms: np.ndarray, requests: list[Any]) -> tuple[Tensor, Tensor]:
        """The tokens and the log-probs, each [requests, steps], on the device."""
        device = self.decoder.device
        decode_step = self.decoder.get_decode_step(rows.shape[1])
        state, last_positions = copy_to_device(rows[:3], device), copy_to_device(rows[3], device)
        all_uniforms = copy_to_device(uniforms, device)
        by_distribution = defaultdict(list)
        for row_index, request in enumerate(requests):
            by_distribution[request.temperature, request.top_p, request.top_k].append(row_index)
        groups: list[tuple[Any, Any]] = [(requests[0], slice(len(requests)))]  # a slice copies no logits
        if len(by_distribution) > 1:
            groups = [(requests[i[0]], copy_to_device(np.array(i), device)) for i in by_distribution.values()]
        tokens = torch.empty(uniforms.shape, dtype=torch.long, device=device)
        logprobs = torch.empty(uniforms.shape, device=device)
        for step in range(uniforms.shape[1]):
            logits = decode_step(state)
            column = slice(step, step + 1)
            for request, index in groups:
                samples = self.sample_tokens(logits[index], all_uniforms[index, column], request)
                tokens[index, column], logprobs[index, column] = samples
            state[0, : len(requests)] = tokens[:, step]
            state[1] = torch.minimum(state[1] + 1, last_positions)
        return tokens, logprobs
