"""Describe what determines a reward's scores, beyond its name and the files that a run hashes."""

import inspect
import os
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dis import get_instructions
from functools import partial
from pathlib import Path
from types import CodeType, FunctionType
from typing import Any

from plainrl.data.rows import try_parse_json

SECRET_OPTION = re.compile(r"(?i)key$|secret|password|authorization|(?:access|auth|api)[-_]?token$")
JUDGE_REFERENCE = re.compile(rb"plainrl\.rewards(?:\.| import .*\b)judge\b|JUDGE_MODEL")


def get_reward_identity(spec: str | Callable[..., Any]) -> dict[str, Any]:
    """A JSON object for one value of --reward, which is empty if the value and its files identify the reward.

    It has `judge_model` and `judge_options` if the reward uses the judge, and `source` if it is a Python callable.
    No reward is loaded, and no server is contacted.
    """
    if callable(spec):
        source = "\n".join(describe_callable(spec, getattr(spec, "__module__", None), set()))
        return {"source": source} | (get_judge_identity() if JUDGE_REFERENCE.search(source.encode()) else {})
    if spec.partition("@")[0] in ("judge", "judge-rank"):
        return get_judge_identity()
    from plainrl.runs.digests import list_imported_files

    path = Path(spec.rpartition(".py:")[0] + ".py").expanduser()
    files = list_imported_files(path) if path.is_file() else []
    return get_judge_identity() if any(JUDGE_REFERENCE.search(file.read_bytes()) for file in files) else {}


def get_judge_identity() -> dict[str, Any]:
    """The URL is omitted, since a server may move between jobs and its URL may contain a password."""
    options = try_parse_json(os.environ.get("JUDGE_OPTIONS") or "{}")
    options = drop_secrets(options) if isinstance(options, dict) else {}
    return {"judge_model": os.environ.get("JUDGE_MODEL", ""), "judge_options": options}


def drop_secrets(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    return {key: drop_secrets(value[key]) for key in sorted(value) if not SECRET_OPTION.search(key)}


def describe_callable(target: Any, module: str | None, visited: set[int]) -> Iterator[str]:
    """Yield the source of `target`, its bound arguments, and the constants and helpers of `module` that it reads."""
    if id(target) in visited:
        return
    visited.add(id(target))
    values: dict[str, Any] = {}
    if isinstance(target, partial):
        yield from describe_callable(target.func, getattr(target.func, "__module__", None), visited)
        values = {f"argument {index}": value for index, value in enumerate(target.args)} | target.keywords
    elif inspect.ismethod(target):
        values = {"self": target.__self__, "method": target.__func__}
    elif isinstance(target, FunctionType):
        yield get_source(target)
        values = get_referenced_values(target)
    elif inspect.isclass(target):
        yield f"class {target.__module__}.{target.__qualname__}"
        values = {name: value for name, value in vars(target).items() if callable(value) or not name.startswith("_")}
        values |= {f"base {base.__name__}": base for base in target.__bases__}
    elif hasattr(target, "__wrapped__"):
        values = {"wrapped": target.__wrapped__}
    else:  # other attributes of an instance are state, which changes during a run
        parameters = inspect.signature(type(target).__init__).parameters
        values = {name: getattr(target, name, None) for name in parameters} | {"class": type(target)}
    for name, value in values.items():
        origin = getattr(value, "__module__", None)
        if is_constant(value):
            yield f"{name} = {value!r}"
        elif isinstance(value, partial) or (origin and origin == module):
            yield from describe_callable(value, module, visited)
        elif origin:
            yield f"{name} is from {origin}"


def is_constant(value: Any) -> bool:
    """Whether `value` is immutable and has the same repr in every process."""
    return all(map(is_constant, value)) if type(value) is tuple else isinstance(value, str | bytes | int | float)


def get_source(function: FunctionType) -> str:
    """The function's source or, if it has no file, as after `exec`, its bytecode without line numbers."""
    with suppress(OSError):
        source = inspect.getsource(function.__code__)
        if function.__name__ != "<lambda>":  # the lines of a lambda include the statement around it
            return source
    return " ".join(
        f"{instruction.opname}({sorted(map(repr, value)) if isinstance(value, frozenset) else value})"
        for code in iterate_code_objects(function.__code__)
        for instruction in get_instructions(code)
        if not isinstance(value := instruction.argval, CodeType)
    )


def iterate_code_objects(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from iterate_code_objects(constant)


def get_referenced_values(function: FunctionType) -> dict[str, Any]:
    """The function's defaults, and the global and closure variables that it reads but never assigns."""
    instructions = [item for code in iterate_code_objects(function.__code__) for item in get_instructions(code)]
    global_names = [item.argval for item in instructions if item.opname == "LOAD_GLOBAL"]
    values = {name: function.__globals__.get(name) for name in global_names}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or ()):
        with suppress(ValueError):  # the cell is empty
            values[name] = cell.cell_contents
    assigned = {item.argval for item in instructions if item.opname in ("STORE_GLOBAL", "STORE_DEREF")}
    defaults = {f"default {index}": value for index, value in enumerate(function.__defaults__ or ())}
    return {name: values[name] for name in values if name not in assigned} | defaults | (function.__kwdefaults__ or {})
