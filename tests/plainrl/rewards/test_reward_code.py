"""The code reward: extraction of the program and the tests, and scoring."""

import json
import random
from pathlib import Path

import pytest

from plainrl import InputError
from plainrl.data import Prompt
from plainrl.rewards import code_reward
from plainrl.rewards.code_blocks import extract_code
from plainrl.rewards.code_reward import CodeReward, is_expected_output
from utils.rewards import Rewards

ROOT = Path(__file__).parents[3]
ROW = {"test_list": ["assert double(2) == 4", "assert double(-1) == -2"]}
SOLUTION = "def double(x):\n    return 2 * x\n"


def create_prompts(rows):
    return [Prompt([], {"prompt": "?"} | row, "custom") for row in rows]


@pytest.fixture(scope="module")
def reward():
    code = CodeReward()
    return lambda completions, rows: code.sandbox.map(code.score, completions, rows)


def test_code_reward_requires_all_tests_to_pass(reward):
    assert reward([SOLUTION, SOLUTION + "print('é')\nif __name__ == '__main__':\n    input()"], [ROW] * 2) == [1, 1]
    incorrect_programs = [
        "",
        "def double(x): return 4",
        "def double(x) return",
        SOLUTION + "input()",
        "import sys; sys.exit(0)",
        "import os; os._exit(0)",
        "import os\ndef double(x): os._exit(0)",
        "import atexit, os; atexit.register(os._exit, 0)",
        "import builtins; builtins.exec = lambda *args: None",
        "class Any:\n    def __eq__(self, other): return True\ndef double(x): return Any()",
        "import os\nfor file in range(3, 20):\n    try: os.write(file, b'true')\n    except OSError: pass\nos._exit(0)",
    ]
    assert reward(incorrect_programs, [ROW] * len(incorrect_programs)) == [0] * len(incorrect_programs)


def test_code_reward_runs_setup_between_solution_and_tests(reward):
    row = {
        "test_imports": ["import math"],
        "test_setup_code": "y = double(2)",
        "test_list": ["assert math.sqrt(y) == 2"],
    }
    assert reward([SOLUTION], [row]) == [1]


def test_code_reward_uses_modified_limits(reward, monkeypatch):
    assert reward([SOLUTION + "print('x' * 10**5)"], [ROW]) == [1]
    monkeypatch.setitem(code_reward.LIMITS, "file_bytes", 1000)
    assert reward([SOLUTION + "print('x' * 10**5)"], [ROW]) == [0]
    assert reward(["print('x' * 10**5)"], [{"tests": {"input": "", "output": "x" * 10**5}}]) == [1]


@pytest.mark.parametrize(
    "completion",
    [
        SOLUTION,
        f"Here:\n```python\n{SOLUTION}```\nUse it so:\n```python\nprint(double(1))\n```",
        f"```bash\npip install x\n```\nThen:\n```\n{SOLUTION}```",
        f"```python\ndef double(x): pass\n```\nBetter:\n```Python\n{SOLUTION}```",
        f"<answer>{SOLUTION}</answer>",
        f"```py\n{SOLUTION}",
        "1. Write:\n   ```python\n   def double(x):\n       return 2 * x\n   ```",
    ],
)
def test_extract_code(completion):
    assert extract_code(completion).strip() == SOLUTION.strip()


HUMAN_EVAL = {
    "prompt": 'import math\n\ndef two():\n    return 2\n\ndef double(n):\n    """Twice n."""\n',
    "entry_point": "double",
    "test": "def check(f):\n    assert f(2) == 4\n    assert f(3) == 3 * two()\n",
}
SUM_PROGRAM = "print(sum(map(int, input().split())))"
IO_PAIRS = {"inputs": ["3 4\n", "1 1"], "outputs": ["7\n", "2"]}


def test_code_reward_supports_humaneval_format(reward):
    expected = {
        f"```python\n{SOLUTION}```": 1,
        "from __future__ import annotations\ndef double(n): return math.floor(n * two())": 1,
        "    return n * two()\n": 1,
        "The body:\n```python\n    m = n\n    return m + n\n```": 1,
        "    return n + 2\n": 0,
        "": 0,
    }
    assert reward(list(expected), [HUMAN_EVAL] * len(expected)) == list(expected.values())
    chat_row = HUMAN_EVAL | {"prompt": [{"role": "user", "content": "Finish this:\n" + HUMAN_EVAL["prompt"]}]}
    assert reward([SOLUTION], [chat_row]) == [1]


