"""Convert an edited copy of a script to papers/NAME.diff, and keep the diffs and docs/papers.md up to date.

python -m tools.papers idea/NAME.py    # the copy's docstring becomes the paper's header
python -m tools.papers                 # rebases the diffs after an edit of a script; `make sync` does this too
python -m tools.papers expand          # writes each paper as expanded/NAME.py, for ruff, mypy and rename tools
python -m tools.papers collapse        # regenerates the diffs from expanded/, and deletes that directory
"""

import argparse
import difflib
import re
import shutil
import subprocess
import tempfile
from contextlib import suppress
from itertools import pairwise
from pathlib import Path

from plainrl import InputError
from plainrl.catalogue import Method, load_catalogue
from plainrl.cli import SUBCOMMANDS
from plainrl.cli.diff import find_closest_script
from plainrl.errors import report_input_errors
from plainrl.papers import DOCSTRING, DiffConflictError, Paper, apply_diff, parse_header_fields
from plainrl.paths import ALGORITHMS, PAPERS, ROOT

FIELDS = ("Title", "Paper", "Problem", "Idea", "Formula", "Commands", "Departures")
MAX_IDEA_WORDS = 14  # the Idea field is the paper's line in the index
EXPANDED = Path("expanded")  # relative to ROOT, and ignored by git
INDEX = Path("docs/papers.md")
GENERATED_SECTION = re.compile(r"(<!-- generated:(\w+) -->\n).*?(?=<!-- end -->)", re.DOTALL)


# Creating a diff ======================================================================================================


def read_header(script: str) -> str:
    docstring = DOCSTRING.match(script)
    header = docstring[1].strip() if docstring else ""
    check_header(header)
    return header


def check_header(header: str) -> None:
    fields = parse_header_fields(header)
    if missing := [name for name in FIELDS if not fields.get(name)]:
        raise InputError(f"the docstring lacks {', '.join(missing)}. See papers/dual_clip.diff for the format.")
    if unknown := set(fields) - set(FIELDS):
        raise InputError(f"{unknown.pop()} is no field of a header. Indent continuation lines.")
    if len(fields["Idea"].split()) > MAX_IDEA_WORDS:
        raise InputError(f"the Idea has over {MAX_IDEA_WORDS} words. Explain the rest under Formula.")


def create_unified_diff(source: str, edited: str, parent: str, name: str) -> str:
    """A diff with the fewest context lines that make each hunk unique, so that few edits of the parent conflict."""
    old, new = source.splitlines(keepends=True), edited.splitlines(keepends=True)
    for context in range(1, 20):
        diff = "".join(difflib.unified_diff(old, new, f"a/{parent}", f"b/{parent}", n=context))
        with suppress(DiffConflictError):
            if diff and apply_diff(source, diff) == edited:
                return diff
    raise InputError(f"no diff turns {parent} into {name}. Change something below the docstring.")


def write_diff(name: str, header: str, parent: str, script: str) -> None:
    """Write papers/NAME.diff. The diff excludes the parent's docstring, since the header replaces it."""
    source = (ROOT / parent).read_text(encoding="utf-8")
    docstring = source.removesuffix(DOCSTRING.sub("", source))
    edited = docstring + DOCSTRING.sub("", script).rstrip("\n") + "\n"
    diff = create_unified_diff(source, edited, parent, name)
    PAPERS[name] = ROOT / "papers" / f"{name}.diff"
    PAPERS[name].write_text(f"{header}\n\n{diff}", encoding="utf-8", newline="\n")
    line_prefixes = [line[0] for line in diff.splitlines()[2:]]
    print(f"Wrote papers/{name}.diff: +{line_prefixes.count('+')} -{line_prefixes.count('-')} against {parent}")


def convert_script_to_diff(script_path: Path, parent: str | None = None) -> None:
    name = script_path.stem
    if not script_path.is_file():
        raise InputError(f"{script_path} is not a file. Create it with `python -m plainrl copy grpo idea/NAME.py`.")
    if not re.fullmatch(r"[a-z][a-z0-9_]*", name) or name in [*ALGORITHMS, *SUBCOMMANDS, "all"]:
        raise InputError(f"a paper can't be named {name}. Rename the file to an unused name in lowercase snake_case.")
    script = script_path.read_text(encoding="utf-8-sig")
    header = read_header(script)
    if "\n<<<<<<< " in script:
        raise InputError(f"{script_path} still has the marks of a conflict. Resolve it first.")
    parent = parent or find_closest_script(script.splitlines(), ALGORITHMS)
    write_diff(name, header, ALGORITHMS[parent].relative_to(ROOT).as_posix(), script)


