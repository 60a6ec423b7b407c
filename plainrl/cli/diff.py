"""Show a script's diff against its parent. The parent of your own copy is the most similar script."""

import argparse
import difflib
from collections.abc import Iterable

from plainrl.cli.show import print_text
from plainrl.errors import InputError
from plainrl.papers import DiffConflictError, Paper
from plainrl.paths import NAMES, PAPERS, PARENTS, find_script, format_suggestion


def read_script_lines(name: str) -> list[str]:
    script = find_script(name)
    if not script.is_file():
        raise InputError(f"unknown algorithm or file {name!r}.{format_suggestion(name, NAMES)}")
    return script.read_text(encoding="utf-8-sig", errors="replace").splitlines()


def can_build_script(name: str) -> bool:
    """False for a paper whose diff no longer applies, as after an edit of its parent in a checkout."""
    try:
        return name not in PAPERS or bool(Paper.read(PAPERS[name]).build_script())
    except DiffConflictError:
        return False


def find_closest_script(lines: list[str], names: Iterable[str]) -> str:
    """The name of the script whose set of lines has the smallest symmetric difference from `lines`."""
    return min(names, key=lambda name: len(set(lines).symmetric_difference(read_script_lines(name))))


def format_diff(name: str, parent: str | None) -> str:
    if name == "grpo" and parent is None:
        return "grpo has no parent: the other scripts are derived from it. Try `plainrl diff dapo`."
    if name in PAPERS and parent is None:
        return PAPERS[name].read_text(encoding="utf-8").removesuffix("\n")
    lines = read_script_lines(name)
    parent = parent or PARENTS.get(name) or find_closest_script(lines, filter(can_build_script, NAMES))
    changes = difflib.unified_diff(read_script_lines(parent), lines, parent, name, lineterm="")
    return "\n".join(changes) or f"{name} is the same as {parent}."


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser("plainrl diff", description=__doc__)
    parser.add_argument("name", metavar="NAME", help="an algorithm, or the path of your copy")
    parser.add_argument("--against", metavar="OTHER", help="another algorithm or file to compare it with")
    args = parser.parse_args(argv)
    print_text(format_diff(args.name, args.against).expandtabs(4))
