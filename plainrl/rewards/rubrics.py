"""Read the criteria by which the judge grades a row: its rubric, its reference answer or its ground truth."""

import math
import re
from contextlib import suppress
from typing import Any

from plainrl.data.columns import format_cell, try_parse_literal
from plainrl.data.rows import ORIGINAL_COLUMNS, Row, normalize_column_name, try_parse_json
from plainrl.errors import InputError

DEFAULT_RUBRIC = "The response is correct, answers what was asked, and is no longer than it needs to be."
GROUND_TRUTH_RUBRIC = (
    "Give 10 if the response's final answer agrees with this reference answer, and 0 if it does not: {}"
)
CRITERION_RUBRIC = "Give 10 if this is true of the response, and 0 if it is not: {}"
REFERENCE_SUFFIX = "\n\nA reference answer, for comparison: {}"

RUBRIC_COLUMN = re.compile(r"(\w+_)?(rubrics?|criteria|criterion|checklist)")
REFERENCE_COLUMN = re.compile(
    r"references?|ideal|(reference|ref|gold|golden|ideal)_(answer|response|solution|output)s?"
)


def find_cell(row: Row, pattern: re.Pattern[str]) -> Any:
    """The value of the file's non-empty column whose name matches `pattern`, or None."""
    cells = {
        name: value
        for name, value in row.get(ORIGINAL_COLUMNS, {}).items()
        if pattern.fullmatch(normalize_column_name(name)) and format_cell(value).strip() and value == value
    }
    if len(set(map(format_cell, cells.values()))) > 1:
        raise InputError(f"the judge could read the column {' or '.join(map(repr, cells))}; rename all but one")
    return next(iter(cells.values()), None)


def build_criteria(row: Row) -> list[tuple[str, float]]:
    """The rubrics for a row's completions, each with its weight."""
    rubric = try_parse_literal(try_parse_json(row.get("rubric") or find_cell(row, RUBRIC_COLUMN)))
    reference = format_cell(find_cell(row, REFERENCE_COLUMN))
    ground_truth = " OR ".join(map(format_cell, row.get("accepted_answers") or [row.get("answer")]))
    if not rubric and not (reference and ground_truth and reference != ground_truth):
        expected = reference or ground_truth
        return [(GROUND_TRUTH_RUBRIC.format(expected) if expected else DEFAULT_RUBRIC, 1.0)]
    suffix = REFERENCE_SUFFIX.format(reference) if reference else ""
    return [
        (text + suffix, weight) for text, weight in parse_rubric(rubric or GROUND_TRUTH_RUBRIC.format(ground_truth))
    ]


def parse_rubric(rubric: Any) -> list[tuple[str, float]]:
    if isinstance(rubric, str):
        return [(rubric, 1.0)]
    with suppress(TypeError, KeyError, AttributeError, ValueError):
        criteria = [{"criterion": item} if isinstance(item, str) else item for item in list.copy(rubric)]
        texts = [item.get("criterion") or item["description"] for item in criteria]
        weights = [float(item.get("points", item.get("weight", 1))) for item in criteria]
        if max(weights) > 0 and all(map(math.isfinite, weights)):
            return list(zip(map(CRITERION_RUBRIC.format, texts), weights))
    expected_format = 'a string, or a list of strings or of {"criterion": ..., "points": ...} with some points above 0'
    raise InputError(f"the judge needs a rubric that is {expected_format}, not {str(rubric)[:80]}")