# Rebasing =============================================================================================================


def run_git(*arguments: str | Path) -> subprocess.CompletedProcess[str]:
    return subprocess.run(["git", *arguments], cwd=ROOT, capture_output=True, encoding="utf-8")


def find_merge_base(paper: Paper) -> tuple[str, str]:
    """Return the latest committed version of the parent that the diff applies to, and the patched text."""
    for commit in run_git("log", "--format=%H", "--", paper.parent).stdout.split():
        ancestor = run_git("show", f"{commit}:./{paper.parent}").stdout
        with suppress(DiffConflictError):
            return ancestor, apply_diff(ancestor, paper.diff)
    raise DiffConflictError(f"it applies to no committed version of {paper.parent}")


def list_edits(old: list[str], new: list[str]) -> list[tuple[int, int, list[str]]]:
    """Each edit as (start, end, lines), where `lines` replace old[start:end]."""
    changes = difflib.SequenceMatcher(a=old, b=new, autojunk=False).get_opcodes()
    return [(start, end, new[first:last]) for opcode, start, end, first, last in changes if opcode != "equal"]


def merge_three_way(ancestor: str, one: str, other: str) -> str | None:
    """Merge both sides' edits, or return None if they overlap. Unlike git, allow edits of adjacent lines."""
    lines, *sides = (text.splitlines(keepends=True) for text in (ancestor, one, other))
    ours, theirs = (list_edits(lines, side) for side in sides)
    changes = sorted(ours + [change for change in theirs if change not in ours])
    if any(start < end for (_, end, _), (start, _, _) in pairwise(changes)):
        return None
    for start, end, new in reversed(changes):
        lines[start:end] = new
    return "".join(lines)


def rebase_diff(paper: Paper) -> None:
    """Regenerate a paper's diff by a three-way merge with the later edits of its parent."""
    ancestor, edited = find_merge_base(paper)
    if script := merge_three_way(ancestor, edited, (ROOT / paper.parent).read_text(encoding="utf-8")):
        return write_diff(paper.name, paper.header, paper.parent, script)
    with tempfile.TemporaryDirectory() as directory:
        Path(directory, "paper").write_text(edited, encoding="utf-8")
        Path(directory, "ancestor").write_text(ancestor, encoding="utf-8")
        files = [Path(directory, "paper"), Path(directory, "ancestor"), ROOT / paper.parent]
        merge_result = run_git("merge-file", "--stdout", "-L", paper.name, "-L", "ancestor", "-L", paper.parent, *files)
    conflict_path = ROOT / "runs" / "conflicts" / f"{paper.name}.py"
    conflict_path.parent.mkdir(parents=True, exist_ok=True)
    conflict_path.write_text(paper.replace_docstring(merge_result.stdout), encoding="utf-8")
    raise DiffConflictError(
        f"settle the marked lines of {conflict_path.relative_to(ROOT)}, and pass that file to this tool"
    )


# Refactoring ==========================================================================================================


def expand_papers() -> None:
    """Write each paper as a script, with a snapshot of its parent for the merge in `collapse_papers`."""
    directory = ROOT / EXPANDED
    if directory.exists():
        raise InputError(f"{EXPANDED}/ exists and may contain edits. Run `collapse` first, or delete it.")
    refresh_papers()
    directory.mkdir()
    for paper in map(Paper.read, PAPERS.values()):
        (directory / f"{paper.name}.py").write_text(paper.build_script(), encoding="utf-8")
        shutil.copyfile(ROOT / paper.parent, directory / f"{paper.name}.parent")
    print(f"Wrote {len(PAPERS)} scripts to {EXPANDED}/")


def list_line_edits(old: list[str], new: list[str]) -> list[tuple[int, int, list[str]]]:
    """Like `list_edits`, but a replacement of n lines by n lines becomes n edits, so fewer edits overlap."""
    line_edits = []
    for start, end, lines in list_edits(old, new):
        if end - start == len(lines):
            line_edits += [(index, index + 1, [line]) for index, line in enumerate(lines, start)]
        else:
            line_edits.append((start, end, lines))
    return line_edits


