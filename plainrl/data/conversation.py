"""Render conversations with a chat template, and parse completions.

Each assistant message is one model call. Its prompt is the template's output for the earlier messages, as at inference.
Its completion is the template's text for that message, through its stop token. Any omission raises `InputError`.
"""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from os.path import commonprefix
from typing import Any

from plainrl.data.messages import THINKING_TAGS, get_prompt_text
from plainrl.data.rows import Row
from plainrl.errors import InputError

OPEN_TAG = "(?:{})".format("|".join(re.escape(tag.strip()) for tag in THINKING_TAGS))
CLOSE_TAG = "(?:{})".format("|".join(map(re.escape, THINKING_TAGS.values())))
REASONING_TAG = re.compile(f"{OPEN_TAG}|{CLOSE_TAG}")
RESPONSE_TEMPLATE = {
    "start_anchor_pattern": r"\A",
    "fields": {
        "reasoning_content": {
            "open_pattern": OPEN_TAG,
            "close_pattern": f"{CLOSE_TAG}(?!(?s:.*?){CLOSE_TAG})",  # the last closing tag
            "content_args": {"strip": False},
        },
        "content": {"content_args": {"strip": False}},
    },
}

PLACEHOLDER = "\N{OBJECT REPLACEMENT CHARACTER}"  # a dummy value, to find where a template renders it
PROBE_USER = {"role": "user", "content": "?"}
PROBE_REPLY = {"role": "assistant", "content": "?"}
REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")  # the names that templates read
# Message fields that hold model input. Other unknown fields are metadata.
INPUT_FIELDS = ("image", "images", "audio", "video", "videos", "documents", "tools", "functions", "function_calls")


def parse_completion(text: str, opens_thinking: bool | None = False) -> Row:
    """Return the assistant message in `text`. `content` is None if the reasoning block is unclosed."""
    tags = REASONING_TAG.findall(text)
    if not tags and not opens_thinking:
        return {"role": "assistant", "content": text}
    from transformers.utils.chat_parsing import parse_response  # a slow import, which plain replies do not need

    prefix = "<think>" if opens_thinking or tags[0] in THINKING_TAGS.values() else ""
    message = {"role": "assistant", "content": ""} | parse_response(text, RESPONSE_TEMPLATE, prefix=prefix)
    return message if tags and tags[-1] in THINKING_TAGS.values() else message | {"content": None}


def extract_inline_reasoning(message: Row) -> Row:
    """Move one leading reasoning block from `content` to `reasoning_content`."""
    content = message["content"]
    tags = REASONING_TAG.findall(content)
    if message.get("reasoning_content") or len(tags) != 1 + bool(re.match(rf"\s*{OPEN_TAG}", content)):
        return message
    if tags[-1] not in THINKING_TAGS.values():
        return message
    return message | parse_completion(content.lstrip())


def create_tool_call(name: str, call_id: str = "call00000") -> Row:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": {}}}


def get_call_names(message: Row) -> list[str]:
    return [call.get("function", call)["name"] for call in message.get("tool_calls") or []]


def parse_template_kwargs(chat_template_kwargs: str) -> dict[str, Any]:
    try:
        return {"add_generation_prompt": True, **json.loads(chat_template_kwargs), "tokenize": False}
    except ValueError, TypeError:
        example = """'{"enable_thinking": false}'"""
        raise InputError(f"--chat-template-kwargs must be a JSON object, such as {example}") from None


def remove_whitespace(text: str) -> str:
    return "".join(text.split())


