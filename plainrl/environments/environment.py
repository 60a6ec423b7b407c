"""Run many episodes at once: render and merge their requests, and parse the replies to them."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

from plainrl.data.chat_format import ChatFormat, check_template, decode_exactly, show_prompt
from plainrl.data.conversation import parse_completion
from plainrl.data.prompt import Prompt
from plainrl.data.replies import load_stop_tokens
from plainrl.data.rows import Row
from plainrl.data.segments import CallEncoder, ModelCall, PromptRejectedError, SegmentState
from plainrl.environments import built_in, host
from plainrl.environments.backends import InProcessBackend, SubprocessBackend
from plainrl.environments.driver import StepResult
from plainrl.environments.limits import DefaultLimit, TruncationMonitor
from plainrl.environments.protocol import AdapterOptions, ChatReply, ChatRequest
from plainrl.environments.step_adapter import StepEpisode
from plainrl.errors import InputError, log_message

if TYPE_CHECKING:
    from plainrl.data.tool_calls import ToolCallParser

MAX_LOGGED_ERRORS = 10

type Action = tuple[str, list[int], str | None]  # a reply's text, its sampled ids, and "token", "string" or None


@dataclass
class Conversation:
    """An episode's segments, and its pending request."""

    segments: list[SegmentState] = field(default_factory=list)
    request: ChatRequest = field(default_factory=lambda: ChatRequest([]))
    call: ModelCall = field(default_factory=lambda: ModelCall(0, [], 0))
    tool_call_count: int = 0