def merge_parent_edits(ancestor: str, script: str, parent: str) -> str:
    """Apply the edits from `ancestor` to `parent` to `script`, except on the lines that `script` changed itself."""
    lines, script_lines, parent_lines = (text.splitlines(keepends=True) for text in (ancestor, script, parent))
    script_edits = list_line_edits(lines, script_lines)
    parent_edits = [
        (start, end, new)
        for start, end, new in list_line_edits(lines, parent_lines)
        if not any((start < stop and first < end) or (start, end) == (first, stop) for first, stop, _ in script_edits)
    ]
    for start, end, new in sorted(script_edits + parent_edits, reverse=True):
        lines[start:end] = new
    return "".join(lines)


def collapse_papers() -> None:
    """Regenerate the diffs. Each paper inherits the edits that its parent has had since `expand_papers`."""
    directory = ROOT / EXPANDED
    if not directory.exists():
        raise InputError(f"{EXPANDED}/ does not exist. Run `expand` first.")
    for snapshot in sorted(directory.glob("*.parent")):
        paper = Paper.read(PAPERS[snapshot.stem])
        paths = (snapshot, snapshot.with_suffix(".py"), ROOT / paper.parent)
        ancestor, script, parent = (path.read_text(encoding="utf-8") for path in paths)
        header = read_header(script)
        merged_body = merge_parent_edits(*(DOCSTRING.sub("", text) for text in (ancestor, script, parent)))
        write_diff(paper.name, header, paper.parent, merged_body)
    shutil.rmtree(directory)


# The index ============================================================================================================


def format_link(method: Method) -> str:
    return f"[{method.name}](../{method.file})" if method.file else method.name


def format_entry(method: Method) -> str:
    """A method's line. One that needs only flags has no file to link to, so the line has the details."""
    parts = [f"- {format_link(method)} ({method.source}, {method.checked}): {method.idea}"]
    if not method.file:
        parts += [f"`{method.command}`"] + [f"Omits: {method.omitted}."] * bool(method.omitted)
    return " ".join(parts) + "\n"


def build_index_page() -> str:
    """The text of docs/papers.md, in which the catalogue replaces the text between each pair of markers."""
    catalogue = load_catalogue(ROOT)
    table = "\n| Your problem | Method | Checked |\n|---|---|---|\n"
    for problem, method in catalogue.recommendations.items():
        section_link = f"[{method.name}](#{method.problem.lower().replace(' ', '-')})"
        table += f"| {problem} | {format_link(method) if method.file else section_link} | {method.checked} |\n"
    lists = "".join(
        f"\n### {problem}\n\n{''.join(map(format_entry, methods))}"
        for problem, methods in catalogue.group_by_problem().items()
    )
    sections = {"try_first": table, "methods": lists}
    page = (ROOT / INDEX).read_text(encoding="utf-8")
    return GENERATED_SECTION.sub(lambda match: f"{match[1]}{sections[match[2]]}\n", page)


def refresh_papers() -> None:
    """Rebase the diffs that no longer apply, and rewrite the index. As in `git apply`, line offsets are allowed."""
    conflicts = []
    for paper in [Paper.read(path) for path in PAPERS.values()]:
        try:
            paper.build_script()
        except DiffConflictError:
            try:
                rebase_diff(paper)
            except DiffConflictError as conflict:
                conflicts.append(f"papers/{paper.name}.diff: {conflict}")
    (ROOT / INDEX).write_text(build_index_page(), encoding="utf-8", newline="\n")
    if conflicts:
        raise InputError("\n  ".join(["these papers conflict with their scripts, and are unchanged:", *conflicts]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("copies", nargs="*", type=Path, help="edited copies, each named as its paper; or a command")
    parser.add_argument("--parent", choices=ALGORITHMS, metavar="SCRIPT", help="the most similar script by default")
    args = parser.parse_args()
    with report_input_errors():
        if args.copies == [Path("expand")]:
            return expand_papers()
        if args.copies == [Path("collapse")]:
            collapse_papers()
        else:
            for copy in args.copies:
                convert_script_to_diff(copy, args.parent)
        refresh_papers()


if __name__ == "__main__":
    main()
