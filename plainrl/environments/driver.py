"""Advance an episode's generator, and convert what it yields or returns to validated built-in types."""

import math
import reprlib
from collections.abc import Sequence
from typing import Any, NamedTuple

from plainrl.data.rows import Row, is_finite
from plainrl.data.segments import ModelCall
from plainrl.environments.protocol import ChatRequest, EpisodeFactory, EpisodeLimitError, EpisodeResult
from plainrl.environments.step_adapter import copy_as_json, is_message_list

MAX_REJECTED_REQUESTS = 20  # an episode that still yields requests after this many ends without a reward


class StepResult(NamedTuple):
    """An episode's response to one reply. The defaults describe a failure."""

    reward: float = math.nan
    done: bool = True
    state: str | None = None  # info["state"]
    numeric_info: dict[str, float] = {}  # the finite numbers in `info`  # noqa: RUF012
    error: str | None = None
    messages: Sequence[Row] = ()  # those that follow the reply; all of them if the episode rewrote its history
    request: ChatRequest = ChatRequest([])  # the next one; `Environment` replaces its messages and tools by `call`
    call: ModelCall = ModelCall(0, [], 0)
    tool_calls: Sequence[Row] = ()  # parsed from the reply
    content: str | None = None  # the reply's text without its calls, if it has any, even malformed ones
    is_fatal: bool = False  # whether `error` is a fault of the run's flags, so that the run must stop

    @property
    def observation(self) -> str:
        return "\n\n".join(message["content"] for message in self.messages)


class EpisodeDriver:
    """Each public method is a command from the trainer, with one argument."""

    def __init__(self, create_episode: EpisodeFactory) -> None:
        self.create_episode = create_episode

    def reset(self, task: tuple[int, Row | None]) -> StepResult:
        self.episode: Any = self.create_episode(*task)
        result = self.step(None)
        if result.done:
            raise ValueError("the episode ended before its first model call")
        return result

    def step(self, reply: Any) -> StepResult:
        try:
            request = self.episode.send(reply)
        except StopIteration as stop:
            return convert_result(stop.value)
        return convert_request(request)

    def truncate(self, reason: str) -> StepResult:
        """Reject the pending request and any further ones, until the episode returns."""
        for _ in range(MAX_REJECTED_REQUESTS):
            try:
                self.episode.throw(EpisodeLimitError(reason))
            except StopIteration as stop:
                return convert_result(stop.value)
            except EpisodeLimitError:
                break
        return StepResult(0.0)

    def close(self, _: None) -> StepResult:
        self.episode.close()
        return StepResult()


def convert_feedback(reward: Any, info: Any) -> StepResult:
    if not is_finite(reward):
        raise ValueError(f"an episode's reward must be a finite number, not {reprlib.repr(reward)}")
    info = info if isinstance(info, dict) else {}
    state = str(info["state"]) if "state" in info else None
    numeric_info = {str(name): float(value) for name, value in info.items() if is_finite(value) and name != "state"}
    return StepResult(float(reward), True, state, numeric_info)


def copy_messages(messages: Sequence[Row]) -> list[Row]:
    if not is_message_list(copied := copy_as_json(messages)):
        raise TypeError(f'messages must have text as their "role" and "content", not {reprlib.repr(messages)}')
    return copied


def convert_result(value: Any) -> StepResult:
    reward, info, messages = value if isinstance(value, EpisodeResult) else EpisodeResult(0 if value is None else value)
    return convert_feedback(reward, info)._replace(messages=copy_messages(messages) if messages else ())


def convert_request(request: Any) -> StepResult:
    if not isinstance(request, ChatRequest):
        raise TypeError(f"an episode must yield a ChatRequest, not {reprlib.repr(request)}")
    if request.max_tokens is not None and not (isinstance(request.max_tokens, int) and request.max_tokens > 0):
        raise ValueError(f"max_tokens must be a positive integer, not {reprlib.repr(request.max_tokens)}")
    stop = [request.stop] if isinstance(request.stop, str) else request.stop or ()
    tools, stop, row = copy_as_json([request.tools or None, [str(string) for string in stop if string], request.row])
    messages = copy_messages(request.messages)
    copied = request._replace(messages=messages, tools=tools, stop=stop, reward=0.0, info=None, row=row)
    return convert_feedback(request.reward, request.info)._replace(done=False, request=copied)
