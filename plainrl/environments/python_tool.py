"""The `python` environment."""

import math
import re
from collections.abc import Callable
from functools import partial
from typing import Any

from plainrl.data.messages import append_to_question
from plainrl.data.rows import Row
from plainrl.environments.built_in import MAX_OUTPUT_CHARACTERS, Step, ToolOptions
from plainrl.sandbox import Limits, Sandbox, run_python


class PythonTool:
    """Run each turn's code in the sandbox. A turn without code is the answer, which --reward scores."""

    INSTRUCTION = "\n\nYou may write a program in a ```python block. I will run it, and show you what it prints."

    def __init__(self, run_code: Callable[[str], str]) -> None:
        self.run_code = run_code
        self.call_count = 0

    def reset(self, seed: int, row: Row) -> tuple[list[Row], dict[str, Any]]:
        return append_to_question(row["prompt"], self.INSTRUCTION), {}

    def step(self, action: str) -> Step:
        if blocks := re.findall(r"```(?:python3?|py)\s(.*?)```", action, re.DOTALL):
            self.call_count += 1
            output = self.run_code("\n".join(blocks))[-MAX_OUTPUT_CHARACTERS:].rstrip()
            return f"```output\n{output}\n```", 0.0, False, False, {"tool_calls": self.call_count}
        return "", 0.0, True, False, {"void": not action.strip() or "```py" in action}  # an unclosed code block


def load_environment(options: ToolOptions) -> tuple[Callable[[], PythonTool], Callable[..., Any]]:
    sandbox = Sandbox()
    limits = Limits(cpu_seconds=math.ceil(options.timeout), wall_seconds=3 * options.timeout)
    return partial(PythonTool, partial(run_python, limits=limits, sandbox=sandbox)), sandbox.map
