"""The episode of --tools: execute each tool call of the model, until a reply has none."""

import asyncio
import copy
from collections.abc import Generator, Sequence
from contextlib import ExitStack, closing
from typing import Any, NamedTuple

from plainrl.data.messages import to_messages
from plainrl.data.rows import Row
from plainrl.environments.protocol import ChatReply, ChatRequest, EpisodeGenerator, EpisodeLimitError, EpisodeResult
from plainrl.environments.tools import Tool, ToolConnectionError, ToolError, ToolSource, open_tools
from plainrl.environments.user_functions import resolve_awaitable

MALFORMED_CALL_MESSAGE = "Error: the tool call could not be parsed. Check its syntax."
MAX_ERROR_CHARACTERS = 1000


class Transcript(NamedTuple):
    messages: list[Row]  # all that follow the prompt
    counts: dict[str, int]

    def create_result(self, reward: float = 0.0, info: Row | None = None) -> EpisodeResult:
        last_reply_index = max((i for i, m in enumerate(self.messages) if m["role"] == "assistant"), default=-1)
        return EpisodeResult(reward, self.counts | (info or {}), self.messages[last_reply_index + 1 :])


def run_tool_episode(sources: Sequence[ToolSource], seed: int, row: Row | None) -> EpisodeGenerator:
    """The episode has no reward of its own: the trainer scores its last reply with --reward."""
    assert row, "--tools requires --dataset"
    with ExitStack() as stack:
        runner = stack.enter_context(closing(asyncio.Runner()))  # creates its loop on first use
        transcript = yield from run_tool_loop(to_messages(row["prompt"], None), open_tools(sources, stack), runner)
    return transcript.create_result()


def run_tool_loop(
    prompt: list[Row], tools: list[Tool], runner: asyncio.Runner
) -> Generator[ChatRequest, ChatReply, Transcript]:
    """Return at the first reply without a call, or at a limit. The calls of one reply run in order."""
    schemas = [tool.schema for tool in tools] or None
    tools_by_name = {tool.name: tool for tool in tools}
    messages: list[Row] = []
    counts = {"tool_calls": 0, "tool_errors": 0, "malformed_calls": 0}
    while True:
        try:
            reply = yield ChatRequest([*prompt, *messages], schemas, info=dict(counts))
        except EpisodeLimitError:
            return Transcript(messages, counts)
        results = [execute_call(call, tools_by_name, runner) for call in reply.message.get("tool_calls", [])]
        counts["tool_calls"] += len(results)
        counts["tool_errors"] += sum("is_error" in result for result in results)
        if reply.has_malformed_call:
            counts["malformed_calls"] += 1
            results.append({"role": "tool", "content": MALFORMED_CALL_MESSAGE, "is_error": True})
        messages += [reply.message, *results]
        if not results:
            return Transcript(messages, counts)


def execute_call(call: Row, tools: dict[str, Tool], runner: asyncio.Runner) -> Row:
    """Return the `tool` message with the call's result, or with its exception."""
    name = call["function"]["name"]
    message = {"role": "tool", "name": name, "tool_call_id": call["id"]}
    try:
        if name not in tools:
            raise ToolError(f"there is no tool {name!r}. The tools are: {', '.join(tools)}")
        arguments = copy.deepcopy(call["function"]["arguments"])  # a mutation would rewrite the history
        return message | {"content": format_result(resolve_awaitable(tools[name].function(**arguments), runner))}
    except ToolConnectionError:
        raise
    except (Exception, SystemExit) as error:
        label = "Error" if isinstance(error, ToolError) else type(error).__name__
        return message | {"content": f"{label}: {error}"[:MAX_ERROR_CHARACTERS], "is_error": True}


def format_result(result: Any) -> str:
    """`str(result)` as in TRL, or the text of a list of content parts such as {"type": "text", "text": ...}."""
    if isinstance(result, list) and result and all(map(is_content_part, result)):
        return "\n".join(part.get("text", f"[{part['type']} omitted]") for part in result)
    return str(result)


def is_content_part(value: Any) -> bool:
    return isinstance(value, dict) and value.get("type") in ("text", "image") and value["type"] in value
