"""RLTF (arXiv 2307.04349): grade a program by its unit tests, and penalise the line that raised an error.

The score is -1 for a syntax error, -0.6 for a runtime error, and otherwise -0.3 + 1.3 * the fraction of tests passed.
The error's line gets -0.3 on each token. After a timeout or a RecursionError, the whole program does.

    plainrl span_rewards --dataset mbpp.jsonl --reward examples/spans/rltf.py:UnitTestFeedback --advantage-scale none

The values are those of the authors' code. Our choices: the group's mean replaces their baseline program and critic,
the tests are MBPP's assertions, and every error that has a line is located. There is no supervised loss.
"""

import re
import textwrap
from typing import Any

from plainrl.rewards.code_blocks import DEFINITION, collect_dependencies, find_code
from plainrl.rewards.code_reward import LIMITS, CodeReward, parse_cell, read_tests
from plainrl.rewards.thinking import get_completion_text, strip_reasoning
from plainrl.rewards.validation import require_in_rows
from plainrl.sandbox import Limits

ERROR_PENALTY = -0.3
LINE = re.compile(r"[^\r\n]*(?:\r\n?|\n|\Z)")  # as Python's tokenizer splits lines


class UnitTestFeedback(CodeReward):
    def validate_rows(self, rows: list[dict[str, Any]]) -> None:
        require_in_rows(rows, "a test_list", lambda row: bool(row.get("test_list")), "use MBPP's layout")
        super().validate_rows(rows)

    def __call__(self, completions: list[Any], rows: list[dict[str, Any]], opens_thinking: list[bool | None]) -> Any:
        return self.sandbox.map(self.grade_program, map(get_completion_text, completions), rows, opens_thinking)

    def grade_program(self, completion: str, row: dict[str, Any], opens_thinking: bool | None) -> dict[str, Any]:
        reply = strip_reasoning(completion, opens_thinking) or ""
        block = find_code(reply, DEFINITION)
        program, tests = textwrap.dedent(block), parse_cell(row["test_list"])
        setup = [statement for statement in read_tests(row).statements if statement not in tests]
        sources = [collect_dependencies(reply, block, [program, *tests]), program]
        report = self.sandbox.call("diagnose_tests", sources, setup, tests, limits=Limits(**LIMITS)).value
        if not report or report["error"] == "RecursionError":  # without a report, the program exceeded a limit
            score, (start, end) = -0.6, (0, len(block))
        elif report["error"]:
            line_spans = {number: line.span() for number, line in enumerate(LINE.finditer(block), 1)}
            score, (start, end) = -1 if report["is_syntax_error"] else -0.6, line_spans.get(report["line"], (0, 0))
        else:
            return {"score": -0.3 + 1.3 * (report["pass_count"] / len(tests)), "spans": [], "error_rate": 0}
        offset = completion.rfind(block)
        spans = [(offset + start, offset + end, ERROR_PENALTY)] if offset >= 0 and start < end else []
        return {"score": score, "spans": spans, "error_rate": 1}
