"""Parse tool calls in a model's own format: the first one that parses the chat template's rendering of a probe call."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

from transformers.utils.chat_parsing import parse_response

from plainrl.data.conversation import CLOSE_TAG, OPEN_TAG, PROBE_USER, Renderer
from plainrl.data.rows import Row
from plainrl.errors import InputError

PARSE_ERRORS = (ValueError, TypeError, LookupError, AttributeError, RecursionError)
CHANNEL_HEADERS = ["<|start|>assistant", "<|channel|>final<|message|>"]  # gpt-oss's, which are not content
NAMED_CALL = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}
# The `tool_calls` fields of response templates, for Hermes and Qwen, Llama 3, and two generations of Mistral.
CALL_FIELDS: list[dict[str, Any]] = [
    {
        "open_pattern": "<tool_call>",
        "close_pattern": "</tool_call>",
        "repeats": True,
        "content": "json",
        "transform": {"type": "function", "function": "{content}"},
    },
    {
        "open_pattern": r'\{"name":\s*"(?P<name>[^"]+)",\s*"parameters":',
        "close_pattern": r"\}\s*<\|eo[tm]_id\|>",
        "repeats": True,
        "content": "json",
        "transform": NAMED_CALL,
    },
    {
        "open_pattern": r"\[TOOL_CALLS\]",
        "close_pattern": "</s>",
        "content": "json",
        "transform_each": True,
        "transform": {"type": "function", "function": {"name": "{name}", "arguments": "{arguments}"}},
    },
    {
        "open_pattern": r"\[TOOL_CALLS\](?P<name>[\w.-]+)\[ARGS\]",
        "close_pattern": r"(?=\[TOOL_CALLS\])|</s>",
        "repeats": True,
        "content": "json",
        "transform": NAMED_CALL,
    },
]

# The probe has one argument of each type that a format might serialise ambiguously.
PROBE_ARGUMENTS = {"string": 'a "b"\nc', "digits": "007", "integer": 3, "boolean": True, "array": [1, 2]}
PROBE_PROPERTIES = {name: {"type": name.replace("digits", "string"), "description": "?"} for name in PROBE_ARGUMENTS}
PROBE_PARAMETERS = {"type": "object", "properties": PROBE_PROPERTIES, "required": list(PROBE_ARGUMENTS)}
PROBE_TOOLS = [{"type": "function", "function": {"name": "probe", "description": "?", "parameters": PROBE_PARAMETERS}}]
PROBE_FUNCTION = {"name": "probe", "arguments": PROBE_ARGUMENTS}


def create_probe_messages(call_count: int) -> list[Row]:
    """A question, a reply with `call_count` calls, and their results."""
    call_ids = [f"call{index:05}" for index in range(call_count)]
    calls = [{"id": call_id, "type": "function", "function": PROBE_FUNCTION} for call_id in call_ids]
    results = [{"role": "tool", "name": "probe", "tool_call_id": call_id, "content": "?"} for call_id in call_ids]
    return [PROBE_USER, {"role": "assistant", "content": "", "tool_calls": calls}, *results]


def iterate_call_fields(tokenizer: Any) -> Iterator[dict[str, Any]]:
    """Yield the built-in fields, then the tokenizer's, then TRL's. TRL is optional, and slow to import."""
    yield from CALL_FIELDS
    if field := (getattr(tokenizer, "response_template", None) or {}).get("fields", {}).get("tool_calls"):
        yield field
    with suppress(ImportError):
        from trl import chat_template_utils

        templates = [value for name, value in vars(chat_template_utils).items() if name.endswith("_template")]
        fields = [template["fields"].get("tool_calls") for template in templates if isinstance(template, dict)]
        yield from filter(None, fields)


class ToolCallParser:
    """The constructor raises `InputError` if the template omits calls or results, or if no format parses its calls."""

    def __init__(self, renderer: Renderer, stop_tokens: Sequence[str]) -> None:
        self.renderer = renderer
        self.stop_tokens = stop_tokens
        messages = create_probe_messages(1)
        if omission := renderer.find_omission(messages, PROBE_TOOLS):
            hint = "pass a --chat-template that renders tools, calls and results, such as examples/tool_template.jinja"
            raise InputError(f"in a conversation with a tool call, the chat template omits {omission}; {hint}")
        prompt, text = renderer.render_completion(messages[:1], messages[1], PROBE_TOOLS, stop_tokens)
        opens_thinking = bool(re.search(rf"{OPEN_TAG}\s*\Z", prompt))
        for field in iterate_call_fields(renderer.tokenizer):
            self.call_field = field
            message = self.parse_calls(text, opens_thinking, PROBE_TOOLS)
            if message and [call["function"] for call in message["tool_calls"]] == [PROBE_FUNCTION]:
                return
        hint = "Run `pip install trl` for more formats, or pass --chat-template examples/tool_template.jinja"
        raise InputError(f"no known format parses the chat template's tool calls, such as {text!r:.120}. {hint}.")

    @cached_property
    def supports_parallel_calls(self) -> bool:
        with suppress(InputError):
            return not self.renderer.find_omission(create_probe_messages(2), PROBE_TOOLS)
        return False

    def parse_calls(self, text: str, opens_thinking: bool, tools: list[Row]) -> Row | None:
        """The assistant message in `text`, which includes its stop token. None unless all of its calls are valid."""
        fields = {
            "reasoning_content": {"open_pattern": OPEN_TAG, "close_pattern": rf"{CLOSE_TAG}|<\|end\|>"},
            "content": {"close": [*self.stop_tokens, *CHANNEL_HEADERS], "repeats": True, "join": ""},
            "tool_calls": self.call_field,
        }
        template = {"start_anchor_pattern": r"\A", "fields": fields}
        with suppress(*PARSE_ERRORS):
            parsed = parse_response(text, template, prefix="<think>" if opens_thinking else "", tools=list(tools))
            functions = [{"arguments": {}} | call["function"] for call in parsed["tool_calls"]]
            are_valid = all(isinstance(f["name"], str) and isinstance(f["arguments"], dict) for f in functions)
            if functions and are_valid and (len(functions) == 1 or self.supports_parallel_calls):
                calls = [{"type": "function", "function": {key: f[key] for key in PROBE_FUNCTION}} for f in functions]
                texts = {name: value for name, value in parsed.items() if value and name != "tool_calls"}
                return {"role": "assistant", "content": ""} | texts | {"tool_calls": calls}
        return None

    def contains_call(self, content: str) -> bool:
        """Whether `content` has the opening of a call."""
        openings = self.call_field.get("open", [])
        literals = [openings] if isinstance(openings, str) else openings
        return bool(re.search(self.call_field.get("open_pattern") or "|".join(map(re.escape, literals)), content))
