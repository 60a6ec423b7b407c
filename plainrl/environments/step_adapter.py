"""Adapt an environment with `reset` and `step` to the episode protocol."""

import json
import reprlib
from collections.abc import Callable, Generator
from typing import Any, NoReturn

from plainrl.data.chat_format import parse_tools
from plainrl.data.messages import to_messages
from plainrl.data.rows import Row, is_finite
from plainrl.environments.protocol import ChatReply, ChatRequest, EpisodeResult


class StepEpisode(Generator[ChatRequest, ChatReply, EpisodeResult]):
    """The action is the reply's text. Without `keeps_history`, each observation is an entire prompt.

    It is not a generator function, because a slow `close` must not count toward the last step's timeout.
    """

    def __init__(self, create_environment: Callable[[], Any], keeps_history: bool, seed: int, row: Row | None) -> None:
        self.environment = create_environment()
        self.keeps_history = keeps_history
        self.reset_options = {"seed": seed} | ({} if row is None else {"row": row})
        self.messages: list[Row] = []
        self.tools: list[Row] | None = None

    def start(self) -> ChatRequest:
        observation, info = validate_tuple(self.environment.reset(**self.reset_options), "reset", "observation, info")
        observation = normalize_observation(observation, allow_row=True)
        row = observation if isinstance(observation, dict) else {"prompt": observation}
        self.messages, self.tools = to_messages(row["prompt"], None), parse_tools(row)
        return ChatRequest(self.messages, self.tools, info=info, row=row, parses_tool_calls=False)

    def send(self, reply: ChatReply | None) -> ChatRequest:
        if reply is None:
            return self.start()
        fields = "observation, reward, terminated, truncated, info"
        observation, reward, *end_flags, info = validate_tuple(self.environment.step(reply.text), "step", fields)
        if not is_finite(reward):
            raise ValueError(f"step must return a finite reward, not {reprlib.repr(reward)}")
        messages = to_messages(normalize_observation(observation), None)
        if any(end_flags):
            raise StopIteration(EpisodeResult(reward, info, messages if observation else ()))
        history = [*self.messages, {"role": "assistant", "content": reply.text}] if self.keeps_history else []
        self.messages = history + messages
        return ChatRequest(self.messages, self.tools, reward=reward, info=info, parses_tool_calls=False)

    def throw(self, error: Any, *_: Any) -> NoReturn:
        raise error

    def close(self) -> None:
        getattr(self.environment, "close", lambda: None)()


def validate_tuple(result: Any, method: str, fields: str) -> Any:
    if not isinstance(result, tuple | list) or len(result) != len(fields.split()):
        raise TypeError(f"{method} must return ({fields}), not {reprlib.repr(result)}")
    return result


def copy_as_json(value: Any) -> Any:
    """Return a copy in JSON types. Lone surrogates are replaced, since tokenizers reject them."""
    return json.loads(json.dumps(value, ensure_ascii=False).encode(errors="replace"))


def normalize_observation(value: Any, allow_row: bool = False) -> Any:
    value = copy_as_json(value)
    content = value.get("prompt") if allow_row and isinstance(value, dict) else value
    if not (isinstance(content, str) or is_message_list(content)):
        reason = 'an observation must be text, or a list of messages with text as their "role" and "content"'
        raise TypeError(f"{reason}, not {reprlib.repr(value)}")
    return value


def is_message_list(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(map(is_message, value))


def is_message(message: Any) -> bool:
    return isinstance(message, dict) and all(isinstance(message.get(key), str) for key in ("role", "content"))
