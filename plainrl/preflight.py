"""A script imports this before torch, so that --help and a mistyped flag do not wait seconds for that import."""

import ast
import sys
from contextlib import suppress
from pathlib import Path
from types import ModuleType
from typing import Any

PRELUDE = "from dataclasses import dataclass, field\nfrom pathlib import Path\nfrom typing import Literal\n"


def load_args_class(script: Path) -> Any:
    """The script's `Args` without its validation, or None if the class needs any other part of the script."""
    with suppress(Exception):  # the script itself then parses the flags, or reports its own error
        [node] = [node for node in ast.parse(script.read_bytes()).body if getattr(node, "name", "") == "Args"]
        assert isinstance(node, ast.ClassDef)
        node.body = [statement for statement in node.body if not isinstance(statement, ast.FunctionDef)]
        module = sys.modules["plainrl_preflight_args"] = ModuleType("plainrl_preflight_args")
        module.__file__ = str(script)  # tyro reads each flag's help from the comments in this file
        exec(PRELUDE, vars(module))
        exec(compile(ast.Module([node], []), script, "exec"), vars(module))
        module.Args.__annotations__  # noqa: B018 - raises NameError for a type that the prelude lacks
        return module.Args
    return None


def parse_command_line() -> None:
    """If the program is a script that imports this module, exit as its own parser would on --help or a bad flag."""
    frame: Any = sys._getframe(2)
    while frame and frame.f_globals["__name__"].startswith(("importlib", "_frozen_importlib")):
        frame = frame.f_back
    is_program = frame is not None and frame.f_globals["__name__"] == "__main__" and "__file__" in frame.f_globals
    if is_program and sys.argv[1:] and (args_class := load_args_class(Path(frame.f_globals["__file__"]))):
        import tyro

        tyro.cli(args_class)


parse_command_line()
