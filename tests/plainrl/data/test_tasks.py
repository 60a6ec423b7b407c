"""Countdown and the reasoning-gym tasks."""

import pickle
from importlib import import_module
from importlib.util import find_spec

import pytest

from plainrl import InputError
from plainrl.data.loading import load_rows
from plainrl.data.tasks import get_task, get_token_limit

needs_gym = pytest.mark.skipif(not find_spec("reasoning_gym"), reason="needs reasoning-gym")


def test_countdown_puzzles_are_distinct_and_solved_by_answer():
    rows, verify = load_rows("countdown"), get_task("countdown").verify
    assert len({(tuple(row["numbers"]), row["target"]) for row in rows}) == len(rows) == 10_000
    assert all(verify(f"<answer>{row['answer']}</answer>", row) == 1 for row in rows)
    assert all(eval(row["answer"]) == pytest.approx(row["target"]) for row in rows)


@pytest.mark.parametrize(
    ("completion", "score"),
    [
        ("<answer>8 / (3 - 8 / 3)</answer>", 1),  # not 24 in floating point
        ("<answer>3</answer> No: <answer>\n8/(3-8/3) = 24\n</answer>", 1),
        ("<answer>8 \N{DIVISION SIGN} (3 - 8 / 3)</answer>", 1),
        ("<answer>8/(3-8/3)</answer> or <answer>8+8+3+3</answer>", 0),
        ("8/(3-8/3)", 0),
        ("<answer>8/(3-8/3)", 0),
        ("<answer>24</answer>", 0),
        ("<answer>8 * 3</answer>", 0),
        ("<answer>8 * 3 + 8 - 8 + 3 - 3</answer>", 0),
        ("<answer>8 + 8 + 3 + 3 = 24</answer>", 0),
        ("<answer>8 / (3 - 3) + 8</answer>", 0),
        ("<answer>8 ** 8 ** 3 ** 3</answer>", 0),
        ("<answer>8(3)(8 - 3)</answer>", 0),
        ("<answer>8 8 3 3</answer>", 0),
        pytest.param("<answer>" + "(" * 5000 + "</answer>", 0, id="brackets"),
    ],
)
def test_countdown_verifier_accepts_only_valid_solutions(completion, score, recwarn):
    assert get_task("countdown").verify(completion, {"numbers": [3, 3, 8, 8], "target": 24}) == score
    assert not recwarn


def test_get_token_limit_covers_longest_answer():
    specs = ("arithmetic", "chains-test-hard", "custom.csv", [{}])
    assert [get_token_limit([spec]) for spec in specs] == [20, 36, 512, 512]
    assert get_token_limit(["arithmetic", "chains"]) == 36
    assert max(len(row["demonstration"].split()) for row in load_rows("chains-test-hard")) < 36


@needs_gym
def test_gym_rows_apply_settings_and_store_task_config():
    rows = load_rows("reasoning-gym:chain_sum:size=5:min_terms=2:max_terms=2:allow_negation=False")
    assert [row["entry"]["metadata"]["num_terms"] for row in rows] == [2] * 5
    row = pickle.loads(pickle.dumps(rows[3]))
    task = import_module("reasoning_gym").create_dataset(row["gym_task"]["name"], **row["gym_task"]["config"])
    assert task[3] == row["entry"] and "<answer>" in row["prompt"]


@needs_gym
def test_gym_tasks_print_nothing(capsys):
    load_rows("reasoning-gym:bf:size=2")
    assert capsys.readouterr() == ("", "")


@needs_gym
@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("chain", "no task 'chain'.*chain_sum"),
        ("chain_sum:terms=2", "settings are .*max_terms"),
        ("gcd:size=0", "size"),
    ],
)
def test_gym_rows_reject_invalid_spec(spec, message):
    with pytest.raises(InputError, match=message):
        load_rows(f"reasoning-gym:{spec}")
