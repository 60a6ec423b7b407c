"""Methods with another reward or weighting: RLPR, RLSC, the noisy verifier's corrections, Magistral and STEER."""

import itertools
import math
import random
from statistics import fmean, stdev
from unittest.mock import patch

import pytest
import torch
import transformers
from test_maths import build_batch, build_worked_rollout
from test_variants import CENTRED, NEW, OLD, assert_formula, compute_clipped_loss

import dapo
import grpo
import toy
from examples import noisy_reward
from examples.magistral_reward import magistral
from naive import NaiveStep, write_rows
from plainrl import InputError
from variants import kl_cov, nsr, rlpr, ttrl


@pytest.fixture
def task(variant_task):
    return variant_task | dict(num_minibatches=1)


@pytest.fixture
def rlpr_task(task, tmp_path):
    rows = [{"prompt": f"a {x} {y}", "answer": f"{y} {x}"} for x in "efg" for y in "cik"]
    return task | dict(dataset=write_rows(tmp_path / "free.jsonl", rows), answer_marker="b", advantage_scale="none")


@pytest.mark.parametrize("lora_rank", [0, 2])
def test_rlpr_rewards_and_gradient_match_naive(lora_rank, rlpr_task, tmp_path):
    settings = dict(dynamic_sampling=False, keep_models=True, save_every=1, lora_rank=lora_rank, prompts_per_step=9)
    _, actual = toy.record_gradients(rlpr, rlpr_task, tmp_path / "run", **settings)
    step = NaiveStep(tmp_path / "run", tmp_path / "run" / "model-1", step=2)
    start, tokenizer = (
        toy.load_model(rlpr_task["model"]),
        transformers.AutoTokenizer.from_pretrained(rlpr_task["model"]),
    )
    differences = []
    for row in step.rows:
        words = row["completion"].split()
        reasoning = words[: len(words) - words[::-1].index("b")] if "b" in words else [*words, "b"]
        answer = tokenizer.encode(row["answer"])
        p = (
            toy.compute_reference_logprobs(
                step.model, row["prompt_ids"] + tokenizer.encode(" ".join(reasoning)), answer
            )
            .exp()
            .mean()
        )
        differences.append((p - toy.compute_reference_logprobs(start, row["prompt_ids"], answer).exp().mean()).item())
        expected = 0.9 * max(0, differences[-1]) + 0.1 * ("b" in words and not row["truncated"])
        assert row["reward"] == pytest.approx(expected, abs=1e-5)
    assert min(differences) < 0 < max(differences)
    if not lora_rank:
        step.assert_gradient(actual, -sum(row["centred"] * row["new"].sum() for row in step.rows) / step.token_count)


def test_rlpr_p0_cancels_in_group_unless_clamped():
    args, p = rlpr.Args(group_size=4, format_weight=0), torch.tensor([0.3, 0.5, 0.9, 0.4])
    completions = [rlpr.Completion(None, [], [], False) for _ in p]
    for c in completions:
        c.text = ""
    rewards = [
        torch.tensor(rlpr.compute_probability_rewards(p, torch.tensor(p0), completions, args)) for p0 in (0, 0.2, 0.45)
    ]
    none, small, large = (rlpr.compute_advantages(r, build_batch(rlpr, torch.ones(4, 1)), args) for r in rewards)
    assert torch.allclose(none, small, atol=1e-5) and not torch.allclose(none, large, atol=0.01)


def test_rlpr_replaces_groups_with_low_std(rlpr_task, tmp_path):
    rlpr_task |= dict(prompts_per_step=9, steps=1, max_sampling_rounds=1)
    all_groups = NaiveStep(
        toy.train(rlpr, rlpr_task, tmp_path / "all", dynamic_sampling=False), rlpr_task["model"]
    ).groups
    stds = {group[0]["prompt"]: stdev(row["reward"] for row in group) for group in all_groups}
    kept = {row["prompt"] for row in toy.read_log(toy.train(rlpr, rlpr_task, tmp_path / "some"), "samples")}
    assert kept == {prompt for prompt, std in stds.items() if std > 0.5 * fmean(stds.values())} != set(stds)
    toy.train(rlpr, rlpr_task, tmp_path / "all", dynamic_sampling=False, steps=2, resume=True)
    second_step_std = fmean(
        stdev(row["reward"] for row in g) for g in NaiveStep(tmp_path / "all", rlpr_task["model"], 2).groups
    )
    running_std = torch.load(tmp_path / "all" / "checkpoint" / "state.pt")["usual_std"]
    assert running_std == pytest.approx(0.99 * fmean(stds.values()) + 0.01 * second_step_std)


