"""Find the functions in a user's file, and call them from an episode."""

import asyncio
import inspect
from collections.abc import Callable, Mapping
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

from plainrl.data.prompt import Prompt
from plainrl.data.rows import Row
from plainrl.errors import InputError
from plainrl.rewards.adapter import get_columns
from plainrl.rewards.user_files import import_file

type Function = Callable[..., Any]


@cache
def import_user_file(path: Path) -> ModuleType:
    """Import `path` once, so that its tools, environment and rewards share their globals."""
    return import_file(path)


def load_functions(flag: str, spec: str) -> list[Function]:
    """The function that FILE.py:FUNCTION names, or all public functions of FILE.py."""
    file, _, name = spec.rpartition(":") if ".py:" in spec else (spec, "", "")
    path = Path(file).expanduser().resolve()
    if not path.is_file() or path.suffix != ".py":
        raise InputError(f"{flag} {file} is not a Python file")
    module = import_user_file(path)
    functions = get_public_functions(module)
    if name and not callable(getattr(module, name, None)):
        raise InputError(f"{file} has no function {name!r}; its functions are: {', '.join(functions) or '(none)'}")
    if not (name or functions):
        raise InputError(f"{file} defines no public function")
    return [getattr(module, name)] if name else list(functions.values())


def get_public_functions(module: ModuleType) -> dict[str, Function]:
    """The functions in `__all__`, or else those that `module` defines without a leading underscore."""
    functions = {name: value for name, value in vars(module).items() if callable(value) and not inspect.isclass(value)}
    if hasattr(module, "__all__"):
        return {name: functions[name] for name in module.__all__ if name in functions}
    return {
        name: function
        for name, function in functions.items()
        if inspect.isfunction(inspect.unwrap(function)) and function.__module__ == module.__name__
        if not name.startswith("_")
    }


def get_function_name(function: Function) -> str:
    return getattr(function, "__name__", type(function).__name__)


def get_parameter_names(function: Function, required_only: bool = False) -> list[str]:
    """The named parameters of `function`, without *args and **kwargs."""
    return [
        name
        for name, parameter in inspect.signature(function).parameters.items()
        if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        if not required_only or parameter.default is parameter.empty
    ]


def select_arguments(function: Function, available: Mapping[str, Any]) -> Row:
    """The items of `available` that `function` accepts as keyword arguments."""
    parameters = inspect.signature(function).parameters
    has_var_keyword = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    return {name: value for name, value in available.items() if has_var_keyword or name in parameters}


def resolve_awaitable(result: Any, runner: asyncio.Runner) -> Any:
    """Await `result` if it is awaitable. An async client is bound to one event loop, so an episode has one `runner`."""
    return runner.run(result) if inspect.isawaitable(result) else result


def get_user_row(row: Row) -> Row:
    """A row of --dataset as a reward function receives it: the file's own values, and the built `prompt`."""
    return get_columns(Prompt([], row, ""))
