"""Kimi k1.5, TBA, A*-PO and PACS against their formulas, and the special cases in which they reduce to RLOO."""

import math
from statistics import fmean
from unittest.mock import patch

import pytest
import torch

import rloo
import toy
from naive import NaiveStep, compute_row_logprobs
from plainrl import InputError
from utils.completions import create_demonstration
from variants import regression

BETA = 0.3


@pytest.fixture
def task(variant_task):
    return variant_task | dict(num_minibatches=1, beta=BETA)


def compute_length_reward(row, group):
    lengths = [len(other["completion_ids"]) for other in group]
    if max(lengths) == min(lengths):
        return 0
    length_score = 0.5 - (len(row["completion_ids"]) - min(lengths)) / (max(lengths) - min(lengths))
    return length_score if row["reward"] else min(0, length_score)


def compute_group_loss(method, group, d, value):
    rewards = [row["reward"] for row in group]
    if method == "pacs":
        pass_rate = fmean(rewards)
        total = 0
        for i, is_correct in enumerate(rewards):
            p = torch.sigmoid(BETA * (d[i] - (sum(d) - d[i]) / (len(d) - 1)))
            weight = 1 if pass_rate in (0, 1) else 1 / (2 * (pass_rate if is_correct else 1 - pass_rate))
            total = total - weight * (p if is_correct else 1 - p).log()
        return total
    if method == "kimi":
        rewards = [row["reward"] + 0.1 * compute_length_reward(row, group) for row in group]
    fitted = fmean(r - BETA * x.item() for r, x in zip(rewards, d))
    baseline = {"kimi": fmean(rewards), "tba": fitted, "apo": value}[method]
    return sum((BETA * x + baseline - r) ** 2 for r, x in zip(rewards, d)) / (2 * BETA)


@pytest.mark.parametrize("method", ["kimi", "tba", "apo", "pacs"])
def test_loss_and_gradient_match_naive_at_second_update(method, task, tmp_path):
    """At the second update, the policy differs from its anchor."""
    [_] = toy.record_gradients(regression, task, tmp_path / "first", method=method, steps=1)
    _, actual = toy.record_gradients(regression, task, tmp_path / "both", method=method, steps=1, update_epochs=2)
    step = NaiveStep(tmp_path / "both", tmp_path / "first" / "model")
    values = list(torch.load(tmp_path / "both" / "checkpoint" / "state.pt")["start_values"].values()) or [0] * 4
    loss = 0
    for group, value in zip(step.groups, values, strict=True):
        d = [(row["new"] - compute_row_logprobs(task["model"], row)).sum() for row in group]
        assert max(abs(x.item()) for x in d) > 0.01
        loss = loss + compute_group_loss(method, group, d, value) / 16
    step.assert_gradient(actual, loss)
    [first], [both] = (toy.read_log(tmp_path / name) for name in ("first", "both"))
    assert 2 * both["regression_loss"] - first["regression_loss"] == pytest.approx(loss.item(), abs=1e-5)


def record_rloo_gradients(task, run_directory, **changes):
    return toy.record_unsaved_gradients(
        rloo, {name: value for name, value in task.items() if name != "beta"}, run_directory, **changes
    )


def test_kimi_equals_reinforce_with_mean_baseline_at_first_update(task, tmp_path):
    [expected] = record_rloo_gradients(task, tmp_path / "rloo", steps=1, kl_coef=0)
    toy.assert_same_gradients(
        toy.record_gradients(regression, task, tmp_path / "a", steps=1, length_weight=0), [expected * 0.75]
    )


def test_tba_equals_rloo_with_beta_as_kl_coef_without_replay(task, tmp_path):
    actual = toy.record_unsaved_gradients(regression, task, tmp_path / "tba", method="tba", beta_decay_steps=10**9)
    expected = record_rloo_gradients(task, tmp_path / "rloo", kl_coef=BETA, learning_rate=0.1 * 0.75)
    toy.assert_same_gradients(actual, [gradient * 0.75 for gradient in expected])