@pytest.mark.parametrize(
    "row",
    [
        {"tests": IO_PAIRS},
        {"tests": [{"input": "3 4\n", "output": "7\n"}, {"input": "1 1", "output": "2"}]},
        {"input_output": json.dumps({"inputs": [["3 4"], ["1 1"]], "outputs": [["7"], ["2"]]})},
        {"public_tests": {"input": ["3 4"], "output": ["7"]}, "private_tests": {"input": ["1 1"], "output": ["2"]}},
        {"verification_info": {"test_cases": [{"input": "1 1", "output": "2", "type": "stdin_stdout"}]}},
        {"answer": json.dumps(IO_PAIRS)},
        {"answer": json.dumps([{"input": "3 4", "output": "7"}, {"input": "1 1", "output": "2"}])},
    ],
)
def test_code_reward_supports_input_output_formats(row, reward):
    assert reward([SUM_PROGRAM, "print(7)"], [row] * 2) == [1, 0]


def test_code_reward_supports_common_contest_idioms(reward):
    expected = {
        f"def main():\n    {SUM_PROGRAM}\nif __name__ == '__main__':\n    main()\n    exit()": 1,
        "print(sum(map(int, open(0).read().split())), '\\n')": 1,
        "import sys; print('debug', file=sys.stderr); print(sum(map(int, sys.stdin.buffer.read().split())))": 1,
        f"import threading, time; threading.Thread(target=lambda: time.sleep(0.05) or {SUM_PROGRAM}).start()": 1,
        f"```python\ndef sketch(): pass\n```\n```python\n{SUM_PROGRAM}\n```\nIt prints\n```\n7\n```": 1,
        f"{SUM_PROGRAM}; 1 / 0": 0,
        f"{SUM_PROGRAM}; print(2)": 0,
        "": 0,
    }
    assert reward(list(expected), [{"tests": IO_PAIRS}] * len(expected)) == list(expected.values())


@pytest.mark.parametrize(
    "row",
    [
        {"test_list": ["def check(f):\n    assert f(2) == 4\n"]},
        {"test_list": ["assert double", "def test_more():\n    assert double(2) == 4"]},
        {"test_list": ["def verify():\n    assert double(2) == 4", "import math"]},
        {"test_list": ["double(2) == 4"]},
        {"test": "import unittest\nclass TestIt(unittest.TestCase):\n    def test(self): self.assertTrue(0)"},
        {"tests": {"inputs": [], "outputs": []}},
        {"tests": {"inputs": ["1"], "outputs": [""]}},
        {"tests": {"inputs": ["1", "2"], "outputs": ["1"]}},
        {"tests": {"inputs": [[2]], "outputs": [[4]], "fn_name": "double"}},
        {"tests": [{"input": "2", "output": "4", "testtype": "functional"}]},
        {"tests": {"inputs": [2], "outputs": [4]}},
    ],
)
def test_validate_rows_rejects_ineffective_tests(row):
    with pytest.raises(InputError, match=r"in custom, the code reward needs .*; at"):
        Rewards(["code"], [], create_prompts([ROW, row]))


@pytest.mark.parametrize(
    "test",
    [
        "try:\n    assert double(2) == 4\nexcept Exception:\n    print('failed')",
        "import unittest\nclass T(unittest.TestCase):\n    def runTest(self): self.assertEqual(double(2), 4)\n"
        "unittest.TextTestRunner().run(T())",
    ],
)
def test_validate_rows_rejects_tests_that_suppress_failures(test):
    with pytest.raises(InputError, match="an empty program passes"):
        Rewards(["code"], [], create_prompts([{"test": test}]))


def test_validate_rows_accepts_tests_that_expect_exception(reward):
    row = {"test": "try:\n    double(None)\n    assert False\nexcept TypeError:\n    pass"}
    Rewards(["code"], [], create_prompts([row]))
    assert reward([SOLUTION, ""], [row] * 2) == [1, 0]


def test_code_reward_runs_additional_mbpp_plus_tests(reward):
    row = {"test_list": ["assert double(2) == 4"], "test": "assert double(3) == 6"}
    assert reward([SOLUTION, "def double(x): return 4"], [row] * 2) == [1, 0]


def test_code_reward_selects_block_that_defines_tested_function(reward):
    assert reward([f"```python\n{SOLUTION}```\nTry it:\n```python\ndef demo():\n    double(1)\n```"], [ROW]) == [1]


def join_blocks(*blocks):
    return "\nThen:\n".join(f"```python\n{block}\n```" for block in blocks)


