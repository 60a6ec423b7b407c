"""Read the rows of an .xlsx workbook, with each cell as the spreadsheet displays it."""

import warnings
from collections.abc import Collection, Iterator
from contextlib import closing
from datetime import date, time, timedelta
from itertools import chain
from pathlib import Path
from typing import IO, Any
from zipfile import ZipFile

from openpyxl import load_workbook
from openpyxl.utils.escape import unescape

from plainrl.data import limits
from plainrl.data.number_formats import format_date, format_number
from plainrl.data.rows import RowWithLocation
from plainrl.data.tables import Record, build_rows, skip_title_records
from plainrl.errors import InputError


def format_workbook_cell(path: str | Path, cell: Any, is_legacy: bool) -> str:
    value = cell.value
    if value is None or cell.data_type == "e":  # an error such as #DIV/0!
        return ""
    if isinstance(value, str):
        return unescape(value).strip() if is_legacy else unescape(value)
    if isinstance(value, bool):
        return str(value) if is_legacy else str(value).upper()
    try:
        if isinstance(value, date | time | timedelta):
            return str(value).removesuffix(" 00:00:00") if is_legacy else format_date(value, cell.number_format)
        return format_number(value, "General" if is_legacy else cell.number_format)
    except ValueError, OverflowError:
        reason = f"the number format {cell.number_format!r} is unsupported"
        raise InputError(f"{path}, cell {cell.coordinate}: {reason}; save the sheet as CSV") from None


def iterate_records(path: str | Path, sheet: Any, is_legacy: bool) -> Iterator[Record]:
    """Yield the records that are not empty."""
    sheet.reset_dimensions()  # otherwise every row is padded to the declared range, which may be wrong or huge
    for row_number, cells in enumerate(sheet.iter_rows(), 1):
        if cells and "".join(texts := [format_workbook_cell(path, cell, is_legacy) for cell in cells]).strip():
            yield row_number, texts


def read_workbook_rows(
    path: str | Path, stream: IO[bytes], known_columns: Collection[str], is_legacy: bool
) -> list[RowWithLocation]:
    """Read the only sheet with a known column, or else the only sheet with data."""
    limits.validate_file_size(path, sum(member.file_size for member in ZipFile(stream).infolist()))
    with warnings.catch_warnings(action="ignore"), closing(load_workbook(stream, True, data_only=True)) as workbook:
        tables: dict[str, Any] = {}
        known_tables: dict[str, Any] = {}
        for sheet in workbook.worksheets:
            records, is_known = skip_title_records(iterate_records(path, sheet, is_legacy), known_columns)
            if header := next(records, None):
                tables[sheet.title] = chain([header], records)
                known_tables |= {sheet.title: tables[sheet.title]} if is_known else {}
        tables = known_tables or tables
        if len(tables) > 1:
            names = ", ".join(tables)
            raise InputError(f"{path}: the sheets {names} all contain data; save one of them as a separate file")
        return build_rows(path, next(iter(tables.values()), []), known_columns)
