"""The episode of --agent: run the user's function in a thread, and yield each request that its endpoint receives."""

import asyncio
import reprlib
import time
from collections.abc import Mapping
from concurrent.futures import Future
from contextlib import closing, suppress
from queue import Empty, SimpleQueue
from threading import Thread
from typing import Any

from plainrl.data.rows import Row, is_finite
from plainrl.environments.chat_completions import RequestError
from plainrl.environments.client_setup import exclude_loopback_from_proxy, warm_up_openai_client
from plainrl.environments.endpoint import Endpoint
from plainrl.environments.protocol import ChatReply, ChatRequest, EpisodeGenerator, EpisodeLimitError, EpisodeResult
from plainrl.environments.user_functions import (
    Function,
    get_function_name,
    get_parameter_names,
    get_user_row,
    load_functions,
    resolve_awaitable,
    select_arguments,
)
from plainrl.errors import InputError

AGENT_PARAMETERS = ("base_url", "api_key", "row", "seed")


def load_agent(spec: str | Function) -> Function:
    functions = load_functions("--agent", spec) if isinstance(spec, str) else [spec]
    if len(functions) > 1:
        raise InputError(f"pass {spec}:FUNCTION with one of: {', '.join(map(get_function_name, functions))}")
    [function] = functions
    accepted = select_arguments(function, dict.fromkeys(AGENT_PARAMETERS)).keys()
    if not accepted >= {"base_url", "api_key", *get_parameter_names(function, required_only=True)}:
        actual = f"{get_function_name(function)}({', '.join(get_parameter_names(function))})"
        raise InputError(f"an agent takes base_url and api_key, and optionally row and seed, not {actual}")
    exclude_loopback_from_proxy()
    warm_up_openai_client()
    return function


class RequestQueue:
    """The agent's requests in arrival order, each with the future of its reply. None marks the agent's return."""

    def __init__(self) -> None:
        self.items: SimpleQueue[tuple[ChatRequest, Future[ChatReply]] | None] = SimpleQueue()

    def submit(self, request: ChatRequest) -> Future[ChatReply]:
        future: Future[ChatReply] = Future()
        self.items.put((request, future))
        return future

    def reject_remaining(self, error: RequestError, timeout: float) -> None:
        """Answer each request with `error`, until the agent returns or `timeout` seconds have passed."""
        deadline = time.monotonic() + timeout
        with suppress(Empty):
            while (remaining := deadline - time.monotonic()) > 0 and (item := self.items.get(timeout=remaining)):
                item[1].set_exception(error)


def run_agent_episode(agent: Function, cleanup_timeout: float, seed: int, row: Row | None) -> EpisodeGenerator:
    """If the generator is closed early, the agent gets an error and `cleanup_timeout` seconds to exit."""
    requests = RequestQueue()
    counts: dict[str, int] = {}
    limit_error = None
    with Endpoint(requests.submit) as endpoint:
        values = (endpoint.base_url, endpoint.api_key, get_user_row(row) if row else None, seed)
        result = start_thread(agent, select_arguments(agent, dict(zip(AGENT_PARAMETERS, values))))
        result.add_done_callback(lambda _: requests.items.put(None))
        for request, future in iter(requests.items.get, None):
            try:
                reply = yield request._replace(info=dict(counts))
            except EpisodeLimitError as error:
                limit_error = error
                future.set_exception(create_limit_error(str(error)))
                continue
            except GeneratorExit:
                future.set_exception(rejection := create_limit_error("the episode has ended"))
                requests.reject_remaining(rejection, cleanup_timeout)
                raise
            future.set_result(reply)
            if request.tools:
                counts["tool_calls"] = counts.get("tool_calls", 0) + len(reply.message.get("tool_calls", []))
                counts["malformed_calls"] = counts.get("malformed_calls", 0) + reply.has_malformed_call
    if limit_error and result.exception():  # a harness may wrap the HTTP error in an exception of any type
        raise limit_error
    return parse_result(result.result(), counts)


def create_limit_error(reason: str) -> RequestError:
    return RequestError(f"The maximum context length is exceeded: {reason}", "messages", "context_length_exceeded")


def start_thread(function: Function, arguments: Row) -> Future[Any]:
    """Call `function`, which may be async, in a daemon thread."""
    future: Future[Any] = Future()

    def call_function() -> None:
        try:
            with closing(asyncio.Runner()) as runner:
                result = resolve_awaitable(function(**arguments), runner)
        except BaseException as error:
            future.set_exception(error)
        else:
            future.set_result(result)

    Thread(target=call_function, daemon=True).start()
    return future


def parse_result(result: Any, counts: dict[str, int]) -> EpisodeResult:
    """Accept a number, None for a reward of 0, or a dict with `reward` and further numbers to log."""
    info = dict(result) if isinstance(result, Mapping) else {"reward": 0.0 if result is None else result}
    reward = info.pop("reward", None)
    if not is_finite(reward):
        expected = 'a finite number, None, or a dict with "reward"'
        raise TypeError(f"the agent must return {expected}, not {reprlib.repr(result)}")
    return EpisodeResult(float(reward), counts | info)
