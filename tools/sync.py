"""Copy the shared part of grpo.py, from MARKER to the end, into every other script: `make sync`.

A script receives only the definitions that it uses and does not define itself, and its imports are updated to match.
Then the diffs in papers/ are rebased onto the updated scripts.
"""

import ast
import re
import subprocess
import sys
from functools import cache
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
TEMPLATE = ROOT / "grpo.py"
MARKER = "# From here on, every script has the same text."
EMPTY_SECTION_HEADING = re.compile(r"^# [\w -]+ =+\n+(?=# [\w -]+ =+\n)", re.MULTILINE)


def list_scripts() -> list[Path]:
    files = [*ROOT.glob("*.py"), *ROOT.glob("variants/*.py"), *ROOT.glob("supervised/*.py")]
    return sorted(path for path in files if path != TEMPLATE and MARKER in path.read_text(encoding="utf-8"))


@cache
def parse_definitions(text: str) -> dict[str, ast.FunctionDef | ast.ClassDef]:
    return {node.name: node for node in ast.parse(text).body if isinstance(node, ast.FunctionDef | ast.ClassDef)}


def collect_names(node: ast.AST) -> set[str]:
    return {child.id for child in ast.walk(node) if isinstance(child, ast.Name)}


def select_shared_definitions(script_part: str, shared_part: str) -> str:
    """`shared_part` without the definitions that `script_part` overrides or does not use transitively."""
    available = {
        name: node
        for name, node in parse_definitions(shared_part).items()
        if name not in parse_definitions(script_part)
    }
    used = list(collect_names(ast.parse(script_part)) & available.keys())
    for name in used:  # breadth-first search: the loop appends to `used`
        used += [other for other in collect_names(available[name]) if other in available and other not in used]
    lines = shared_part.splitlines(keepends=True)
    for name, node in reversed(parse_definitions(shared_part).items()):
        if name not in used:
            first_line = min(child.lineno for child in [node, *node.decorator_list])
            del lines[first_line - 1 : node.end_lineno]
    return EMPTY_SECTION_HEADING.sub("", "".join(lines))


@cache
def parse_imports(text: str) -> dict[str, tuple[str, int]]:
    """Map each imported name to a statement that imports only it, and to the last line of its original statement."""
    imports = {}
    for node in ast.parse(text).body:
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"from {node.module} " if isinstance(node, ast.ImportFrom) else ""
            for alias in node.names:
                imports[alias.asname or alias.name] = f"{prefix}import {ast.unparse(alias)}\n", node.end_lineno or 0
    return imports


def apply_template(script: str, template: str) -> str:
    """Replace the script's shared part with the template's, and add all of the template's imports."""
    script_part = script[: script.index(MARKER)]
    text = script_part + select_shared_definitions(script_part, template[template.index(MARKER) :])
    missing = [
        statement for name, (statement, _) in parse_imports(template).items() if name not in parse_imports(script_part)
    ]
    lines = text.splitlines(keepends=True)
    lines.insert(max(end for _, end in parse_imports(script_part).values()), "".join(missing))
    return "".join(lines)


def format_scripts(paths: list[Path]) -> None:
    """Remove unused imports, sort the rest, and format the files with ruff."""
    ruff = [sys.executable, "-m", "ruff", "--config", str(ROOT / "pyproject.toml"), "--quiet"]
    subprocess.run([*ruff, "check", "--select", "I,F401", "--fix", *paths], check=True, cwd=ROOT)
    subprocess.run([*ruff, "format", *paths], check=True, cwd=ROOT)


def main() -> None:
    template = TEMPLATE.read_text(encoding="utf-8")
    old_sources = {path: path.read_text(encoding="utf-8") for path in list_scripts()}
    for path, text in old_sources.items():
        path.write_text(apply_template(text, template), encoding="utf-8")
    format_scripts(list(old_sources))
    for path, text in old_sources.items():
        if path.read_text(encoding="utf-8") != text:
            print(f"{path.relative_to(ROOT)}: updated")


if __name__ == "__main__":
    main()
    sys.exit(subprocess.run([sys.executable, "-m", "tools.papers"], cwd=ROOT).returncode)
