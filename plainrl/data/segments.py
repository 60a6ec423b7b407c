"""Merge the model calls of an episode into segments: token sequences in which each call extends the previous one.

A call extends a segment if its rendered prompt starts with that segment's last prompt and reply. Texts are compared,
since sampled ids often differ from the tokenizer's own. The segment keeps the sampled ids.
"""

import math
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import takewhile
from os.path import commonprefix
from typing import NamedTuple

from plainrl.data.chat_format import (
    MAX_CHARACTERS_PER_TOKEN,
    PROBE_MESSAGES,
    ChatFormat,
    decode_exactly,
    get_bos_ids,
    get_end_of_turn_token,
    get_marker_ids,
    is_inside_reasoning,
    render_final_suffix,
)
from plainrl.data.conversation import PLACEHOLDER, PROBE_USER, Renderer, create_tool_call, parse_completion
from plainrl.data.messages import is_templated, to_messages
from plainrl.data.rows import Row
from plainrl.errors import InputError


class PromptRejectedError(ValueError):
    """The chat template accepts a conversation's roles, but raises for its text, which the model may have written."""


class ModelCall(NamedTuple):
    """The prompt of a model call, as the tokens that it appends to a segment."""

    segment: int  # an index; one past the episode's last segment starts a new one
    ids: list[int]
    prompt_length: float  # in tokens, with the segment's earlier ones; infinite if the text is too long to tokenize
    opens_thinking: bool = False


@dataclass
class SegmentState:
    """The last model call of a segment."""

    prompt_text: str
    message_count: int  # of that prompt
    length: float  # the segment's token count
    reply_text: str = ""
    stop_token_id: int | None = None  # the stop token that ended the reply, if any
    reply_suffix: str = ""  # an end-of-turn marker of several tokens, if the reply ended with it


def insert_tool_calls(messages: list[Row]) -> list[Row]:
    """Give each assistant message that has `tool` results but no `tool_calls` one placeholder call per result."""
    messages = list(messages)
    for index, message in enumerate(messages):
        if message["role"] == "assistant" and not message.get("tool_calls"):
            results = takewhile(lambda result: result["role"] == "tool", messages[index + 1 :])
            identified = [{"tool_call_id": f"call{k:05}"} | result for k, result in enumerate(results)]
            if calls := [create_tool_call(result.get("name", "tool"), result["tool_call_id"]) for result in identified]:
                messages[index : index + 1 + len(calls)] = [message | {"tool_calls": calls}, *identified]
    return messages


def separate_reasoning(message: Row) -> Row:
    parsed = parse_completion(message["content"]) if message["role"] == "assistant" else message
    return message | parsed | {"content": parsed["content"] or ""}


