"""Write a run's files atomically, and read and write its JSON Lines logs."""

import ctypes
import json
import os
import re
import shutil
import sys
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import takewhile
from pathlib import Path
from typing import IO, Any

from plainrl.errors import InputError

METRICS = "metrics.jsonl"
SAMPLES = "samples.jsonl"
EVAL_SAMPLES = "eval_samples.jsonl"
STEP_LOGS = (METRICS, SAMPLES, EVAL_SAMPLES)
STEP_PATTERN = re.compile(rb'\{"step": ?(\d+)')  # the prefix of every row

Record = dict[str, Any]


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path, then move it to `path`. A crash leaves either the old or the new file or directory."""
    temporary_path = path.with_suffix(".tmp")
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        yield temporary_path
        for written_path in filter(Path.is_file, [temporary_path, *temporary_path.rglob("*")]):
            with written_path.open("r+b") as file:
                os.fsync(file.fileno())
        if not path.is_dir():
            temporary_path.replace(path)
        elif not swap_directories(temporary_path, path):
            path.rename(path.with_suffix(".replaced"))
            temporary_path.rename(path)
    except Exception as error:  # each library has its own exception type for a full disk
        if isinstance(error.__context__, KeyboardInterrupt):  # torch's archive writer fails after an interrupt
            raise KeyboardInterrupt from None
        raise InputError(f"saving {path} failed ({error}). Free some disk space, then --resume.") from None
    finally:
        recover_interrupted_write(path)


@contextmanager
def sync_in_background(file: IO[bytes]) -> Iterator[None]:
    """Flush a large file to disk while it is being written, so that its final fsync has little left to do."""
    is_written = threading.Event()

    def sync_until_written() -> None:
        while not is_written.wait(0.1):
            os.fsync(file.fileno())

    with ThreadPoolExecutor(1) as executor:
        try:
            future = executor.submit(sync_until_written)
            yield
        finally:
            is_written.set()
    future.result()  # the kernel reports a write error to only one fsync


def swap_directories(first: Path, second: Path) -> bool:
    """Swap two directories atomically, and return whether it succeeded. Linux supports it on most local disks."""
    rename = getattr(ctypes.CDLL(None), "renameat2", None) if sys.platform == "linux" else None
    at_fdcwd, rename_exchange = -100, 2  # AT_FDCWD and RENAME_EXCHANGE
    return rename is not None and rename(at_fdcwd, bytes(first), at_fdcwd, bytes(second), rename_exchange) == 0


def recover_interrupted_write(path: Path) -> None:
    """Clean up after `write_atomically`. If it stopped between its two renames, restore the old directory."""
    if path.with_suffix(".replaced").exists() and not path.exists():
        path.with_suffix(".replaced").rename(path)
    for suffix in (".replaced", ".tmp"):
        shutil.rmtree(path.with_suffix(suffix), ignore_errors=True)
    path.with_suffix(".tmp").unlink(missing_ok=True)


def to_json_value(value: Any) -> Any:
    """Convert a tensor or an array to numbers, and any other non-JSON value, such as a date, to a string."""
    return value.tolist() if hasattr(value, "tolist") else str(value)


def to_json_line(row: Record) -> bytes:
    """Serialise `row`. JSON has no NaN or infinity, so non-finite numbers become null."""
    finite = json.loads(json.dumps(row, default=to_json_value), parse_constant=lambda _: None)
    return json.dumps(finite).encode() + b"\n"


def append_rows(path: Path, rows: list[Record]) -> None:
    with path.open("ab") as log:
        log.writelines(map(to_json_line, rows))
        log.flush()
        os.fsync(log.fileno())  # the rows must be on disk before the next checkpoint is


def iterate_log_lines(path: Path) -> Iterator[tuple[int, bytes]]:
    """Yield each complete line with its step. Only the step is parsed, since a log can be gigabytes in size."""
    if path.exists():
        with path.open("rb") as log:
            for line in log:
                if (match := STEP_PATTERN.match(line)) and line.endswith(b"\n"):
                    yield int(match[1]), line


def read_metrics(run_directory: Path) -> list[Record]:
    return [json.loads(line) for _, line in iterate_log_lines(run_directory / METRICS)]


def read_model_record(model_directory: Path) -> Record:
    """The step and, for best/, the score of a saved model, or {} if there is none. It is replaced with the weights."""
    path = model_directory / "step.json"
    return json.loads(path.read_bytes()) if path.exists() else {}


def copy_log(source: Path, destination: Path, last_step: int) -> None:
    """Copy the rows up to `last_step`. Another process may be appending to `source`."""
    with write_atomically(destination) as temporary_path, temporary_path.open("wb") as log:
        log.writelines(line for _, line in takewhile(lambda row: row[0] <= last_step, iterate_log_lines(source)))


def is_evaluated(run_directory: Path, step: int) -> bool:
    return any(
        logged_step == step and b'"eval/' in line for logged_step, line in iterate_log_lines(run_directory / METRICS)
    )


def truncate_log(path: Path, step: int) -> None:
    """Remove the rows after `step`, and any partially written row."""
    with path.open("a+b") as log:
        log.seek(0)
        end = 0
        for line in log:
            match = STEP_PATTERN.match(line)
            if not line.endswith(b"\n") or (match and int(match[1]) > step):
                break
            end += len(line)
        log.truncate(end)


def truncate_logs(run_directory: Path, step: int) -> None:
    """Remove temporary files and the rows after the checkpoint at `step`. Step 0 has none, so all rows are removed."""
    for pattern in ("model*.tmp", "adapter*.tmp", "best.tmp", "source.tmp", "*.replaced"):
        for temporary_path in run_directory.glob(pattern):
            recover_interrupted_write(temporary_path.with_suffix(""))
    for name in (METRICS, SAMPLES):
        truncate_log(run_directory / name, step or -1)
    if (run_directory / EVAL_SAMPLES).exists():  # repeat an evaluation whose metrics are missing
        truncate_log(run_directory / EVAL_SAMPLES, step if is_evaluated(run_directory, step) else step - 1)


def add_metrics(run_directory: Path, step: int, metrics: Record) -> None:
    """Merge `metrics` into the row of `step`, which is created if necessary."""
    rows = read_metrics(run_directory)
    if not rows or rows[-1]["step"] != step:
        rows.append({"step": step})
    rows[-1] |= metrics
    with write_atomically(run_directory / METRICS) as temporary_path:
        temporary_path.write_bytes(b"".join(map(to_json_line, rows)))
