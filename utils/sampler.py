"""The sampler interface, and the samplers that need no vLLM."""

import math
import random
from collections import defaultdict
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import batched, chain, zip_longest
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from plainrl import InputError
from plainrl.hardware import GraphEngine, get_compute_dtype, use_packed_weights
from plainrl.runs import RunDirectory
from utils.kv_cache import (
    PreallocatedKVCache,
    PrefixCache,
    assign_cache_slots,
    can_preallocate_cache,
    get_cache_argument_name,
)
from utils.packing import pad
from utils.precision import autocast
from utils.tokenization import StopCriteria

type GenerationOutput = tuple[list[int], list[float]]  # the sampled token ids and their log-probs
type DecodeIterator = Generator[list[int]]  # after each decode step, the indices of the unfinished requests


@dataclass(frozen=True)
class GenerationRequest:
    """The input and the sampling parameters of one completion."""

    ids: list[int]  # the tokens to continue
    seed: int
    max_tokens: int
    temperature: float  # 0 is greedy
    top_p: float = 1.0  # below 1, the output's log-probs are those of the truncated distribution
    keep_kv_cache: bool = False  # a request of the next call may continue this one
    top_k: int = 0  # 0 keeps every token. It applies before `top_p`, as in vLLM

    def __post_init__(self) -> None:
        if self.max_tokens < 1:
            hint = "Shorten the completion's prefix or increase --max-new-tokens."
            raise InputError(f"max_tokens is {self.max_tokens}, but must be at least 1. {hint}")

    def get_sampling_params(self) -> dict[str, Any]:
        """Keyword arguments for `vllm.SamplingParams`."""
        return {name: getattr(self, name) for name in ("seed", "max_tokens", "temperature", "top_p", "top_k")}


class Sampler(Protocol):
    model: Any
    stops: StopCriteria
    max_length: int  # the maximum number of tokens in a prompt and its completion
    args: Any

    def generate(self, requests: list[GenerationRequest]) -> list[GenerationOutput]:
        """One output for each request, in the same order. Count its tokens with `record_generated_tokens`."""

    def invalidate_weights(self) -> None:
        """Discard all state that was derived from the weights. The next `generate` uses the current weights."""

    def sleep(self) -> None:
        """Free the sampler's memory until the next `generate`."""


