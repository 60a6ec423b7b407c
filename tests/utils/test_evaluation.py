"""Evaluation: the selection of problems, the reported metrics, and the checks for overlap with the training data."""

import json
import math
import random
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from scipy import stats

import grpo
import ppo
import toy
from naive import write_rows
from plainrl import InputError
from plainrl.cli.lab import LAB_DIRECTORY
from plainrl.data import Prompt
from utils.completions import Completion, Score, Turn
from utils.evaluation import compute_confidence_interval, report_evaluation
from utils.metrics import rollout_metrics
from variants import chord, multi_turn, ttrl

TURN = Turn("Guess.", "7", (0, 2))


def create_completion(question, reward, source="dataset", extras=None, is_verdict=True, **fields):
    prompt = Prompt([], {"prompt": question, "answer": "7"}, source)
    score = Score(reward, reward, {} if math.isnan(reward) else {"math": reward}, extras or {}, is_verdict)
    defaults = dict(group=0, text="7", ids=[4, 2], logprobs=[-1.0, -2.0], finish_reason="token")
    return Completion(prompt, score=score, **defaults | fields)


def get_estimate(metrics, name):
    return [round(metrics[f"eval/{bound}{name}"], 2) for bound in ("", "low/", "high/")]


def test_report_evaluation_counts_duplicates_as_one_problem():
    greedy = [create_completion(f"q {i}", float(i < 15)) for i in range(30) for _ in range(32 if i % 2 else 1)]
    metrics = report_evaluation(0, greedy, [])
    assert get_estimate(metrics, "reward") == [0.5, 0.33, 0.67] and metrics["eval/problems"] == 30


@pytest.mark.parametrize("sample_count", [16, 256])
def test_interval_narrows_with_more_samples(sample_count):
    rewards = np.random.default_rng(0).binomial(1, 0.2, (24, sample_count))
    greedy = [create_completion(f"q {i}", 0.0) for i in range(24)]
    metrics = report_evaluation(0, greedy, [create_completion("", float(reward), text="") for reward in rewards.flat])
    low, high = stats.ttest_1samp(rewards.mean(1), 0).confidence_interval()
    width = metrics[f"eval/high/mean@{sample_count}"] - metrics[f"eval/low/mean@{sample_count}"]
    assert width == pytest.approx(high - low, rel=0.03) and width < 0.5 / math.sqrt(sample_count)


@pytest.mark.parametrize("problem_count, alpha, beta", [(5, 2, 2), (24, 5, 95), (24, 0.3, 0.7)])
def test_interval_covers_the_population_mean(problem_count, alpha, beta):
    rng = random.Random(0)
    samples = [[rng.betavariate(alpha, beta) for _ in range(problem_count)] for _ in range(1000)]
    intervals = map(compute_confidence_interval, samples)
    assert 920 <= sum(low <= alpha / (alpha + beta) <= high for _, low, high in intervals) <= 990


def test_report_evaluation_reports_each_dataset(capsys):
    greedy = [
        create_completion("a", 1.0, "easy"),
        create_completion("b", 0.0, "hard"),
        create_completion("c", 1.0, "easy"),
    ]
    rewards = [[1, 1, 1, 1], [0, 0, 0, 1], [0, 1, 0, 1]]
    sampled = [create_completion("", float(reward)) for group_rewards in rewards for reward in group_rewards]
    metrics = report_evaluation(3, greedy, sampled)
    names = ["", "/problems", "/mean@4", "/pass@1", "/pass@2", "/pass@4"]
    assert [metrics[f"eval/dataset/easy{name}"] for name in names] == pytest.approx([1, 2, 0.75, 0.75, 11 / 12, 1])
    assert [metrics[f"eval/dataset/hard{name}"] for name in names] == pytest.approx([0, 1, 0.25, 0.25, 0.5, 1])
    assert get_estimate(metrics, "dataset/easy") == [1, 0.34, 1]
    assert metrics["eval/mean@4"] == pytest.approx(7 / 12)
    overall, easy, hard, _ = capsys.readouterr().err.splitlines()
    assert overall.startswith("Step 3: held-out reward 0.667 (95% interval 0.208 to 0.939) on 3 problems")
    assert easy.startswith("  easy: reward 1.000") and "on 2 problems, mean@4 0.750" in easy
    assert hard.startswith("  hard: reward 0.000") and "pass@2 0.500" in hard


