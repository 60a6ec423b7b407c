"""Limits on the size of a data file. Each is checked by streaming, before the rows are in memory."""

from collections.abc import Iterator
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import IO

from plainrl.errors import InputError

MAX_FILE_BYTES = 4 * 10**9  # on disk, and after decompression
MAX_ROW_BYTES = 256 * 10**6  # the tests of one programming problem can exceed 100 MB
MAX_ROW_COUNT = 10**7
CHUNK_BYTES = 2**20


def validate_file_size(path: str | Path, byte_count: int) -> None:
    if byte_count > MAX_FILE_BYTES:
        raise InputError(
            f"{path} has more than the limit of {MAX_FILE_BYTES / 1e9:g} GB of uncompressed data; split it"
        )


def validate_row_size(path: str | Path, location: str, byte_count: int) -> None:
    if byte_count > MAX_ROW_BYTES:
        limit = f"{MAX_ROW_BYTES / 1e6:g} MB"
        raise InputError(f"{path}, {location}: the row is larger than the limit of {limit}; shorten or remove it")


def validate_row_count(path: str | Path, row_count: int) -> None:
    if row_count > MAX_ROW_COUNT:
        raise InputError(f"{path} has more than the limit of {MAX_ROW_COUNT:,} rows; split it, or use a subset")


def iterate_chunks(stream: IO[bytes]) -> Iterator[bytes]:
    return iter(partial(stream.read, CHUNK_BYTES), b"")


def validate_decompressed_stream(path: str | Path, stream: IO[bytes]) -> None:
    for byte_count in accumulate(map(len, iterate_chunks(stream))):
        validate_file_size(path, byte_count)


def validate_lines(path: str | Path, stream: IO[bytes], max_line_count: int) -> None:
    """Check the number of lines in `stream`, and the length of each."""
    line_count = line_bytes = 0
    for chunk in iterate_chunks(stream):
        newline = b"\n" if b"\n" in chunk else b"\r"
        first_index = chunk.find(newline)
        line_bytes += len(chunk) if first_index < 0 else first_index
        validate_row_size(path, f"line {line_count + 1}", line_bytes)
        if first_index >= 0:
            line_bytes = len(chunk) - chunk.rfind(newline) - 1
            line_count += chunk.count(newline)
        if line_count > max_line_count:
            raise InputError(f"{path} has more than the limit of {max_line_count:,} lines; split it, or use a subset")
