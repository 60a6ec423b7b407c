"""Two tools for --tools: a read-only SQLite database of parts, and a calculator. `inventory_task.py` has the task.

Each public function is a tool. Its type hints and docstring become its JSON schema.
"""

import ast
import operator
import random
import sqlite3
from contextlib import closing

PART_IDS = range(100, 1000)
MAX_ROW_COUNT = 3
READ_ACTIONS = (sqlite3.SQLITE_SELECT, sqlite3.SQLITE_READ, sqlite3.SQLITE_FUNCTION)
OPERATORS = {ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.truediv}


def _create_database() -> bytes:
    rng = random.Random(0)
    rows = [(part_id, *(rng.randint(101, 999) for _ in range(3))) for part_id in PART_IDS]
    with closing(sqlite3.connect(":memory:")) as connection:
        connection.execute("CREATE TABLE parts (id INTEGER PRIMARY KEY, price, weight, stock)")
        connection.executemany("INSERT INTO parts VALUES (?, ?, ?, ?)", rows)
        return connection.serialize()


DATABASE = _create_database()  # as bytes, since a connection must not be used across a fork


def run_sql(query: str) -> str:
    """Reads parts(id, price, weight, stock).

    Args:
        query: A SELECT statement.
    """
    with closing(sqlite3.connect(":memory:")) as connection:
        connection.deserialize(DATABASE)
        # The model writes `query`, and a statement such as ATTACH could create a file.
        connection.set_authorizer(
            lambda action, *_: sqlite3.SQLITE_OK if action in READ_ACTIONS else sqlite3.SQLITE_DENY
        )
        rows = connection.execute(query).fetchmany(MAX_ROW_COUNT)
    return "\n".join(", ".join(map(str, row)) for row in rows) or "No rows."


def calculate(expression: str) -> float:
    """Evaluates arithmetic.

    Args:
        expression: Numbers, parentheses and + - * /.
    """
    return _evaluate_node(ast.parse(expression.strip(), mode="eval").body)


def _evaluate_node(node: ast.expr) -> float:
    match node:
        case ast.Constant(value=int(value) | float(value)):
            return value
        case ast.UnaryOp(op=ast.USub()):
            return -_evaluate_node(node.operand)
        case ast.BinOp() if type(node.op) in OPERATORS:
            return OPERATORS[type(node.op)](_evaluate_node(node.left), _evaluate_node(node.right))
    raise ValueError("expression may contain only numbers, parentheses and + - * /")
