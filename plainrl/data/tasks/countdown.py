"""The Countdown task: combine given numbers into a target with + - * /."""

import ast
import operator
import random
import re
from fractions import Fraction

from plainrl.data.rows import Row
from plainrl.data.tasks import Task

OPERATORS = {ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.truediv}
PROMPT_TEMPLATE = (
    "Using the numbers {numbers}, write an expression that equals {target}. Use each number exactly once, with any "
    "of + - * / and parentheses. Put the expression alone between <answer> and </answer>."
)


def evaluate_expression(node: ast.expr) -> Fraction:
    if isinstance(node, ast.Constant) and isinstance(node.value, int):
        return Fraction(node.value)
    if isinstance(node, ast.BinOp) and type(node.op) in OPERATORS:
        return OPERATORS[type(node.op)](evaluate_expression(node.left), evaluate_expression(node.right))
    raise ValueError("only integers and + - * / are allowed")


def load_rows() -> list[Row]:
    """Generate distinct puzzles, each from a solution that becomes its `answer`."""
    rng = random.Random(0)
    puzzles: dict[str, Row] = {}
    while len(puzzles) < 10_000:
        numbers = [rng.randint(1, 50) for _ in range(rng.choice((3, 4)))]
        solution = f"{numbers[0]} {rng.choice('+-*/')} {numbers[1]}"
        for number in numbers[2:]:
            solution = f"({solution}) {rng.choice('+-*/')} {number}"
        target = evaluate_expression(ast.parse(solution, mode="eval").body)
        if target.denominator == 1 and 1 <= target <= 100:
            prompt = PROMPT_TEMPLATE.format(numbers=sorted(numbers), target=target)
            puzzles[prompt] = {"prompt": prompt, "answer": solution, "numbers": sorted(numbers), "target": int(target)}
    return list(puzzles.values())


def verify_completion(completion: str, row: Row) -> float:
    """Return 1 for a correct expression in the last answer tags. A trailing "= ..." is ignored."""
    answers = re.findall(r"<answer>([^<]*)</answer>", completion)
    expression = answers[-1].partition("=")[0].strip() if answers else ""
    expression = expression.replace("\N{MULTIPLICATION SIGN}", "*").replace("\N{DIVISION SIGN}", "/")
    if not re.fullmatch(r"[0-9+\-*/() ]{1,100}", expression):
        return 0.0
    if sorted(map(int, re.findall("[0-9]+", expression))) != row["numbers"]:
        return 0.0
    try:
        return float(evaluate_expression(ast.parse(expression, mode="eval").body) == row["target"])
    except SyntaxError, ValueError, ZeroDivisionError:
        return 0.0


TASKS = {"countdown": Task(load_rows, verify_completion)}
