"""Apply chat templates: tokenize prompts, find the end-of-turn token, and decode completions."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import batched, filterfalse
from typing import Any

import numpy as np

from plainrl.data.conversation import PLACEHOLDER, PROBE_USER, Renderer
from plainrl.data.conversation import parse_template_kwargs as parse_template_kwargs
from plainrl.data.messages import (
    THINKING_TAGS,
    TURN_MARKER,
    get_last_question,
    get_prompt_text,
    is_templated,
    parse_structured_cell,
    to_messages,
    unescape_newlines,
)
from plainrl.data.prompt import Prompt
from plainrl.data.rows import Row, drop_nulls, try_parse_json
from plainrl.errors import InputError, log_message

MAX_CHARACTERS_PER_TOKEN = 100  # a text above max_tokens times this is too long, so it is not tokenized
PROBE_MESSAGES = [PROBE_USER, {"role": "assistant", "content": PLACEHOLDER}]
CHANNEL_SEPARATOR = "<|end|><|start|>assistant"  # between gpt-oss's reasoning and its final channel
TURN_START = re.compile(rf"{TURN_MARKER.pattern}|\nAssistant:")
ASSISTANT_PREFIX = re.compile(r"\nAssistant:(.*\s*<think>)?\s*\Z")  # of a template without special tokens


@dataclass(frozen=True)
class ChatFormat:
    """A tokenizer with the settings of its chat template."""

    tokenizer: Any
    system_prompt: str | None = None
    chat_template_kwargs: str = "{}"

    @property
    def end_of_turn_id(self) -> int | None:
        return get_end_of_turn_token(self.tokenizer, self.chat_template_kwargs)[0]

    def get_stop_strings(self, strings: Sequence[str]) -> list[str]:
        """The strings of --stop, and the end-of-turn marker if it is not a single token."""
        _, marker = get_end_of_turn_token(self.tokenizer, self.chat_template_kwargs)
        return list(map(unescape_newlines, [*strings, marker] if marker else strings))

    def tokenize_rows(self, rows: list[Row], source: str, max_tokens: float) -> list[Prompt]:
        """A prompt for each row. One that is longer than `max_tokens` gets no ids."""
        settings = (self.system_prompt, self.chat_template_kwargs, max_tokens)
        return list(make_prompts(rows, source, self.tokenizer, *settings))

    def decode_completion(self, ids: list[int]) -> str:
        return decode_completion(self.tokenizer, ids)

    def render_for_scoring(self, prompt: str | list[Row], reply: str | list[Row], row: Row | None = None) -> str:
        """The text that a reward model reads. `row` may have `tools`."""
        from plainrl.rewards.reward_model import render_conversation

        return render_conversation(Renderer(self.tokenizer), prompt, reply, parse_tools(row or {}))


def parse_tools(row: Row) -> list[Row] | None:
    """The schemas in a row's `tools` column, which may hold them as JSON text."""
    tools = parse_structured_cell(row["tools"]) if row.get("tools") else None
    are_schemas = isinstance(tools, list) and tools and all(isinstance(tool, dict) for tool in tools)
    return drop_nulls(tools) if are_schemas else None


def is_inside_reasoning(text: str, prompt: str | list[Row]) -> bool:
    """Whether a rendered prompt ends inside a reasoning block. A tag within the user's message does not open one."""
    for opening_tag, closing_tag in THINKING_TAGS.items():
        before, tag, after = text.rpartition(opening_tag)
        if tag and closing_tag not in after and not TURN_START.search(after):
            return bool(
                not after.strip() or TURN_START.search(before) or get_last_question(prompt)["content"] in before
            )
    return False


def get_bos_ids(tokenizer: Any) -> list[int]:
    """The BOS that the tokenizer adds, if any. The template may add it too, so prepend it only if it is missing."""
    return [tokenizer.bos_token_id] if tokenizer("a")["input_ids"][:1] == [tokenizer.bos_token_id] else []


def render_prompt(renderer: Renderer, row: Row, system_prompt: str | None) -> str:
    if renderer.template and is_templated(row["prompt"]):
        return get_prompt_text(row["prompt"])
    return renderer.render(to_messages(row["prompt"], system_prompt), parse_tools(row))


def make_prompts(
    rows: list[Row],
    source: str,
    tokenizer: Any,
    system_prompt: str | None,
    chat_template_kwargs: str,
    limit: float,
    is_legacy: bool = False,
) -> Iterator[Prompt]:
    """Yield a prompt for each row. A prompt of more than `limit` tokens has empty `ids`."""
    bos = get_bos_ids(tokenizer)
    renderer = Renderer(tokenizer, chat_template_kwargs, adapts_messages=not is_legacy)
    interned_ids: dict[int, int] = {}  # one int object for each id: a token then costs 8 bytes instead of 40
    for chunk in batched(rows, 1000, strict=False):
        texts = [render_prompt(renderer, row, system_prompt) for row in chunk]
        texts = [text if len(text) <= limit * MAX_CHARACTERS_PER_TOKEN else "" for text in texts]
        encoded = tokenizer(texts, add_special_tokens=False, return_attention_mask=False, verbose=False)
        for row, text, ids in zip(chunk, texts, encoded["input_ids"]):
            ids = ids if ids[:1] == bos else bos + ids
            ids = list(map(interned_ids.setdefault, ids, ids, strict=True)) if text and len(ids) <= limit else []
            yield Prompt(ids, row, source, opens_thinking=is_inside_reasoning(text, row["prompt"]))


