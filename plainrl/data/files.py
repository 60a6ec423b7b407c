"""Read raw rows from a file, including hand-edited files and spreadsheet exports, or from the Hugging Face Hub."""

import io
import json
import re
from collections.abc import Collection
from pathlib import Path
from typing import IO, Any

import chardet
from zlib_ng import gzip_ng

from plainrl.data import limits
from plainrl.data.rows import (
    FORMATS,
    RowWithLocation,
    add_row_locations,
    convert_arrow_rows,
    get_file_format,
    validate_rows,
)
from plainrl.data.tables import parse_csv_rows
from plainrl.errors import InputError

MAX_LINES_PER_CSV_ROW = 10  # on average, in a file with the maximum number of rows
PARQUET_BATCH_ROWS = 64
JSON_DECODER = json.JSONDecoder(strict=False)


def decode_text(data: bytes, path: str | Path) -> str:
    """Decode with the detected encoding, and normalise line endings to \\n."""
    detection = chardet.detect(data, encoding_era=chardet.EncodingEra.MODERN_WEB, max_bytes=len(data) + 1)
    try:
        return io.TextIOWrapper(io.BytesIO(data), detection["encoding"] or "utf-8").read()
    except UnicodeError:
        raise InputError(f"{path} is not text in any common encoding; save it as UTF-8") from None


def read_rows_with_locations(
    path: str | Path, known_columns: Collection[str], is_legacy: bool = False
) -> list[RowWithLocation]:
    """Read a data file. The normalised names in `known_columns` distinguish a header from a title above it."""
    if get_file_format(path) not in FORMATS:
        raise InputError(f"{path}: the file name must end in one of {', '.join(FORMATS)}, with an optional .gz")
    try:
        with open_within_limits(path) as stream:
            return validate_rows(path, parse_stream(path, stream, known_columns, is_legacy))
    except InputError:
        raise
    except MemoryError:
        raise InputError(f"{path} does not fit in this process's memory; use a subset of its rows") from None
    except Exception as error:  # the gzip, zip, XML and Parquet readers raise many types for a corrupt file
        raise InputError(f"cannot read {path}: {' '.join(str(error).split())}") from None


def open_within_limits(path: str | Path) -> IO[bytes]:
    """Check the file's size and lines in constant memory, and then open its decompressed content."""
    limits.validate_file_size(path, Path(path).stat().st_size)
    if not Path(path).is_file():  # a pipe can be read only once
        raise InputError(f"{path} is not a regular file; save its content to one")
    is_compressed = str(path).lower().endswith(".gz")
    open_file: Any = gzip_ng.open if is_compressed else open
    max_line_counts = dict.fromkeys((".jsonl", ".ndjson"), limits.MAX_ROW_COUNT)
    max_line_counts |= dict.fromkeys((".csv", ".tsv"), limits.MAX_ROW_COUNT * MAX_LINES_PER_CSV_ROW)
    if is_compressed:
        with open_file(path, "rb") as stream:
            limits.validate_decompressed_stream(path, stream)
    if max_line_count := max_line_counts.get(get_file_format(path)):
        with open_file(path, "rb") as stream:
            limits.validate_lines(path, stream, max_line_count)
    return open_file(path, "rb")


def parse_stream(
    path: str | Path, stream: IO[bytes], known_columns: Collection[str], is_legacy: bool
) -> list[RowWithLocation]:
    file_format = get_file_format(path)
    if file_format == ".parquet":
        return read_parquet_rows(path, stream)
    if file_format == ".xlsx":
        from plainrl.data.workbooks import read_workbook_rows

        return read_workbook_rows(path, stream, known_columns, is_legacy)
    text = decode_text(stream.read(), path).replace("\n\ufeff", "\n")  # `cat` leaves byte-order marks in the middle
    if file_format in (".csv", ".tsv"):
        return parse_csv_rows(path, text, known_columns, is_legacy)
    rows = parse_json_rows(path, text)
    limits.validate_row_count(path, len(rows))
    if file_format == ".json" and len(text) > limits.MAX_ROW_BYTES:  # its rows are not lines
        for location, row in rows:
            limits.validate_row_size(path, location, len(json.dumps(row, ensure_ascii=False)))
    return rows