def test_pacs_equals_scaled_rloo_at_first_update(task, tmp_path):
    settings = dict(method="pacs", steps=1, prompts_per_step=12)
    [actual] = toy.record_gradients(regression, task, tmp_path, **settings)
    step, loss = NaiveStep(tmp_path, task["model"]), 0
    pass_rates = [fmean(row["reward"] for row in group) for group in step.groups]
    assert 0 in pass_rates
    for group, a in zip(step.groups, pass_rates):
        scale = BETA / (4 * a * (1 - a)) if 0 < a < 1 else 0
        loss = loss - sum(scale * row["centred"] * 4 / 3 * row["new"].sum() for row in group) / 48
    step.assert_gradient(actual, loss)


def test_apo_value_lies_between_mean_and_maximum():
    values = [
        regression.compute_soft_value([1, 0, 0, 0], regression.Args(value_temperature=t)) for t in (1e4, 0.5, 1e-3)
    ]
    assert values == pytest.approx([0.25, 0.5 * math.log((math.e**2 + 3) / 4), 1], abs=2e-3)


@pytest.mark.parametrize("lora_rank", [0, 2])
def test_apo_values_come_from_starting_model_and_are_cached(lora_rank, task, tmp_path):
    settings = dict(method="apo", group_size=1, prompts_per_step=10, steps=3, lora_rank=lora_rank)
    states = []
    for learning_rate in (0, 0.05):
        run_directory = toy.train(
            regression, task, tmp_path / str(learning_rate), learning_rate=learning_rate, **settings
        )
        states.append(torch.load(run_directory / "checkpoint" / "state.pt")["start_values"])
    assert states[0] == states[1] and len(states[0]) == 20 and len(set(states[0].values())) > 2
    extra = [row["generated_tokens"] - 10 * row["completion_length"] for row in toy.read_log(run_directory)]
    assert min(extra[:2]) >= 80 and extra[2] == pytest.approx(0)


def test_tba_beta_decays_to_one_third():
    betas = [regression.compute_beta(step, regression.Args(method="tba")) for step in (1, 251, 501, 9999)]
    assert betas == pytest.approx([0.012, 0.008, 0.004, 0.004])


def test_replay_reuses_earlier_samples_without_generation(task, tmp_path):
    run_directory = toy.train(regression, task, tmp_path, method="tba", replay_share=1, steps=4, learning_rate=0.01)
    seen = set()
    for metrics in toy.read_log(run_directory):
        rows = [row for row in toy.read_log(run_directory, "samples") if row["step"] == metrics["step"]]
        keys = [(row["prompt"], tuple(row["completion_ids"]), row["reward"], row["completion"]) for row in rows]
        generated_count = 4 if seen else 16
        assert len(keys) == 16 and set(keys[generated_count:]) <= seen
        assert metrics["generated_tokens"] == sum(len(ids) for _, ids, *_ in keys[:generated_count])
        seen |= set(keys)
        assert metrics["sampler_logprob_gap"] < 1e-5


def test_replay_buffer_keeps_newest_100_completions():
    replay_buffer, prompt = {}, regression.Prompt([1], {"prompt": "a"}, "")
    for token in [*range(100), 0, 100]:
        regression.add_to_replay_buffer(replay_buffer, 7, [create_demonstration(prompt, [token])])
    [(position, entries)] = replay_buffer.values()
    assert position == 7 and list(entries) == [(token,) for token in [*range(2, 100), 0, 100]]


@pytest.mark.parametrize("change", [dict(group_size=1), dict(num_minibatches=5), dict(replay_share=2)], ids=str)
def test_train_rejects_invalid_flags_before_loading_model(change, task, tmp_path):
    with patch.object(regression, "load_model", side_effect=AssertionError), pytest.raises(InputError, match="make it"):
        toy.train(regression, task, tmp_path, **change)
