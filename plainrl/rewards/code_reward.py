"""The `code` reward: 1 if the completion's Python passes every test of its row, else 0."""

import ast
import re
import warnings
from decimal import Decimal
from typing import Any, NamedTuple

from plainrl.data.messages import get_prompt_text
from plainrl.data.rows import Row, try_parse_json, try_parse_literal
from plainrl.rewards.code_blocks import collect_dependencies, extract_code, extract_script, find_code
from plainrl.rewards.thinking import get_replies_after_reasoning
from plainrl.rewards.validation import validate_each_row
from plainrl.sandbox import Limits, Sandbox

LIMITS: dict[str, Any] = dict(cpu_seconds=10, wall_seconds=30, memory_bytes=1 << 30, file_bytes=1 << 20, processes=64)

CONTEST_COLUMNS = ("public_tests", "private_tests", "generated_tests", "official_tests", "input_output")
TEST_COLUMNS = ("test", "tests", "test_cases", "verification_info", *CONTEST_COLUMNS)
DECIMAL = re.compile(r"[-+]?(?:\d+(?:\.\d*)?|\.\d+)(?:[eE][-+]?\d{1,3})?")
TOLERANCE_DIGITS = 6


class Tests(NamedTuple):
    statements: list[str]  # run after the program, in its namespace
    cases: list[tuple[str, str]]  # the program's stdin and its expected stdout


class CodeReward:
    is_binary = True

    def __init__(self) -> None:
        self.sandbox = Sandbox()

    def validate_rows(self, rows: list[Row]) -> None:
        requirement = "a test_list of assertions, a test with its entry_point, or tests with inputs and outputs"
        validate_each_row(rows, requirement, self.validate_row)

    def __call__(self, completions: list[Any], rows: list[Row], opens_thinking: list[bool | None]) -> list[float]:
        replies = get_replies_after_reasoning(completions, opens_thinking)
        return self.sandbox.map(self.score, replies, rows)

    def validate_row(self, row: Row) -> None:
        """Raise ValueError if the row's tests cannot distinguish a correct program from an incorrect one."""
        statements, cases = read_tests(row)
        if statements:
            validate_assertions(statements)
        elif not any(expected.strip() for _, expected in cases):
            raise ValueError("the row has no tests")
        # Tests that catch exceptions may suppress every failure, which only running them detects.
        if re.search("except|unittest", "\n".join(statements)) and self.is_passing(("", ""), Tests(statements, [])):
            raise ValueError("an empty program passes the tests")

    def score(self, reply: str, row: Row) -> float:
        tests = read_tests(row)
        return float(self.is_passing(extract_program_parts(reply, row, tests), tests))

    def is_passing(self, parts: tuple[str, str], tests: Tests) -> bool:
        limits = Limits(**LIMITS)
        if tests.statements and not self.sandbox.call("run_tests", parts, tests.statements, limits=limits).value:
            return False
        for stdin, expected in tests.cases:  # the expected output never reaches the sandbox
            case_limits = limits._replace(file_bytes=limits.file_bytes + 2 * len(expected))
            result = self.sandbox.call("run_script", "\n".join(parts), stdin=stdin, limits=case_limits)
            if result.status or not is_expected_output(result.output, expected):
                return False
        return True


def is_expected_output(output: str, expected: str) -> bool:
    tokens, expected_tokens = output.split(), expected.split()
    return len(tokens) == len(expected_tokens) and all(map(is_expected_token, tokens, expected_tokens, strict=True))


def is_expected_token(token: str, expected: str) -> bool:
    """Decimals must agree within 1e-6, which is relative only if `expected` has 6 decimals, unlike a price."""
    if token == expected or not (DECIMAL.fullmatch(token) and DECIMAL.fullmatch(expected)):
        return token == expected
    decimal_count = -int(Decimal(expected).as_tuple().exponent)
    scale = max(Decimal(1), Decimal(expected).copy_abs()) if decimal_count >= TOLERANCE_DIGITS else Decimal(1)
    tolerance = scale.scaleb(-TOLERANCE_DIGITS)
    return decimal_count > 0 and Decimal(expected) - tolerance <= Decimal(token) <= Decimal(expected) + tolerance


