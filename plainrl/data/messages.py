"""Normalise the common conversation formats to messages.

A message has a `role` and a string `content`, and may have `reasoning_content`, `tool_calls` and `weight`.
"""

import json
import re
from typing import Any

from plainrl.data.rows import Row, try_parse_json, try_parse_literal
from plainrl.errors import InputError

FIELD_ALIASES = {"from": "role", "value": "content", "thinking": "reasoning_content", "reasoning": "reasoning_content"}
WEIGHT_FIELDS = ("weight", "loss_weight", "loss", "loss_mask", "trainable", "train", "training")
STANDARD_ROLES = ("system", "developer", "user", "assistant", "tool")
ROLES = {"human": "user", "gpt": "assistant", "model": "assistant", "function_call": "assistant", "observation": "tool"}
# The start of a list of messages in a table cell: [{"role": "user", or [{"content": ...
MESSAGES_AS_JSON = re.compile(
    r"""\s*\[\s*\{\s*["'](?:(?:role|from)["']\s*:\s*["'](?i:system|developer|user|human|assistant|gpt)["']"""
    r"""|(?:content|value)["']\s*:)"""
)
STRUCTURE_START = re.compile(r"""\s*[\[{][\s\[({]*["'\]]""")
TRANSCRIPT_ROLE = re.compile(r"(?:\A\s*|\n+)(Human|User|Assistant): ?")  # as in HH-RLHF
# Turn markers of chat templates: <|im_start|> and similar (with fullwidth bars for DeepSeek), [INST], and Gemma's.
TURN_MARKER = re.compile(r"<[|\uff5c][^<>\s]+>|\[/?INST\]|<(?:start|end)_of_turn>")
THINKING_TAGS = {  # the opening and closing tags of a reasoning block
    "<think>": "</think>",
    "[THINK]": "[/THINK]",  # Magistral
    "<seed:think>": "</seed:think>",  # Seed-OSS
    "<|channel|>analysis<|message|>": "<|channel|>final<|message|>",  # gpt-oss
    "<|channel>thought\n": "<channel|>",  # Gemma 4
}


def get_prompt_text(prompt: str | list[Row]) -> str:
    return prompt if isinstance(prompt, str) else "\n\n".join(message["content"] for message in prompt)


def format_transcript(prompt: str | list[Row]) -> str:
    """Each message with its role and tool calls, for a reader that has no chat template."""
    if isinstance(prompt, str):
        return prompt
    paragraphs = []
    for message in prompt:
        calls = [call.get("function", call) for call in message.get("tool_calls") or []]
        lines = [message["content"], *(json.dumps(call, ensure_ascii=False, default=str) for call in calls)]
        paragraphs.append(f"{message['role']}: " + "\n".join(filter(None, lines)))
    return "\n\n".join(paragraphs)


def get_last_question(prompt: str | list[Row]) -> Row:
    """The last user message. A string prompt counts as one user message."""
    messages = [] if isinstance(prompt, str) else [message for message in prompt if message["role"] == "user"]
    return messages[-1] if messages else {"role": "user", "content": get_prompt_text(prompt)}


def to_messages(prompt: str | list[Row], system_prompt: str | None) -> list[Row]:
    messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    if not system_prompt:
        return messages
    if messages[0]["role"] in ("system", "developer"):  # many templates allow only one
        return [messages[0] | {"content": f"{system_prompt}\n\n{messages[0]['content']}"}, *messages[1:]]
    return [{"role": "system", "content": system_prompt}, *messages]


def parse_tool_calls(value: Any) -> list[Row]:
    """Convert one call or several, as JSON text or as objects with a `name`, to a list of `tool_calls`."""
    parsed = try_parse_json(value)
    calls = [try_parse_json(call) for call in (parsed if isinstance(parsed, list) else [parsed])]
    functions = [try_parse_json(call.get("function", call)) if isinstance(call, dict) else None for call in calls]
    if not all(isinstance(function, dict) and isinstance(function.get("name"), str) for function in functions):
        raise ValueError('has a tool call that is not a JSON object with a "name" and "arguments"')
    return [
        call | {"function": function} if "function" in call else {"type": "function", "function": function}
        for call, function in zip(calls, functions)
    ]