def test_report_evaluation_reports_truncated_fraction_per_dataset(capsys):
    greedy = [create_completion("a", 1.0, "easy"), create_completion("b", 0.0, "hard", finish_reason=None)]
    sampled = [create_completion("", 0.0, finish_reason=reason) for reason in ("token", "string", None, "token")]
    metrics = report_evaluation(0, greedy, sampled)
    rows = ["eval/", "eval/dataset/easy/", "eval/dataset/hard/"]
    assert [metrics[f"{row}truncated_fraction"] for row in rows] == [0.5, 0, 1]
    assert [metrics[f"{row}truncated_fraction_samples"] for row in rows] == [0.25, 0, 0.5]
    report_evaluation(0, greedy, [])
    lines = [line for line in capsys.readouterr().err.splitlines() if "reward" in line]
    assert lines[2].endswith("100% of greedy truncated, 50% of sampled truncated")
    assert [line.rpartition(", ")[2] for line in lines[3:]] == ["50% truncated", "0% truncated", "100% truncated"]


@pytest.mark.parametrize(("label", "fields"), [("unscored", {}), ("failed", {"turns": [TURN] * 2})])
def test_report_evaluation_counts_unscored_as_incorrect(capsys, label, fields):
    greedy = [create_completion(f"q {i}", 1.0 if i < 10 else math.nan, **fields) for i in range(100)]
    metrics = report_evaluation(0, greedy, [c for c in greedy for _ in range(2)])
    for name in ("reward", "reward/math", "mean@2", "pass@2", "maj@2"):
        assert metrics[f"eval/{name}"] == pytest.approx(0.1), name
    assert (metrics[f"eval/{label}"], metrics[f"eval/{label}_samples"]) == (90, 180)
    assert f"90 of 100 greedy {label} and counted wrong" in capsys.readouterr().err.splitlines()[0]
    assert rollout_metrics(greedy)[f"{label}_fraction"] == 0.9


def create_failed_completion(question, source="dataset"):
    completion = create_completion(question, math.nan, source)
    completion.score.parts["math"] = math.nan
    return completion


def test_report_evaluation_excludes_completions_whose_reward_failed(capsys):
    greedy = [create_completion(f"q {i}", 1.0) for i in range(19)] + [create_failed_completion("q", "other")]
    sampled = [create_failed_completion("") if i in (0, 38, 39) else create_completion("", 1.0) for i in range(40)]
    metrics = report_evaluation(0, greedy, sampled)
    for name in ("reward", "reward/math", "mean@2", "pass@1", "pass@2", "maj@2"):
        assert metrics[f"eval/{name}"] == 1, name
    assert (metrics["eval/problems"], metrics["eval/reward_failures"]) == (19, 4)
    assert "eval/dataset/other" not in metrics and "4 of 60 completions" in capsys.readouterr().err


@pytest.mark.parametrize("failure_count, problem_count", [(1, 1), (2, 10), (11, 100)])
def test_report_evaluation_rejects_frequent_reward_failures(failure_count, problem_count):
    greedy = [create_failed_completion(f"q {i}") for i in range(failure_count)]
    greedy += [create_completion(f"q {i}", 1.0) for i in range(failure_count, problem_count)]
    with pytest.raises(InputError, match=f"failed on {failure_count} of {problem_count} "):
        report_evaluation(0, greedy, [])


def test_report_evaluation_without_greedy_uses_samples():
    rewards = {"a": [1.0, 0.0], "b": [0.0, 0.0], "c": [1.0, 1.0]}
    sampled = [create_completion(q, reward, q, group=ord(q)) for q, values in rewards.items() for reward in values]
    sampled[4] = replace(create_failed_completion("c", "c"), group=ord("c"))
    metrics = report_evaluation(0, [], sampled)
    assert [metrics[f"eval/{name}"] for name in ("problems", "reward", "dataset/a", "dataset/c")] == [3, 0.5, 0.5, 1]


