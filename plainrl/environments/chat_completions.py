"""Convert between OpenAI's Chat Completions format and the episode protocol."""

import json
import secrets
import time
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, StringConstraints, ValidationError

from plainrl.data.messages import decode_tool_calls, normalize_message
from plainrl.data.rows import Row
from plainrl.environments.protocol import ChatReply, ChatRequest

MODEL_NAME = "policy"
UNSUPPORTED_FIELDS = ("functions", "function_call", "audio", "structured_outputs", "guided_json")
CONSTRAINT_REASON = "since training requires unconstrained samples of the model"


class RequestError(Exception):
    """An error response. `code` and `parameter` are those of OpenAI's error object."""

    def __init__(self, message: str, parameter: str | None = None, code: str | None = None, status: int = 400) -> None:
        super().__init__(message)
        self.status = status
        self.body = {"error": {"message": message, "type": "invalid_request_error", "param": parameter, "code": code}}


class FunctionSchema(BaseModel, extra="allow"):
    name: str


class ToolSchema(BaseModel):
    type: Literal["function"]
    function: FunctionSchema


class StreamOptions(BaseModel):
    include_usage: bool | None = None


class RequestBody(BaseModel, extra="allow"):
    """The fields that affect the response. The run's settings replace the others, such as `temperature` and `seed`."""

    messages: list[dict[str, Any]] = Field(min_length=1)
    model: str | None = None
    tools: list[ToolSchema] | None = None
    tool_choice: Any = None
    response_format: dict[str, Any] | None = None
    n: int | None = None
    stop: list[Annotated[str, StringConstraints(min_length=1)]] | str | None = None
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    stream: bool | None = None
    stream_options: StreamOptions | None = None


def parse_request(data: bytes) -> tuple[ChatRequest, RequestBody]:
    """Raise RequestError if `data` is invalid, or requests anything but one unconstrained text completion."""
    try:
        body = RequestBody.model_validate_json(data)
    except ValidationError as error:
        first = error.errors()[0]
        parameter = ".".join(map(str, first["loc"]))
        raise RequestError(f"{parameter or 'body'}: {first['msg']}", parameter or None) from None
    if body.n not in (None, 1):
        raise RequestError(f"n must be 1, not {body.n}. Send one request for each completion.", "n")
    if body.response_format not in (None, {"type": "text"}):
        raise RequestError(f"response_format is not supported, {CONSTRAINT_REASON}.", "response_format")
    if body.tool_choice not in (None, "auto", "none"):
        raise RequestError(f'tool_choice must be "auto" or "none", {CONSTRAINT_REASON}.', "tool_choice")
    for name in UNSUPPORTED_FIELDS:
        if getattr(body, name, None):
            raise RequestError(f"{name} is not supported.", name)
    messages = [parse_message(message, index) for index, message in enumerate(body.messages)]
    tools = json.loads(data)["tools"] if body.tools else None  # in the client's key order, which templates render
    stop = [body.stop] if isinstance(body.stop, str) else body.stop or []
    max_tokens = min(filter(None, [body.max_tokens, body.max_completion_tokens]), default=None)
    request = ChatRequest(messages, tools, list(filter(None, stop)), max_tokens)
    return request._replace(parses_tool_calls=body.tool_choice != "none"), body


def parse_message(message: Row, index: int) -> Row:
    is_empty_reply = message.get("role") == "assistant" and message.get("content") is None
    try:
        return decode_tool_calls(normalize_message(message | {"content": ""} if is_empty_reply else message))
    except ValueError as error:
        raise RequestError(f"messages[{index}] is invalid: it {error}", f"messages.{index}") from None


def format_message(reply: ChatReply) -> Row:
    if not (calls := reply.message.get("tool_calls")):
        return reply.message
    calls = [
        call | {"function": call["function"] | {"arguments": json.dumps(call["function"]["arguments"])}}
        for call in calls
    ]
    return reply.message | {"content": reply.message["content"] or None, "tool_calls": calls}


def format_completion(reply: ChatReply, body: RequestBody) -> Row:
    choice = {"index": 0, "message": format_message(reply), "finish_reason": reply.finish_reason, "logprobs": None}
    usage = {"prompt_tokens": reply.prompt_tokens, "completion_tokens": reply.completion_tokens}
    return {
        "id": f"chatcmpl-{secrets.token_hex(12)}",
        "object": "chat.completion",
        "created": int(time.time()),
        "model": body.model or MODEL_NAME,
        "choices": [choice],
        "usage": usage | {"total_tokens": sum(usage.values())},
    }


def format_event_stream(reply: ChatReply, body: RequestBody) -> str:
    """Server-sent events with the entire message as one delta, since the batch is complete before any reply is sent."""
    header = format_completion(reply, body) | {"object": "chat.completion.chunk"}
    usage = header.pop("usage")
    delta = format_message(reply)
    if "tool_calls" in delta:
        delta = delta | {"tool_calls": [call | {"index": index} for index, call in enumerate(delta["tool_calls"])]}
    chunks: list[dict[str, Any]] = [
        header | {"choices": [{"index": 0, "delta": delta, "finish_reason": None}]},
        header | {"choices": [{"index": 0, "delta": {}, "finish_reason": reply.finish_reason}]},
    ]
    if body.stream_options and body.stream_options.include_usage:
        chunks.append(header | {"choices": [], "usage": usage})
    return "".join(f"data: {data}\n\n" for data in [*map(json.dumps, chunks), "[DONE]"])
