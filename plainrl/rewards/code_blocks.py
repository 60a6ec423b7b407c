"""Extract a Python program from the fenced code blocks of a completion."""

import ast
import re
import symtable
import textwrap
import warnings
from typing import NamedTuple

OPENING_FENCE = re.compile(r"(?<!`)`{3,}+(?:(?:py(?:thon3?)?)?[ \t\r]*\n|(?P<language>\w+))", re.IGNORECASE)
FENCE = re.compile(r"(?P<fence>`{3,})")
# Matches escapes, strings and comments too, since backticks inside them do not close a Python block.
PYTHON_FENCE = re.compile(
    r"""\\.|\#[^\n]*|('''|\"\"\")(?:\\.|[^\\])*?\1|(['"])(?:\\.|(?!\2)[^\\\n])*+\2|(?P<fence>`{3,})""", re.DOTALL
)
DEFINITION = re.compile(r"^[ \t]*(?:def|class) ", re.MULTILINE)
READS_INPUT = re.compile(r"\binput\b|stdin|open\(0")
DECLARATIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.Import, ast.ImportFrom)


class Statement(NamedTuple):
    """A top-level statement, and the global names that it accesses."""

    source: str
    is_declaration: bool
    bound_names: set[str]
    mutated_names: set[str]  # `table` in `table[0] = 1` or `table.append(1)`
    used_names: set[str]


def find_blocks(completion: str) -> list[str]:
    """The non-empty Python and untagged blocks, in order. The last may be unclosed."""
    blocks = []
    position = 0
    while opening := OPENING_FENCE.search(completion, position):
        tokens = (FENCE if opening["language"] else PYTHON_FENCE).finditer(completion, opening.end())
        end, position = next((token.span() for token in tokens if token["fence"]), (len(completion),) * 2)
        if not opening["language"]:
            blocks.append(completion[opening.end() : end])
    return list(filter(str.strip, blocks))


def find_code(completion: str, *patterns: re.Pattern[str]) -> str:
    """The last Python block that matches the earliest matching pattern; else the last block; else the full text."""
    blocks = find_blocks(completion)[::-1]
    candidates = [block for pattern in patterns for block in blocks if pattern.search(block)] + blocks
    return candidates[0] if candidates else re.sub(r"</?answer>", "", completion)


def extract_code(completion: str, *patterns: re.Pattern[str]) -> str:
    """The program in a completion. The last code block is often a usage example, so prefer one with a definition."""
    code = find_code(completion, *patterns, DEFINITION)
    return textwrap.dedent(code) if find_blocks(completion) else code.strip()


def extract_script(completion: str) -> str:
    """The block that reads stdin or, if that has only declarations, the last block that executes one of them."""
    code = extract_code(completion, READS_INPUT)
    statements = parse_statements(code)
    if all(statement.is_declaration for statement in statements):
        names = {name for statement in statements for name in statement.bound_names}
        for block in map(textwrap.dedent, reversed(find_blocks(completion))):
            parsed = parse_statements(block)
            if any(names & other.used_names for other in parsed) and not all(other.is_declaration for other in parsed):
                return block
    return code


def collect_dependencies(completion: str, selected_block: str, sources: list[str]) -> str:
    """The statements of the other blocks that define the names which `sources` use and do not define, transitively.

    A name comes from the last block that binds it. Usage examples and superseded drafts are therefore omitted.
    """
    other_blocks = [textwrap.dedent(block) for block in find_blocks(completion)]
    blocks = [parse_statements(block) for block in other_blocks if block != textwrap.dedent(selected_block)]
    if not blocks:
        return ""
    block_indices = {name: i for i, block in enumerate(blocks) for other in block for name in other.bound_names}
    statements = [statement for source in sources for statement in parse_statements(source)]
    resolved_names = {name for statement in statements for name in statement.bound_names}
    selected: set[tuple[int, int]] = set()  # block index, statement index
    for statement in statements:  # breadth-first search: the loop appends to `statements`
        for name in (statement.used_names & block_indices.keys()) - resolved_names:
            resolved_names.add(name)
            for index, other in enumerate(blocks[block_indices[name]]):
                if name in other.bound_names | other.mutated_names:
                    selected.add((block_indices[name], index))
                    statements.append(other)
    return "\n".join(blocks[block_index][index].source for block_index, index in sorted(selected))


def parse_statements(source: str) -> list[Statement]:
    """The top-level statements of `source`, or [] if it is not Python. Nothing is executed."""
    try:
        with warnings.catch_warnings(action="ignore"):  # such as the SyntaxWarning for "\d"
            return list(map(analyze_statement, ast.parse(source).body))
    except SyntaxError, ValueError, RecursionError, MemoryError:
        return []


def analyze_statement(node: ast.stmt) -> Statement:
    source = ast.unparse(node)
    tables = [symtable.symtable(source, "<block>", "exec")]
    for table in tables:  # the loop appends the nested scopes
        tables += table.get_children()
    symbols = [symbol for table in tables for symbol in table.get_symbols() if symbol.is_global()]
    bound_names = {symbol.get_name() for symbol in tables[0].get_symbols() if symbol.is_local()}
    used_names = {symbol.get_name() for symbol in symbols if symbol.is_referenced()}
    mutated_names = set()
    for child in [] if isinstance(node, DECLARATIONS) else ast.walk(node):
        match child:
            case (
                ast.Subscript(value=target, ctx=ast.Store())
                | ast.Attribute(value=target, ctx=ast.Store())
                | ast.Expr(value=ast.Call(func=ast.Attribute(value=target)))
            ):
                while isinstance(target, ast.Subscript):
                    target = target.value
                if isinstance(target, ast.Name):
                    mutated_names.add(target.id)
    return Statement(source, isinstance(node, DECLARATIONS), bound_names, mutated_names, used_names)
