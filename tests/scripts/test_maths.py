"""Advantages, losses and gradients against independently computed values, in float64, for one fixed batch."""

import itertools
import json
import math
from unittest.mock import patch

import pytest
import torch
from torch.testing import assert_close

import dapo
import grpo
import ppo
import reinforce_pp
import rloo
import toy
from plainrl import InputError
from utils.completions import Completion, Score
from variants import cispo, gspo

WORKED = json.loads((toy.ROOT / "tests" / "worked_batch.json").read_text())
INPUTS = WORKED["inputs"]
DAPO = dict(overlong_fraction=0.4)  # the last 2 of 5 tokens; its rewards of +-1 are ours, doubled and shifted
CASES = {
    "grpo": (grpo, dict(kl_coef=0.04)),
    "dr_grpo": (grpo, dict(advantage_scale="none", loss_aggregation="constant")),
    "lite_ppo": (grpo, dict(advantage_scale="batch", loss_aggregation="token")),
    "ppo": (ppo, dict(kl_coef=0.05)),
    "ppo_eos_penalty": (ppo, dict(kl_coef=0.05, missing_eos_score=-1.0)),
    "dapo": (dapo, DAPO),
    "dapo_overlong_filter": (dapo, dict(DAPO, overlong_filter=True)),
    "rloo": (rloo, dict(kl_coef=0.03)),
    "rloo_seq_clip": (rloo, dict(kl_coef=0.03, update_epochs=2)),
    "reinforce_pp": (reinforce_pp, dict(kl_coef=0.01)),
    "reinforce_pp_baseline": (reinforce_pp, dict(kl_coef=0.01, baseline=True)),
    "gspo": (gspo, {}),
    "cispo": (cispo, {}),
}


def pad_rows(rows, pad_value=0.0, width=5):
    return torch.tensor([row + [pad_value] * (width - len(row)) for row in rows])


def build_batch(script, mask, **tensors):
    """Omitted tensors are 0, so the completions form one group."""
    mask = torch.as_tensor(mask, dtype=torch.float32)
    group = torch.zeros(len(mask), dtype=torch.long)
    zeros = {name: torch.zeros_like(mask) for name in ("sampler_logprobs", "advantages", "weights")}
    batch = script.Batch(step=1, group=group, mask=mask, **zeros)
    optional_fields = ["ref_logprobs"] + ["old_values", "returns"] * (script is ppo)
    vars(batch).update({name: torch.zeros_like(mask) for name in optional_fields} | tensors)
    return batch


