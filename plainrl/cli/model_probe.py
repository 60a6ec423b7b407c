"""Run a model on given tokens for `plainrl analyze`, with grpo.py's own loading, packing and sampling."""

from collections.abc import Callable
from itertools import batched
from typing import Any

import torch
from torch import Tensor, nn

import grpo
from plainrl.analysis.contamination import average_scores, score_continuation, split_question
from plainrl.analysis.problems import Problem
from plainrl.data.messages import get_last_question
from plainrl.data.prompt import Prompt
from plainrl.data.rows import UNTEMPLATED_PROMPT
from plainrl.runs.logs import Record
from utils.completions import Completion, Turn
from utils.models import get_model_source
from utils.packing import TokenOutputs, can_share_prefixes
from utils.precision import compute_float32_logits
from utils.sampler import TorchSampler
from utils.segments import Episode, list_turns, split_segments
from utils.tokenization import build_stop_criteria, decode_completion, load_tokenizer

type Statistic = Callable[[Tensor, Tensor], Tensor]  # logits [tokens, vocabulary] and targets [tokens] -> [tokens]

BATCH_SIZE = 256  # completions; bounds the padded outputs, while --micro-batch-tokens bounds the activations


def decode_episode(sample: Record) -> Episode:
    """The tokens of a row of eval_samples.jsonl. A completion is an episode with one turn."""
    ids = sample["completion_ids"]
    rows = sample.get("turns") or [{"span": (0, len(ids))}]
    turns = [Turn("", "", row["span"], segment=row.get("segment", 0)) for row in rows]
    return Episode(Prompt(sample["prompt_ids"], {}, ""), sample["group"], ids=ids, turns=turns)


class StatisticPolicy(grpo.Policy):
    """Return each token's log-prob at temperature 1, and `statistic` in place of the entropy."""

    statistic: Statistic

    def compute_token_logprobs(self, states: Tensor, targets: Tensor, with_entropy: bool) -> TokenOutputs:
        head = self.model.get_output_embeddings()
        logits = compute_float32_logits(states, head) if self.has_linear_head else states.float()
        logprobs = -nn.functional.cross_entropy(logits, targets, reduction="none")
        return TokenOutputs(logprobs, self.statistic(logits, targets).float())


class ModelProbe:
    """A frozen model on the device."""

    def __init__(self, args: grpo.Args) -> None:
        accelerator = grpo.create_accelerator()
        self.args = args
        self.tokenizer = load_tokenizer(args)
        self.model = grpo.load_model(args, trainable=False).to(accelerator.device)
        self.policy = StatisticPolicy(self.model, args)
        self.batcher = grpo.MicroBatcher(accelerator, args, can_share_prefixes(self.model, args))

    def score_tokens(self, samples: list[Record], statistic: Statistic) -> tuple[list[list[float]], list[list[float]]]:
        """For each sample, the log-prob and the `statistic` of each of its `completion_ids`; 0 if not sampled."""
        self.policy.statistic = statistic
        logprobs: list[list[float]] = []
        statistics: list[list[float]] = []
        for episodes in batched(map(decode_episode, samples), BATCH_SIZE, strict=False):
            segments = split_segments(list(episodes))  # each token is scored in the context in which it was sampled
            outputs = self.batcher.infer(self.policy, list(segments), with_entropy=True).cpu()
            turns = list_turns(list(episodes))
            values = [torch.zeros(len(episode.ids), 2) for episode in episodes]
            for segment, output in zip(segments, outputs):
                for turn_index, span in segment.spans.items():
                    values[segment.episode][slice(*turns[turn_index].span)] = output[slice(*span)]
            logprobs += [value[:, 0].tolist() for value in values]
            statistics += [value[:, 1].tolist() for value in values]
        return logprobs, statistics

    def generate_continuations(self, texts: list[str], extra_tokens: list[int]) -> list[str]:
        """Continue each text greedily, without a chat template, for the token limit plus its `extra_tokens`."""
        limit = self.args.eval_max_new_tokens or self.args.max_new_tokens
        completions = [
            Completion(Prompt(self.tokenizer.encode(text), {}, ""), index, max_tokens=limit + extra)
            for index, (text, extra) in enumerate(zip(texts, extra_tokens))
        ]
        longest = max((len(c.prompt.ids) + c.max_tokens for c in completions), default=1)
        max_length = int(min(longest, get_model_source(self.args).context_length))
        sampler = TorchSampler(self.model, build_stop_criteria(self.model, self.tokenizer), max_length, self.args)
        grpo.generate_completions(sampler, completions, 0.0)
        outputs = [c.ids[:-1] if c.finish_reason == "token" else c.ids for c in completions]
        return [decode_completion(self.tokenizer, ids) for ids in outputs]

    def measure_contamination(self, problems: list[Problem], fraction: float) -> Record:
        """The mean scores of the continuations from the first `fraction` of each question."""
        cases: list[tuple[str, list[str], Any]] = []
        for row in (problem.first_row for problem in problems):
            prompt = row.get("added_columns", {}).get(UNTEMPLATED_PROMPT) or row["prompt"]
            if parts := split_question(get_last_question(prompt)["content"], fraction):
                cases.append((*parts, row["answer"]))
        remainder_lengths = [len(self.tokenizer.encode(" ".join(remainder))) for _, remainder, _ in cases]
        texts = self.generate_continuations([prefix for prefix, _, _ in cases], remainder_lengths)
        scores = [score_continuation(remainder, text, answer) for (_, remainder, answer), text in zip(cases, texts)]
        return average_scores(scores)
