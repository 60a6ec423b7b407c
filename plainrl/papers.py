"""A paper is papers/NAME.diff: a header and a diff against a script. The header becomes the script's docstring."""

import re
import sys
from collections import defaultdict
from dataclasses import dataclass
from email.parser import HeaderParser
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

DOCSTRING = re.compile(r'\Ar?"""(.*?)"""\n', re.DOTALL)


class DiffConflictError(Exception):
    """A diff does not apply to its parent script."""


def parse_header_fields(header: str) -> dict[str, str]:
    """Parse lines of `Name: value`. Indented lines continue a value, and free text may follow an empty line."""
    fields = HeaderParser().parsestr(header).items()
    return {name: "\n".join(line.strip() for line in value.strip().splitlines()) for name, value in fields}


def relocate_hunk(hunk: list[Any], lines: list[str]) -> list[Any]:
    """Renumber a hunk's changes to its position in `lines`. Its old lines must occur there exactly once."""
    old = [change for change in hunk if change.old is not None]
    expected_lines = [change.line for change in old]
    starts = [i + 1 for i in range(len(lines)) if lines[i : i + len(expected_lines)] == expected_lines]
    if len(starts) != 1:
        raise DiffConflictError(
            f"hunk {hunk[0].hunk} matches the script {len(starts)} times, but must match exactly once"
        )
    offset = starts[0] - old[0].old
    return [c._replace(old=c.old and c.old + offset, new=c.new and c.new + offset) for c in hunk]


def apply_diff(source: str, diff: str) -> str:
    """Apply a unified diff without fuzz, or raise."""
    import whatthepatch

    patch = next(whatthepatch.parse_patch(diff))
    body_lines = [line for line in diff.splitlines()[2:] if not line.startswith("@@")]
    if not patch.changes or len(patch.changes) != len(body_lines):  # whatthepatch skips surplus lines
        raise DiffConflictError("the hunks do not match the line counts in their @@ headers")
    hunks = defaultdict(list)
    for change in patch.changes:
        hunks[change.hunk].append(change)
    lines = source.splitlines()
    changes = [change for hunk in hunks.values() for change in relocate_hunk(hunk, lines)]
    line_numbers = [change.old for change in changes if change.old]
    if line_numbers != sorted(line_numbers):
        raise DiffConflictError("the hunks match the script out of order")
    return "\n".join(whatthepatch.apply_diff(patch._replace(changes=changes), lines)) + "\n"


@dataclass
class Paper:
    path: Path
    header: str
    parent: str  # the script's path in the project, such as grpo.py
    diff: str

    @classmethod
    def read(cls, path: Path) -> Paper:
        text = path.read_text(encoding="utf-8")
        start = re.search(r"^--- a/(\S+)$", text, re.MULTILINE)
        if not start:
            raise DiffConflictError(f"{path} has no line `--- a/SCRIPT`")
        return cls(path, text[: start.start()].strip(), start[1], text[start.start() :])

    @property
    def name(self) -> str:
        return self.path.stem

    @property
    def fields(self) -> dict[str, str]:
        return parse_header_fields(self.header)

    def replace_docstring(self, script: str) -> str:
        prefix = "r" if "\\" in self.header else ""
        return f'{prefix}"""{self.header}\n"""\n{DOCSTRING.sub("", script)}'

    def build_script(self) -> str:
        """The source of the paper's script: its parent with the diff and the header applied."""
        return self.replace_docstring(
            apply_diff((self.path.parents[1] / self.parent).read_text(encoding="utf-8"), self.diff)
        )


@cache
def get_temporary_directory() -> TemporaryDirectory[str]:
    """A directory that is deleted when this process exits."""
    return TemporaryDirectory(prefix="plainrl-")


@cache
def write_script(path: Path) -> Path:
    """Write a paper's script to a temporary file: a run stores its source, and child processes import it."""
    try:
        text = Paper.read(path).build_script()
    except DiffConflictError as conflict:
        sys.exit(f"error: papers/{path.name} does not apply: {conflict}. Revert the script's edit, or run `make sync`.")
    script = Path(get_temporary_directory().name, "papers", f"{path.stem}.py")
    script.parent.mkdir(exist_ok=True)
    script.write_text(text, encoding="utf-8")
    return script
