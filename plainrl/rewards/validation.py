"""Helpers for a reward's `validate_rows`. Each raises a ValueError that identifies the first invalid row."""

from collections.abc import Callable

from plainrl.data.messages import get_prompt_text
from plainrl.data.rows import ORIGINAL_COLUMNS, Row


def describe_row(row: Row) -> str:
    return f"{get_prompt_text(row['prompt'])[:60]!r} (columns: {', '.join(row.get(ORIGINAL_COLUMNS) or row)})"


def validate_each_row(rows: list[Row], requirement: str, validate: Callable[[Row], object]) -> None:
    """`validate` raises ValueError with the reason."""
    for row in rows:
        try:
            validate(row)
        except ValueError as reason:
            raise ValueError(f"needs {requirement}; at {describe_row(row)}, {reason}") from None


def require_in_rows(rows: list[Row], requirement: str, is_present: Callable[[Row], bool], hint: str) -> None:
    if invalid := [row for row in rows if not is_present(row)]:
        reason = f"it is missing or empty ({len(invalid):,} invalid row(s) in total)"
        raise ValueError(f"needs {requirement}; at {describe_row(invalid[0])}, {reason}; {hint}")
