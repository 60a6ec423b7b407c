"""Convert a logged sample to the blocks that the page renders: messages, and runs of tokens with their values."""

import json
from typing import Any

from plainrl.runs.logs import Record

# The fields of a sample that have one value per token.
TOKEN_FIELDS = ("tokens", "logprobs", "token_advantages", "sampled", "logprob_shifts", "base_logprobs")


def format_value(value: Any) -> str:
    if value is None:
        return ""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def build_tool_calls(message: Record) -> list[Record]:
    calls = [call.get("function", call) for call in message.get("tool_calls") or []]
    return [
        {"name": format_value(call.get("name")), "arguments": format_value(call.get("arguments"))} for call in calls
    ]


def build_message_block(message: Record) -> Record:
    role = " ".join(format_value(message[key]) for key in ("role", "name") if message.get(key))
    block = {"role": role, "text": format_value(message.get("content")), "calls": build_tool_calls(message)}
    return block | {"is_error": bool(message.get("is_error"))}


def build_prompt_blocks(prompt: Any) -> list[Record]:
    return list(map(build_message_block, prompt)) if isinstance(prompt, list) else [{"text": format_value(prompt)}]


def get_token_fields(row: Record, start: int = 0, end: int | None = None) -> Record:
    return {name: row[name][start:end] for name in TOKEN_FIELDS if name in row}


def build_turn_blocks(row: Record, turn: Record, number: int) -> list[Record]:
    """The messages that a model call responds to, and then its reply. Turn 1 responds to the prompt."""
    observations = [{"role": "environment", "content": turn["observation"]}] if number > 1 else []
    action = {"turn": number, "reward": turn["reward"], "advantage": turn.get("advantage")}
    action |= {"segment": turn.get("segment", 0), "calls": build_tool_calls(turn)}
    action |= get_token_fields(row, *turn["span"]) if "tokens" in row else {"text": turn["action"]}
    return [*map(build_message_block, turn.get("messages") or observations), action]


def build_completion_blocks(row: Record) -> list[Record]:
    """A completion is one block. An episode has its turns, the results of its last calls, and why it failed."""
    blocks = []
    for number, turn in enumerate(row.get("turns", []), 1):
        blocks += build_turn_blocks(row, turn, number)
    blocks = blocks or [get_token_fields(row) if "tokens" in row else {"text": row["completion"]}]
    failures = [{"role": "episode", "content": row["error"], "is_error": True}] if row.get("error") else []
    return blocks + list(map(build_message_block, [*row.get("final_messages", []), *failures]))


def get_searchable_text(blocks: list[Record]) -> str:
    return "\n".join("".join(block["tokens"]) if "tokens" in block else block["text"] for block in blocks)
