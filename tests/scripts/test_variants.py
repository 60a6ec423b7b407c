"""Each variant against its formula in Python floats, against its parent, and across micro-batch layouts."""

import json
import math
import random
from pathlib import Path
from statistics import fmean, stdev
from unittest.mock import patch

import pytest
import torch
import transformers
from test_maths import INPUTS, build_batch, build_worked_rollout, pad_rows
from torch.testing import assert_close

import dapo
import grpo
import toy
from plainrl import InputError
from utils.completions import Score
from utils.demonstrations import load_demonstrations
from variants import chord, cispo, distill, forking_tokens, gspo, kl_cov, multi_turn, nsr, ttrl

# test_async.py covers async_rl, and reuses its processes. The other three only select data or weights.
EXCLUDED_METHODS = ["async_rl", "difficulty-filtering", "rule-reasoner", "noisy-verifier"]
parametrize_recipes = pytest.mark.parametrize(
    "method", [method for method in toy.RECIPES if method not in EXCLUDED_METHODS]
)
TWO_STEP_METHODS = ["prorl", "t1", "tba", "sasr", "partial_rollouts"]  # step 2 takes a different code path

# These keep state between steps, or use additional random numbers. The others change only a step's loss.
STATEFUL_METHODS = ["scalerl", "tba", "apo", "curriculum", "rule-reasoner", "relift", "sasr", "prorl", "t1"]
STATEFUL_METHODS += ["chord", "clip-cov", "prefix-rft", "rlpr", "multi_turn", "partial_rollouts", "archer", "spiral"]

