"""Methods that choose what is sampled or kept: DARS, RuleReasoner and difficulty filtering."""

import math
from collections import Counter
from statistics import fmean

import pytest
import torch

import dapo
import grpo
import toy
from naive import NaiveStep
from plainrl import InputError
from utils.completions import Completion, Score
from variants import curriculum


@pytest.fixture
def task(variant_task):
    return variant_task | dict(num_minibatches=1)


def build_group(correct_count, size=8):
    return [Completion(None, 0, score=Score(0, float(i < correct_count), {})) for i in range(size)]


@pytest.mark.parametrize(
    "growth, expected", [("equal", [35, 19, 11, 9, 8, 8]), ("hardness", [64, 32, 16, 11, 8, 8])], ids=["ET", "HW"]
)
def test_dars_group_size_follows_pass_rate(growth, expected):
    for max_group_size in (64, 32, 8):
        args = curriculum.Args(growth=growth, max_group_size=max_group_size)
        sizes = [
            curriculum.compute_group_size(build_group(correct_count), args) for correct_count in (0, 1, 2, 3, 4, 8)
        ]
        assert sizes == [min(size, max_group_size) for size in expected]


def test_dars_gradient_matches_naive(task, tmp_path):
    settings = dict(steps=1, prompts_per_step=20, reward=(toy.get_reward_spec("few_prompts_only"),), max_group_size=12)
    [actual] = toy.record_gradients(curriculum, task, tmp_path, **settings)
    step = NaiveStep(tmp_path, task["model"])
    for group in step.groups:
        assert len({row["prompt"] for row in group}) == 1
        assert len(group) == {0: 10, 1: 6}.get(sum(row["reward"] for row in group[:4]), 4)
    active_rows = [row for group in step.groups if any(row["centred"] for row in group) for row in group]
    assert len({len(group) for group in step.groups}) > 1 and 0 < len(active_rows) < len(step.rows)
    step.assert_gradient(actual, -sum(row["centred"] * row["new"].mean() for row in active_rows) / len(active_rows))
    assert toy.read_log(tmp_path)[0]["generated_tokens"] == step.token_count


@pytest.mark.parametrize("scale", ["group", "batch", "none"])
def test_curriculum_equals_grpo_without_resampling(scale, task, tmp_path):
    task = task | dict(steps=1, num_minibatches=3, advantage_scale=scale)
    actual = toy.record_unsaved_gradients(curriculum, task, tmp_path / "ours", max_group_size=4, drop_flat_groups=False)
    toy.assert_same_gradients(actual, toy.record_unsaved_gradients(grpo, task, tmp_path / "grpo"))


def test_rule_reasoner_probabilities_are_softmax_of_failure_rates():
    assert curriculum.compute_dataset_probabilities([0.4, 0.4, 0.4], curriculum.Args()) == pytest.approx([1 / 3] * 3)
    assert curriculum.compute_dataset_probabilities([0.2, 0.8], curriculum.Args())[0] == pytest.approx(
        1 / (1 + math.exp(-2))
    )


def test_rule_reasoner_favours_low_pass_rates_with_grpo_gradient(task, tmp_path):
    script, task = toy.build_recipe("rule-reasoner", task)
    settings = dict(steps=3, prompts_per_step=60, learning_rate=0, drop_flat_groups=False, advantage_scale="group")
    *_, actual = toy.record_gradients(script, task, tmp_path, **settings)
    pass_rates = {}
    for metrics in toy.read_log(tmp_path):
        weights = {name: math.exp((1 - pass_rates.get(name, 0)) / 0.3) for name in ("prompts", "easy")}
        assert metrics["share/prompts"] == pytest.approx(weights["prompts"] / sum(weights.values()), abs=0.15)
        for name in weights:
            pass_rates[name] = fmean([pass_rates.get(name, metrics[f"dataset/{name}"]), metrics[f"dataset/{name}"]])
    assert torch.load(tmp_path / "checkpoint" / "state.pt")["pass_rates"] == pytest.approx(pass_rates)
    prompt_counts = Counter(
        row["prompt"] for row in toy.read_log(tmp_path, "samples")[::4] if row["source"] == "prompts"
    )
    assert len(prompt_counts) == 20 and max(prompt_counts.values()) - min(prompt_counts.values()) <= 1
    step = NaiveStep(tmp_path, task["model"], step=3)
    step.assert_gradient(actual, -sum(row["grpo"] * row["new"].mean() for row in step.rows) / 240)


def test_difficulty_filter_keeps_pass_rates_in_range(task, tmp_path):
    settings = dict(steps=1, group_size=8, min_pass_rate=0.25, max_pass_rate=0.5, max_sampling_rounds=9)
    [actual] = toy.record_gradients(dapo, task, tmp_path, overlong_penalty=0, **settings)
    step = NaiveStep(tmp_path, task["model"])
    assert {sum(row["reward"] for row in group) for group in step.groups} == {3}
    step.assert_gradient(actual, -sum(row["grpo"] * row["new"].sum() for row in step.rows) / step.token_count)
    assert toy.read_log(tmp_path)[0]["generated_tokens"] > 2 * step.token_count


def test_difficulty_filter_equals_dynamic_sampling_with_full_range(task, tmp_path):
    task = task | dict(reward=(toy.get_reward_spec("few_prompts_only"),))
    filtered = toy.train(dapo, task, tmp_path / "band", dynamic_sampling=False, min_pass_rate=0, max_pass_rate=1)
    assert toy.read_run_results(filtered) == toy.read_run_results(toy.train(dapo, task, tmp_path / "dapo"))


@pytest.mark.parametrize(
    "script, flags, message",
    [
        (curriculum, dict(reweight_datasets=True), "two or more datasets"),
        (curriculum, dict(max_group_size=4), "less than --group-size"),
        (dapo, dict(min_pass_rate=0.3, max_pass_rate=0.35), "Widen the range"),
    ],
)
def test_args_reject_invalid_flags(script, flags, message):
    with pytest.raises(InputError, match=message):
        script.Args(**flags)
