"""Parse the <think> and <answer> tags of a reasoning model. The prompt may already end inside a reasoning block."""

import re
from typing import Any

from plainrl.data.conversation import parse_completion
from plainrl.data.messages import THINKING_TAGS, get_prompt_text

# The content between two tags must not be blank or contain other tags.
TAG_CONTENT = r"(?!\s*</(?:think|answer)>)(?:(?!</?(?:think|answer)>).)+"
EXPECTED_FORMAT = re.compile(rf"(?:<think>)?{TAG_CONTENT}</think>\s*<answer>{TAG_CONTENT}</answer>", re.DOTALL)


def normalize_reasoning_tags(completion: str) -> str:
    """Replace each model's reasoning delimiters with <think> and </think>."""
    for start_tag, end_tag in THINKING_TAGS.items():
        completion = completion.replace(start_tag.strip(), "<think>").replace(end_tag, "</think>")
    return completion


def strip_reasoning(completion: str, thinking: bool | None = False) -> str | None:
    """The text after the last reasoning block, or None if it is unclosed. `thinking`: the prompt opened it."""
    return parse_completion(completion, thinking)["content"]


def is_well_formatted(completion: str, thinking: bool | None) -> bool:
    """Exactly one of prompt and completion must open the reasoning block. `thinking` is None if it is unknown."""
    text = normalize_reasoning_tags(completion).strip()
    is_opened_once = thinking is None or thinking != text.startswith("<think>")
    return is_opened_once and bool(EXPECTED_FORMAT.fullmatch(text))


def get_replies_after_reasoning(completions: list[Any], opens_thinking: list[bool | None]) -> list[str]:
    """The text after each reasoning block. A completion whose reasoning never ends has an empty reply."""
    texts = map(get_completion_text, completions)
    return [strip_reasoning(text, is_open) or "" for text, is_open in zip(texts, opens_thinking)]


def get_completion_text(completion: Any) -> str:
    """In TRL's convention, a completion is a string or a list of one message."""
    return str(get_prompt_text(completion))


class FormatReward:
    """The `format` reward: 1 for one reasoning block followed by one <answer> block, otherwise 0."""

    is_binary = True

    def __call__(self, completions: list[Any], opens_thinking: list[bool | None]) -> list[bool]:
        return list(map(is_well_formatted, map(get_completion_text, completions), opens_thinking, strict=True))