def check_template(
    spec: str, rows: list[Row], tokenizer: Any, chat_template_kwargs: str, system_prompt: str | None = None
) -> None:
    """Raise `InputError` for rows that the chat template would render incorrectly."""
    renderer = Renderer(tokenizer, chat_template_kwargs)
    template = renderer.template
    for row in rows:
        tools = parse_tools(row)
        if not tools and try_parse_json(row.get("tools")) and "tools" not in renderer.template_kwargs:
            hint = """to omit them, add --chat-template-kwargs '{"tools": null}'"""
            raise InputError(f"{spec}: `tools` is not a list of JSON schemas; {hint}")
        if not is_templated(row["prompt"]):
            try:
                renderer.validate_messages(to_messages(row["prompt"], system_prompt), tools)
            except InputError as error:
                raise InputError(f"{spec}: {error}") from None
    if not template:
        return
    hint = "pass untemplated prompts, or use these unchanged with --chat-template none"
    if templated := [get_prompt_text(row["prompt"]) for row in rows if is_templated(row["prompt"])]:
        model_text = template + " ".join(tokenizer.get_added_vocab())
        if unknown_markers := {
            marker for marker in set(TURN_MARKER.findall(" ".join(templated))) if marker not in model_text
        }:
            raise InputError(
                f"{spec}: the prompts were templated for another model, with {min(unknown_markers)}; {hint}"
            )
        if system_prompt:
            raise InputError(f"{spec}: cannot add --system-prompt to prompts that are already templated")
    elif all(ASSISTANT_PREFIX.search(get_last_question(row["prompt"])["content"]) for row in rows):
        raise InputError(f"{spec}: the prompts end with an assistant prefix, which the template would repeat; {hint}")


def render_final_suffix(next_messages: list[Row], tokenizer: Any, chat_template_kwargs: str = "{}") -> str:
    """The text that the chat template renders after the first reply, if the conversation ends with `next_messages`."""
    renderer = Renderer(tokenizer, chat_template_kwargs)
    try:
        return renderer.render(PROBE_MESSAGES + next_messages, is_prompt=False).partition(PLACEHOLDER)[2]
    except InputError:  # a single-turn template renders nothing after a reply
        return ""


def get_marker_ids(text: str, tokenizer: Any) -> list[int]:
    """The ids of added tokens such as <|im_end|> in `text`. Paired tags such as <think> are not turn markers."""
    added_vocab = tokenizer.get_added_vocab()
    tags = {token for token in added_vocab if f"</{token[1:]}" in added_vocab}
    markers = {i for token, i in added_vocab.items() if token.strip() and token.replace("</", "<") not in tags}
    return [i for i in tokenizer.encode(text, add_special_tokens=False) if i in markers]


def get_end_of_turn_token(tokenizer: Any, chat_template_kwargs: str = "{}") -> tuple[int | None, str]:
    """The end-of-turn marker: (id, "") if it is a token, (None, text) if it is not, or (None, "") if there is none."""
    suffix = render_final_suffix([], tokenizer, chat_template_kwargs).strip()
    if ids := get_marker_ids(suffix, tokenizer):
        return ids[0], ""
    return None, suffix if re.fullmatch(r"<[^<>/\s]+>", suffix) else ""


def decode_exactly(tokenizer: Any, ids: list[int]) -> str:
    return tokenizer.decode(ids, skip_special_tokens=False, clean_up_tokenization_spaces=False)


def show_prompt(prompt: Prompt, tokenizer: Any) -> None:
    log_message(f"The model continues prompts such as {decode_exactly(tokenizer, prompt.ids)!r}")


@lru_cache(maxsize=4)
def classify_special_tokens(tokenizer: Any) -> tuple[set[int], set[int], str]:
    """Return the ids of special tokens that are content, those that only mark turns, and the end-of-turn string."""
    special_ids = {i for i, token in tokenizer.added_tokens_decoder.items() if token.special}
    end_id, end_text = get_end_of_turn_token(tokenizer)
    markers = {tokenizer.bos_token_id, tokenizer.eos_token_id, tokenizer.pad_token_id, tokenizer.unk_token_id}
    markers |= {end_id, *get_marker_ids(render_final_suffix(PROBE_MESSAGES, tokenizer), tokenizer)}
    # The tokens that delimit reasoning must reach the parser, even if the template also marks turns with them.
    delimiters = "".join([*THINKING_TAGS, *THINKING_TAGS.values()])
    delimiters += CHANNEL_SEPARATOR if "<|channel|>" in tokenizer.get_added_vocab() else ""
    markers -= set(map(tokenizer.get_added_vocab().get, re.findall(r"<[^<>]+>", delimiters)))
    return special_ids - markers, special_ids & markers, end_text


def decode_completion(tokenizer: Any, ids: list[int]) -> str:
    """Decode a completion for the rewards. A tag such as </think> is kept, even if it is a special token."""
    tags, markers, end_text = classify_special_tokens(tokenizer)
    has_tags = not tags.isdisjoint(ids)
    content_ids = filterfalse(markers.__contains__, ids) if has_tags else ids
    array = np.fromiter(content_ids, np.int64)  # transformers would check each item of a list in Python
    return tokenizer.decode(array, skip_special_tokens=not has_tags).removesuffix(end_text)
