"""Score prompt and completion with a sequence classifier, specified as MODEL, MODEL:LABEL or MODEL:pair."""

import logging
import os
from contextlib import suppress
from typing import Any

import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer, BatchEncoding

from plainrl.data.chat_format import parse_tools
from plainrl.data.conversation import PROBE_USER, Renderer
from plainrl.data.messages import get_prompt_text, to_messages
from plainrl.data.rows import Row
from plainrl.errors import InputError
from plainrl.models.loading import filter_load_report
from plainrl.rewards.thinking import get_replies_after_reasoning

BATCH_TOKENS = 8192


class RewardModel:
    """The score is the logit of a single-output model, or otherwise the probability of one label."""

    is_binary = False

    def __init__(self, spec: str, device: str, dtype: torch.dtype | None) -> None:
        path, *suffixes = [spec] if os.path.isdir(spec) else spec.split(":")
        self.uses_text_pairs = suffixes[-1:] == ["pair"]
        self.model, self.tokenizer = load_classifier(path, dtype or torch.float32)
        self.model.to(device).eval()
        self.renderer = Renderer(self.tokenizer)
        self.label_index = get_label_index(
            spec, ":".join(suffixes[:-1] if self.uses_text_pairs else suffixes), self.model.config.id2label
        )
        self.max_length = min(self.tokenizer.model_max_length, get_max_positions(self.model))
        self.tokenizer.truncation_side = "left"  # truncate the start of the prompt, not the completion
        self.tokenizer.padding_side = "right"
        # A decoder locates each sequence's last token with config.pad_token_id. Without it, the batch size must be 1.
        self.tokenizer.pad_token_id = getattr(self.model.config.get_text_config(), "pad_token_id", None)

    def validate_rows(self, rows: list[Row]) -> None:
        """Raise before training if the chat template rejects or omits any sequence of roles."""
        chats = [row["prompt"] for row in rows if isinstance(row["prompt"], list) and not self.uses_text_pairs]
        for chat in {tuple((m["role"], "tool_calls" in m) for m in chat): chat for chat in chats}.values():
            render_conversation(self.renderer, chat, "")

    def __call__(self, completions: list[Any], rows: list[Row], opens_thinking: list[bool | None]) -> list[float]:
        replies = get_replies_after_reasoning(completions, opens_thinking)
        return self.score_encodings(list(map(self.encode_completion, rows, replies, strict=True)))

    def score_encodings(self, encodings: list[BatchEncoding]) -> list[float]:
        pending_indices = sorted(range(len(encodings)), key=lambda i: -len(encodings[i].input_ids))
        scores: dict[int, float] = {}
        while pending_indices:
            batch_size = (
                max(1, BATCH_TOKENS // len(encodings[pending_indices[0]].input_ids)) if self.tokenizer.pad_token else 1
            )
            batch, pending_indices = pending_indices[:batch_size], pending_indices[batch_size:]
            scores.update(zip(batch, self.score_batch([encodings[i] for i in batch])))
        return [scores[i] for i in range(len(encodings))]

    def encode_completion(self, row: Row, completion: str) -> BatchEncoding:
        options = {"truncation": True, "max_length": self.max_length, "return_attention_mask": True}
        if self.uses_text_pairs:
            return self.tokenizer(get_prompt_text(row["prompt"]), completion, **options)
        tools = parse_tools(row)
        if tools and self.renderer.find_omission([PROBE_USER], tools):  # they are for the policy's template
            tools = None
        text = render_conversation(self.renderer, row["prompt"], completion, tools)
        needs_special_tokens = not self.tokenizer.chat_template  # a chat template inserts them itself
        return self.tokenizer(text, add_special_tokens=needs_special_tokens, return_token_type_ids=False, **options)

    @torch.no_grad()
    def score_batch(self, encodings: list[BatchEncoding]) -> list[float]:
        inputs = self.tokenizer.pad(encodings, padding=len(encodings) > 1, return_tensors="pt").to(self.model.device)
        logits = self.model(**inputs).logits.float()  # [sequences, labels]
        if logits.shape[1] == 1 or self.model.config.problem_type == "regression":
            return logits[:, self.label_index].tolist()
        is_multi_label = self.model.config.problem_type == "multi_label_classification"
        return (logits.sigmoid() if is_multi_label else logits.softmax(-1))[:, self.label_index].tolist()


def render_conversation(
    renderer: Renderer, prompt: str | list[Row], reply: str | list[Row], tools: list[Row] | None = None
) -> str:
    """The reward model's input: its chat template's output or, without a template, prompt plus reply."""
    replies = [{"role": "assistant", "content": reply}] if isinstance(reply, str) else reply
    messages = [*to_messages(prompt, None), *replies]
    if not renderer.template:
        renderer.validate_messages(replies, tools, is_prompt=False)
        separator = "" if isinstance(prompt, str) and len(replies) == 1 else "\n"
        texts = [renderer.adapt_message(message)["content"] for message in messages]
        return separator.join(texts) or " "  # the input must have at least one token
    if messages[0]["role"] in ("system", "developer") and messages[1]["role"] == "user":
        with suppress(InputError):
            if not renderer.find_omission(messages, tools, is_prompt=False):
                return renderer.render(messages, tools, is_prompt=False)
        # Some templates have no system role, so prepend the system text to the user message.
        messages[:2] = [{"role": "user", "content": get_prompt_text(messages[:2])}]
    try:
        renderer.validate_messages(messages, tools, is_prompt=False)
    except InputError as error:
        reason = str(error.__cause__ or renderer.find_omission(messages, tools, is_prompt=False)).partition("\n")[0]
        problem = f"rejected a prompt ({reason})" if error.__cause__ else f"omits {reason}"
        raise InputError(f"the reward model's chat template {problem}; change the data or the template") from None
    return renderer.render(messages, tools, is_prompt=False)


def load_classifier(path: str, dtype: torch.dtype) -> tuple[Any, Any]:
    """The model and its tokenizer. Raise InputError if the loaded head differs from the checkpoint's."""
    logging.getLogger("transformers.modeling_utils").addFilter(filter_load_report)
    try:
        with torch.random.fork_rng(devices=[]):
            model, loading_info = AutoModelForSequenceClassification.from_pretrained(
                path, dtype=dtype, output_loading_info=True, trust_remote_code=False
            )
        tokenizer = AutoTokenizer.from_pretrained(path, trust_remote_code=False)
    except Exception as error:  # the hub, the network and each file format raise different exception types
        reason = str(error).strip().partition("\n")[0]
        raise InputError(f"--reward {path} could not be loaded as a reward model: {reason}") from error
    if loading_info["missing_keys"]:
        raise InputError(f"--reward {path} is not a trained sequence classifier: its head has no saved weights")
    head_names = {name for name, module in model.named_children() if module is not model.base_model}
    if dropped_keys := [key for key in loading_info["unexpected_keys"] if key.partition(".")[0] in head_names]:
        hint = "load it in a reward function, and pass --reward FILE.py:FUNCTION"
        raise InputError(f"--reward {path}: transformers would drop its head's {min(dropped_keys)}; {hint}")
    return model, tokenizer


def get_max_positions(model: Any) -> int:
    """The maximum sequence length. In RoBERTa and similar models, position ids start after `padding_idx`."""
    embeddings = [module for name, module in model.named_modules() if name.endswith(".position_embeddings")]
    offsets = [
        embedding.padding_idx + 1 for embedding in embeddings if getattr(embedding, "padding_idx", None) is not None
    ]
    return getattr(model.config.get_text_config(), "max_position_embeddings", 1 << 20) - max(offsets, default=0)


def get_label_index(spec: str, label: str, id2label: dict[int, str]) -> int:
    """The index of `label`. The default is the label "positive", or else the last of at most two labels."""
    indices = {text.lower(): index for index, text in id2label.items()}
    if (label or "positive").lower() in indices:
        return indices[(label or "positive").lower()]
    if not label and len(id2label) <= 2:
        return len(id2label) - 1
    raise InputError(f"--reward {spec}: pass MODEL:LABEL with one of the labels {', '.join(id2label.values())}")