def read_parquet_rows(path: str | Path, stream: IO[bytes]) -> list[RowWithLocation]:
    """Measure the decoded batches first: with dictionary encoding, the file's metadata does not bound their size."""
    from pyarrow.parquet import ParquetFile

    file = ParquetFile(stream, pre_buffer=False)
    limits.validate_row_count(path, file.metadata.num_rows)
    byte_count = row_count = 0
    for batch in file.iter_batches(PARQUET_BATCH_ROWS, use_threads=False):
        byte_count += batch.nbytes
        limits.validate_file_size(path, byte_count)
        for index in range(len(batch) if batch.nbytes > limits.MAX_ROW_BYTES else 0):
            limits.validate_row_size(path, f"row {row_count + index + 1}", batch.slice(index, 1).nbytes)
        row_count += len(batch)
    return convert_arrow_rows([row for batch in file.iter_batches(use_threads=False) for row in batch.to_pylist()])


def read_hub_rows(spec: str, default_splits: tuple[str, ...]) -> list[RowWithLocation]:
    """Load `name[:config[:split]]`. The default split is the only one, or else the first of `default_splits`."""
    import datasets

    datasets.disable_progress_bars()
    datasets.logging.set_verbosity(datasets.logging.CRITICAL)
    name, config, split, *_ = [*spec.split(":", 2), "", ""]
    try:
        dataset = datasets.load_dataset(name, config or None, split=split or None)
    except Exception as error:  # network, authentication, name, config and split errors have different types
        reason = " ".join(str(error.__cause__ or error).split())
        raise InputError(f"cannot load {spec} as a dataset (the format is name:config:split): {reason}") from None
    if not split:
        candidate_splits = (
            list(dataset)
            if len(dataset) == 1
            else [split_name for split_name in default_splits if split_name in dataset]
        )
        if not candidate_splits:
            raise InputError(
                f"{spec} has the splits {', '.join(dataset)}; select one, as in {name}:{config}:{min(dataset)}"
            )
        dataset = dataset[candidate_splits[0]]
    return validate_rows(spec, convert_arrow_rows(dataset.to_list()))


def parse_json(path: str | Path, text: str, first_line: int) -> Any:
    try:
        return JSON_DECODER.decode(text.rstrip())
    except json.JSONDecodeError as error:
        location = f"line {first_line + error.lineno - 1}, column {error.colno}"
        raise InputError(f"{path}, {location}: not valid JSON at {text[error.pos :][:20]!r}: {error.msg}") from None
    except RecursionError, ValueError:
        raise InputError(f"{path}, line {first_line}: the row is nested too deeply, or a number is too long") from None


def parse_json_rows(path: str | Path, text: str) -> list[RowWithLocation]:
    """Parse JSON Lines, which `datasets` also writes as .json, or a list of rows at the top level or in an object."""
    is_json_lines = get_file_format(path) != ".json" or re.match(r"\s*(\{.*\} *\n\s*\{|\Z)", text)
    if is_json_lines and not re.match(r"\s*\[", text):
        lines = enumerate(text.split("\n"), 1)
        return [
            (f"line {line_number}", parse_json(path, line, line_number)) for line_number, line in lines if line.strip()
        ]
    document = parse_json(path, text, 1)
    if not isinstance(document, dict):
        return add_row_locations(document if isinstance(document, list) else [document])
    lists = [value for value in document.values() if isinstance(value, list) and value and isinstance(value[0], dict)]
    tables = [value for value in lists if not value[0].keys() & {"role", "from"}]  # the others are conversations
    is_keyed = not lists and all(isinstance(value, dict | list) for value in document.values())
    if is_keyed or len(tables) > 1:
        structure = "rows by their id, or by column" if is_keyed else "several lists of rows"
        raise InputError(f'{path} contains {structure}; save one list of rows, as pandas does with orient="records"')
    return add_row_locations(tables[0] if tables else [document])
