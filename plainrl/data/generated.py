"""Datasets that a function generates: `--dataset FILE.py:FUNCTION[:ARGUMENT]`.

A run calls the function once, on rank 0, and stores its rows. A resume reads them, and does not import the file.
"""

import hashlib
import inspect
import json
import random
import re
import sys
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, redirect_stdout
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Self

from plainrl.data import limits
from plainrl.data.containers import collect_rows
from plainrl.data.rows import Row, RowWithLocation, add_row_locations, validate_rows
from plainrl.errors import InputError, log_message
from plainrl.runs.logs import write_atomically

SPEC_PATTERN = re.compile(r"(?P<file>.+?\.py)(?::(?P<function_name>[^:]*)(?::(?P<argument>.*))?)?", re.DOTALL)


class FunctionSpec(NamedTuple):
    file: str
    function_name: str | None
    argument: str | None  # passed as one string, which may contain colons


def is_function_spec(spec: object) -> bool:
    return isinstance(spec, str) and bool(SPEC_PATTERN.fullmatch(spec))


def parse_function_spec(spec: str) -> FunctionSpec:
    match = SPEC_PATTERN.fullmatch(spec)
    assert match, spec
    return FunctionSpec(**match.groupdict())


def get_stored_path(run_directory: Path, spec: str) -> Path:
    """The JSON Lines file in which a run stores the rows of `spec`."""
    digest = hashlib.sha256(spec.encode(errors="surrogateescape")).hexdigest()[:12]
    return run_directory / "generated" / f"{parse_function_spec(spec).function_name}-{digest}.jsonl"


@contextmanager
def seed_global_generators() -> Iterator[None]:
    """Seed `random` and NumPy with 0, so that every run, seed and stage gets the same rows. Restore them afterwards."""
    import numpy

    python_state, numpy_state = random.getstate(), numpy.random.get_state()
    random.seed(0)
    numpy.random.seed(0)
    try:
        yield
    finally:
        random.setstate(python_state)
        numpy.random.set_state(numpy_state)


@contextmanager
def report_function_errors(spec: str, path: Path) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{spec}: {error}") from None
    except (Exception, SystemExit) as error:
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)]
        reason = " ".join(f"{type(error).__name__}: {error}".split())[:300]
        raise InputError(f"{spec} raised {reason}" + (f" at {path.name}, line {lines[-1]}" if lines else "")) from error


def call_function(spec: str) -> list[Any]:
    """Import the file, and return the function's rows. What it prints goes to stderr, like a run's messages."""
    from plainrl.rewards.user_files import import_file

    file, name, argument = parse_function_spec(spec)
    path = Path(file).expanduser().resolve()
    if not path.is_file():
        raise InputError(f"{spec}: the file {file} does not exist")
    with report_function_errors(spec, path), seed_global_generators(), redirect_stdout(sys.stderr):
        namespace = vars(import_file(path))
        if not callable(namespace.get(name or "")):
            names = [key for key, value in namespace.items() if getattr(value, "__globals__", None) is namespace]
            raise InputError(f"pass {file}:FUNCTION with one of: {', '.join(names) or '(none)'}")
        function = namespace[name or ""]
        arguments = [] if argument is None else [argument]
        try:
            inspect.signature(function).bind(*arguments)
        except TypeError as error:
            raise InputError(f"{error}. The format is FILE.py:FUNCTION[:ARGUMENT].") from None
        rows = collect_rows(function(*arguments))
        if isinstance(rows, str | bytes) or not isinstance(rows, Iterable):
            raise InputError(f"the function returned {rows!r:.80}; return or yield rows, which are dicts")
        return list(collect_rows(iter(rows)))  # an iterator is read only up to the limit on rows


def convert_array(value: Any) -> Any:
    if not hasattr(value, "tolist"):
        raise TypeError(f"it contains a value of type {type(value).__name__}")
    return value.tolist()


def generate_lines(spec: str) -> list[str]:
    """The function's rows as JSON. A new run reads them from that too, so that a resume gets equal values."""
    lines = []
    byte_count = 0
    for location, row in validate_rows(spec, add_row_locations(call_function(spec))):
        try:
            lines.append(json.dumps(row, default=convert_array) + "\n")
        except (TypeError, ValueError) as error:
            hint = "Use only text, numbers, lists and dicts."
            raise InputError(f"{spec}, {location} cannot be stored as JSON: {error}. {hint}") from None
        byte_count += len(lines[-1])
        limits.validate_row_size(spec, location, len(lines[-1]))
        limits.validate_file_size(spec, byte_count)
    return lines


class GeneratedRows:
    """The generated datasets of one run. While its context is active, `read_generated_rows` uses it."""

    active: ClassVar[list[GeneratedRows]] = []

    def __init__(self, resumed_directory: Path | None, record: Row) -> None:
        self.resumed_directory = resumed_directory  # None for a run that starts at step 0
        self.record = record  # the run's stored description of its data
        self.lines_by_spec: dict[str, list[str]] = {}
        self.unsaved_specs: list[str] = []

    @classmethod
    def from_lines(cls, lines_by_spec: dict[str, list[str]]) -> Self:
        """A run that starts inside this context uses `lines_by_spec`, and does not call those functions."""
        rows = cls(None, {})
        rows.lines_by_spec |= lines_by_spec
        return rows

    def __enter__(self) -> Self:
        self.active.append(self)
        return self

    def __exit__(self, *_: object) -> None:
        self.active.remove(self)

    def get_lines(self, spec: str) -> list[str]:
        """Every rank must call this."""
        from plainrl.distributed import run_on_main_process

        if spec not in self.lines_by_spec:
            self.lines_by_spec[spec] = run_on_main_process(partial(self.load_lines, spec))
            self.record.setdefault("generated", {})[spec] = len(self.lines_by_spec[spec])
        return self.lines_by_spec[spec]

    def load_lines(self, spec: str) -> list[str]:
        path = get_stored_path(self.resumed_directory, spec) if self.resumed_directory else None
        row_count = self.record.get("generated", {}).get(spec)
        if path and (path.exists() or row_count):
            lines = path.read_text(encoding="utf-8", errors="replace").splitlines() if path.exists() else []
            if row_count and len(lines) != row_count:
                reason = f"{path} has {len(lines):,} of the {row_count:,} rows that {spec} generated for this run"
                raise InputError(f"{reason}. Restore the file, or start a new run.")
            log_message(f"{spec}: using the rows in {path}")
            return lines
        self.unsaved_specs.append(spec)
        provided = [rows.lines_by_spec[spec] for rows in self.active if spec in rows.lines_by_spec]
        return provided[0] if provided else generate_lines(spec)

    def save(self, run_directory: Path) -> None:
        """Write the new rows. Only rank 0 calls this."""
        for spec in self.unsaved_specs:
            with (
                write_atomically(get_stored_path(run_directory, spec)) as temporary_path,
                temporary_path.open("w", encoding="utf-8") as file,
            ):
                file.writelines(self.lines_by_spec[spec])
        self.unsaved_specs.clear()


def read_generated_rows(spec: str) -> list[RowWithLocation]:
    """The rows of `spec`. Outside a run, as in `plainrl data`, this calls the function."""
    from plainrl.data.files import parse_json

    lines = GeneratedRows.active[-1].get_lines(spec) if GeneratedRows.active else generate_lines(spec)
    return add_row_locations(parse_json(spec, line, line_number) for line_number, line in enumerate(lines, 1))
