"""Conversion between text and tokens, and the criteria that end a completion."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from plainrl.data import ChatFormat, Prompt
from utils.completions import FinishReason
from utils.models import get_model_source


@dataclass(frozen=True)
class StopCriteria:
    """The token ids and the strings that end a completion."""

    ids: list[int]
    strings: Sequence[str] = ()
    tokenizer: Any = None

    def get_finish_reason(self, ids: list[int]) -> FinishReason | None:
        """Whether the last of `ids` is a stop token, or completes a stop string."""
        if ids[-1] in self.ids:
            return "token"
        if not self.strings:
            return None
        # A token has at least one byte. Decode one extra token, since decoding may drop the first token's space.
        tail = ids[-max(len(string.encode()) for string in self.strings) - 1 :]
        text = self.decode(tail)
        matches = [string for string in self.strings if string in text]
        is_new_match = any(text.count(string) > self.decode(tail[:-1]).count(string) for string in matches)
        return "string" if is_new_match else None

    def decode(self, ids: list[int]) -> str:
        return self.tokenizer.decode(ids, skip_special_tokens=False, clean_up_tokenization_spaces=False)


def build_stop_criteria(model: Any, tokenizer: Any, strings: Sequence[str] = ()) -> StopCriteria:
    """Stop at every EOS token and at the chat template's end-of-turn marker, which can differ in a base model."""
    eos_ids = model.generation_config.eos_token_id  # None, an int or a list
    chat_format = ChatFormat(tokenizer)
    ids = {tokenizer.eos_token_id, chat_format.end_of_turn_id, *(eos_ids if isinstance(eos_ids, list) else [eos_ids])}
    return StopCriteria(sorted(i for i in ids if i is not None), chat_format.get_stop_strings(strings), tokenizer)


def load_tokenizer(args: Any) -> Any:
    """The tokenizer of --model. --chat-template replaces its template."""
    return get_model_source(args).load_tokenizer(args.chat_template)


def tokenize_prompts(rows: list[dict[str, Any]], tokenizer: Any, args: Any, max_tokens: float) -> list[Prompt]:
    """Apply the run's chat format to rows that the loop creates. A prompt longer than `max_tokens` gets no ids."""
    return ChatFormat(tokenizer, args.system_prompt, args.chat_template_kwargs).tokenize_rows(rows, "", max_tokens)


def decode_completion(tokenizer: Any, ids: list[int]) -> str:
    """The text that rewards receive: without end-of-turn markers, but with tags such as </think>."""
    return ChatFormat(tokenizer).decode_completion(ids)