@dataclass
class TorchSampler:
    """Decode with the model that is being trained. Completions share a batch row until their tokens differ."""

    model: Any
    stops: StopCriteria
    max_length: int
    args: Any  # for precision, micro_batch_tokens and share_prefix
    prefix_cache: PrefixCache = field(default_factory=dict)  # of the last call's requests with keep_kv_cache

    def invalidate_weights(self) -> None:
        self.prefix_cache = {}

    def sleep(self) -> None:
        self.prefix_cache = {}

    def generate(self, requests: list[GenerationRequest]) -> list[GenerationOutput]:
        outputs: list[GenerationOutput] = [([], []) for _ in requests]
        # Inference mode is faster, but disables autocast's cache, so every step would cast the weights again.
        is_float32 = get_compute_dtype(self.args.precision) == torch.float32
        with torch.inference_mode(is_float32), self.prepare_decoding(requests):
            for _ in chain(*self.iterate_batches(requests, outputs)):
                pass
        return outputs

    def stream(self, requests: list[GenerationRequest], outputs: list[GenerationOutput]) -> DecodeIterator:
        """Extend `outputs` in place by one token per iteration. All batches and their KV caches exist at once."""
        with self.prepare_decoding(requests):
            for unfinished in zip_longest(*self.iterate_batches(requests, outputs), fillvalue=[]):
                yield list(chain(*unfinished))

    @contextmanager
    def prepare_decoding(self, requests: list[GenerationRequest]) -> Iterator[None]:
        max_tokens = max((request.max_tokens for request in requests), default=0)
        packed = use_packed_weights(self.model, len(requests), max_tokens, get_compute_dtype(self.args.precision))
        with torch.no_grad(), autocast(self.model.device, self.args.precision), packed:
            yield

    def iterate_batches(
        self, requests: list[GenerationRequest], outputs: list[GenerationOutput]
    ) -> Iterator[DecodeIterator]:
        # A token needs far less memory in the KV cache than in training, hence the factor of 32.
        max_length = max((len(request.ids) + request.max_tokens for request in requests), default=1)
        batch_size = max(1, 32 * self.args.micro_batch_tokens // max_length)
        by_distribution = defaultdict(list)  # only requests with equal sampling parameters can share a row
        for i, request in enumerate(requests):
            by_distribution[request.temperature, request.top_p, request.top_k].append(i)
        prefix_cache, self.prefix_cache = self.prefix_cache, {}
        for indices in by_distribution.values():
            for batch_indices in batched(indices, batch_size, strict=False):
                yield self.decode({i: requests[i] for i in batch_indices}, outputs, prefix_cache)

    def decode(
        self, requests: dict[int, GenerationRequest], outputs: list[GenerationOutput], prefix_cache: PrefixCache
    ) -> DecodeIterator:
        rngs = {i: random.Random(request.seed) for i, request in requests.items()}
        by_ids = defaultdict(list)
        for i, request in requests.items():
            by_ids[(*request.ids, *outputs[i][0])].append(i)
        rows = list(by_ids.values())  # for each batch row, the indices of the requests that share it
        input_ids = pad([ids[::-1] for ids in by_ids]).flip(1)  # padded on the left
        mask = pad([[1] * len(ids) for ids in by_ids]).flip(1)
        cache: Any = None  # a model with recurrent layers creates its own
        if can_preallocate_cache(self.model):
            max_length = mask.shape[1] + max(request.max_tokens for request in requests.values())
            cache = PreallocatedKVCache(len(requests), max_length, get_compute_dtype(self.args.precision))
            cache.prefill(self.model, list(by_ids), prefix_cache, self.args.micro_batch_tokens, self.args.share_prefix)
            input_ids = input_ids[:, cache.get_seq_length() :]
        cache_argument = get_cache_argument_name(self.model)

        while True:
            position_ids = (mask.cumsum(1) - 1).clamp(min=0)[:, -input_ids.shape[1] :]
            options = {cache_argument: cache, "use_cache": True, "logits_to_keep": 1}
            output = self.model(input_ids, attention_mask=mask, position_ids=position_ids, **options)
            cache = output[cache_argument]
            uniforms = pad([[1 - rngs[i].random() for i in row] for row in rows], 0.0)
            samples = sample_tokens(output.logits[:, -1], uniforms, requests[rows[0][0]])
            tokens, logprobs = map(Tensor.tolist, samples)

            branches = defaultdict(list)  # (row index, token) -> the requests that continue with that token
            for row_index, row in enumerate(rows):
                for i, token, logprob in zip(row, tokens[row_index], logprobs[row_index]):
                    if not append_token(self.stops, outputs[i], token, logprob, requests[i]):
                        branches[row_index, token].append(i)
                    elif requests[i].keep_kv_cache and isinstance(cache, PreallocatedKVCache):
                        prefix = (*requests[i].ids, *outputs[i][0][:-1])  # the last token has no keys or values yet
                        self.prefix_cache[prefix] = cache.copy_row(row_index, len(prefix))
            yield list(chain(*branches.values()))
            if not branches:
                return

            order = assign_cache_slots(list(branches))
            parents, next_tokens = mask.new_tensor(order).unbind(1)
            if [parent for parent, _ in order] != list(range(len(rows))):
                cache.reorder_cache(parents)
            rows = [branches[branch] for branch in order]
            input_ids = next_tokens[:, None]
            mask = nn.functional.pad(mask[parents], (0, 1), value=1)


class CudaGraphSampler(TorchSampler):
    """Like `TorchSampler`, but each decode step is one CUDA graph, and finished rows are refilled."""

    engine: GraphEngine | None = None
    engine_key: Any = None
    is_stale = True

    def invalidate_weights(self) -> None:
        self.is_stale = True

    def generate(self, requests: list[GenerationRequest]) -> list[GenerationOutput]:
        outputs: list[GenerationOutput] = [([], []) for _ in requests]
        for _ in self.stream(requests, outputs):
            pass
        return outputs

    def stream(self, requests: list[GenerationRequest], outputs: list[GenerationOutput]) -> DecodeIterator:
        """Extend `outputs` in place by several tokens per iteration."""
        # A graph records the model and its LoRA scales, which a loop may swap.
        key = (id(self.model), [dict(layer.scaling) for layer in self.model.modules() if hasattr(layer, "lora_A")])
        if self.engine is None or key != self.engine_key:
            dtype, append = get_compute_dtype(self.args.precision), partial(append_token, self.stops)
            self.engine, self.engine_key = GraphEngine(self.model, dtype, self.args.compile, sample_tokens, append), key
        elif self.is_stale:
            self.engine.load_weights()
        self.is_stale = False
        return self.engine.stream(requests, outputs)


def append_token(
    stops: StopCriteria, output: GenerationOutput, token: int, logprob: float, request: GenerationRequest
) -> bool:
    """Extend `output`, and return whether `request` is finished."""
    if math.isnan(logprob):
        raise InputError("the model has diverged: its probabilities are NaN. Use a lower --learning-rate.")
    ids, logprobs = output
    ids.append(token)
    logprobs.append(logprob)
    RunDirectory.record_generated_tokens(1)
    return len(ids) >= request.max_tokens or stops.get_finish_reason(ids) is not None


def sample_tokens(logits: Tensor, uniforms: Tensor, request: GenerationRequest) -> tuple[Tensor, Tensor]:
    """Inverse-CDF sampling: a token and its log-prob for each of `uniforms`, [rows, samples], which are in (0, 1]."""
    logits = logits.float() if request.temperature in (0, 1) else logits.float() / request.temperature
    if request.temperature and 0 < request.top_k < logits.shape[1]:  # ties with the k-th logit are kept
        logits = logits.masked_fill(logits < logits.topk(request.top_k).values[:, -1:], -math.inf)
    probs = logits.softmax(1)  # [rows, vocabulary]
    if request.temperature:
        probs = apply_top_p(probs, request.top_p)
        cdf = probs.cumsum(1)
        tokens = torch.searchsorted(cdf, uniforms * cdf[:, -1:]).clamp(max=probs.shape[1] - 1)
    else:
        tokens = probs.argmax(1, keepdim=True).expand_as(uniforms)
    return tokens, probs.gather(1, tokens).log()


def apply_top_p(probs: Tensor, top_p: float) -> Tensor:
    """Keep the smallest set of tokens whose total probability is at least `top_p`, and renormalise."""
    if top_p >= 1:
        return probs
    sorted_probs, order = probs.sort(1, descending=True)
    preceding_mass = sorted_probs.cumsum(1) - sorted_probs
    truncated = torch.zeros_like(probs).scatter(1, order, sorted_probs * (preceding_mass < top_p))
    return truncated / truncated.sum(1, keepdim=True)