def test_report_evaluation_gives_unscored_the_lowest_negative_score():
    greedy = [create_completion(f"q {i}", reward) for i, reward in enumerate([1.0, -1.0, math.nan, math.nan])]
    assert report_evaluation(0, greedy, [])["eval/reward"] == -0.5


@pytest.mark.parametrize(
    "texts, is_correct",
    [
        (["It is 7.", "\\boxed{7.0}", "5", "6"], True),
        (["7", "5", "so 5", "6"], False),
        (["", "", "", "7"], True),  # a completion without an answer does not vote
        (["", "", "", ""], False),
        (["<think>5</think>7", "<think>5</think>7", "<think>so 5", "5"], True),
    ],
)
def test_majority_vote_scores_most_common_answer(texts, is_correct):
    sampled = [create_completion("q", float("7" in text), text=text) for text in texts]
    assert report_evaluation(0, [create_completion("q", 0.0)], sampled)["eval/maj@4"] == is_correct


def test_report_evaluation_omits_pass_at_k_for_non_binary_dataset():
    greedy = [create_completion("a", 1.0, "sums"), create_completion("b", 3.0, "poems", is_verdict=False)]
    metrics = report_evaluation(0, greedy, greedy)
    names = {name for name in metrics if "@" in name and "low/" not in name and "high/" not in name}
    sums = {f"eval/dataset/sums/{name}@1" for name in ("mean", "pass", "maj")}
    assert names == sums | {"eval/mean@1", "eval/dataset/poems/mean@1"}


def test_report_evaluation_keeps_episodes_with_equal_prompts_separate():
    assert report_evaluation(0, [create_completion("Guess.", 1.0, turns=[TURN])] * 5, [])["eval/problems"] == 5


def test_rollout_metrics_accepts_extra_keys_and_ragged_groups():
    completions = [create_completion("a", reward, extras={"acc": reward / 2, "math": 9}) for reward in (0.0, 1.0, 1.0)]
    completions[2].group = 1
    metrics = rollout_metrics(completions)
    assert [metrics[name] for name in ("reward/acc", "reward/math")] == pytest.approx([1 / 3, 2 / 3])
    assert [metrics[name] for name in ("reward_spread", "entropy", "generated_tokens")] == [0.5, 1.5, 6]


# End-to-end runs ==================================================================================


@pytest.fixture
def evaluate(task, tmp_path_factory):
    """A function that evaluates without training, and returns the metrics and the completions."""

    def run_evaluation(script=grpo, base=task, **flags):
        run_directory = toy.train(script, base, tmp_path_factory.mktemp("evaluation"), steps=0, eval_every=1, **flags)
        [row] = toy.read_log(run_directory)
        assert not (run_directory / "model").exists() and not (run_directory / "best").exists()
        return {name.removeprefix("eval/"): value for name, value in row.items()}, toy.read_log(
            run_directory, "eval_samples"
        )

    return run_evaluation


def score_two_of_eight(completions, **_):
    """The four greedy completions come first."""
    return [0.0] * 4 + ([1.0] * 2 + [0.0] * 6) * 4


def test_pass_at_k_is_unbiased(evaluate):
    row, _ = evaluate(reward=score_two_of_eight, eval_samples=8)
    assert [row[f"pass@{k}"] for k in (1, 4, 8)] == pytest.approx([0.25, 0.785714286, 1])
    assert row["low/reward"] == pytest.approx(0) and row["high/reward"] == pytest.approx(0.48989, abs=1e-4)
    assert row["low/pass@1"] < 0.25 < row["high/pass@1"]


def test_pass_at_k_ignores_other_rewards_when_first_is_none(evaluate):
    def score_correct_or_none(completions, **_):
        return [score or None for score in score_two_of_eight(completions)]

    def score_all_one(completions, **_):
        return [1.0] * len(completions)

    row, _ = evaluate(reward=(score_correct_or_none, score_all_one), eval_samples=8)
    assert row["pass@1"] == 0.25