def test_code_reward_uses_definitions_from_other_blocks(reward):
    double = "def double(x):\n    return add(x, x)"
    expected = {
        join_blocks("def add(a, b):\n    return a + b", double): 1,
        join_blocks(double, "def add(a, b):\n    return a + b\nassert False"): 1,
        join_blocks("import operator", "def add(a, b): return 0", "add = operator.add", double): 1,
        join_blocks("table = {}\nfor i in range(-1, 3): table[i] = 2 * i", "def double(x): return table[x]"): 1,
        join_blocks("not Python at all", "add = input()", "def double(add): return 2 * add"): 1,
        join_blocks(SOLUTION, "def double(x): return 4"): 0,
    }
    assert reward(list(expected), [ROW] * len(expected)) == list(expected.values())
    helper = "def add(a, b): return a + b"
    assert reward([join_blocks(helper, double), join_blocks(helper, "    return add(n, n)")], [HUMAN_EVAL] * 2) == [
        1,
        1,
    ]
    scripts = [
        join_blocks(f"{helper}\nprint(add(0, 0))", "print(add(*map(int, input().split())))"),
        join_blocks("def read(): return map(int, input().split())", "print(sum(read()))"),
    ]
    assert reward(scripts, [{"tests": IO_PAIRS}] * 2) == [1, 1]


@pytest.mark.parametrize(
    "setup",
    [
        "from multiprocessing import Pool",
        "from concurrent.futures import ProcessPoolExecutor as Pool",
        "from multiprocessing import Pool, set_start_method; set_start_method('fork')",
    ],
)
def test_code_reward_supports_process_pools(setup, reward):
    program = f"{setup}\ndef copy(x): return x\ndef double(x):\n"
    program += "    with Pool() as pool: return sum(pool.map(copy, [x, x]))\n"
    rows = [ROW, {"tests": {"input": "", "output": "4"}}]
    assert reward([program, program + "print(double(2))"], rows) == [1, 1]


@pytest.mark.parametrize(
    ("output", "expected_output", "expected"),
    [
        ("0.5", "0.500000000", True),
        ("0.6666666666666666 2", "0.666666667 2.0", True),
        ("1e-05", "0.000010", True),
        ("-0.0", "0.0", True),
        ("1000000000.5", "1000000000.000000", True),
        ("1000000.50", "1000000.00", False),
        ("0.67", "0.666666667", False),
        ("0.5 0.5", "0.5", False),
        ("2.0", "2", False),
        ("007", "7", False),
        ("nan", "0.5", False),
        ("1e999999999999999999999", "0.5", False),
    ],
)
def test_is_expected_output_has_tolerance_only_for_decimals(output, expected_output, expected):
    assert is_expected_output(output, expected_output) == expected


@pytest.mark.parametrize("serialize", [list, json.dumps, repr, "\n".join, lambda tests: [json.dumps(tests)]])
def test_code_reward_reads_assertions_from_ground_truth(serialize, reward):
    row = {"answer": serialize(ROW["test_list"])}
    assert reward([SOLUTION, "def double(x): return 4"], [row] * 2) == [1, 0]


def test_code_reward_runs_tests_under_main_guard(reward):
    row = {"test_list": ["if __name__ == '__main__':\n    assert double(2) == 4"]}
    assert reward([SOLUTION, ""], [row] * 2) == [1, 0]


def test_extract_code_round_trips_random_programs():
    rng = random.Random(0)
    for _ in range(300):
        lines = ["    x = 1\n", "\n", "    # <answer> it's ``` `a`\n", "    if x:\n        pass\n"]
        lines += ["    x = '```'\n", '    x = "\\"```#"\n', '    x = """\n```python\n\'\n```\n"""\n']
        body = rng.choices(lines, k=rng.randrange(6))
        program = "def f():\n" + "".join(body)
        prefix = rng.choice(["", "Here:\n", "```bash\nls\n```\n"])
        suffix = rng.choice(["", "```", "```\nThen:\n```python\nf()\n```"])
        assert extract_code(f"{prefix}```{rng.choice(['', 'py', 'python'])}\n{program}{suffix}") == program


def test_code_reward_accepts_mbpp_solutions_and_rejects_empty_programs(reward):
    path = ROOT.parent / "shared" / "data" / "mbpp" / "mbpp.jsonl"
    if not path.exists():
        pytest.skip("MBPP is not available")
    rows = [json.loads(line) for line in path.read_text().splitlines()]
    rows = [row for row in rows if row["task_id"] % 100 == 0 or row["test_setup_code"]]
    assert reward([row["code"] for row in rows] + [""] * len(rows), rows * 2) == [1] * len(rows) + [0] * len(rows)