class Renderer:
    """A tokenizer's chat template with its arguments. Without a template, the messages are concatenated."""

    def __init__(self, tokenizer: Any, chat_template_kwargs: str = "{}", adapts_messages: bool = True) -> None:
        self.tokenizer = tokenizer
        self.adapts_messages = adapts_messages
        self.template = str(tokenizer.chat_template or "")
        self.template_kwargs = parse_template_kwargs(chat_template_kwargs)
        self.omissions: dict[Any, str | None] = {}  # by a conversation's roles and fields

    def apply_template(self, messages: list[Row], tools: list[Row] | None = None, is_prompt: bool = True) -> str:
        if not self.template:
            return get_prompt_text(messages)
        options: dict[str, Any] = {"tools": tools} | self.template_kwargs
        may_continue = options.pop("continue_final_message", False)
        if not is_prompt:
            options["add_generation_prompt"] = False
        elif may_continue and messages[-1]["role"] == "assistant":
            options |= {"continue_final_message": True, "add_generation_prompt": False}
        try:
            return self.tokenizer.apply_chat_template(messages, **options)
        except Exception as error:  # a Jinja template may raise for a role or an order of roles
            reason = str(error).strip().partition("\n")[0]
            hint = "check the data's roles, --system-prompt, --chat-template and --chat-template-kwargs"
            raise InputError(f"the model's chat template refused a prompt ({reason}); {hint}") from error

    def render(self, messages: list[Row], tools: list[Row] | None = None, is_prompt: bool = True) -> str:
        """The text of `messages`. With `is_prompt`, it ends with the header of the assistant's next message."""
        messages = list(map(self.adapt_message, messages)) if self.adapts_messages else messages
        return self.apply_template(messages, tools, is_prompt)

    def renders_placeholder(self, messages: list[Row]) -> bool:
        with suppress(InputError):
            return PLACEHOLDER in self.apply_template(messages, is_prompt=messages[-1]["role"] != "assistant")
        return False

    @cached_property
    def supports_developer_role(self) -> bool:
        is_named = "developer" in self.template  # a generic template would render a role that the model never saw
        return is_named and self.renders_placeholder([{"role": "developer", "content": PLACEHOLDER}, PROBE_USER])

    @cached_property
    def reasoning_field(self) -> str | None:
        """The message field from which the template reads reasoning. Some read it only beside a tool call."""
        call: dict[str, Any] = {"role": "assistant", "content": "", "tool_calls": [create_tool_call("probe")]}
        replies = [PROBE_REPLY, call]
        for name in REASONING_FIELDS:
            if any(self.renders_placeholder([PROBE_USER, reply | {name: PLACEHOLDER}]) for reply in replies):
                return name
        return None

    @cached_property
    def reasoning_tags(self) -> tuple[str, str]:
        known_tags = (tags for tags in THINKING_TAGS.items() if tags[0].strip() in self.template)
        return next(known_tags, ("<think>", "</think>"))

    def adapt_message(self, message: Row) -> Row:
        """Convert a message's role and reasoning to the form that the template reads."""
        if message["role"] == "developer" and not self.supports_developer_role:
            return message | {"role": "system"}
        if message["role"] != "assistant":
            return message
        closing_tag = re.search(CLOSE_TAG, message["content"])
        if closing_tag and closing_tag[0] not in self.template and self.reasoning_field:
            message = extract_inline_reasoning(message)
            message = message | {name: message.get(name, "").strip() for name in ("content", "reasoning_content")}
        if not (reasoning := message.get("reasoning_content")):
            return message
        message = {name: value for name, value in message.items() if name != "reasoning_content"}
        if self.reasoning_field:
            return message | {self.reasoning_field: reasoning}
        return message | {"content": reasoning.join(self.reasoning_tags) + message["content"]}

    def find_omission(self, messages: list[Row], tools: list[Row] | None = None, is_prompt: bool = True) -> str | None:
        """Describe the first part of a conversation that the template omits, or return None."""
        fields = [[name for name in ("content", *INPUT_FIELDS) if message.get(name)] for message in messages]
        shape = [(message["role"], len(get_call_names(message)), *names) for message, names in zip(messages, fields)]
        if (key := (bool(tools), is_prompt, *shape)) not in self.omissions:
            self.omissions[key] = self.probe_omission(messages, tools, is_prompt)
        return self.omissions[key]

    def probe_omission(self, messages: list[Row], tools: list[Row] | None, is_prompt: bool) -> str | None:
        """Render a unique marker in place of each content and function name, and search for the markers."""
        descriptions: dict[str, str] = {}

        def create_marker(description: str) -> str:
            descriptions[marker := f"marker{len(descriptions)}x"] = description
            return marker

        marked = []
        for number, original in enumerate(messages, 1):
            message = dict(original)
            label = f"message {number} (role {message['role']!r})"
            if calls := message.get("tool_calls"):  # text beside a call is reasoning to some templates, which drop it
                names = [{"name": create_marker(f"the `tool_calls` of {label}")} for _ in calls]
                message["tool_calls"] = [
                    call | ({"function": call["function"] | name} if "function" in call else name)
                    for call, name in zip(calls, names)
                ]
            elif message["content"]:
                message["content"] = create_marker(label)
            marked.append(message)
        text = self.render(marked, tools, is_prompt)
        if missing := [description for marker, description in descriptions.items() if marker not in text]:
            return missing[0]
        for name in (name for name in INPUT_FIELDS if any(message.get(name) for message in marked)):
            without_field = [{key: value for key, value in message.items() if key != name} for message in marked]
            if text == self.render(without_field, tools, is_prompt):
                return f"the message field `{name}`"
        if tools and "tools" not in self.template_kwargs and text == self.render(marked, None, is_prompt):
            return "`tools`"
        return None

    def validate_messages(self, messages: list[Row], tools: list[Row] | None = None, is_prompt: bool = True) -> None:
        omission = self.find_omission(messages, tools, is_prompt)
        if omission == "`tools`":
            hint = """to omit them, add --chat-template-kwargs '{"tools": null}'"""
            raise InputError(f"the chat template never shows `tools`; {hint}")
        if omission:
            raise InputError(f"the chat template omits {omission}; remove it, or pass another --chat-template")

    def render_completion(
        self, history: list[Row], message: Row, tools: list[Row] | None, stop_tokens: Sequence[str]
    ) -> tuple[str, str]:
        """Return the prompt of `history`, and the text that the model must sample after it to produce `message`.

        That text ends in one of `stop_tokens`: the template's, or else the first.
        """
        self.validate_messages(history, tools)
        message = message | {"content": remove_stop_token(message["content"], stop_tokens)}
        parsed = extract_inline_reasoning(message)
        reasoning = parsed.get("reasoning_content", "")
        prompt = self.render(history, tools)
        full_text = self.render([*history, message], tools, is_prompt=False)
        text = full_text[len(prompt) :]
        prompt_end = prompt.rstrip()[-50:] if self.template else ""
        if reasoning.strip() and re.search(rf"{CLOSE_TAG}\Z", prompt_end):
            hint = """remove the reasoning, or add --chat-template-kwargs '{"enable_thinking": true}'"""
            raise InputError(f"a reply has reasoning, but the chat template's prompt closes that block; {hint}")
        is_open = bool(re.search(rf"{OPEN_TAG}\Z", prompt_end))
        has_reasoning = remove_whitespace(reasoning) in remove_whitespace(text)
        if not full_text.startswith(prompt) or not has_reasoning or (is_open and not re.search(CLOSE_TAG, text)):
            text = self.render_isolated_turn(parsed, is_open)

        # A stop token that the message itself contains does not end it.
        stop_pattern = re.compile("|".join(map(re.escape, sorted(stop_tokens, key=len, reverse=True))))
        quoted_count = len(stop_pattern.findall(f"{reasoning} {parsed['content']} {message.get('tool_calls')}"))
        if stops := list(stop_pattern.finditer(text))[quoted_count:]:
            text = text[: stops[0].end()]
        elif stop_token := self.find_following_stop_token(stop_pattern, message):
            text = text.rstrip() + stop_token
        else:
            text += stop_tokens[0]

        names = get_call_names(message)
        if remove_whitespace(parsed["content"]) not in remove_whitespace(text):
            raise InputError("the chat template omits part of a reply's `content`; pass another --chat-template")
        if any(text.count(name) < names.count(name) + parsed["content"].count(name) for name in names):
            raise InputError("the chat template omits a reply's `tool_calls`; pass a --chat-template that renders them")
        if fields := [name for name in INPUT_FIELDS if message.get(name) and name not in self.template]:
            raise InputError(f"the chat template omits a reply's `{fields[0]}`; pass another --chat-template")
        return prompt, text

    def render_isolated_turn(self, message: Row, is_open: bool) -> str:
        """Render `message` after a one-message history, for a template that rewrites the prompt or drops reasoning."""
        header = re.sub(rf"(?:(?:{REASONING_TAG.pattern})\s*)+\Z", "", self.render([PROBE_USER]))
        reply = {name: value for name, value in message.items() if name != "reasoning_content"}
        turn = self.render([PROBE_USER, reply], is_prompt=False)
        start = len(commonprefix([header, turn]))  # noqa: RUF071 (these are texts, not paths)
        text = re.sub(rf"\A(?:\s*(?:{REASONING_TAG.pattern})\s*)*", "", turn[start:])
        reasoning = message.get("reasoning_content", "")
        opening_tag, closing_tag = self.reasoning_tags
        if is_open:
            return reasoning.lstrip() + closing_tag + text
        return opening_tag + reasoning + closing_tag + text if reasoning.strip() else text

    def find_following_stop_token(self, stop_pattern: re.Pattern[str], message: Row) -> str | None:
        """The stop token in the header of the next message, which is where GLM's template has it."""
        follower = {"role": "tool" if message.get("tool_calls") else "user", "content": PLACEHOLDER}
        reply = message | {"content": PLACEHOLDER}
        with suppress(InputError):
            pieces = self.render([PROBE_USER, reply, follower]).split(PLACEHOLDER)
            if len(pieces) == 3 and (match := stop_pattern.search(pieces[1])):
                return match[0]
        return None


def remove_stop_token(text: str, stop_tokens: Sequence[str]) -> str:
    """Remove a final stop token, and the whitespace after it, from a text that is already templated."""
    stripped = text.rstrip()
    return next((stripped.removesuffix(token) for token in stop_tokens if stripped.endswith(token)), text)