class Environment:
    """A batch of episodes, keyed by the caller's integer ids. Raises InputError if a trial episode fails to start."""

    def __init__(
        self,
        spec: str | type | None,
        chat_format: ChatFormat,
        prompts: list[Prompt],  # the prompts of --dataset
        example_prompt: Prompt | None,  # for the trial episode
        max_prompt_tokens: int,
        tool_timeout: float,
        corpus: str | None = None,
        variable_names: tuple[str, ...] = (),
        *,
        model: str = "",  # its generation config has the stop tokens that end a tool call
        max_episode_tokens: float = math.inf,
        tools: tuple[str | Callable[..., Any], ...] = (),
        agent: str | Callable[..., Any] | None = None,
        startup_timeout: float | None = None,
        reward: tuple[str | Callable[..., Any], ...] = (),
        reward_weights: tuple[float, ...] = (),
        keeps_history: bool = True,  # False if each observation of `step` is an entire prompt
    ) -> None:
        flag, values = ("environment", [spec]) if spec else ("agent", [agent]) if agent else ("tools", tools)
        self.name = " ".join(str(getattr(value, "__name__", value)) for value in values)
        self.label = f"--{flag} {self.name}"
        self.model = model
        self.keeps_history = keeps_history
        self.tokenizer = chat_format.tokenizer
        self.encoder = CallEncoder(chat_format, max_prompt_tokens + max_episode_tokens)
        self.max_prompt_tokens = max_prompt_tokens
        self.conversations: dict[int, Conversation] = {}  # by episode id, since the last reset
        self.failures: dict[int, StepResult] = {}  # likewise
        self.logged_errors: set[str] = set()
        self.game_turn_count = built_in.GAME_TURN_COUNTS.get(str(spec))
        self.truncation_monitor = TruncationMonitor()

        # The rewards that take `environments` run in the episodes' processes, and the trainer runs the others.
        episode_rewards: tuple[Any, ...] = ()
        if reward and spec and spec not in built_in.NAMES:
            from plainrl.environments.trl_environment import split_rewards

            episode_rewards, reward, reward_weights = split_rewards(reward, reward_weights)
        if reward and not prompts:
            raise InputError("--reward scores the answer to a row of --dataset. Add --dataset, or remove --reward.")
        self.reward_specs, self.reward_weights = reward, reward_weights

        options = AdapterOptions(None, tools, agent, bool(prompts), tool_timeout, episode_rewards)
        validate_episode_flags(spec, options)
        self.backend: InProcessBackend | SubprocessBackend
        if spec in built_in.NAMES:
            tool_options = built_in.ToolOptions([prompt.row for prompt in prompts], tool_timeout, corpus)
            create_environment, map_function = built_in.load_built_in(str(spec), tool_options)
            self.backend = InProcessBackend(partial(StepEpisode, create_environment, keeps_history), map_function)
            has_reward = spec != "python"
        else:
            startup_timeout = startup_timeout if tools or agent else None
            self.backend = SubprocessBackend(spec, options, keeps_history, self.label, variable_names, startup_timeout)
            has_reward = self.backend.has_reward
        self.needs_rewards = bool(reward) or not has_reward  # with no specs, the dataset's default reward applies

        [(example, result)] = self.reset({0: (0, example_prompt)})
        self.close()
        if result.error:
            raise InputError(result.error if result.is_fatal else f"{self.label} failed to start: {result.error}")
        check_template(self.name, [example.row], self.tokenizer, chat_format.chat_template_kwargs)
        show_prompt(example, self.tokenizer)

    @staticmethod
    def is_game(spec: object) -> bool:
        """Whether `spec` names a built-in environment that needs no dataset."""
        return isinstance(spec, str) and spec in built_in.GAMES

    @staticmethod
    def mark_default(limit: int) -> int:
        """Return `limit`, marked for `truncation_monitor` as a value that the user did not pass."""
        return DefaultLimit(limit)

    @cached_property
    def parser(self) -> ToolCallParser:
        from plainrl.data.tool_calls import ToolCallParser

        stop_tokens = load_stop_tokens(self.model, self.tokenizer, self.encoder.chat_format.chat_template_kwargs)
        return ToolCallParser(self.encoder.renderer, stop_tokens)

    def reset(self, tasks: Mapping[int, tuple[int, Prompt | None]]) -> list[tuple[Prompt, StepResult]]:
        """Start episodes. One that fails to start gets a placeholder prompt, and ends at its first step."""
        self.failures = {}
        self.conversations = {i: Conversation() for i in tasks}
        results = self.call("reset", {i: (seed, prompt.row if prompt else None) for i, (seed, prompt) in tasks.items()})
        return [self.create_prompt(i, results[i], dataset_prompt) for i, (_, dataset_prompt) in tasks.items()]

    def create_prompt(self, i: int, result: StepResult, dataset_prompt: Prompt | None) -> tuple[Prompt, StepResult]:
        request = result.request
        row = request.row or {"prompt": request.messages or ""} | ({"tools": request.tools} if request.tools else {})
        result = self.encode_request(i, result)
        if not result.error and result.call.prompt_length > self.max_prompt_tokens:
            result = self.failures[i] = StepResult(error="its first prompt is longer than --max-prompt-tokens")
        prompt = Prompt(result.call.ids or [0], row, self.name, opens_thinking=result.call.opens_thinking)
        if dataset_prompt:  # keep the dataset's name and the ground truth for the logs
            prompt.row, prompt.source = dataset_prompt.row | row, dataset_prompt.source
        return prompt, result._replace(call=result.call._replace(ids=[]))  # `prompt` has those tokens

    def step(self, actions: Mapping[int, Action]) -> list[StepResult]:
        """Send each reply to its episode. A result that is not `done` has the next model call."""
        replies = {i: None if i in self.failures else self.create_reply(i, *action) for i, action in actions.items()}
        results = []
        for i, result in self.call("step", replies).items():
            result = self.encode_request(i, result)
            if (reply := replies[i]) and (reply.has_malformed_call or "tool_calls" in reply.message):
                content = "" if reply.has_malformed_call else reply.message["content"]
                result = result._replace(tool_calls=reply.message.get("tool_calls", ()), content=content)
            results.append(result)
        return self.log_errors(results)

    def truncate(self, reasons: dict[int, str]) -> list[StepResult]:
        """Reject each episode's pending request, and return its final result."""
        return self.log_errors(list(self.call("truncate", reasons).values()))

    def close(self) -> None:
        """Close each episode's generator, then kill its process."""
        self.call("close", {})

    def encode_request(self, i: int, result: StepResult) -> StepResult:
        """Replace the request's messages by its model call, and by the messages that the previous call lacked."""
        if result.done:
            return result
        conversation, request = self.conversations[i], result.request
        try:
            if request.tools and request.parses_tool_calls:
                _ = self.parser  # raises if the template's calls cannot be parsed
            call = self.encoder.add_prompt(conversation.segments, request.messages, request.tools)
        except PromptRejectedError as error:
            return self.failures.setdefault(i, StepResult(error=str(error)))
        except InputError as error:  # returned, since every rank must raise it
            return self.failures.setdefault(i, StepResult(error=f"{self.name}: {error}", is_fatal=True))
        if not call.prompt_length:
            return self.failures.setdefault(i, StepResult(error="its prompt is empty"))
        messages = get_new_messages(conversation.request.messages, request.messages)
        conversation.request, conversation.call = request, call
        return result._replace(
            messages=messages, call=call, request=request._replace(messages=[], tools=None, row=None)
        )

    def create_reply(self, i: int, text: str, ids: list[int], finish_reason: str | None) -> ChatReply:
        conversation = self.conversations[i]
        request, call = conversation.request, conversation.call
        self.encoder.add_reply(conversation.segments[call.segment], text, ids, finish_reason == "token")
        text = min((text.partition(string)[0] for string in request.stop), key=len, default=text)
        message = parse_completion(text, call.opens_thinking)
        message["content"] = message["content"] or ""  # None after truncated reasoning
        reply = ChatReply(message, text, "stop" if finish_reason else "length", int(call.prompt_length), len(ids))
        if not (request.tools and request.parses_tool_calls):
            return reply
        stop_token = decode_exactly(self.tokenizer, ids[-1:]) if finish_reason == "token" else ""
        stop_token = stop_token if stop_token in self.parser.stop_tokens else ""
        if not (parsed := self.parser.parse_calls(text + stop_token, call.opens_thinking, request.tools)):
            return reply._replace(has_malformed_call=self.parser.contains_call(message["content"]))
        for tool_call in parsed["tool_calls"]:
            tool_call["id"] = f"call{conversation.tool_call_count:05}"  # Mistral requires 9 alphanumeric characters
            conversation.tool_call_count += 1
        return reply._replace(message=parsed, finish_reason="tool_calls")

    def call(self, method: str, arguments: dict[int, Any]) -> dict[int, StepResult]:
        results = self.backend.call(method, {i: value for i, value in arguments.items() if i not in self.failures})
        self.failures |= {i: result for i, result in results.items() if result.error}
        return {i: self.failures.get(i) or results[i] for i in arguments}

    def log_errors(self, results: list[StepResult]) -> list[StepResult]:
        for error in {result.error for result in results if result.error and not result.is_fatal} - self.logged_errors:
            if len(self.logged_errors) < MAX_LOGGED_ERRORS:
                self.logged_errors.add(error)
                log_message(f"note: an episode of {self.name} failed: {error}")
        return results


def get_new_messages(previous: list[Row], messages: list[Row]) -> list[Row]:
    """The messages after `previous` and its reply, or all of them if the history was rewritten."""
    count = len(previous)
    is_extension = 0 < count < len(messages) and messages[:count] == previous and messages[count]["role"] == "assistant"
    return messages[count + 1 :] if is_extension else messages


def validate_episode_flags(spec: str | type | None, options: AdapterOptions) -> None:
    if options.agent and (spec or options.tools):
        raise InputError("--agent defines the whole episode. Remove --environment and --tools, or remove --agent.")
    if options.tools and spec in built_in.NAMES:
        raise InputError(f"--tools cannot be combined with the built-in --environment {spec}. Remove one of the two.")
    if options.tools and not (spec or options.has_dataset):
        raise InputError("--tools needs questions to answer. Add --dataset.")
    if not isinstance(spec, str) or spec in built_in.NAMES:
        return
    path, _ = host.split_file_spec(spec)
    if not path.is_file() or path.suffix != ".py":
        raise InputError(f"--environment {spec} is not a Python file or a built-in ({', '.join(built_in.NAMES)}).")