@pytest.mark.parametrize("answer, expected", [("18", "18"), ("Paris", " Paris")])
def test_rlpr_scores_only_reference_answer_tokens(answer, expected):
    tokenizer = transformers.AutoTokenizer.from_pretrained(rlpr.Args.model)
    reasoning = rlpr.extract_reasoning("9 + 9 = 18, so x = 17 in all", rlpr.Args())
    c = rlpr.create_reference_completion(rlpr.Prompt([], {"answer": answer}, ""), reasoning, tokenizer)
    assert tokenizer.decode(c.ids) == expected
    assert tokenizer.decode(c.prompt.ids + c.ids) == f"9 + 9 = 18, so x = {answer}"


def test_rlpr_rejects_missing_answers_before_loading_model(task, tmp_path):
    dataset = write_rows(tmp_path / "bare.jsonl", [{"prompt": "a b"}])
    with patch.object(rlpr, "load_model", side_effect=AssertionError), pytest.raises(InputError, match="`answer` col"):
        toy.train(rlpr, task, tmp_path / "run", dataset=dataset)


def test_roc_auc_handles_ties_and_nan():
    assert rlpr.compute_roc_auc([0.9, 0.4, 0.4, 0.1, 5], [1, 1, 0, 0, math.nan]) == 3.5 / 4
    assert math.isnan(rlpr.compute_roc_auc([0.1], [1]))


def test_rlsc_gradient_matches_naive(task, tmp_path):
    [actual] = toy.record_gradients(
        ttrl, task, tmp_path, method="confidence", steps=1, temperature=0.5, max_new_tokens=2
    )
    step = NaiveStep(tmp_path, task["model"], temperature=0.5)
    sums = torch.stack([row["new"].sum() for row in step.rows])
    assert [row["reward"] for row in step.rows] == pytest.approx(sums.exp().tolist(), abs=1e-5)
    step.assert_gradient(actual, -((sums.detach().exp() + 0.1) * sums).mean())


def compute_expected_gradient(script, args, logits, rewards):
    """The mean gradient over one-token completions: reward r is given to token k with probability rewards[k][r]."""
    total = torch.zeros_like(logits)
    for k, probabilities in enumerate(rewards):
        for reward, probability in probabilities.items():
            logprobs = logits.log_softmax(0)[k].view(1, 1)
            batch = build_batch(script, torch.ones(1, 1), sampler_logprobs=logprobs.detach())
            batch.advantages = script.compute_advantages(torch.tensor([reward]), batch, args)
            batch.weights = script.loss_weights(batch.mask, args)
            [gradient] = torch.autograd.grad(script.compute_loss(logprobs, batch, args)[0], logits)
            total -= probability * logprobs.exp().item() * gradient
    return total


@pytest.mark.parametrize("offset", [0, 0.1])
def test_rlsc_maximizes_half_sum_of_squared_probabilities(offset):
    logits = torch.tensor([1.0, 0.2, -0.5], requires_grad=True)
    args = ttrl.Args(method="confidence", confidence_offset=offset)
    actual = compute_expected_gradient(ttrl, args, logits, [{p: 1} for p in logits.softmax(0).tolist()])
    torch.testing.assert_close(actual, torch.autograd.grad(logits.softmax(0).square().sum() / 2, logits)[0])


@pytest.mark.parametrize(
    "positive_weight, negative_weight, scale", [(0.9 / 0.6, 0.1 / 0.6, 1), (0.3, 0.7, 0.6)], ids=["backward", "forward"]
)
def test_noise_correction_gives_noiseless_expected_gradient(positive_weight, negative_weight, scale):
    logits = torch.tensor([1.0, 0.2, -0.5], requires_grad=True)
    correct, incorrect = {1.0: 0.7, 0.0: 0.3}, {1.0: 0.1, 0.0: 0.9}
    actual = compute_expected_gradient(
        nsr,
        nsr.Args(positive_weight=positive_weight, negative_weight=negative_weight),
        logits,
        [incorrect, correct, incorrect],
    )
    torch.testing.assert_close(actual, scale * torch.autograd.grad(logits.softmax(0)[1], logits)[0])