def extract_program_parts(completion: str, row: Row, tests: Tests) -> tuple[str, str]:
    """The code that runs first, from the prompt and the completion's other blocks, and the model's program."""
    if not row.get("entry_point"):
        called_names = sorted(set(re.findall(r"\b(\w+)\(", "\n".join(tests.statements))))
        definition_pattern = re.compile(rf"\b(?:def|class) (?:{'|'.join(called_names)})\b")
        code = extract_script(completion) if tests.cases else extract_code(completion, definition_pattern)
        return collect_dependencies(completion, code, [code, *tests.statements]), code
    # In HumanEval's format the prompt has imports, helpers and a signature, optionally after an instruction.
    prompt_code = extract_code(get_prompt_text(row.get("prompt") or ""))
    start = re.search(r"^(?:from \S+ import|import|def|class) ", prompt_code, re.MULTILINE)
    prompt_code = prompt_code[start.start() :] if start else ""
    signature_pattern = re.compile(rf"\bdef {re.escape(row['entry_point'].rpartition('.')[2])}\b")
    code = find_code(completion, signature_pattern)
    if not signature_pattern.search(code) and re.match(r"[\r\n]*[ \t]", code):  # the completion is only the body
        program = f"{prompt_code}\n{code}"
        return collect_dependencies(completion, code, [program]), program
    try:
        ast.parse(prompt_code)
    except SyntaxError, ValueError:
        prompt_code = ""
    code = extract_code(completion, signature_pattern)
    return f"{prompt_code}\n{collect_dependencies(completion, code, [prompt_code, code])}", code


def read_tests(row: Row) -> Tests:
    statements: list[str] = []
    cases: list[tuple[str, str]] = []
    for cell in get_test_cells(row):
        for test in cell if isinstance(cell, list) else [cell]:
            if isinstance(test, str):
                statements.append(test)
            else:
                cases += parse_io_pairs(test)
    if row.get("entry_point") and any("def check(" in statement for statement in statements):
        statements.append(f"check({row['entry_point']})")
    setup = [*(row.get("test_imports") or []), row.get("test_setup_code") or ""]
    return Tests(setup + statements if statements else [], cases)


def parse_cell(value: Any) -> Any:
    """Parse a list or a dict that a table stores as JSON or as a Python literal."""
    return try_parse_literal(try_parse_json(value))


def get_test_cells(row: Row) -> list[Any]:
    if row.get("test_list"):
        if not isinstance(test_list := parse_cell(row["test_list"]), list):
            raise ValueError("the test_list is not a list")
        extra_tests = row.get("test")  # MBPP+ stores its additional tests here
        return [test_list, extra_tests] if isinstance(extra_tests, str) and "assert" in extra_tests else [test_list]
    if values := [parse_cell(row[column]) for column in TEST_COLUMNS if row.get(column)]:
        return values
    return parse_ground_truth_tests(row.get("answer"))  # verl and open-instruct store the tests here


def parse_ground_truth_tests(value: Any) -> list[Any]:
    """The tests in `value`: source with an assertion, inputs and outputs, or a list of these, possibly serialized."""
    value = parse_cell(value)
    if isinstance(value, list):
        items = list(map(parse_cell, value))
        tests = [test for item in items for test in (item if isinstance(item, list) else [item])]
        return tests if any(isinstance(test, dict) or "assert" in str(test) for test in tests) else []
    return [value] if isinstance(value, dict) or "assert" in str(value) else []


def parse_io_pairs(test: Any) -> list[tuple[str, str]]:
    match test:
        case {"fn_name": str(name)} | {"testtype": "functional" as name} if name:
            raise ValueError("the inputs are a function's arguments, which must be written as assertions")
        case {"test_cases": [*cases]}:
            return [pair for case in cases for pair in parse_io_pairs(case)]
        case {"inputs": [*inputs], "outputs": [*outputs]} | {"input": [*inputs], "output": [*outputs]}:
            if len(inputs) == len(outputs):
                return list(zip(map(join_lines, inputs), map(join_lines, outputs)))
        case {"input": stdin, "output": expected}:
            return [(join_lines(stdin), join_lines(expected))]
    raise ValueError("the tests are neither Python source nor equally many inputs and outputs")


def join_lines(lines: Any) -> str:
    if isinstance(lines, list):
        return "".join(f"{join_lines(line)}\n" for line in lines)
    if not isinstance(lines, str):
        raise ValueError(f"an input or output is {lines!r:.40}, which is not a string")
    return lines


def validate_assertions(statements: list[str]) -> None:
    """Require an assertion that executes: at module level, or in a definition whose name is referenced."""
    try:
        with warnings.catch_warnings(action="ignore"):  # such as the SyntaxWarning for "\d"
            body = [node for statement in statements for node in ast.parse(statement).body]
    except (SyntaxError, TypeError) as error:
        raise ValueError(f"the tests are not Python ({error})") from None
    used_names = {node.id for top_node in body for node in ast.walk(top_node) if isinstance(node, ast.Name)}
    executed_nodes = []
    for node in body:
        if not isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef) or node.name in used_names:
            executed_nodes.append(node)
        elif re.match("check|test", node.name, re.IGNORECASE):
            raise ValueError(f"the tests define {node.name} and never call it")
    if not any(re.search(r"assert|\braise\b", ast.unparse(node)) for node in executed_nodes):
        raise ValueError("the tests run no assertion")
