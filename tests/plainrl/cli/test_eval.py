"""`plainrl eval`: the flags that it inherits, its output and its errors."""

import json
import shutil
from statistics import fmean

import pytest

import grpo
import toy
from naive import write_rows
from plainrl.analysis.flags import EvaluationFlags
from plainrl.analysis.settings import plan_evaluation
from plainrl.cli import main
from plainrl.cli.lab import LAB_DIRECTORY
from supervised import sft
from tools.pin_release import FIXTURES
from variants import multi_turn


def evaluate(model, directory, *flags):
    main(["eval", *map(str, [model, "--out", directory, *flags])])
    return json.loads((directory / "summary.json").read_text())["metrics"]


def read_last_evaluation(run_directory):
    row = toy.read_log(run_directory)[-1]
    return {name.removeprefix("eval/"): value for name, value in row.items() if name.startswith("eval/")}


@pytest.fixture(scope="module")
def run_directory(task, tmp_path_factory):
    flags = dict(prompt_template="k {prompt}", system_prompt="j", stop="l", temperature=1.5, seed=3, lora_rank=2)
    return toy.train(grpo, task, tmp_path_factory.mktemp("run"), eval_every=2, eval_samples=5, eval_top_k=9, **flags)


def test_eval_reproduces_last_evaluation_of_run(run_directory, tmp_path):
    metrics = evaluate(run_directory, tmp_path)
    assert metrics == read_last_evaluation(run_directory)
    problems = toy.read_log(tmp_path, "problems")
    assert [problem["sample_count"] for problem in problems] == [5] * 4
    assert 0 < fmean(problem["correct_count"] / 5 for problem in problems) == pytest.approx(metrics["pass@1"])
    assert fmean(problem["greedy_reward"] for problem in problems) == metrics["reward"]


def test_no_greedy_keeps_samples_and_reports_their_mean(run_directory, tmp_path):
    metrics = evaluate(run_directory / "model", tmp_path, "--no-greedy")
    assert not any(row["greedy"] for row in toy.read_log(tmp_path, "eval_samples"))
    assert metrics["reward"] == metrics["mean@5"] == read_last_evaluation(run_directory)["mean@5"]


def test_top_k_of_one_samples_greedy_completion(run_directory, tmp_path):
    evaluate(run_directory, tmp_path, "--top-k", 1, "--samples", 1, "--max-new-tokens", 2)
    completions = [row["completion_ids"] for row in toy.read_log(tmp_path, "eval_samples")]
    assert completions[:4] == completions[4:] and max(map(len, completions)) == 2


@pytest.mark.parametrize("template, expected", [("{prompt} j", "{} j"), ("", "{}")])
def test_prompt_template_keeps_held_out_problems(template, expected, run_directory, tmp_path):
    evaluate(run_directory, tmp_path, "--prompt-template", template)
    held_out = {row["prompt"].removeprefix("k ") for row in toy.read_log(run_directory, "eval_samples")}
    assert {problem["prompt"] for problem in toy.read_log(tmp_path, "problems")} == set(map(expected.format, held_out))


def test_prompt_template_reads_other_columns_of_dataset(run_directory, tmp_path):
    [dataset] = write_rows(tmp_path / "other.jsonl", [{"left": "b", "right": "c"}])
    evaluate(run_directory, tmp_path / "out", "--dataset", dataset, "--prompt-template", "{right} {left}")
    assert [problem["prompt"] for problem in toy.read_log(tmp_path / "out", "problems")] == ["c b"]


def test_eval_of_supervised_run_uses_stored_dataset(tmp_path):
    flags = dict(model=LAB_DIRECTORY / "teacher", dataset="chains-easy", eval_dataset="chains-test-easy")
    run_directory = toy.train(sft, flags, tmp_path / "run", steps=1, eval_prompts=6)
    metrics = evaluate(run_directory, tmp_path / "out")
    assert (metrics["problems"], metrics["reward"]) == (6, 1)


def test_eval_of_agent_run_uses_stored_environment(task, tmp_path):
    flags = toy.build_args(multi_turn, task) | dict(steps=1, eval_every=1, eval_samples=2, max_turns=2)
    run_directory = toy.train(multi_turn, flags, tmp_path / "run")
    assert evaluate(run_directory, tmp_path / "out") == read_last_evaluation(run_directory)
    assert len(toy.read_log(tmp_path / "out", "problems")) == 4

    shutil.move(run_directory, tmp_path / "moved")
    with pytest.raises(SystemExit, match="--environment is not inherited"):
        evaluate(tmp_path / "moved", tmp_path / "refused")
    metrics = evaluate(tmp_path / "moved", tmp_path / "trusted", "--environment", flags["environment"])
    assert metrics == read_last_evaluation(tmp_path / "moved")


