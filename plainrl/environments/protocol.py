"""The episode protocol: a generator yields chat requests, receives the model's replies, and returns its result."""

from collections.abc import Callable, Generator, Mapping, Sequence
from typing import Any, Literal, NamedTuple

from plainrl.data.rows import Row


class ChatRequest(NamedTuple):
    """The input of one model call. `messages` is the entire history, which need not extend the previous request's."""

    messages: list[Row]
    tools: list[Row] | None = None  # JSON schemas, each {"type": "function", "function": {...}}
    stop: Sequence[str] = ()  # strings that end the reply, which excludes them
    max_tokens: int | None = None  # applies if it is below --max-new-tokens
    reward: float = 0.0  # of the previous reply
    info: Mapping[str, Any] | None = None  # numbers are logged as metrics; `state` and `void` are as for `step`
    row: Row | None = None  # the first request's row in the logs; by default `messages` and `tools`
    parses_tool_calls: bool = True  # False if the episode reads only `ChatReply.text`


class ChatReply(NamedTuple):
    message: Row  # `role` and `content`, with `reasoning_content` and `tool_calls` if there are any
    text: str  # the unparsed completion, without its stop token
    finish_reason: Literal["stop", "tool_calls", "length"] = "stop"
    prompt_tokens: int = 0
    completion_tokens: int = 0
    has_malformed_call: bool = False  # whether `content` holds a tool call that could not be parsed


class EpisodeResult(NamedTuple):
    """The return value of an episode. A number is short for `EpisodeResult(number)`, and None for a reward of 0."""

    reward: float = 0.0  # of the last reply
    info: Mapping[str, Any] | None = None
    messages: Sequence[Row] = ()  # the messages after the last reply, for the logs


class EpisodeLimitError(Exception):
    """Raised at an episode's `yield` if a turn or token limit rejects the request. The episode may still return."""


type EpisodeGenerator = Generator[ChatRequest, ChatReply, EpisodeResult | float | None]
type EpisodeFactory = Callable[[int, Row | None], EpisodeGenerator]  # takes the seed, and the row of --dataset or None


class AdapterOptions(NamedTuple):
    """The flags that define an episode. A string is a value from the command line."""

    environment: type | None  # the class of --environment, if it has no `step`
    tools: tuple[str | Callable[..., Any], ...]
    agent: str | Callable[..., Any] | None
    has_dataset: bool
    tool_timeout: float  # in seconds
    rewards: tuple[tuple[str | Callable[..., Any], float], ...] = ()  # those that take `environments`, with weights
