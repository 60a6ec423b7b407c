"""ProRL and T1, which update the reference from the policy."""

from statistics import fmean

import pytest
import torch

import dapo
import rloo
import toy
from naive import NaiveStep, compute_row_logprobs
from variants import prorl, t1


@pytest.fixture
def task(variant_task):
    return variant_task | dict(num_minibatches=1)


def load_saved_parameters(run_directory):
    """The checkpoint's parameter states for the policy, and for the reference."""
    parameters = torch.load(run_directory / "checkpoint" / "state.pt")["parameters"]
    return parameters[: len(parameters) // 2], parameters[len(parameters) // 2 :]


def test_prorl_loss_and_gradient_match_naive(task, tmp_path):
    settings = dict(steps=3, ref_every=2, kl_coef=2.0, keep_models=True, save_every=1)
    _, actual, _ = toy.record_gradients(prorl, task, tmp_path, **settings)
    step = NaiveStep(tmp_path, tmp_path / "model-1", step=2)
    kl = (
        sum(((row["new"] - compute_row_logprobs(task["model"], row)) ** 2).sum() / 2 for row in step.rows)
        / step.token_count
    )
    objective = (
        sum((row["grpo"] * (row["new"] - row["new"].detach()).exp()).sum() for row in step.rows) / step.token_count
    )
    step.assert_gradient(actual, 2 * kl - objective)
    assert toy.read_log(tmp_path)[1]["loss"] == pytest.approx((2 * kl - objective).item(), abs=1e-5) and kl > 1e-4


@pytest.mark.parametrize("lora_rank", [0, 2])
def test_prorl_reset_zeroes_kl_and_clears_optimizer_state(lora_rank, task, tmp_path):
    rows = toy.read_log(toy.train(prorl, task, tmp_path, steps=5, ref_every=2, learning_rate=0.01, lora_rank=lora_rank))
    assert [row["kl"] > 1e-8 for row in rows] == [False, True, False, True, False]
    assert {state["step"].item() for state in load_saved_parameters(tmp_path)[0]} == {1}


def test_prorl_equals_dapo_without_reference(task, tmp_path):
    task = task | dict(num_minibatches=2, update_epochs=2, clip_high=0.05, overlong_penalty=0, kl_coef=0)
    actual = toy.train(prorl, task, tmp_path / "prorl", learning_rate=0.01, ref_every=1, reset_optimizer=False)
    assert toy.read_run_results(actual) == toy.read_run_results(
        toy.train(dapo, task, tmp_path / "dapo", learning_rate=0.01)
    )


def test_t1_loss_and_gradient_match_naive(task, tmp_path):
    settings = dict(ref_decay=0.75, kl_coef=0.5, entropy_coef=0.3, keep_models=True, save_every=1)
    _, actual = toy.record_gradients(t1, task, tmp_path, **settings)
    start, updated = toy.load_model(task["model"]), toy.load_model(tmp_path / "model-1")
    start.load_state_dict(
        {name: 0.75 * w + 0.25 * updated.state_dict()[name] for name, w in start.state_dict().items()}
    )
    start.save_pretrained(tmp_path / "reference")
    step = NaiveStep(tmp_path, tmp_path / "model-1", step=2, temperature=1.2)
    assert {row["truncated"] for row in step.rows} == {True, False}
    loss = -0.3 * sum(row["entropy"].sum() for row in step.rows) / step.token_count
    for group in step.groups:
        log_ratios = [
            (row["new"] - compute_row_logprobs(tmp_path / "reference", row, 1.2)).sum().item() for row in group
        ]
        rewards = [
            (-1 if row["truncated"] else row["reward"]) - 0.5 * log_ratio for row, log_ratio in zip(group, log_ratios)
        ]
        for i, row in enumerate(group):
            loss = loss - (rewards[i] - fmean(rewards[:i] + rewards[i + 1 :])) * row["new"].sum() / 16
    step.assert_gradient(actual, loss)
    assert toy.read_log(tmp_path)[1]["loss"] == pytest.approx(loss.item(), abs=1e-4)


@pytest.mark.parametrize("lora_rank", [0, 2])
def test_t1_equals_rloo_with_frozen_reference(lora_rank, task, tmp_path):
    task = task | dict(kl_coef=0.3, temperature=1.2, entropy_coef=0, lora_rank=lora_rank)
    actual = toy.record_unsaved_gradients(t1, task, tmp_path / "t1", ref_decay=1, missing_eos_score=None)
    toy.assert_same_gradients(actual, toy.record_unsaved_gradients(rloo, task, tmp_path / "rloo"))


def test_t1_reference_has_separate_adapters_under_lora(task, tmp_path):
    policy, reference = load_saved_parameters(
        toy.train(t1, task, tmp_path / "one", steps=1, lora_rank=2, ref_decay=0.75)
    )
    start, _ = load_saved_parameters(toy.train(t1, task, tmp_path / "none", steps=1, lora_rank=2, learning_rate=0))
    assert any(not torch.equal(one["weight"], other["weight"]) for one, other in zip(policy, start))
    for policy_state, ref_state, initial_state in zip(policy, reference, start, strict=True):
        torch.testing.assert_close(ref_state["weight"], 0.75 * initial_state["weight"] + 0.25 * policy_state["weight"])