def test_noisy_verifier_has_configured_error_rates():
    random.seed(0)
    rates = [fmean(noisy_reward.noisy(text, "7") for _ in range(3000)) for text in ("so 7", "so 8")]
    assert rates == pytest.approx([0.7, 0.1], abs=0.03)


def test_magistral_loss_matches_formula(task, tmp_path):
    flags = dict(advantage_scale="centred", loss_aggregation="prompt", overlong_penalty=0)
    batch, args = build_worked_rollout(dapo, flags, task, tmp_path)

    def compute_token_loss(i, t, new):
        group_tokens = sum(map(len, NEW[i // 4 * 4 :][:4]))
        return compute_clipped_loss(new, OLD[i][t], CENTRED[i] / (stdev(CENTRED) + 1e-6), high=1.28) / group_tokens / 2

    assert_formula(dapo.compute_loss, batch, args, compute_token_loss)


def test_prompt_mean_equals_token_mean_for_equal_lengths(task, tmp_path):
    task = task | dict(max_new_tokens=1, group_size=32)
    toy.assert_same_gradients(
        *(toy.record_gradients(dapo, task, tmp_path / n, loss_aggregation=n) for n in ("prompt", "token"))
    )


@pytest.mark.parametrize(
    "text, opens_thinking, expected",
    [
        ("<think>hm</think> \\boxed{7}", False, 1),
        ("hm</think> \\boxed{7}", True, 1),
        ("<think>hm</think> \\boxed{8}", False, 0.1),
        ("<think>\\boxed{7}</think> 7", False, 0),
        ("So <think>hm</think> \\boxed{7}", False, 0),
        ("<think>a</think><think>b</think> \\boxed{7}", False, 0),
        ("<think>hm \\boxed{7}", False, 0),
    ],
)
def test_magistral_reward_scores_format_and_answer(text, opens_thinking, expected):
    assert magistral(text, "7", opens_thinking) == expected


def test_steer_gradient_matches_naive(task, tmp_path):
    [actual] = toy.record_gradients(kl_cov, task, tmp_path, method="steer", steps=1)
    step = NaiveStep(tmp_path, task["model"])
    changes = [(r["grpo"] * (1 - r["new"].exp()) * (r["new"] + r["entropy"])).abs().detach() for r in step.rows]
    weights = [0.8 ** (change / max(itertools.chain(*changes))) for change in changes]
    assert torch.cat(weights).min() == pytest.approx(0.8) and torch.cat(weights).max() <= 1
    step.assert_gradient(
        actual, -sum((w * row["grpo"] * row["new"]).sum() for w, row in zip(weights, step.rows)) / step.token_count
    )


def test_steer_applies_clip_and_dual_clip():
    logprobs = torch.tensor([[0.7, 1.2, 1.3, 0.7, 9, 11]]).log().requires_grad_()
    ones, advantages = torch.ones(1, 6), torch.tensor([[1.0, 1, 1, -1, -1, -1]])
    batch = build_batch(
        kl_cov, ones, old_logprobs=0 * ones, advantages=advantages, weights=ones, regularization=0.1 * ones
    )
    kl_cov.compute_loss(logprobs, batch, kl_cov.Args(method="steer"))[0].backward()
    assert logprobs.grad[0].tolist() == pytest.approx([-0.63, -1.08, 0, 0, 8.1, 0])


def test_steer_equals_grpo_with_equal_weights(task, tmp_path):
    task = task | dict(num_minibatches=2, update_epochs=2, loss_aggregation="token")
    actual = toy.record_gradients(kl_cov, task, tmp_path / "ours", method="steer", least_weight=1, clip_high=0.2)
    toy.assert_same_gradients(actual, toy.record_gradients(grpo, task, tmp_path / "grpo"))