class CallEncoder:
    """Render and tokenize model calls. The caller keeps one list of `SegmentState` per episode."""

    def __init__(self, chat_format: ChatFormat, max_tokens: float = math.inf) -> None:
        self.chat_format = chat_format
        self.tokenizer = chat_format.tokenizer
        self.max_tokens = max_tokens
        self.renderer = Renderer(self.tokenizer, chat_format.chat_template_kwargs)
        self.bos_ids = get_bos_ids(self.tokenizer)
        self.encode_suffix = lru_cache(1024)(self.encode_after_reply)  # a group often gets equal observations

    @cached_property
    def reply_indent(self) -> str:
        """The whitespace that the template inserts before a reply. Decoding drops it from a first token."""
        with suppress(InputError):
            before_reply = self.renderer.render(PROBE_MESSAGES, is_prompt=False).partition(PLACEHOLDER)[0]
            if (indent := before_reply.removeprefix(self.renderer.render([PROBE_USER]))).isspace():
                return indent
        return ""

    @cached_property
    def turn_closing(self) -> str:
        return render_final_suffix([], self.tokenizer, self.chat_format.chat_template_kwargs).rstrip()

    @cached_property
    def end_of_turn_text(self) -> str:
        return get_end_of_turn_token(self.tokenizer, self.chat_format.chat_template_kwargs)[1]

    def encode(self, text: str) -> list[int]:
        return self.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]

    def add_prompt(self, segments: list[SegmentState], messages: list[Row], tools: list[Row] | None) -> ModelCall:
        """Extend the latest segment that is a prefix of the prompt, or append a new one to `segments`."""
        original = to_messages(messages, self.chat_format.system_prompt)
        messages = self.add_required_calls(original, tools)
        text = self.render_prompt(messages, tools)
        if len(text) > self.max_tokens * MAX_CHARACTERS_PER_TOKEN:
            return ModelCall(len(segments), [], math.inf)
        opens_thinking = is_inside_reasoning(text, messages)
        for index, segment in reversed(list(enumerate(segments))):
            suffix = self.find_suffix(segment, text)
            reply = slice(segment.message_count, segment.message_count + 1)
            if messages[reply] != original[reply] and text.startswith(segment.prompt_text):
                is_own_reply = original[reply.start]["content"] == segment.reply_text
                suffix = self.render_after_call(messages[reply.start :]) if is_own_reply else ""
            if suffix and (ids := self.encode_suffix(suffix, segment.stop_token_id)) is not None:
                segments[index] = SegmentState(text, len(messages), segment.length + len(ids))
                return ModelCall(index, list(ids), segments[index].length, opens_thinking)
        ids = self.encode(text)
        ids = ids if ids[:1] == self.bos_ids or not text else self.bos_ids + ids
        segments.append(SegmentState(text, len(messages), len(ids)))
        return ModelCall(len(segments) - 1, ids, len(ids), opens_thinking)

    def add_reply(self, segment: SegmentState, text: str, ids: list[int], has_stop_token: bool) -> None:
        """Record the reply to the segment's last prompt. `text` is the reply as the episode receives it."""
        segment.length += len(ids)
        segment.reply_text = text
        segment.stop_token_id = ids[-1] if has_stop_token else None
        if self.end_of_turn_text and decode_exactly(self.tokenizer, ids).endswith(self.end_of_turn_text):
            segment.reply_suffix = self.end_of_turn_text

    def add_required_calls(self, messages: list[Row], tools: list[Row] | None) -> list[Row]:
        """Insert placeholder calls if the template renders a `tool` message only after a call."""
        if not any(message["role"] == "tool" for message in messages):
            return messages
        with suppress(InputError):
            if not self.renderer.find_omission(messages, tools):
                return messages
        return insert_tool_calls(messages)

    def render_prompt(self, messages: list[Row], tools: list[Row] | None) -> str:
        """Raise `InputError` if the template omits anything. A templated first message is used unchanged."""
        if self.renderer.template and is_templated(messages[:1]):
            header, text = self.renderer.render([PROBE_USER]), self.render_prompt([PROBE_USER, *messages[1:]], None)
            return messages[0]["content"] + text[len(commonprefix([header, text])) :]  # noqa: RUF071 (not paths)
        # The check renders markers in place of the contents, but not of those beside a call.
        self.renderer.validate_messages([m | {"content": ""} if m.get("tool_calls") else m for m in messages], tools)
        with suppress(InputError):
            return self.renderer.render(messages, tools)
        try:  # gpt-oss's template raises for reasoning in `content`
            return self.renderer.render(list(map(separate_reasoning, messages)), tools)
        except InputError as error:
            raise PromptRejectedError(str(error)) from None

    def find_suffix(self, segment: SegmentState, text: str) -> str:
        """The part of `text` after the segment's last reply, or "" if `text` does not extend the segment."""
        for indent in (self.reply_indent, ""):
            if text.startswith(prefix := segment.prompt_text + indent + segment.reply_text + segment.reply_suffix):
                return text[len(prefix) :]
        return ""

    def render_after_call(self, messages: list[Row]) -> str:
        """The text from the end-of-turn marker of `messages[0]` on. Its placeholder calls stay out of the segment."""
        history = [PROBE_USER, messages[0] | {"content": ""}]
        head = self.renderer.render(history, is_prompt=False)
        end_ids = {self.tokenizer.eos_token_id, *get_marker_ids(head, self.tokenizer)}
        if not (marker_ids := [token for token in self.encode(head) if token in end_ids]):
            return ""
        marker = decode_exactly(self.tokenizer, marker_ids[-1:])
        return marker + self.renderer.render(history + messages[1:]).split(marker, head.count(marker))[-1]

    def encode_after_reply(self, suffix: str, stop_token_id: int | None) -> list[int] | None:
        """Tokenize `suffix`, in which a sampled stop token replaces the template's end-of-turn marker.

        Return None if the reply has ended but `suffix` continues it, as when an agent has edited the message.
        """
        ids = self.encode(suffix)
        index = next((index for index, token in enumerate(ids) if self.tokenizer.decode([token]).strip()), None)
        if stop_token_id is None or index is None:
            return ids
        if not self.turn_closing:  # a turn ends where the next begins
            return ids[index + 1 :] if ids[index] == stop_token_id else ids
        if suffix[0].isspace() and not suffix.startswith(self.turn_closing):
            return None
        if ids[index] == stop_token_id or ids[index] in get_marker_ids(suffix, self.tokenizer):
            return ids[index + 1 :]
        return ids if suffix.startswith(self.turn_closing) else None
