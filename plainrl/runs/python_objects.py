"""Identify the Python objects that affect a run but are in no file: callable rewards, and replaced functions."""

import ast
import hashlib
import inspect
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from plainrl.rewards.identity import get_reward_identity
from plainrl.runs.config import Flags, format_flag, get_object_name

Namespace = dict[str, Any]


def find_python_objects(flags: Flags, script_globals: Namespace) -> dict[str, Any]:
    """The callables in `flags`, and the replaced attributes of the script and of utils/. Keys are digest names."""
    objects = {}
    for flag, values in flags.items():
        for position, value in enumerate(values if isinstance(values, tuple) else (values,), 1):
            if callable(value):
                label = format_flag(flag) + (f" {position}" if position > 1 else "")
                objects[f"{get_object_name(value)} ({label})"] = value
    namespaces = [vars(module) for name, module in list(sys.modules.items()) if name.startswith("utils.")]
    for namespace in [script_globals, *namespaces]:
        with suppress(OSError, SyntaxError, KeyError):  # the module has no readable source
            path = Path(namespace["__file__"] or "")
            for name, value in iterate_replacements(parse_statements(path.read_bytes()), namespace):
                objects[f"{path.stem}.{name} (replaced)"] = value
    return objects


@cache
def parse_statements(source: bytes) -> list[ast.stmt]:
    return ast.parse(source).body


def iterate_replacements(statements: list[ast.stmt], namespace: Namespace) -> Iterator[tuple[str, Any]]:
    """Yield each function, class, method, import and constant whose value is not the one that `statements` bind."""
    for statement in statements:
        match statement:
            case ast.FunctionDef(name=name) if name in namespace:
                if not is_original_function(namespace[name], statement, namespace):
                    yield name, namespace[name]
            case ast.ClassDef(name=name, body=body) if name in namespace:
                value = namespace[name]
                if not inspect.isclass(value) or (value.__module__, value.__name__) != (namespace["__name__"], name):
                    yield name, value
                    continue
                for method in [node for node in body if isinstance(node, ast.FunctionDef) and not node.decorator_list]:
                    function = vars(value).get(method.name)
                    if function is not None and not is_original_function(function, method, namespace):
                        yield f"{name}.{method.name}", function
            case ast.ImportFrom(module=str(module), names=aliases) if module.partition(".")[0] in ("utils", "plainrl"):
                for alias in aliases:
                    value = namespace.get(alias.asname or alias.name)
                    if callable(value) and value is not getattr(sys.modules.get(module), alias.name, value):
                        yield alias.asname or alias.name, value
            case ast.Assign(targets=[ast.Name(id=name)], value=ast.Constant(value=constant)) if name.isupper():
                if repr(namespace.get(name, constant)) != repr(constant):
                    yield name, namespace[name]


def is_original_function(value: Any, definition: ast.FunctionDef, namespace: Namespace) -> bool:
    function = inspect.unwrap(value) if definition.decorator_list else value
    if not inspect.isfunction(function):
        return bool(definition.decorator_list)  # a decorator may return any object
    return function.__globals__ is namespace and function.__code__.co_name == definition.name


def compute_object_digest(value: Any) -> str:
    if hasattr(type(value), "__getattr__"):  # a proxy or a mock, whose attributes may be generated without limit
        description = get_object_source(type(value)) or type(value).__qualname__
    else:
        description = get_reward_identity(value)["source"] if callable(value) else repr(value)
    return hashlib.sha256(description.encode(errors="backslashreplace")).hexdigest()


def get_object_source(value: Any) -> str | None:
    """The source of a function or class, or None if it is unavailable, as after `exec`."""
    with suppress(OSError, TypeError):
        return inspect.getsource(getattr(value, "__code__", value))
    return None