def merge_content_parts(message: Row) -> Row:
    """Distribute a list of typed parts to `content`, `reasoning_content` and `tool_calls`."""
    texts, thoughts, calls = [], [], []
    for part in message["content"]:
        kind = part.get("type") or "text" if isinstance(part, dict) else "text"
        values = [part.get(name) for name in ("text", "value", str(kind))] if isinstance(part, dict) else [part]
        value = next((value for value in values if value is not None), None)
        if kind in ("reasoning", "thinking") and isinstance(value, str):
            thoughts.append(value)
        elif kind == "tool_call":
            calls += parse_tool_calls(value)
        elif isinstance(value, str) and str(kind).endswith("text"):
            texts.append(value)
        else:
            raise ValueError(f"has a part that is not text, such as an image (type {kind!r}); only text is supported")
    fields = {"reasoning_content": "\n".join(thoughts), "tool_calls": calls}
    return message | {"content": "\n".join(texts)} | {name: value for name, value in fields.items() if value}


def decode_tool_calls(value: Any) -> Any:
    """Parse tool calls and arguments that an API stored as JSON text, since a chat template serialises them itself."""
    if isinstance(value, dict):
        nested_keys = value.keys() & {"tool_calls", "function"}
        value = value | {key: decode_tool_calls(try_parse_json(value[key])) for key in nested_keys}
        return value | {"arguments": try_parse_json(value["arguments"])} if "arguments" in value else value
    return list(map(decode_tool_calls, value)) if isinstance(value, list) else value


def normalize_message(raw_message: Any) -> Row:
    fields = raw_message.items() if isinstance(raw_message, dict) else ()
    message = {str(name): value for name, value in fields if value is not None}
    for alias, name in FIELD_ALIASES.items():
        if alias in message and not message.get(name):
            message[name] = message.pop(alias)
    role = str(message.get("role")).lower()
    if role == "function_call" and "content" in message:
        message["function_call"] = message.pop("content")
    if isinstance(message.get("content"), list):
        message = merge_content_parts(message)
    if calls := message.get("tool_calls") or message.pop("function_call", None):
        message["tool_calls"] = parse_tool_calls(calls)
    if not message.get("content") and (calls or message.get("refusal") or message.get("reasoning_content")):
        message["content"] = message.get("refusal") or ""
    if not isinstance(message.get("role"), str) or not isinstance(message.get("content"), str):
        raise ValueError('must contain messages with a "role" and a "content", or a "from" and a "value"')
    if not isinstance(message.get("reasoning_content", ""), str):
        raise ValueError("has a message whose `reasoning_content` is not text")
    if weights := [message.pop(name) for name in WEIGHT_FIELDS if name in message]:
        message["weight"] = next((weight for weight in weights if weight != 1), 1)
    if message.get("masked") is True:
        message["weight"] = 0
    return message | {"role": ROLES.get(role, role)}


def is_message(value: Any) -> bool:
    """Whether `value` is an object with a known role and a body, as opposed to other JSON with a key `role`."""
    if not isinstance(value, dict):
        return False
    role = str(value.get("role") or value.get("from")).lower()
    return role in (*STANDARD_ROLES, *ROLES) and not value.keys().isdisjoint(["content", "value", "tool_calls"])


def parse_structured_cell(value: Any) -> Any:
    """Parse a list or an object that a table stores as JSON or, as pandas does, as a Python literal."""
    is_structured = isinstance(value, str) and STRUCTURE_START.match(value)
    return try_parse_literal(try_parse_json(value.strip())) if is_structured else value


