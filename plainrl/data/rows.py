"""The row types, and operations on rows that do not depend on a file format."""

import ast
import json
import math
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from plainrl.errors import InputError

Row = dict[str, Any]
RowWithLocation = tuple[str, Any]  # a location ("line 7", or "row 7" in a format without lines) and the row

FORMATS = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".xlsx", ".parquet")
MAX_NESTING = 50  # copying and pickling a row are subject to the recursion limit
ORIGINAL_COLUMNS = "original_columns"  # the key of a copy of the row as the dataset has it
UNTEMPLATED_PROMPT = "untemplated_prompt"  # the key of the text that --prompt-template was applied to
# A string or a closing bracket, and the whitespace before the next item if no comma separates them.
LITERAL_ITEM_END = re.compile(r"""('(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+"|[]}])(\s+(?=['"{[]))?""")


def get_original_columns(row: Row) -> Row:
    """The columns as the dataset has them, without the built prompt and the extracted answer."""
    return row.get(ORIGINAL_COLUMNS, row)


def get_file_format(path: str | Path) -> str:
    return Path(str(path).lower().removesuffix(".gz")).suffix


def normalize_column_name(column: str) -> str:
    return column.strip().lower().replace(" ", "_")


def try_parse_json(value: Any) -> Any:
    """Parse JSON text, which is how a table cell stores a list or an object. Return any other value unchanged."""
    with suppress(TypeError, ValueError, RecursionError):
        return json.loads(value)
    return value


def try_parse_literal(value: Any) -> Any:
    """Parse a list or dict that pandas wrote to a table cell. Return any other value unchanged.

    A NumPy array has no commas, so Python alone would concatenate the strings of ['a' 'b'].
    """
    with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        if isinstance(value, str) and value.startswith(("[", "{")):
            return ast.literal_eval(LITERAL_ITEM_END.sub(lambda match: match[1] + "," * bool(match[2]), value))
    return value


def drop_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: drop_nulls(item) for key, item in value.items() if item is not None}
    return list(map(drop_nulls, value)) if isinstance(value, list) else value


def add_row_locations(rows: Iterable[Any]) -> list[RowWithLocation]:
    return [(f"row {row_number}", row) for row_number, row in enumerate(rows, 1)]


def convert_arrow_rows(rows: list[Row]) -> list[RowWithLocation]:
    """Add locations, and drop the nulls of tool calls, which a chat template would render.

    Arrow unifies the schemas of all tool calls, so each call has the arguments of every other one as null.
    """
    for messages in (value for row in rows for value in row.values() if isinstance(value, list)):
        if messages and isinstance(messages[0], dict) and "tool_calls" in messages[0]:
            messages[:] = drop_nulls(messages)
    return add_row_locations(rows)


def is_nested(value: Any, depth: int) -> bool:
    """Whether a list or dict contains containers that are nested at least `depth` levels deep."""
    items = value.values() if isinstance(value, dict) else value
    if depth:
        for item in items:
            if isinstance(item, (dict, list)) and is_nested(item, depth - 1):
                return True
    return not depth


def validate_rows(path: str | Path, rows: list[RowWithLocation]) -> list[RowWithLocation]:
    if not rows:
        raise InputError(f"{path} has no rows")
    for location, row in rows:
        if not isinstance(row, dict):
            raise InputError(
                f'{path}, {location}: a row must be an object, such as {{"prompt": "...", "answer": "..."}}'
            )
        if is_nested(row, MAX_NESTING):
            raise InputError(f"{path}, {location}: the row is nested more than {MAX_NESTING} levels deep; flatten it")
    return rows


def is_finite(value: Any) -> bool:
    with suppress(TypeError, ValueError, RuntimeError, OverflowError):  # text, a list, a long tensor, a huge integer
        return math.isfinite(value)
    return False
