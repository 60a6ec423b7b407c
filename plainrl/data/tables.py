"""Convert the records of a table to rows, and parse CSV and TSV."""

import csv
import io
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from itertools import chain, islice, product
from pathlib import Path

from plainrl.data import limits
from plainrl.data.rows import RowWithLocation, get_file_format, normalize_column_name
from plainrl.errors import InputError

Record = tuple[int, list[str]]  # a line number and the cells that start on that line

MAX_TITLE_LINES = 20
TITLE_HINT = f"the header must follow at most {MAX_TITLE_LINES} lines"


def rank_header(cells: list[str], index: int, known_columns: Collection[str]) -> tuple[bool, bool, int, int]:
    """A sort key: the header is the first line with a name in `known_columns`, or else the first with several cells."""
    names = list(filter(None, map(normalize_column_name, cells)))
    is_known = any(name in known_columns for name in names)
    return is_known, is_known or len(names) > 1, -index, len(names)


def build_rows(
    path: str | Path, records: Iterable[Record], known_columns: Collection[str], quoting_hint: str = ""
) -> list[RowWithLocation]:
    """Convert records, of which the first is the header. Only CSV has a `quoting_hint`, and no short records."""
    header: list[str] = []
    has_known_column = False
    rows: list[RowWithLocation] = []
    for line_number, cells in records:
        location = f"line {line_number}"
        trimmed_cells = [cell.strip() for cell in cells]
        while len(trimmed_cells) > len(header) and not trimmed_cells[-1]:
            trimmed_cells.pop()
        if not quoting_hint:
            trimmed_cells += [""] * (len(header) - len(trimmed_cells))
        if not header:
            header = trimmed_cells
            has_known_column = rank_header(header, 0, known_columns)[0]
            if duplicates := [name for name, count in Counter(header).items() if name and count > 1]:
                raise InputError(f"{path}, {location}: two columns are named {duplicates[0]!r}; rename one")
        elif any(trimmed_cells) and trimmed_cells != header:
            if len(trimmed_cells) != len(header):
                hints = [quoting_hint or "give each column a name", *([] if has_known_column else [TITLE_HINT])]
                counts = f"the header has {len(header)} cells and this row {len(trimmed_cells)}"
                raise InputError(f"{path}, {location}: {counts}: {trimmed_cells!s:.60} ({'; '.join(hints)})")
            if (
                not has_known_column
                and len({normalize_column_name(cell) for cell in cells} & {*known_columns} - {""}) > 1
            ):
                raise InputError(f"{path}, {location} has column names, but {TITLE_HINT}; remove the lines above it")
            limits.validate_row_size(path, location, sum(map(len, cells)))
            values = [cells[index] if trimmed else "" for index, trimmed in enumerate(trimmed_cells)]
            rows.append((location, {name: value for name, value in zip(header, values) if name}))
            limits.validate_row_count(path, len(rows))
    if rows and re.fullmatch(r"(?i)\s*(grand )?totals?:?\s*", next(iter(rows[-1][1].values()))):
        raise InputError(f"{path}, {rows[-1][0]}: the last row is a spreadsheet's total; remove it")
    return rows


def skip_title_records(records: Iterator[Record], known_columns: Collection[str]) -> tuple[Iterator[Record], bool]:
    """Return the records from the header onwards, and whether the header has a name in `known_columns`."""
    candidates = list(islice(records, MAX_TITLE_LINES + 1))
    ranks = [rank_header(cells, index, known_columns) for index, (_, cells) in enumerate(candidates)]
    is_known, _, negated_index, _ = max(ranks, default=(False, False, 0, 0))
    return chain(candidates[-negated_index:], records), is_known


def parse_csv_rows(
    path: str | Path, text: str, known_columns: Collection[str], is_legacy: bool = False
) -> list[RowWithLocation]:
    """Parse CSV or TSV. Every cell stays a string with its whitespace, which preserves 007, NA and indentation.

    Spaces are padding only if the header has one after each delimiter, or if an opening quote follows one.
    """
    csv.field_size_limit(2**31 - 1)
    *lines, _ = [*text.split("\n", MAX_TITLE_LINES + 1), ""][: MAX_TITLE_LINES + 2]
    delimiters = "\t,;|" if get_file_format(path) == ".tsv" else ",;\t|"
    header_index, delimiter = max(
        product(range(len(lines)), delimiters),
        key=lambda pair: rank_header(lines[pair[0]].replace('"', "").split(pair[1]), pair[0], known_columns),
    )
    later_names = list(filter(str.strip, lines[header_index].split(delimiter)[1:]))
    is_padded = bool(later_names) and all(name.startswith(" ") for name in later_names)
    is_padded |= bool(re.search(rf'[{delimiter}] +"[^"\n{delimiter}]', text))  # a CSV writer doubles such a quote
    table = io.StringIO(text.split("\n", header_index)[-1])
    reader = csv.reader(table, delimiter=delimiter, skipinitialspace=is_padded or is_legacy, strict=True)
    quoting_hint = f'enclose a cell that contains {delimiter!r} or " in double quotes, and double each " in it'

    def iterate_records() -> Iterator[Record]:
        line_number = header_index + 1  # the first line of the next record: a quoted cell may span several lines
        try:
            for cells in reader:
                if is_legacy or is_padded:
                    cells = [cell.strip() if is_legacy else cell.rstrip(" ") for cell in cells]
                yield line_number, cells
                line_number = header_index + reader.line_num + 1
        except csv.Error as error:
            raise InputError(f"{path}, line {line_number}: {error} ({quoting_hint})") from None

    return build_rows(path, iterate_records(), known_columns, quoting_hint)
