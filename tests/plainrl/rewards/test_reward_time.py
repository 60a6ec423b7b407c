"""Every parser of generated text runs in linear time. No timing is compared: a quadratic parser would take hours."""

import random
import subprocess
import sys
from functools import partial
from pathlib import Path

from examples.calibration_reward import calibration
from examples.lookup_environment import PhoneBook
from plainrl.environments.calculator import Calculator
from plainrl.environments.guessing_game import GuessingGame
from plainrl.rewards import code_reward, ifeval, judge, math_equality, math_reward, thinking

PREFIXES = ["", "```python\n", "<think>a</think><answer>", "<answer>1</answer><confidence>", r"\boxed{", "Answer: "]
FRAGMENTS = ["\n", " ", "1", "1,", "1 ", "$", "{", "*", "-", r"\(", r"\[", "```", "A ", "or ", "x = ", "####", "cm "]
FRAGMENTS += ["'", '\\"""', "score ", "111 ", "[", "<<", ". "]
FRAGMENTS += [r"\boxed{", r"\boxed{1}", r"\text{", r"\frac{", "</answer>", "<answer>", "<think>", "answer is ", "$1+x$"]


def generate_texts(length):
    """Yield repetitions of each fragment, and of seeded combinations of 3 fragments."""
    rng = random.Random(0)
    units = FRAGMENTS + ["".join(rng.choices(FRAGMENTS, k=3)) for _ in range(15)]
    for unit in units:
        yield rng.choice(PREFIXES) + unit * (length // len(unit)) + "1"
    yield "```python\n" + "\n" * length + "x"
    yield "<answer>" + "</answer>" * (length // 9)
    yield "<answer>1</answer><confidence>" + "1" * length
    yield r"\(" * (length // 2)


def run_all_parsers(length):
    math_equality.is_equal_formula = lambda answer, ground_truth: False  # it has its own CPU limit
    environments = [Calculator(), GuessingGame(), PhoneBook()]
    kwargs_by_name = {"number_sentences": {"relation": "at least", "num_sentences": 1}, "title": {}, "json_format": {}}
    kwargs_by_name |= {"number_placeholders": {"num_placeholders": 1}, "number_bullet_lists": {"num_bullets": 1}}
    kwargs_by_name |= {"number_highlighted_sections": {"num_highlights": 1}}
    checks = [
        partial(ifeval.CHECKS[instruction_id], **kwargs_by_name[name])
        for instruction_id in ifeval.CHECKS
        for name in kwargs_by_name
        if name in instruction_id
    ]
    for text in generate_texts(length):
        math_reward.score(text, "B")  # runs the option extractors, then the number extractors
        math_reward.score(text, "Paris")
        judge.sanitize_judge_input(text)
        for check in checks:
            check(text)
        thinking.is_well_formatted(text, None)
        code_reward.extract_program_parts(text, {"prompt": "def f():\n    pass", "entry_point": "f"}, None)
        calibration(text, "1")
        for environment in environments:
            environment.reset(seed=0)
            environment.step(text)


def test_parsers_finish_on_long_repetitions():
    """RLIMIT_CPU terminates a parser that hangs, independently of the machine's load."""
    script = "import resource; resource.setrlimit(resource.RLIMIT_CPU, (30, 30))\n"
    script += f"import runpy; runpy.run_path({__file__!r})['run_all_parsers'](60_000)"
    assert subprocess.run([sys.executable, "-c", script], cwd=Path(__file__).parents[3]).returncode == 0
