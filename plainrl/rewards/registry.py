"""Resolve the values of --reward to functions. A built-in reward is imported on first use."""

import inspect
import os
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from pkgutil import resolve_name
from types import ModuleType
from typing import Any

from plainrl.data.prompt import Prompt
from plainrl.errors import InputError, log_message
from plainrl.rewards.adapter import RewardAdapter, report_reward_errors
from plainrl.rewards.reward import Reward, warn_if_slow

type Spec = str | Callable[..., Any]

# Each has the form of a user's reward, so `--reward COPY.py:NAME` works on a copy of its file.
BUILT_IN = {
    "math": "plainrl.rewards.math_answer:MathReward",
    "math-strict": "plainrl.rewards.math_answer:StrictMathReward",
    "format": "plainrl.rewards.thinking:FormatReward",
    "code": "plainrl.rewards.code_reward:CodeReward",
    "ifeval": "plainrl.rewards.ifeval:IfevalReward",
    "task": "plainrl.rewards.task:TaskReward",
    "judge": "plainrl.rewards.judge:Judge",
    "judge-rank": "plainrl.rewards.judge:RankingJudge",
}
DEFAULT_REWARDS = ("task", "ifeval", "math")


def load_rewards(
    specs: Sequence[Spec], prompts: list[Prompt], precision: str = "float32", labels_optional: bool = False
) -> list[Reward]:
    """One reward for each spec or, with no spec, the default rewards of `prompts`. Each validates its rows.

    Reward models run in `precision`. Unless `labels_optional`, every prompt must have a reward.
    """
    selected = [(name, *split_source(spec, prompts)) for name, spec in zip(get_reward_names(specs), specs)]
    if not specs:
        default_names = set(map(get_default_reward, prompts))
        selected = [
            (name, name, partial(is_default_reward, name, labels_optional))
            for name in DEFAULT_REWARDS
            if name in default_names
        ]
        if selected and not labels_optional:
            log_message(f"Reward: {', '.join(name for name, _, _ in selected)}, the default for these rows")
    modules: dict[Path, ModuleType] = {}  # rewards from one file share its globals
    rewards = []
    for name, spec, covers in selected:
        covered = list(filter(covers, prompts))
        with warn_if_slow(name):
            adapter = load_adapter(spec, name, covered, modules, precision)
            adapter.validate_rows(name, covered)
        rewards.append(Reward(name, covers, adapter))
    for prompt in prompts:
        if not labels_optional and not any(reward.covers(prompt) for reward in rewards):
            raise InputError(f"no reward covers the dataset {prompt.source}; add NAME@{prompt.source} to --reward")
    return rewards


def load_adapter(
    spec: Spec, name: str, prompts: list[Prompt], modules: dict[Path, ModuleType], precision: str
) -> RewardAdapter:
    """Resolve `spec` to a callable. A class is instantiated once, without arguments.

    In FILE.py:NAME:ARGUMENT, NAME is a class or a factory, and the reward is NAME(ARGUMENT).
    """
    path = argument = None
    function: Any
    if callable(spec):
        function = spec
    elif spec in BUILT_IN:
        return RewardAdapter(name, resolve_name(BUILT_IN[spec])(), None, prompts, is_trusted=True)
    elif ".py:" in spec or spec.endswith(".py"):
        from plainrl.rewards.user_files import load_function, split_argument

        name = spec
        function_spec, argument = split_argument(spec)
        function, path = load_function(function_spec, modules)
    elif "/" in spec or os.path.isdir(spec.partition(":")[0]):
        from accelerate import PartialState

        from plainrl.hardware.devices import get_compute_dtype
        from plainrl.rewards.reward_model import RewardModel

        reward_model = RewardModel(spec, str(PartialState().device), get_compute_dtype(precision))
        return RewardAdapter(name, reward_model, None, prompts, is_trusted=True)
    else:
        raise InputError(
            f"--reward {spec!r} is not a built-in reward ({', '.join(BUILT_IN)}), a file.py:function, "
            "or a reward model's directory or hub id (owner/name)"
        )
    if argument is not None or inspect.isclass(function):
        with report_reward_errors(name, path):
            function = function() if argument is None else function(argument)
    return RewardAdapter(name, function, path, prompts)


def get_reward_names(specs: Sequence[Spec]) -> list[str]:
    """The metric name of each reward. On a collision, use the full spec, or append a callable's 1-based index."""
    if duplicates := [spec for spec in specs if specs.count(spec) > 1]:
        raise InputError(f"--reward lists {duplicates[0]} twice; to increase its weight, use --reward-weights")
    texts = [spec if isinstance(spec, str) else getattr(spec, "__name__", type(spec).__name__) for spec in specs]
    functions = [text.partition(".py:")[2].partition(":")[0] for text in texts]
    names = [Path(function or text).name or text for function, text in zip(functions, texts)]
    unique_names = [f"{text}_{i + 1}" if callable(specs[i]) else text for i, text in enumerate(texts)]
    return [name if names.count(name) == 1 else unique_names[i] for i, name in enumerate(names)]


def split_source(spec: Spec, prompts: list[Prompt]) -> tuple[Spec, Callable[[Prompt], bool]]:
    """Split NAME@SOURCE into NAME and a predicate for the prompts of the dataset SOURCE."""
    if callable(spec):
        return spec, lambda prompt: True
    if "://" in spec:  # a URL may contain a password, so the message omits it
        raise InputError("--reward does not accept a URL; pass --reward judge, and set JUDGE_URL")
    reward_spec, separator, source = spec.rpartition("@")
    if not separator or ".py:" in source or os.path.exists(spec) or os.path.isdir(spec.rpartition(":")[0]):
        return spec, lambda prompt: True
    sources = {prompt.source for prompt in prompts}
    if source not in sources:
        raise InputError(f"--reward {spec}: no dataset is named {source!r}; choose from: {', '.join(sorted(sources))}")
    return reward_spec, lambda prompt: prompt.source == source


def get_default_reward(prompt: Prompt) -> str:
    if prompt.verify is not None or "gym_task" in prompt.row:
        return "task"
    answer = prompt.row.get("answer")  # Tulu's datasets store their instructions there
    has_instructions = "instruction_id" in str(answer) if answer else "instruction_id_list" in prompt.row
    return "ifeval" if has_instructions else "math"


def has_label(prompt: Prompt) -> bool:
    """Whether the default reward has a ground truth to compare with."""
    if get_default_reward(prompt) != "math":
        return True
    from plainrl.rewards import math_reward

    return math_reward.has_ground_truth(prompt.row) and not math_reward.is_prose(str(prompt.row["answer"]))


def is_default_reward(name: str, labels_optional: bool, prompt: Prompt) -> bool:
    return name == get_default_reward(prompt) and (not labels_optional or has_label(prompt))