def parse_messages(value: Any) -> Any:
    """Return a list for a cell with one message or several, possibly as JSON text. Any other value is unchanged."""
    parsed = parse_structured_cell(value)
    if is_message(parsed):
        return [parsed]
    if isinstance(parsed, list) and any(map(is_message, parsed)):
        return parsed
    if isinstance(parsed, str) and MESSAGES_AS_JSON.match(parsed):
        raise ValueError("looks like a list of messages but is not valid JSON")
    return value


def parse_transcript(text: str) -> list[Row] | None:
    """The messages of a text such as "Human: Hi\\n\\nAssistant: Hello.", or None for any other text."""
    preamble, *pieces = TRANSCRIPT_ROLE.split(text)
    roles = ["assistant" if name == "Assistant" else "user" for name in pieces[::2]]
    if preamble or roles[:1] != ["user"] or roles[-1] != "assistant":
        return None
    return [{"role": role, "content": content} for role, content in zip(roles, pieces[1::2])]


def prepend_history(prompt: str | list[Row], history: Any) -> str | list[Row]:
    """Insert Alpaca's `history`, a list of [question, reply] pairs or of messages, after the system message."""
    earlier = []
    turns = parse_structured_cell(history) or []
    for turn in turns if isinstance(turns, list) else [None]:
        match turn:
            case [str(question), str(reply)]:
                earlier += [{"role": "user", "content": question}, {"role": "assistant", "content": reply}]
            case dict():
                earlier.append(decode_tool_calls(normalize_message(turn)))
            case _:
                raise ValueError("has a `history` that is not a list of [question, reply] pairs or of messages")
    if not earlier:
        return prompt
    messages = to_messages(prompt, None)
    start = int(messages[0]["role"] == "system")
    return [*messages[:start], *earlier, *messages[start:]]


def split_prompt(value: Any, keep_reply: bool = False) -> tuple[str | list[Row], str | None]:
    """Return the prompt and the final assistant message, if any, which is a label and must not be in the prompt.

    With `keep_reply`, that message is a prefix for the model to continue, and stays in the prompt.
    """
    value = parse_messages(value)
    reply = None
    if isinstance(value, list):
        value = list(map(normalize_message, value))
        while value and value[-1]["role"] == "assistant" and not keep_reply:
            content = value.pop()["content"]
            reply = reply or content
    elif value is not None and not isinstance(value, str):
        raise ValueError(f"must be text or a list of messages, not {type(value).__name__}")
    has_calls = isinstance(value, list) and any(message.get("tool_calls") for message in value)
    if value is None or not (has_calls or get_prompt_text(value).strip()):
        raise ValueError("is empty")
    if re.search("[\ud800-\udfff]", get_prompt_text(value)):
        raise ValueError("contains an unpaired Unicode surrogate, which no tokenizer accepts")
    return value, reply


def unescape_newlines(text: str) -> str:
    """Replace the two characters \\n from a shell with a newline, unless they start a LaTeX command such as \\neq."""
    return re.sub(r"\\n(?!(?:eq?|eg|abla|u|ot|otin|i|mid|ewline)\b)", "\n", text)


def append_to_question(prompt: str | list[Row], text: str) -> list[Row]:
    if is_templated(prompt):
        raise InputError("cannot append a hint to a prompt that is already templated. Pass the prompts as messages.")
    messages = [message.copy() for message in to_messages(prompt, None)]
    get_last_question(messages)["content"] += text
    return messages


def is_templated(prompt: str | list[Row]) -> bool:
    """Whether a prompt is already rendered: a single text that starts with a turn marker and contains another."""
    text = get_prompt_text(prompt).lstrip().removeprefix("<s>").removeprefix("<bos>").lstrip()
    is_single_message = isinstance(prompt, str) or len(prompt) == 1
    return is_single_message and TURN_MARKER.match(text) is not None and len(TURN_MARKER.findall(text)) > 1