def test_evaluation_omits_pass_at_k_for_non_binary_scores(evaluate):
    row, _ = evaluate(reward=toy.get_reward_spec("noisy"), eval_samples=2)
    assert "mean@2" in row and not [name for name in row if "pass@" in name or "maj@" in name]


def test_evaluation_counts_failed_episode_as_incorrect(evaluate, task):
    agent_task = toy.build_args(multi_turn, task) | dict(
        environment=toy.get_environment_spec("OddSeedsFail"), eval_prompts=10
    )
    row, episodes = evaluate(multi_turn, agent_task | dict(max_prompt_tokens=512))
    scores = [episode["reward"] for episode in episodes if episode["reward"] is not None]
    assert row["failed"] == 10 - len(scores) == 5 and "truncated_fraction" in row
    assert row["reward"] == pytest.approx(sum(scores) / 10)


def get_completion_ids(samples, greedy):
    return [row["completion_ids"] for row in samples if row["greedy"] == greedy]


@pytest.mark.parametrize("flag", [dict(eval_temperature=1e-3), dict(eval_top_p=1e-3)], ids=str)
def test_evaluation_samples_equal_greedy_at_minimum_temperature_or_top_p(flag, evaluate):
    _, samples = evaluate(eval_samples=1, **flag)
    assert get_completion_ids(samples, greedy=False) == get_completion_ids(samples, greedy=True)


def test_eval_flags_affect_evaluation_only(task, tmp_path):
    task = task | dict(steps=1, eval_every=1, eval_samples=8)
    default_run = toy.train(grpo, task, tmp_path / "default")
    custom_run = toy.train(grpo, task, tmp_path / "custom", eval_temperature=3, eval_top_p=0.9, eval_max_new_tokens=11)
    assert toy.read_run_results(custom_run)[1:] == toy.read_run_results(default_run)[1:]
    for run_directory, max_tokens in [(default_run, 6), (custom_run, 11)]:
        samples = toy.read_log(run_directory, "eval_samples")
        assert {len(row["completion_ids"]) for row in samples if row["truncated"]} == {max_tokens}
        assert len(set(map(tuple, get_completion_ids(samples, greedy=False)))) > 8


def test_best_model_follows_best_metric(task, tmp_path):
    def score_by_step(completions, trainer_state, **_):
        """Greedy completions are correct only at step 1, and samples only at step 2."""
        return [float(trainer_state.global_step == (1 if i < 4 else 2)) for i in range(len(completions))]

    flags = dict(reward=score_by_step, eval_every=1, eval_samples=2, resume=True)
    for name, metric, step in [("greedy", None, 1), ("sampled", "pass@2", 2)]:
        run_directory = toy.train(grpo, task, tmp_path / name, best_metric=metric, **flags)
        assert json.loads((run_directory / "best" / "step.json").read_text())["step"] == step
    with pytest.raises(InputError, match="--eval-samples was 2"):
        toy.train(grpo, task, run_directory, **flags | dict(best_metric="pass@2", eval_samples=4, steps=3))


@pytest.mark.parametrize("metric", ["pass@3", "maj@2", "accuracy", "eval/pass@8"])
def test_best_metric_must_be_computed(metric):
    with pytest.raises(InputError, match="--best-metric"):
        grpo.Args(best_metric=metric, eval_samples=4)


def test_zero_step_run_reproduces_evaluation_of_saved_model(evaluate, task, tmp_path):
    last = toy.read_log(toy.train(grpo, task, tmp_path, eval_every=2, eval_samples=3))[-1]
    row, _ = evaluate(ppo, model=tmp_path / "model", eval_samples=3)
    expected = {name.removeprefix("eval/"): value for name, value in last.items() if "eval/" in name}
    assert row == expected | {"step": 0} and "pass@3" in row


