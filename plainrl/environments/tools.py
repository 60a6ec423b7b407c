"""Load --tools: Python functions and MCP servers."""

from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import partial
from typing import NamedTuple
from unittest.mock import patch

from plainrl.data.rows import Row
from plainrl.environments.user_functions import Function, get_function_name, load_functions
from plainrl.errors import InputError

SCHEMA_HINT = 'A tool needs type hints, and a docstring that describes each parameter under "Args:"'


class Tool(NamedTuple):
    schema: Row  # {"type": "function", "function": {...}}
    function: Function  # takes the model's arguments by keyword, and may return an awaitable

    @property
    def name(self) -> str:
        return self.schema["function"]["name"]


type ToolSource = Callable[[], AbstractContextManager[list[Tool]]]  # opened once in each episode


class ToolError(Exception):
    """A failed call, whose message is shown to the model without the exception's type."""


class ToolConnectionError(Exception):
    """A tool's server is unreachable. This fails the episode, since no reply of the model can correct it."""


def create_tool(function: Function) -> Tool:
    from transformers.utils import chat_template_utils

    try:
        # It would import torch only to recognise Tensor annotations, which takes seconds and slows every fork.
        with patch.object(chat_template_utils, "is_torch_available", return_value=False, create=True):
            return Tool(chat_template_utils.get_json_schema(function), function)
    except Exception as error:  # a missing docstring or type hint, or an unresolvable annotation
        name = get_function_name(function)
        hint = f"{SCHEMA_HINT}; rename it to _{name} if it is not a tool"
        raise InputError(f"{name}: {str(error).rstrip('.!')}. {hint}") from None


def load_tool_source(spec: str | Function) -> ToolSource:
    if isinstance(spec, str) and spec.lower().startswith(("http://", "https://")):
        try:
            from plainrl.environments.mcp_tools import connect_to_server
        except ImportError as error:
            raise InputError(f"an MCP server needs the package mcp ({error}); run `pip install 'mcp>=2.4'`") from None
        return partial(connect_to_server, spec)
    functions = load_functions("--tools", spec) if isinstance(spec, str) else [spec]
    tools = list(map(create_tool, functions))
    return lambda: nullcontext(tools)


def load_tool_sources(specs: Sequence[str | Function]) -> list[ToolSource]:
    return list(map(load_tool_source, specs))


def open_tools(sources: Sequence[ToolSource], stack: ExitStack) -> list[Tool]:
    """The tools of all `sources`, which stay open until `stack` is closed."""
    tools = [tool for source in sources for tool in stack.enter_context(source())]
    if duplicates := [name for name, count in Counter(tool.name for tool in tools).items() if count > 1]:
        raise InputError(f"two tools have the name {duplicates[0]!r}; rename one")
    return tools