@pytest.mark.parametrize(
    "flags, message",
    [
        ("--no-greedy --samples 0", "leaves nothing to evaluate"),
        ("--top-k -1", "top-k is -1"),
        ("--max-turns 3", "only to an agent"),
        ("--prompt-template {missing}", "missing"),
        ("--dataset", "at least one"),
    ],
)
def test_invalid_flag_writes_nothing(flags, message, run_directory, tmp_path):
    with pytest.raises(SystemExit, match=message):
        evaluate(run_directory, tmp_path / "out", *flags.split())
    assert not (tmp_path / "out").exists()


def test_eval_never_overwrites_output(run_directory, tmp_path):
    (tmp_path / "summary.json").write_text("mine")
    with pytest.raises(SystemExit, match="not an empty directory"):
        evaluate(run_directory, tmp_path)
    assert (tmp_path / "summary.json").read_text() == "mine"


def test_copied_run_does_not_select_reward_file(run_directory, tmp_path):
    with pytest.raises(SystemExit, match="trained with a reward file"):
        evaluate(shutil.copytree(run_directory, tmp_path / "copy"), tmp_path / "out")


@pytest.mark.parametrize("release", ["2ab2081", "a84a4cd"])
def test_eval_of_released_run_keeps_split_and_limits(release, tmp_path, monkeypatch):
    shutil.unpack_archive(FIXTURES / f"{release}.tar.xz", tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    evaluate("grpo", tmp_path / "out", "--reward", "reward.py:has_a")
    trained, evaluated = (
        {row["prompt"] for row in toy.read_log(*log)} for log in [("grpo", "samples"), ("out", "problems")]
    )
    assert len(evaluated) == 4 and not trained & evaluated and toy.read_config("out")["args"]["max_new_tokens"] == 6


@pytest.mark.slow
def test_eval_plays_agent_on_held_out_problems_of_single_turn_run(run_directory, tmp_path):
    flags = ["--agent", toy.ROOT / "tests/toy_agent.py", "--max-turns", 2, "--max-new-tokens", 4, "--samples", 2]
    metrics = evaluate(run_directory, tmp_path, *flags)
    episodes = toy.read_log(tmp_path, "eval_samples")
    assert [len(episode["turns"]) for episode in episodes] == [2] * 12 and metrics["failed"] == 0


@pytest.mark.parametrize(
    "stored, flags, script, expected",
    [
        (dict(tools=["a.py"]), {}, "variants.multi_turn", dict(tools=("a.py",), max_turns=7, dataset=("rows",))),
        (dict(tools=["a.py"]), dict(agent="b.py"), "variants.multi_turn", dict(tools=None, max_turns=7)),
        (dict(tools=["a.py"]), dict(tools=()), "grpo", dict(max_turns=None, dataset=("rows",))),
        (dict(reward=["code"]), dict(tools=("a.py",)), "variants.multi_turn", dict(reward=("code",))),
        (dict(environment="doors"), dict(environment="nim"), "variants.multi_turn", dict(max_turns=None, dataset=None)),
    ],
)
def test_agent_flags_replace_those_of_run(stored, flags, script, expected, tmp_path):
    args = dict(model="base", steps=1, save_every=0, reward=[], dataset=["rows"], max_turns=7) | stored
    config = dict(format_version=2, script="turn_ppo.py", args=args, directory=str(tmp_path.resolve()))
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "metrics.jsonl").touch()
    (tmp_path / "model").mkdir()
    evaluation = plan_evaluation(str(tmp_path), EvaluationFlags(**flags))
    assert evaluation.script == script and {name: evaluation.flags.get(name) for name in expected} == expected


def test_eval_and_analyze_read_stored_rows_of_generated_dataset(task, tmp_path):
    function = tmp_path / "rows.py"
    function.write_text("def create(): return [{'prompt': f'{x} {y}'} for x in 'abcd' for y in 'efg']")
    flags = dict(dataset=(f"{function}:create",), steps=1, eval_every=1)
    run_directory = toy.train(grpo, task, tmp_path / "original", **flags).rename(tmp_path / "moved")
    function.write_text("raise RuntimeError('the file must not be imported')")
    reward = ["--reward", *task["reward"]]
    assert evaluate(run_directory, tmp_path / "out", *reward) == read_last_evaluation(run_directory)
    function.unlink()
    flags = [*reward, "--cot-reward", *task["reward"], "--samples", "2", "--no-noise-floor", "--no-sparsity"]
    main(["analyze", task["model"], str(run_directory), *flags, "--out", str(tmp_path / "analysis")])
    assert len(toy.read_log(tmp_path / "analysis", "problems")) == 2

    shutil.rmtree(run_directory / "generated")
    with pytest.raises(SystemExit, match="0 of the 12 rows"):
        evaluate(run_directory, tmp_path / "refused", *reward)
