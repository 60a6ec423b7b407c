"""Input errors and log messages for the user."""

import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager

# C0 and C1 controls except tab and newline, the bidirectional overrides and isolates, and unencodable surrogates.
CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


class InputError(Exception):
    """An error that the user can fix. The message gives the reason and a hint, and the CLI prints it as one line."""


def escape_control_characters(text: str) -> str:
    """Escape the characters with which quoted text could control the terminal."""
    return CONTROL_CHARACTER.sub(lambda match: ascii(match[0])[1:-1], text)


def log_message(message: str) -> None:
    """Print to stderr on rank 0 only, above any progress bar."""
    from tqdm import tqdm

    if os.environ.get("RANK", "0") == "0":
        tqdm.write(escape_control_characters(message), file=sys.stderr)


@contextmanager
def report_input_errors() -> Iterator[None]:
    """Convert an `InputError` into a one-line message and exit status 1."""
    try:
        yield
    except InputError as error:
        sys.exit(escape_control_characters(f"error: {error}"))