def build_scored_completions(task_scores, group_size):
    """Completions that have only a score. Their totals all differ, independently of `task_scores`."""
    return [
        Completion(None, i // group_size, score=Score(i, task_score, {})) for i, task_score in enumerate(task_scores)
    ]


def build_worked_rollout(script, settings, task, run_directory):
    """The batch that `train` itself builds when the sampler, the reward and the networks return `INPUTS`."""
    outputs = [
        ([4] * (len(row) - 1) + [4 if is_truncated else toy.EOS], row)
        for row, is_truncated in zip(INPUTS["old_logprobs"], INPUTS["truncated"])
    ]
    scores = [Score(correct, correct, {}) for correct in map(float, INPUTS["correct"])]
    batches = []

    def infer(self, network, *_, **__):
        if type(network).__name__ == "Critic":
            return pad_rows(INPUTS["old_values"], pad_value=9.0)
        is_trainable = next(network.parameters()).requires_grad
        return pad_rows(
            INPUTS["old_logprobs" if is_trainable else "ref_logprobs"], pad_value=-1.0 if is_trainable else -3.0
        )

    def backward(self, network, loss_function, completions, indices, batch, minibatch=None):
        batches.append(batch)
        return {"loss": 0.0}

    args = script.Args(**task | settings | dict(steps=1, prompts_per_step=2, max_new_tokens=5, num_minibatches=1))
    args.run_dir = str(run_directory)
    with (
        patch.object(script.TorchSampler, "generate", return_value=outputs),
        patch.object(script.Rewards, "__call__", return_value=scores),
        patch.multiple(script.MicroBatcher, infer=infer, backward=backward),
        patch.object(script.RunDirectory, "save_if_due"),
    ):
        script.train(args)
    batches[0].old_logprobs = pad_rows(INPUTS["old_logprobs"], pad_value=-1.0)
    return batches[0], args


@pytest.mark.parametrize("case", CASES)
def test_loss_and_gradient_match_worked_batch(case, task, tmp_path):
    (script, settings), expected = CASES[case], WORKED[case]
    batch, args = build_worked_rollout(script, settings, task, tmp_path)
    assert_close(batch.advantages, pad_rows(expected["advantages"]) * batch.mask, atol=1e-5, rtol=0)
    for micro_batches in ([range(8)], [[0], [1, 2, 3, 4, 5], [7, 6]]):  # one micro-batch, then uneven ones
        logprobs = pad_rows(INPUTS["new_logprobs"], pad_value=-0.5).requires_grad_()
        loss = clipped = 0
        for index in map(torch.tensor, micro_batches):
            micro_batch_loss, metrics = script.compute_loss(logprobs[index], batch[index], args)
            loss, clipped = loss + micro_batch_loss, clipped + (metrics["clip_fraction"] * batch.mask[index]).sum()
        loss.backward()
        assert loss.item() == pytest.approx(expected["loss"], abs=1e-5)
        assert_close(logprobs.grad, pad_rows(expected["gradient"]), atol=1e-5, rtol=0)
        assert clipped == expected["clipped_tokens"]
    if script is ppo:
        values = pad_rows(INPUTS["new_values"], pad_value=7.0).requires_grad_()
        loss = ppo.compute_value_loss(values, batch, args)[0]
        loss.backward()
        assert_close(batch.returns * batch.mask, pad_rows(expected["returns"]), atol=1e-5, rtol=0)
        assert loss.item() == pytest.approx(expected["value_loss"], abs=1e-5)
        assert_close(values.grad, pad_rows(expected["value_gradient"]), atol=1e-5, rtol=0)


def test_dr_grpo_normalizes_by_max_new_tokens():
    args = grpo.Args(loss_aggregation="constant", max_new_tokens=10)
    assert_close(grpo.loss_weights(torch.ones(2, 3), args), torch.full((2, 3), 1 / 20))


def test_loss_weights_give_token_and_sequence_means():
    mask, losses = pad_rows([[1.0], [1, 1, 1]]), pad_rows([[4.0], [0, 0, 0]])
    assert (dapo.loss_weights(mask, torch.arange(2), dapo.Args()) * losses).sum() == 1
    assert (grpo.loss_weights(mask, grpo.Args()) * losses).sum() == 2


@pytest.mark.parametrize("aggregation", ["token", "sequence", "prompt"])
def test_loss_weights_exclude_masked_completions(aggregation):
    weights = dapo.loss_weights(pad_rows([[1.0, 1], []]), torch.arange(2), dapo.Args(loss_aggregation=aggregation))
    assert (2 * weights).sum() == 2


def test_loss_is_zero_for_fully_masked_batch(script):
    args, logprobs = script.Args(kl_coef=0.1), torch.full((2, 3), -1.0, requires_grad=True)
    batch = build_batch(script, torch.zeros(2, 3))
    batch.weights = script.loss_weights(batch.mask, *[batch.group] * (script is dapo), args)
    loss, metrics = script.compute_loss(logprobs, batch, args)
    loss.backward()
    assert loss == 0 and not logprobs.grad.any() and all(value.isfinite().all() for value in metrics.values())


@pytest.mark.parametrize("value, count", [(0.2, 8), (0.7, 8), (0.35, 7), (0.9, 6), (1, 4)])
def test_advantages_are_zero_for_equal_rewards(value, count):
    for script in (grpo, dapo, rloo, reinforce_pp):
        batch, args = build_batch(script, torch.ones(count, 3)), script.Args(group_size=count)
        assert not script.compute_advantages(torch.full((count,), value), batch, args).any()
    assert dapo.filter_groups(build_scored_completions([value] * count, count), dapo.Args(group_size=count)) == []


@pytest.mark.parametrize(
    "rewards, expected",
    [
        (torch.tensor([2, 2, 2, 2.015625], dtype=torch.bfloat16), [-0.5, -0.5, -0.5, 1.5]),
        (torch.tensor([1, 0]), [0.707, -0.707]),
        (torch.tensor([True, False]), [0.707, -0.707]),
    ],
)
def test_advantages_accept_any_reward_dtype(rewards, expected):
    batch, args = build_batch(grpo, torch.ones(len(rewards), 1)), grpo.Args(group_size=len(rewards))
    assert grpo.compute_advantages(rewards, batch, args)[:, 0].tolist() == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("group", [[0, 0, 0, 1], [0, 1, 0, 1]], ids=["uneven", "interleaved"])
def test_advantages_reject_ragged_groups(group):
    batch = build_batch(grpo, torch.ones(4, 1), group=torch.tensor(group))
    with pytest.raises(InputError, match="ragged"):
        grpo.compute_advantages(torch.arange(4), batch, grpo.Args(group_size=2))


@pytest.mark.parametrize("script", [grpo, dapo])
def test_k3_is_exact_for_small_ratios_and_finite_for_large(script):
    logprobs, mask = torch.zeros(1, 5, requires_grad=True), torch.tensor([[1.0, 1, 1, 1, 0]])
    batch = build_batch(script, mask, ref_logprobs=torch.tensor([[0.0, 1, -1, 100, 100]]), weights=mask)
    loss, metrics = script.compute_loss(logprobs, batch, script.Args(kl_coef=1))
    loss.backward()
    assert metrics["kl"][0, :3].tolist() == pytest.approx([0, 0.718282, 0.367879], abs=1e-6)
    assert loss.isfinite() and logprobs.grad.isfinite().all() and logprobs.grad[0, 4] == 0


def test_importance_weight_scales_gradient_up_to_cap(script):
    logprobs, ones = torch.full((1, 3), -2.0, requires_grad=True), torch.ones(1, 3)
    sampler = -2 - torch.tensor([[0.5, 1.5, 5.0]]).log()
    batch = build_batch(
        script, ones, sampler_logprobs=sampler, advantages=ones, weights=ones / (3 if script is rloo else 1)
    )
    loss, metrics = script.compute_loss(logprobs, batch, script.Args(kl_coef=0))
    loss.backward()
    assert logprobs.grad[0].tolist() == pytest.approx([-0.5, -1.5, -2])
    assert metrics["sampler_logprob_gap"][0].tolist() == pytest.approx([math.log(2), math.log(1.5), math.log(5)])


def test_gae_ignores_values_on_padding():
    batch = build_batch(ppo, [[1, 1, 0]], old_values=torch.tensor([[0.5, 0.25, 100]]))
    assert ppo.compute_advantages(torch.ones(1), batch, ppo.Args(gae_lambda=0.5)).tolist() == [[0.125, 0.75, 0]]


@pytest.mark.parametrize("pad_count", [0, 2])
def test_gae_assigns_score_to_last_token(pad_count):
    batch, args = build_batch(ppo, [[1, 1, 1] + [0] * pad_count]), ppo.Args(gamma=0.5, gae_lambda=1)
    assert ppo.compute_advantages(torch.ones(1), batch, args).tolist() == [[0.25, 0.5, 1] + [0] * pad_count]


def test_gae_discounts_next_value():
    batch = build_batch(ppo, [[1, 1]], old_values=torch.tensor([[0.0, 1.0]]))
    assert ppo.compute_advantages(torch.ones(1), batch, ppo.Args(gamma=0.5, gae_lambda=0)).tolist() == [[0.5, 0]]


def test_explained_variance_matches_formula():
    returns = torch.tensor([[0.0, 1, 50]])
    for values, expected in ((returns, 1), (returns * 0, 0), (returns / 2, 0.75)):
        assert (
            ppo.compute_explained_variance(build_batch(ppo, [[1, 1, 0]], returns=returns, old_values=values))
            == expected
        )


def test_dynamic_sampling_filters_on_correctness_only():
    task_scores = [0, 0, 1, 1, 0, 1, 0.3, 0.4, 1, math.nan]
    completions = build_scored_completions(task_scores, group_size=2)
    assert dapo.filter_groups(completions, dapo.Args(group_size=2)) == completions[4:8]
    assert dapo.filter_groups(completions, dapo.Args(group_size=2, dynamic_sampling=False)) == completions


class TabularPolicy:
    """A tabular policy over tokens 0 (EOS), 1 and 2, for at most two tokens: seven completions in all."""

    def __init__(self):
        torch.manual_seed(0)
        self.logits = torch.randn(3, 3, requires_grad=True)  # row 0 is the start; row t follows token t
        self.values = torch.randn(3)
        self.completions = [(0,), *itertools.product((1, 2), range(3))]
        self.rewards = torch.randn(7)
        self.mask = pad_rows([[1.0] * len(c) for c in self.completions], width=2)
        self.states = torch.tensor([[0, c[0]] for c in self.completions])
        tokens = torch.tensor([(*c, 0)[:2] for c in self.completions])
        self.logprobs = self.logits.log_softmax(1)[self.states, tokens] * self.mask
        self.probabilities = self.logprobs.sum(1).exp()

    def assert_unbiased(self, expected_loss):
        exact = torch.autograd.grad((self.probabilities * self.rewards).sum(), self.logits, retain_graph=True)[0]
        assert exact.norm() > 0.1
        assert_close(-torch.autograd.grad(expected_loss, self.logits)[0], exact, atol=1e-5, rtol=0)


def test_rloo_gradient_is_unbiased():
    policy, args, total = TabularPolicy(), rloo.Args(group_size=3, kl_coef=0), 0
    for group in map(list, itertools.product(range(7), repeat=3)):
        batch = build_batch(rloo, policy.mask[group], sampler_logprobs=policy.logprobs[group].detach())
        batch.advantages = rloo.compute_advantages(policy.rewards[group], batch, args)
        batch.weights = rloo.loss_weights(batch.mask, args)
        total += policy.probabilities[group].prod().item() * rloo.compute_loss(policy.logprobs[group], batch, args)[0]
    policy.assert_unbiased(total)


def test_ppo_gradient_is_unbiased_for_any_critic():
    policy, args = TabularPolicy(), ppo.Args(gamma=1, gae_lambda=1, kl_coef=0)
    batch = build_batch(
        ppo, policy.mask, sampler_logprobs=policy.logprobs.detach(), old_values=policy.values[policy.states]
    )
    batch.advantages = ppo.compute_advantages(policy.rewards, batch, args)
    batch.weights = (
        policy.probabilities.detach()[:, None] * policy.mask
    )  # summed over tokens, averaged over completions
    policy.assert_unbiased(ppo.compute_loss(policy.logprobs, batch, args)[0])