def test_eval_dataset_uses_all_rows_and_task_token_limit(evaluate):
    flags = dict(model=LAB_DIRECTORY / "teacher", dataset="chains", eval_dataset="chains-test")
    row, _ = evaluate(base=flags)
    assert (row["problems"], row["truncated_fraction"]) == (500, 0) and row["reward"] > 0.98
    row, _ = evaluate(base=flags, eval_dataset="chains-test-hard", eval_prompts=30, max_new_tokens=20)
    assert (row["problems"], row["truncated_fraction"], row["reward"]) == (30, 1, 0)


def test_user_dataset_gets_default_token_limit_and_keeps_long_eval_prompts(evaluate, task, tmp_path):
    eval_dataset = write_rows(tmp_path / "eval.jsonl", [{"prompt": "a " * 700}, {"prompt": "b"}])
    assert grpo.Args(dataset=task["dataset"]).max_new_tokens == 512
    assert grpo.Args(dataset="arithmetic", eval_dataset=eval_dataset).max_new_tokens == 512
    assert evaluate(eval_dataset=eval_dataset)[0]["problems"] == 2
    with pytest.raises(InputError, match="1 of 2 prompts are longer than --max-prompt-tokens 100"):
        evaluate(eval_dataset=eval_dataset, max_prompt_tokens=100)


def read_prompts(run_directory, log):
    return {row["prompt"] for row in toy.read_log(run_directory, log)}


@pytest.mark.parametrize("script, overlap_count", [(grpo, 0), (ttrl, 5)], ids=["grpo", "ttrl"])
def test_eval_prompts_are_excluded_from_training_except_in_ttrl(script, overlap_count, variant_task, tmp_path):
    easy = Path(variant_task["model"]).with_name("easy.jsonl")
    toy.train(script, variant_task, tmp_path, eval_dataset=easy, eval_every=1, steps=1, prompts_per_step=20)
    assert len(read_prompts(tmp_path, "eval_samples")) == 5
    assert len(read_prompts(tmp_path, "eval_samples") & read_prompts(tmp_path, "samples")) == overlap_count


def test_overlap_check_includes_demonstrations_and_rows_removed_before_resume(variant_task, tmp_path):
    def write_dataset(name, letter):
        return write_rows(tmp_path / name, [{"prompt": f"{letter} {x}", "solution": "a b"} for x in "abc"])

    flags = dict(expert_dataset=write_dataset("experts.jsonl", "e"), resume=True)
    for steps, letter in [(1, "f"), (2, "g")]:
        toy.train(
            chord, variant_task, tmp_path / "run", steps=steps, dataset=write_dataset("data.jsonl", letter), **flags
        )
    eval_dataset = tuple(write_dataset(f"{letter}.jsonl", letter)[0] for letter in "efgh")
    with pytest.raises(InputError, match="trained on data with 9 of the 12 prompts"):
        toy.train(
            grpo, variant_task, tmp_path / "next", model=tmp_path / "run/model", eval_dataset=eval_dataset, eval_every=1
        )


def test_held_out_prompts_are_stable_when_dataset_changes_before_resume(task, tmp_path):
    data = Path(shutil.copy(task["dataset"][0], tmp_path))
    rows = toy.read_log(tmp_path, "prompts")
    task = task | dict(dataset=data, eval_every=1, prompts_per_step=30, group_size=2, resume=True)
    run_directory = toy.train(grpo, task, tmp_path / "run", steps=1)
    held_out = read_prompts(run_directory, "eval_samples")

    write_rows(data, [{"prompt": row["prompt"] + " k"} for row in rows])
    with pytest.raises(InputError, match="holds out have changed"):
        toy.train(grpo, task, run_directory, steps=2)

    added = [{"prompt": f"k {x} {y}"} for x in "abc" for y in "abcd"]
    write_rows(data, [*added, *reversed(rows), *({"prompt": prompt.upper()} for prompt in held_out)])
    toy.train(grpo, task, run_directory, steps=3)
    assert {prompt.lower() for prompt in read_prompts(run_directory, "eval_samples")} == held_out and len(held_out) == 4
    assert read_prompts(run_directory, "samples") == {row["prompt"] for row in rows + added} - held_out
