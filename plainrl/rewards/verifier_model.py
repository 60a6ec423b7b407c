"""The frozen causal LM of a generative verifier. Its prompts and labels have the ids that sft.py trains on."""

import re
from collections.abc import Iterator
from functools import cached_property
from itertools import batched
from typing import Any

import torch
from accelerate import PartialState
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import GenerationConfig

from plainrl.data.chat_format import ChatFormat
from plainrl.data.conversation import Renderer
from plainrl.data.prompt import Prompt
from plainrl.data.replies import ReplyEncoder, load_stop_tokens
from plainrl.errors import InputError
from plainrl.hardware.devices import get_compute_dtype
from plainrl.models.loading import ModelSource
from plainrl.rewards.reward_model import BATCH_TOKENS
from plainrl.rewards.thinking import strip_reasoning
from plainrl.runs.config import get_prompt_settings

LOGIT_RANGE = 50.0  # a label's logit is clamped to at most this far below the largest logit


def compute_label_log_odds(logits: Tensor, label_ids: list[int]) -> Tensor:
    """log p(first label) - log p(second label). [N, vocabulary] -> [N]"""
    label_logits = (logits[:, label_ids] - logits.amax(1, keepdim=True)).clamp(min=-LOGIT_RANGE)
    return label_logits[:, 0] - label_logits[:, 1]


class VerifierModel:
    """The weights load on first use, so a script that trains the verifier can use this class only to tokenize."""

    def __init__(self, name: str, labels: tuple[str, str], chat_format: ChatFormat | None) -> None:
        self.source, self.labels = ModelSource(name), labels
        self.chat_format = chat_format or ChatFormat(self.source.load_tokenizer(), **get_prompt_settings(name))
        self.tokenizer = self.chat_format.tokenizer
        self.context_length = int(min(self.source.context_length, 2**31))
        self.stop_tokens = load_stop_tokens(name, self.tokenizer, self.chat_format.chat_template_kwargs)
        special_tokens = [token.content for token in self.tokenizer.added_tokens_decoder.values() if token.special]
        self.special_token_pattern = re.compile("|".join(map(re.escape, special_tokens)) or "(?!)")

    @cached_property
    def model(self) -> Any:
        with torch.random.fork_rng(devices=[]):
            model = self.source.load_model(dtype=get_compute_dtype("auto"))
        model.generation_config = GenerationConfig()  # a saved top-p or repetition penalty would bias the judgments
        return model.requires_grad_(False).eval().to(PartialState().device)

    @cached_property
    def label_replies(self) -> list[list[int]]:
        """For each label, the ids of a reply up to that label. A template may prepend an empty reasoning block."""
        settings = self.chat_format
        renderer = Renderer(self.tokenizer, settings.chat_template_kwargs)
        encoder = ReplyEncoder(renderer, settings.system_prompt, self.stop_tokens, self.context_length)
        replies = [encoder.encode_reply({"prompt": "?"}, label)[0].ids for label in self.labels]
        prefix_length = next((index for index, ids in enumerate(zip(*replies)) if ids[0] != ids[1]), 0)
        for label, ids in zip(self.labels, replies):
            if self.tokenizer.decode(ids[prefix_length : prefix_length + 1]).strip() != label.strip():
                hint = "choose other labels, or set sample_count above 0"
                raise InputError(f"the label {label!r} is not one token of {self.source.name}; {hint}")
        return [ids[: prefix_length + 1] for ids in replies]

    @property
    def label_ids(self) -> list[int]:
        return [ids[-1] for ids in self.label_replies]

    def validate(self, max_new_tokens: int | None) -> None:
        """Check the labels or, for sampled judgments, their token limit."""
        if max_new_tokens is None:
            _ = self.label_ids
        elif max_new_tokens >= self.context_length:
            limit = f"the {self.context_length} tokens of {self.source.name}'s context"
            raise InputError(f"the verifier's max_new_tokens is {max_new_tokens}, but must be less than {limit}")

    def remove_special_tokens(self, text: str) -> str:
        """A policy can spell a special token in ordinary tokens, which this tokenizer would encode as the real one."""
        return self.special_token_pattern.sub(" ", text)

    def encode_prompt(self, text: str, reserved_tokens: int) -> Prompt:
        """As for a reward model, an overlong prompt is truncated on the left."""
        [prompt] = self.chat_format.tokenize_rows([{"prompt": text}], "", float("inf"))
        prompt.ids = prompt.ids[reserved_tokens - self.context_length :]
        return prompt

    def encode_for_label(self, text: str) -> list[int]:
        reply_ids = self.label_replies[0]
        return self.encode_prompt(text, len(reply_ids)).ids + reply_ids[:-1]

    def iterate_batches(self, sequences: list[list[int]], new_tokens: int) -> Iterator[dict[str, Tensor]]:
        """Yield the model's inputs, padded on the left."""
        batch_size = max(1, BATCH_TOKENS // (max(map(len, sequences), default=0) + new_tokens))
        for batch in batched(sequences, batch_size, strict=False):
            rows = [torch.tensor(ids, device=self.model.device) for ids in batch]
            padded = pad_sequence(rows, batch_first=True, padding_value=-1, padding_side="left")
            yield {"input_ids": padded.clamp(min=0), "attention_mask": (padded >= 0).long()}

    @torch.no_grad()
    def compute_log_odds(self, texts: list[str]) -> list[float]:
        log_odds = []
        for inputs in self.iterate_batches(list(map(self.encode_for_label, texts)), 1):
            position_ids = (inputs["attention_mask"].cumsum(1) - 1).clamp(min=0)
            logits = self.model(**inputs, position_ids=position_ids, use_cache=False, logits_to_keep=1).logits
            log_odds += compute_label_log_odds(logits[:, -1].float(), self.label_ids).tolist()
        return log_odds

    def sample_judgments(self, texts: list[str], sample_count: int, max_new_tokens: int) -> list[tuple[str, ...]]:
        """For each prompt, the text of each sample after its reasoning block. A truncated sample is empty."""
        prompts = [self.encode_prompt(text, max_new_tokens) for text in texts]
        prompts = [prompt for prompt in prompts for _ in range(sample_count)]
        encoded = self.tokenizer(self.stop_tokens, add_special_tokens=False)["input_ids"]
        stop_ids = [ids[0] for ids in encoded if len(ids) == 1]
        options = dict(do_sample=True, top_k=0, max_new_tokens=max_new_tokens, eos_token_id=stop_ids)
        samples = []
        for inputs in self.iterate_batches([prompt.ids for prompt in prompts], max_new_tokens):
            output = self.model.generate(**inputs, **options, pad_token_id=stop_ids[0])
            samples += output[:, inputs["input_ids"].shape[1] :].tolist()
        judgments = []
        for prompt, ids in zip(prompts, samples):
            length = next((index for index, token in enumerate(ids) if token in stop_ids), 0)
            text = self.chat_format.decode_completion(ids[:length])
            judgments.append(strip_reasoning(text, prompt.opens_thinking) or "")
        return list(batched(judgments, sample_count, strict=True))
