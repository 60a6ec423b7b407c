"""Run a class written for TRL's `environment_factory`: `reset`, an optional `get_reward`, and methods as tools."""

import asyncio
import copy
import inspect
import reprlib
from collections.abc import Sequence
from contextlib import ExitStack, closing, nullcontext
from pathlib import Path
from typing import Any

from plainrl.data.messages import to_messages
from plainrl.data.rows import Row, is_finite
from plainrl.environments.protocol import EpisodeGenerator
from plainrl.environments.tool_loop import format_result, run_tool_loop
from plainrl.environments.tools import ToolSource, create_tool, open_tools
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
from plainrl.rewards.user_files import load_function

type RewardSpec = str | Function
type WeightedReward = tuple[RewardSpec, float]

RESERVED_METHODS = ("reset", "get_reward")


def split_rewards(
    specs: Sequence[RewardSpec], weights: Sequence[float]
) -> tuple[tuple[WeightedReward, ...], tuple[RewardSpec, ...], tuple[float, ...]]:
    """Return the rewards that take `environments` with their weights, then the other specs and their weights."""
    if weights and len(weights) != len(specs):
        raise InputError(f"--reward-weights has {len(weights)} values, but --reward has {len(specs)}.")
    modules: dict[Path, Any] = {}

    def takes_environments(spec: RewardSpec) -> bool:
        if isinstance(spec, str):
            is_function = ".py:" in spec and spec.rpartition(":")[2].isidentifier()
            return is_function and takes_environments(load_function(spec, modules)[0])
        return "environments" in get_parameter_names(spec)

    weighted = list(zip(specs, weights or [1.0] * len(specs)))
    episode_rewards = tuple(pair for pair in weighted if takes_environments(pair[0]))
    others = [pair for pair in weighted if pair not in episode_rewards]
    return episode_rewards, tuple(spec for spec, _ in others), tuple(weight for _, weight in others if weights)


class TrlEnvironment:
    """Each episode has a new instance of `environment_class`. `rewards` run in its process, on a batch of one."""

    def __init__(
        self,
        environment_class: type,
        tool_sources: list[ToolSource],
        rewards: Sequence[WeightedReward],
        has_dataset: bool,
    ) -> None:
        name = environment_class.__name__
        if not callable(getattr(environment_class, "reset", None)):
            raise InputError(f"{name} has no `reset` method")
        if not (rewards or has_dataset or hasattr(environment_class, "get_reward")):
            raise InputError(f"{name} has no reward. Define `get_reward`, or pass a --reward that takes `environments`")
        self.environment_class = environment_class
        self.tool_sources = tool_sources
        self.rewards = [
            (load_functions("--reward", spec)[0] if isinstance(spec, str) else spec, weight) for spec, weight in rewards
        ]
        self.unbound_tools = {
            name: create_tool(method)
            for name, method in inspect.getmembers(environment_class, inspect.isfunction)
            if name not in RESERVED_METHODS and not name.startswith("_")
        }

    def run_episode(self, seed: int, row: Row | None) -> EpisodeGenerator:
        columns = get_user_row(row or {"prompt": ""})
        prompt = columns["prompt"] = to_messages(columns["prompt"], None)
        with ExitStack() as stack:
            runner = stack.enter_context(closing(asyncio.Runner()))  # creates its loop on first use
            environment = self.environment_class()
            seed_argument = {"seed": seed} if "seed" in get_parameter_names(environment.reset) else {}
            arguments = select_arguments(environment.reset, seed_argument | copy.deepcopy(columns))
            observation = resolve_awaitable(environment.reset(**arguments), runner)
            if observation is not None:
                prompt = [*prompt[:-1], prompt[-1] | {"content": prompt[-1]["content"] + format_result(observation)}]
            if not (row or prompt[-1]["content"]):
                raise InputError("without --dataset, `reset` must return the prompt")

            methods = [tool._replace(function=getattr(environment, name)) for name, tool in self.unbound_tools.items()]
            tools = open_tools([*self.tool_sources, lambda: nullcontext(methods)], stack)
            transcript = yield from run_tool_loop(prompt, tools, runner)

            sample = columns | {"prompts": prompt, "completions": transcript.messages, "environments": environment}
            del sample["prompt"]
            return transcript.create_result(*self.compute_reward(sample, runner))

    def compute_reward(self, sample: Row, runner: asyncio.Runner) -> tuple[float, Row]:
        """The weighted sum of the rewards, and each one's value by name. `sample` has one value for each argument."""
        environment = sample["environments"]
        scores: list[tuple[str, float, Any]] = []
        if hasattr(environment, "get_reward"):
            scores.append((type(environment).__name__, 1.0, resolve_awaitable(environment.get_reward(), runner)))
        metrics: Row = {}
        batch: Row = {name: [value] for name, value in sample.items()}
        batch |= {
            "log_metric": metrics.__setitem__,
            "log_extra": lambda name, values: metrics.update({name: values[0]}),
        }
        for function, weight in self.rewards:
            [score] = resolve_awaitable(function(**select_arguments(function, batch)), runner)
            scores.append((get_function_name(function), weight, score))
        scores = [(name, weight, score) for name, weight, score in scores if score is not None]  # None: not applicable
        for name, _, score in scores:
            if not is_finite(score):
                raise ValueError(f"the reward {name} must be a finite number, not {reprlib.repr(score)}")
        total = sum(weight * float(score) for _, weight, score in scores)
        return total, metrics | {name: score for name, _, score in scores}
