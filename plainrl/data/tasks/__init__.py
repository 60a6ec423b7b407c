"""The built-in tasks, which need no download. Each is a module that is imported on first use."""

from collections.abc import Callable, Iterable
from importlib import import_module
from typing import NamedTuple

from plainrl.data.rows import Row
from plainrl.models.loading import DEFAULT_MAX_NEW_TOKENS

GYM_PREFIX = "reasoning-gym:"
CHAINS_TASKS = [split + level for split in ("chains", "chains-test") for level in ("", "-easy", "-medium", "-hard")]
# Task name -> the module whose `TASKS` dict defines it.
TASKS = {name: name for name in ("arithmetic", "countdown", "instructions")} | dict.fromkeys(CHAINS_TASKS, "chains")


class Task(NamedTuple):
    """A built-in dataset and its default reward."""

    load_rows: Callable[[], list[Row]]
    verify: Callable[[str, Row], float]  # called with a completion and its row
    max_new_tokens: int = DEFAULT_MAX_NEW_TOKENS  # enough for its longest answer


def is_task(spec: str) -> bool:
    return spec in TASKS or spec.startswith(GYM_PREFIX)


def get_task(name: str) -> Task:
    return import_module(f"{__name__}.{TASKS[name]}").TASKS[name]


def load_task_rows(spec: str) -> list[Row]:
    if spec in TASKS:
        return get_task(spec).load_rows()
    from plainrl.data.tasks.gym import load_gym_rows

    return load_gym_rows(spec)


def get_token_limit(specs: Iterable[object]) -> int:
    """The default of --max-new-tokens: the largest limit of any of these datasets."""
    tasks = [get_task(spec) if isinstance(spec, str) and spec in TASKS else None for spec in specs]
    limits = [task.max_new_tokens if task else DEFAULT_MAX_NEW_TOKENS for task in tasks]
    return max(limits, default=DEFAULT_MAX_NEW_TOKENS)