NEW, OLD, CORRECT = INPUTS["new_logprobs"], INPUTS["old_logprobs"], INPUTS["correct"]
TOKENS = [(i, t) for i, row in enumerate(NEW) for t in range(len(row))]
CENTRED = [r - fmean(CORRECT[i // 4 * 4 :][:4]) for i, r in enumerate(CORRECT)]
GRPO = [c / (stdev(CORRECT[i // 4 * 4 :][:4]) + 1e-6) for i, c in enumerate(CENTRED)]


@pytest.fixture
def task(variant_task):
    return variant_task


def compute_clipped_loss(new, old, advantage, low=0.8, high=1.2):
    ratio = math.exp(new - old)
    return max(-advantage * ratio, -advantage * min(max(ratio, low), high))


def assert_formula(loss_function, batch, args, compute_token_loss):
    """`compute_token_loss(i, t, new)` is one token's term of the loss. Finite differences give its gradient."""
    logprobs = pad_rows(NEW, pad_value=-0.5).requires_grad_()
    loss = loss_function(logprobs, batch, args)[0]
    loss.backward()
    expected = torch.zeros_like(logprobs)
    for i, t in TOKENS:
        expected[i, t] = (
            compute_token_loss(i, t, NEW[i][t] + 1e-7) - compute_token_loss(i, t, NEW[i][t] - 1e-7)
        ) / 2e-7
    assert loss.item() == pytest.approx(sum(compute_token_loss(i, t, NEW[i][t]) for i, t in TOKENS), abs=1e-5)
    assert expected.norm() > 0.01
    assert_close(logprobs.grad, expected, atol=1e-5, rtol=0)


def flatten_gradient(model):
    return torch.cat([p.grad.flatten() for p in model.parameters()])


@parametrize_recipes
def test_gradient_is_independent_of_micro_batch_layout(method, task, tmp_path):
    steps = 2 if method in TWO_STEP_METHODS else 1
    script, task = toy.build_recipe(method, task | dict(num_minibatches=3, steps=steps, max_new_tokens=4))
    unoptimized = toy.record_unsaved_gradients(script, task, tmp_path / "plain", share_prefix=False)
    toy.assert_same_gradients(
        toy.record_unsaved_gradients(script, task, tmp_path / "fast", micro_batch_tokens=30), unoptimized
    )


@pytest.mark.parametrize("method", STATEFUL_METHODS)
def test_resumed_run_equals_uninterrupted_run(method, task, tmp_path):
    script, task = toy.build_recipe(method, task | dict(steps=3, learning_rate=3e-3, kl_coef=0.1, max_new_tokens=4))
    lora_rank = 2 if method in ("prorl", "t1", "relift", "apo") else 0  # these disable or duplicate the adapters
    resumed, uninterrupted = toy.run_resumed_and_uninterrupted(
        script, task | dict(lora_rank=lora_rank), tmp_path, stop=2
    )
    assert resumed == uninterrupted


def test_resume_test_covers_every_stateful_script():
    stateful_scripts = {script for script in toy.VARIANTS if "run.state" in Path(script.__file__).read_text()}
    assert stateful_scripts - {toy.RECIPES[method][0] for method in STATEFUL_METHODS} == {toy.async_rl}


TOKEN_MEAN, BALANCED = dict(loss_aggregation="token"), dict(reward=(toy.get_reward_spec("alternating"),))


@pytest.mark.parametrize(
    "script, settings, parent, parent_settings, shared",
    [
        (gspo, {}, grpo, {}, dict(num_minibatches=1)),  # the ratio is 1
        (gspo, dict(clip_low=0.05, clip_high=0.05), grpo, dict(clip=0.05), dict(max_new_tokens=1, group_size=16)),
        (cispo, dict(max_weight=1e6), grpo, dict(TOKEN_MEAN, clip=1e6), {}),
        (nsr, dict(positive_weight=0.5, negative_weight=0.5), grpo, dict(TOKEN_MEAN, advantage_scale="none"), BALANCED),
        (forking_tokens, dict(forking_fraction=1), dapo, {}, {}),
        (kl_cov, dict(cov_coef=0), grpo, dict(TOKEN_MEAN, clip=1e6), {}),
        (kl_cov, dict(method="clip", cov_fraction=0, clip=0.05), grpo, dict(TOKEN_MEAN, clip=0.05), {}),
        (chord, dict(mu_start=0, mu_end=0), grpo, {}, {}),
        (distill, dict(method="kdrl", teacher_coef=0), grpo, TOKEN_MEAN, {}),
    ],
    ids=lambda value: toy.get_script_name(value) if hasattr(value, "train") else "",
)
def test_variant_reduces_to_parent(script, settings, parent, parent_settings, shared, task, tmp_path):
    task = task | dict(steps=1, num_minibatches=2, update_epochs=1 if shared.get("num_minibatches") else 2) | shared
    actual = toy.record_unsaved_gradients(script, toy.build_args(script, task), tmp_path / "ours", **settings)
    toy.assert_same_gradients(
        actual, toy.record_unsaved_gradients(parent, task, tmp_path / "parent", **parent_settings)
    )


def test_scalerl_loss_matches_formula(task, tmp_path):
    batch, args = build_worked_rollout(cispo, toy.SCALERL, task, tmp_path)

    def compute_token_loss(i, t, new):
        group_tokens = sum(map(len, NEW[i // 4 * 4 :][:4]))
        weight = min(math.exp(NEW[i][t] - OLD[i][t]), 5)  # a constant, independent of `new`
        return -weight * CENTRED[i] / (stdev(CENTRED) + 1e-6) * new / group_tokens / 2

    assert_formula(cispo.compute_loss, batch, args, compute_token_loss)
    rescued = cispo.compute_loss(pad_rows(NEW), batch, args)[1]["rescued_fraction"] * batch.mask
    assert rescued.sum() == 6  # as many as GRPO clips on this batch


def test_cispo_weight_is_relative_to_sampler():
    logprobs, ones = torch.full((1, 3), -2.0, requires_grad=True), torch.ones(1, 3)
    sampler = -2 - torch.tensor([[0.5, 3, 9]]).log()
    batch = build_batch(cispo, ones, sampler_logprobs=sampler, advantages=ones, weights=ones)
    cispo.compute_loss(logprobs, batch, cispo.Args())[0].backward()
    assert logprobs.grad[0].tolist() == pytest.approx([-0.5, -3, -5])


def test_cispo_excludes_zero_variance_groups_from_denominator(task, tmp_path):
    task = task | dict(
        reward=(toy.get_reward_spec("few_prompts_only"),), steps=1, prompts_per_step=20, num_minibatches=1
    )
    [kept], [dropped] = (
        toy.record_gradients(cispo, task, tmp_path / str(on), drop_flat_groups=on) for on in (False, True)
    )
    rows = toy.read_log(tmp_path / "False", "samples")
    lengths = [
        sum(len(row["completion_ids"]) for row in rows if row["advantage"] or include_all)
        for include_all in (True, False)
    ]
    assert lengths[0] > 2 * lengths[1]
    toy.assert_same_gradients([dropped], [kept * lengths[0] / lengths[1]])


def test_cispo_retires_solved_prompts_across_resume(task, tmp_path):
    for steps in (3, 8):
        toy.train(
            cispo,
            task,
            tmp_path,
            reward=(toy.get_reward_spec("easy_prompts"),),
            retire_at=0.9,
            steps=steps,
            resume=True,
        )
    easy = [row["prompt"] for row in toy.read_log(tmp_path, "samples")[::4] if row["reward"]]
    assert len(easy) == len(set(easy)) == toy.read_log(tmp_path)[-1]["retired_prompts"] == 10


def test_cispo_restores_prompts_when_all_are_retired(task, tmp_path, capsys):
    with patch.object(cispo.Rewards, "__call__", lambda _, prompts, *__: [Score(1.0, 1.0, {})] * len(prompts)):
        toy.train(cispo, task, tmp_path, retire_at=1, steps=6)
    assert [row["retired_prompts"] for row in toy.read_log(tmp_path)] == [4, 8, 12, 16, 20, 4]
    assert "every prompt has been retired" in capsys.readouterr().err


@pytest.mark.parametrize(
    "positive_weight, negative_weight", [(0, 1), (1, 0), (0.1, 1)], ids=["NSR", "PSR", "W-REINFORCE"]
)
def test_nsr_loss_matches_formula(positive_weight, negative_weight, task, tmp_path):
    batch, args = build_worked_rollout(
        nsr, dict(positive_weight=positive_weight, negative_weight=negative_weight), task, tmp_path
    )
    advantages = [positive_weight if is_correct else -negative_weight for is_correct in CORRECT]
    assert_formula(
        nsr.compute_loss, batch, args, lambda i, t, new: compute_clipped_loss(new, OLD[i][t], advantages[i]) / 25
    )


def test_nsr_gives_unscored_completions_zero_advantage(task, tmp_path):
    rows = toy.read_log(
        toy.train(nsr, task, tmp_path, reward=(toy.get_reward_spec("sometimes_none"),), group_size=8), "samples"
    )
    assert {(row["reward"], row["advantage"]) for row in rows} == {(None, 0), (0, -1), (1, 0)}


def test_forking_gradient_matches_naive(task, tmp_path):
    settings = dict(steps=1, num_minibatches=1, overlong_penalty=0, temperature=0.7)
    [actual] = toy.record_gradients(forking_tokens, task, tmp_path, **settings)
    model, tokens = toy.load_model(task["model"]), []
    rows = toy.read_log(tmp_path, "samples")
    for row in rows:
        group = [other["reward"] for other in rows if other["group"] == row["group"]]
        logits = model(torch.tensor([row["prompt_ids"] + row["completion_ids"]])).logits[0] / 0.7
        for t, token in enumerate(row["completion_ids"]):
            policy = torch.distributions.Categorical(logits=logits[len(row["prompt_ids"]) - 1 + t])
            advantage = (row["reward"] - fmean(group)) / (stdev(group) + 1e-6)
            tokens.append((policy.entropy().item(), -advantage * policy.logits[token]))
    threshold = sorted(entropy for entropy, _ in tokens)[-math.ceil(len(tokens) / 5)]
    forks = [loss for entropy, loss in tokens if entropy >= threshold - 1e-4]
    assert 0.2 <= len(forks) / len(tokens) < 0.3
    torch.stack(forks).mean().backward()
    toy.assert_same_gradients([actual], [flatten_gradient(model)])


def compute_covariances():
    mean_advantage, mean_logprob = fmean(GRPO[i] for i, _ in TOKENS), fmean(OLD[i][t] for i, t in TOKENS)
    return {(i, t): (GRPO[i] - mean_advantage) * (OLD[i][t] - mean_logprob) for i, t in TOKENS}


def test_kl_cov_loss_matches_formula(task, tmp_path):
    batch, args = build_worked_rollout(kl_cov, dict(cov_fraction=0.13, cov_coef=0.7), task, tmp_path)
    top = sorted(compute_covariances(), key=compute_covariances().get)[-3:]

    def compute_token_loss(i, t, new):
        return (-GRPO[i] * math.exp(new - OLD[i][t]) + 0.7 * ((i, t) in top) * (abs(new - OLD[i][t]) - 1e-4)) / 25

    assert_formula(kl_cov.compute_loss, batch, args, compute_token_loss)


def test_clip_cov_loss_matches_formula(task, tmp_path):
    batch, args = build_worked_rollout(kl_cov, dict(method="clip", cov_fraction=0.5), task, tmp_path)
    dropped = [token for token, cov in compute_covariances().items() if 1 < cov < 5]
    assert dropped

    def compute_token_loss(i, t, new):
        return ((i, t) not in dropped) * compute_clipped_loss(new, OLD[i][t], GRPO[i], 0, 2) / 25

    assert_formula(kl_cov.compute_loss, batch, args, compute_token_loss)


def test_clip_cov_samples_tokens_within_covariance_range():
    advantages = torch.tensor([[0.5, -0.5, 1.5, -1.5, 2, -2, 3, -3]])  # cov is its square
    batch = build_batch(kl_cov, torch.ones(1, 8), advantages=advantages, sampler_logprobs=advantages - 4)
    args = kl_cov.Args(method="clip", cov_fraction=1e-4)
    draws = torch.cat([kl_cov.select_high_covariance_tokens(batch, random.Random(seed), args) for seed in range(40)])
    assert (draws.sum(1) == 1).all() and draws.any(0).tolist() == [0, 0, 1, 1, 1, 1, 0, 0]


@pytest.mark.parametrize(
    "texts, expected",
    [
        (["It is 7.", "\\boxed{5}", "so 5", "#### 5.0"], [0, 1, 1, 1]),
        (["no idea", "none", "hmm", "3"], [0, 0, 0, 1]),  # a text without an answer has no vote
        (["4", "9", "9", "4"], [1, 0, 0, 1]),  # the first occurrence wins a tie
        (["no idea", ""], [0, 0]),
    ],
)
def test_majority_vote_rewards_most_frequent_answer(texts, expected):
    assert ttrl.compute_majority_rewards(texts) == expected


def test_ttrl_votes_over_all_samples_and_ignores_labels(task, tmp_path):
    task = task | dict(steps=1, reward=("math",))
    all_rows = toy.read_log(toy.train(grpo, task, tmp_path / "grpo", group_size=8), "samples")
    [actual] = toy.record_gradients(ttrl, task, tmp_path / "ttrl")
    model, label_matches = toy.load_model(task["model"]), []
    for group in (all_rows[i : i + 8] for i in range(0, 32, 8)):
        answers = [[word for word in row["completion"].split() if word[0] == "w"][-1:] for row in group]
        label = max(filter(None, answers), key=answers.count)
        rewards = [float(answer == label) for answer in answers[:4]]
        label_matches += [label == ["w1"]] * answers.count(label)
        for row, reward in zip(group, rewards):
            logprobs = toy.compute_reference_logprobs(model, row["prompt_ids"], row["completion_ids"])
            (-(reward - fmean(rewards)) / (stdev(rewards) + 1e-6) * logprobs.mean() / 16).backward()
    toy.assert_same_gradients([actual], [flatten_gradient(model)])
    assert toy.read_log(tmp_path / "ttrl")[0]["label_accuracy"] == pytest.approx(fmean(label_matches))


def test_ttrl_equals_grpo_with_vote_as_reward(task, tmp_path):
    def score_by_vote(_, prompts, texts, *__):
        return [Score(r, r, {}) for i in range(0, 16, 4) for r in ttrl.compute_majority_rewards(texts[i : i + 4])]

    with patch.object(grpo.Rewards, "__call__", score_by_vote):
        expected = toy.record_gradients(grpo, task, tmp_path / "grpo")
    toy.assert_same_gradients(toy.record_gradients(ttrl, task, tmp_path / "ttrl", vote_factor=1), expected)


@pytest.mark.parametrize("script", [ttrl, distill], ids=toy.get_script_name)
def test_train_uses_all_rows_without_labels(script, task, tmp_path, capsys):
    (tmp_path / "bare.jsonl").write_text("".join(json.dumps({"prompt": f"a {word}"}) + "\n" for word in "bcdefghi"))
    settings = dict(dataset=(str(tmp_path / "bare.jsonl"),), reward=(), eval_every=1, learning_rate=1e-3)
    run_directory = toy.train(script, toy.build_args(script, task), tmp_path / "run", **settings)
    assert (
        len({row["prompt"] for row in toy.read_log(run_directory, "samples")}) == 8
        and toy.read_log(run_directory)[0]["grad_norm"] > 0
    )
    assert "nothing is evaluated" in capsys.readouterr().err
    run_directory = toy.train(
        script, toy.build_args(script, task), tmp_path / "scored", **settings, eval_dataset=task["dataset"]
    )
    assert all(0 <= row["eval/reward"] <= 1 for row in toy.read_log(run_directory))


@pytest.mark.parametrize("token_weighting", [False, True], ids=["mu", "phi"])
def test_chord_gradient_matches_naive(token_weighting, task, tmp_path):
    settings = dict(mu_start=0.3, experts_per_update=99, token_weighting=token_weighting)
    [actual] = toy.record_gradients(chord, task, tmp_path / "chord", steps=1, **settings)
    [grpo_gradient] = toy.record_gradients(grpo, task, tmp_path / "grpo", steps=1)
    model, logprobs = toy.load_model(task["model"]), []
    tokenizer = transformers.AutoTokenizer.from_pretrained(task["model"])
    for line in Path(task["dataset"][0]).read_text().splitlines():
        prompt, solution = (tokenizer(json.loads(line)[column]).input_ids for column in ("prompt", "solution"))
        logprobs.append(toy.compute_reference_logprobs(model, prompt, [*solution, toy.EOS]))
    logprobs = torch.cat(logprobs)
    p = logprobs.exp().detach()
    (-(logprobs * p * (1 - p) if token_weighting else logprobs).mean()).backward()
    toy.assert_same_gradients([actual], [0.7 * grpo_gradient + 0.3 * flatten_gradient(model)])


def test_chord_mu_follows_cosine_decay():
    weights = [chord.compute_sft_weight(step, chord.Args(mu_decay_steps=6)) for step in (1, 3, 4, 7, 99)]
    assert weights == pytest.approx([0.9, 0.6875, 0.475, 0.05, 0.05])


@pytest.mark.parametrize(
    "row, column, expected",
    [
        ({"question": "Q", "answer": "1 + 1 = 2\n#### 2"}, None, "1 + 1 = 2\n#### 2"),
        ({"prompt": "Q", "answer": "2", "Completion": "Two."}, None, "Two."),
        ({"prompt": "Q", "answer": "2", "expert": [{"role": "assistant", "content": "Two."}]}, "expert", "Two."),
        ({"messages": [{"role": "user", "content": "Q"}, {"role": "assistant", "content": "Two."}]}, None, "Two."),
    ],
)
def test_demonstrations_include_full_text_and_end_of_turn(row, column, expected, tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(chord.Args.model)
    (file := tmp_path / "experts.jsonl").write_text(json.dumps(row))
    args = chord.Args(expert_dataset=(str(file),), expert_column=column, max_new_tokens=100)
    [(prompt, ids)] = load_demonstrations([], args, tokenizer)
    assert tokenizer.decode(prompt.ids + ids).endswith(f"Q<|im_end|>\n<|im_start|>assistant\n{expected}<|im_end|>")


def test_demonstrations_exclude_held_out_prompts():
    args, tokenizer = chord.Args(), transformers.AutoTokenizer.from_pretrained(chord.Args.model)
    trained, held_out = chord.load_prompts(args, tokenizer)
    demonstrations = load_demonstrations(held_out, args, tokenizer)
    assert held_out and [prompt.ids for prompt, _ in demonstrations] == [prompt.ids for prompt in trained]
    assert all(prompt.row["solution"].endswith("= " + prompt.row["answer"]) for prompt, _ in demonstrations)


@pytest.mark.parametrize("method", ["distill", "kdrl"])
def test_distillation_gradient_matches_naive(method, task, tmp_path):
    task = toy.build_args(distill, task) | dict(teacher=toy.make_model(tmp_path / "teacher", "mistral", vocab_size=19))
    [actual] = toy.record_gradients(distill, task, tmp_path / "run", steps=1, method=method, teacher_coef=0.3)
    student, teacher, losses = toy.load_model(task["model"]), toy.load_model(task["teacher"]), []
    rows = toy.read_log(tmp_path / "run", "samples")
    for row in rows:
        new, teacher_logprobs = (
            toy.compute_reference_logprobs(m, row["prompt_ids"], row["completion_ids"]) for m in (student, teacher)
        )
        group = [other["reward"] for other in rows if other["group"] == row["group"]]
        advantage = (row["reward"] - fmean(group)) / (stdev(group) + 1e-6)
        kdrl = -advantage * new + 0.3 * (new - teacher_logprobs.detach()) ** 2 / 2
        losses.append(kdrl if method == "kdrl" else -(teacher_logprobs - new).detach() * new)
    torch.cat(losses).mean().backward()
    toy.assert_same_gradients([actual], [flatten_gradient(student)])


def test_distillation_reduces_teacher_kl_and_has_no_gradient_from_itself(task, tmp_path):
    [gradient] = toy.record_gradients(distill, task, tmp_path / "self", teacher=task["model"], steps=1)
    assert gradient.norm() < 1e-5
    settings = dict(steps=15, group_size=1, prompts_per_step=32, learning_rate=3e-3, save_every=0)
    rows = toy.read_log(toy.train(distill, toy.build_args(distill, task), tmp_path / "other", **settings))
    assert fmean(row["teacher_kl"] for row in rows[-3:]) < rows[0]["teacher_kl"] / 2


def test_loop_loss_matches_formula():
    args, mask = multi_turn.Args(group_size=4), pad_rows([[1.0] * len(row) for row in NEW])
    mask[1, 1:3] = 0  # the environment's tokens
    batch = build_batch(
        multi_turn, mask, group=torch.arange(8) // 4, sampler_logprobs=pad_rows(OLD), old_logprobs=pad_rows(OLD)
    )
    batch.episode = torch.arange(8)
    batch.advantages = multi_turn.compute_advantages(torch.tensor(CORRECT), batch, args)
    batch.weights = multi_turn.loss_weights(mask, batch.episode, args)

    def compute_token_loss(i, t, new):
        others = fmean(CORRECT[j] for j in range(8) if j // 4 == i // 4 and j != i)
        return (
            mask[i, t].item()
            * compute_clipped_loss(new, OLD[i][t], CORRECT[i] - others, 1 / 1.1, 1.1)
            / sum(mask[i].tolist())
            / 8
        )

    assert_formula(multi_turn.compute_loss, batch, args, compute_token_loss)


@pytest.mark.parametrize(
    "script, change, message",
    [
        (distill, dict(teacher="HuggingFaceTB/SmolLM2-135M-Instruct"), "different tokenizer"),
        (distill, dict(teacher="/no/teacher"), "/no/teacher won't load"),
        (distill, dict(method="kdrl", group_size=1), "--group-size"),
        (distill, dict(method="kdrl", dataset=("examples/review_openings.csv",), reward=()), "needs an answer"),
        (chord, dict(expert_column="nope"), "--expert-column"),
        (chord, dict(expert_dataset=[{"prompt": "a", "numbers": [1, 2]}], expert_column="numbers"), "--expert-column"),
        (chord, dict(mu_start=2), "--mu-start is 2.0; make it at most 1"),
        (cispo, dict(retire_at=0), "--retire-at"),
        (forking_tokens, dict(forking_fraction=20), "--forking-fraction"),
        (ttrl, dict(vote_factor=0), "--vote-factor"),
        (multi_turn, dict(max_episode_tokens=3), "--max-episode-tokens is 3; make it at least 6"),
        (multi_turn, dict(environment="chess"), "calculator, guessing-game"),
        (multi_turn, dict(environment=toy.get_environment_spec("Missing")), "Chatty, OneTurn"),
        (multi_turn, dict(environment=toy.get_environment_spec("NeedsArguments")), "missing 1 required"),
        (multi_turn, dict(max_prompt_tokens=2), "--max-prompt-tokens"),
    ],
)
def test_train_rejects_invalid_input_before_loading_model(script, change, message, task, tmp_path):
    with patch.object(script, "load_model", side_effect=AssertionError), pytest.raises(InputError, match=message):
        toy.train(script, toy.build_args(script, task), tmp_path / "run", **change)
