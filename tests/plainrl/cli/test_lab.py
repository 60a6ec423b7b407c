"""The lab: its task, its models and its command, and that scripts learn in it."""

import itertools
import json
import random
import shutil
import sys

import pytest
import transformers

import plainrl.cli
import toy
from examples.lab import make_models, make_second_model, working_rewards
from plainrl.cli.lab import FLAGS, LAB_DIRECTORY, get_lab_flags
from plainrl.data.tasks import chains, get_task


def get_prompts(task):
    return {row["prompt"] for row in get_task(task).load_rows()}


@pytest.mark.parametrize("split, size", [("chains", 4000), ("chains-test", 500)])
def test_chains_levels_partition_split_with_correct_answers(split, size):
    levels = [get_prompts(f"{split}-{level}") for level in ("easy", "medium", "hard")]
    assert set().union(*levels) == get_prompts(split) and sum(map(len, levels)) == size
    assert len(levels[0]) > len(levels[1]) > len(levels[2]) > 50
    rows, verify = get_task(split).load_rows(), get_task(split).verify
    for row in rows:
        first, *operations = row["prompt"].split()
        assert eval("(" * len(operations) + first + ")".join(operations) + ") % 23") == int(row["answer"])
        assert verify(row["demonstration"], row) == 1
        assert len(row["demonstration"].split()) < int(FLAGS["max-new-tokens"][0])


@pytest.mark.parametrize("completion, score", [("2 *6 = 12\n", 1), ("12 *1 = 2", 0), ("= 112", 0), ("+12", 0), ("", 0)])
def test_chains_verifier_reads_only_last_number(completion, score):
    assert get_task("chains").verify(completion, {"answer": "12"}) == score


@pytest.mark.parametrize(
    "completion, right, brief, steps",
    [
        ("7 *2 = 14 +1 = 15", 1, 0.1, 1),
        ("7 *2 = 14 = 14 +1 = 15 = 15 = 15", 1, 0, 1),
        ("7 *2 = 14 +1 = 16", 0, 0.1, 0.5),
        ("7 *2 = 1 = 14 +1 = 15", 0, 0.1, 0),
        ("7 *2 +1 = 15", 0, 0.1, 0),
        ("", 0, 0.1, 0),
    ],
)
def test_lab_rewards_accept_any_valid_derivation_and_reject_guesses(completion, right, brief, steps):
    row = {"completions": [completion], "demonstration": ["7 *2 = 14 +1 = 15"]}
    rewards = (working_rewards.right, working_rewards.brief, working_rewards.right_steps)
    assert [reward(**row) for reward in rewards] == [[right], [brief], [steps]]


def test_noisy_verifier_has_assumed_error_rates():
    random.seed(0)
    for completion, pass_rate in [("1 +1 = 2", 0.7), ("1 +1 = 3", 0.1)]:
        scores = working_rewards.noisy([completion] * 2000, ["1 +1 = 2"] * 2000)
        assert sum(scores) / 2000 == pytest.approx(pass_rate, abs=0.03)


def test_second_model_examples_match_their_hints():
    lessons = list(itertools.chain(*itertools.islice(make_second_model.iterate_example_batches(random.Random(0)), 10)))
    hints = 0
    for question, answer in lessons:
        shortest_solution = working_rewards.remove_repeated_results(" ".join(answer))
        hint = question[1 + shortest_solution.count("=") :]
        assert shortest_solution[: len(hint)] == hint
        hints += "=" in hint
    assert 0 < hints < len(lessons) / 2


def test_training_data_excludes_held_out_problems():
    assert not get_prompts("chains") & get_prompts("chains-test")
    lessons = set(itertools.chain(*itertools.islice(make_models.iterate_problem_batches(random.Random(0)), 200)))
    assert lessons & chains.generate_problems("chains") and not lessons & chains.generate_problems("chains-test")


def test_shipped_models_are_small_and_match_architecture():
    for directory in (LAB_DIRECTORY / "model", LAB_DIRECTORY / "second", LAB_DIRECTORY / "teacher"):
        assert sum(file.stat().st_size for file in directory.iterdir()) < 2**20
        assert transformers.AutoTokenizer.from_pretrained(directory).get_vocab() == make_models.IDS
        shipped = transformers.AutoModelForCausalLM.from_pretrained(directory)
        make_models.make_model().load_state_dict(shipped.state_dict())


@pytest.fixture
def lab(tmp_path, monkeypatch):
    """A function that runs `plainrl lab` in this process and returns the run's metrics."""
    monkeypatch.setattr(sys, "path", list(sys.path))

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["plainrl", "lab", *map(str, arguments), "--run-dir", str(tmp_path / "run")])
        plainrl.cli.main()
        return toy.read_log(tmp_path / "run")

    return run


@pytest.mark.parametrize("name", ["grpo", "ppo"])
def test_script_learns_in_lab(name, lab):
    first, *_, last = lab(name, "--steps", 5, "--eval-prompts", 120, "--seed", 1)
    assert last["step"] == 5 and first["eval/reward"] < 0.1 and last["eval/reward"] > first["eval/reward"] + 0.1


def test_user_flags_override_lab_flags_and_teacher_is_accurate(lab, capsys):
    [row] = lab("distill", "--model", LAB_DIRECTORY / "teacher", "--steps", 0, "--eval-prompts", 60)
    assert row["eval/reward"] > 0.98
    assert f"--teacher {LAB_DIRECTORY / 'teacher'}" in capsys.readouterr().err


@pytest.mark.parametrize("hinted, minimum, maximum", [(False, 0.45, 0.65), (True, 0.9, 1)])
def test_second_model_accuracy_improves_with_hint(hinted, minimum, maximum, lab, tmp_path):
    rows = get_task("chains-test-easy").load_rows()
    rows = [row | {"prompt": f"{row['prompt']} {row['demonstration']}"} for row in rows] if hinted else rows
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    data = ["--dataset", LAB_DIRECTORY / "few_problems.jsonl", "--eval-dataset", tmp_path / "rows.jsonl"]
    [row] = lab(
        "grpo",
        "--model",
        LAB_DIRECTORY / "second",
        "--steps",
        0,
        *data,
        "--reward",
        f"{working_rewards.__file__}:right",
    )
    assert minimum <= row["eval/reward"] <= maximum


def test_lab_flags_ignore_variable_outside_args():
    script = plainrl.paths.find_script("sdpo")
    assert "    teacher: " in script.read_text() and "--teacher" not in get_lab_flags(script)


def test_lab_flags_include_only_declared_flags(tmp_path):
    extras = {
        name: {"--teacher", "--critic-learning-rate"} & set(get_lab_flags(shutil.copy(path, tmp_path / "renamed.py")))
        for name, path in plainrl.paths.ALGORITHMS.items()
        if name in ("grpo", "ppo", "distill")
    }
    assert extras == {"grpo": set(), "ppo": {"--critic-learning-rate"}, "distill": {"--teacher"}}


@pytest.mark.parametrize(
    "arguments, message",
    [(["grop"], "Did you mean grpo"), ([], "plainrl lab NAME")],
)
def test_lab_rejects_missing_or_unknown_script(arguments, message, lab):
    with pytest.raises(SystemExit, match=message):
        lab(*arguments)
