"""Methods that use demonstrations: GHPO, Prefix-RFT, RLEP, ReLIFT and SASR."""

import math
import random
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
import transformers

import grpo
import toy
from examples import collect_successes
from naive import NaiveStep, write_rows
from plainrl import InputError
from variants import hints, relift

SPARSE_REWARD_FLAGS = dict(reward=(toy.get_reward_spec("few_prompts_only"),), prompts_per_step=8)


@pytest.fixture
def task(variant_task):
    return variant_task | dict(num_minibatches=1)


@pytest.fixture
def solutions(task):
    """Each prompt's demonstration, as token ids with the EOS."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(task["model"])
    rows = toy.read_log(Path(task["model"]).parent, "prompts")
    return {tuple(tokenizer.encode(row["prompt"])): [*tokenizer.encode(row["solution"]), toy.EOS] for row in rows}


def compute_grpo_loss(step):
    return -sum(row["grpo"] * row["new"].mean() for row in step.rows) / len(step.rows)


def test_ghpo_extends_hint_while_group_is_all_incorrect(task, solutions, tmp_path):
    task = task | dict(
        steps=1, prompts_per_step=20, group_size=2, eval_every=1, eval_dataset=("examples/questions.csv",)
    )
    [actual] = toy.record_gradients(hints, task, tmp_path / "hints", hint_intro="k")
    baseline = NaiveStep(toy.train(grpo, task, tmp_path / "grpo"), task["model"])
    step, levels = NaiveStep(tmp_path / "hints", task["model"]), []
    for group, baseline_group in zip(step.groups, baseline.groups, strict=True):
        question = baseline_group[0]["prompt_ids"]
        if any(row["reward"] for row in baseline_group):
            assert [row["completion_ids"] for row in group] == [row["completion_ids"] for row in baseline_group]
            continue
        solution_ids = solutions[tuple(question)][:-1]
        options = [
            [*question, toy.WORDS.index("k"), *solution_ids[: math.ceil(f * len(solution_ids))]]
            for f in (0.25, 0.5, 0.75)
        ]
        assert group[0]["prompt_ids"] in (options if any(row["reward"] for row in group) else options[-1:])
        levels.append(options.index(group[0]["prompt_ids"]))
    assert len(set(levels)) > 1
    step.assert_gradient(actual, compute_grpo_loss(step))
    hints_metrics, grpo_metrics = toy.read_log(tmp_path / "hints")[-1], toy.read_log(tmp_path / "grpo")[-1]
    assert (
        hints_metrics["unaided_reward"] == grpo_metrics["reward"]
        and hints_metrics["helped_fraction"] == len(levels) / 20
    )
    evaluated = [
        [row["prompt_ids"] for row in toy.read_log(tmp_path / run, "eval_samples")] for run in ("hints", "grpo")
    ]
    assert evaluated[0] == evaluated[1]


def test_hint_is_appended_to_user_message():
    args = hints.Args(hint_fractions=(0.5,), eval_every=0)
    tokenizer = hints.load_tokenizer(args)
    prompt = hints.load_prompts(args, tokenizer)[0].get_prompt(0)
    answers = {tuple(prompt.ids): [tokenizer.encode("one two three four<|im_end|>")]}
    [[hinted]] = hints.build_hinted_prompts([prompt], answers, args, tokenizer).values()
    expected_suffix = "?\n\nA right answer begins like this: one two<|im_end|>\n<|im_start|>assistant\n"
    assert tokenizer.decode(hinted).endswith(expected_suffix)


def test_prefix_rft_gradient_matches_naive(task, solutions, tmp_path):
    settings = dict(method="prefix", prefix_max=0.7, advantage_scale="none", trained_fraction=0.4)
    [actual] = toy.record_gradients(hints, task, tmp_path, steps=1, prompts_per_step=12, **settings)
    step, prefix_entropies = NaiveStep(tmp_path, task["model"]), []
    for *_, row in step.groups:
        solution = solutions[tuple(row["prompt_ids"])]
        row["prefix_length"] = int(0.7 * len(solution))
        assert (
            row["completion_ids"][: row["prefix_length"]] == solution[: row["prefix_length"]]
            and len(row["completion_ids"]) <= 6
        )
        prefix_entropies += row["entropy"][: row["prefix_length"]].tolist()
    threshold, loss = sorted(prefix_entropies)[-math.ceil(0.4 * len(prefix_entropies))] - 1e-4, 0
    for row in step.rows:
        loss_mask = (torch.arange(len(row["new"])) >= row.get("prefix_length", 0)) | (row["entropy"] >= threshold)
        loss = loss - (row["centred"] * row["new"] * loss_mask).mean() / 48
    step.assert_gradient(actual, loss)
    [metrics] = toy.read_log(tmp_path)
    assert (
        metrics["generated_tokens"] == step.token_count - len(prefix_entropies)
        and metrics["sampler_logprob_gap"] < 1e-5
    )
    assert metrics["unaided_reward"] == pytest.approx(
        sum(r["reward"] for r in step.rows if "prefix_length" not in r) / 36
    )


def test_prefix_minimum_follows_cosine_decay():
    args = hints.Args(method="prefix", prefix_decay_steps=10, max_new_tokens=999)
    for step, minimum in [(1, 95), (6, 50), (11, 5), (99, 5)]:
        samples = [hints.sample_prefixes([[4] * 100], step, random.Random(seed), args) for seed in range(400)]
        lengths = [len(group[-1]) for group in samples]
        assert minimum - 1 <= min(lengths) <= minimum + 1 and 94 <= max(lengths) <= 95 and not any(samples[0][:-1])


def test_rlep_replays_correct_samples_of_earlier_run(task, tmp_path):
    first = toy.train(grpo, task, tmp_path / "first", steps=5, group_size=16, learning_rate=0)
    collect_successes.main(first, tmp_path / "store.jsonl")
    correct_rows = [row for row in toy.read_log(first, "samples") if row["reward"] and not row["truncated"]]
    stored = {(row["prompt"], row["completion"]) for row in correct_rows}
    settings = dict(method="replay", expert_dataset=(str(tmp_path / "store.jsonl"),), loss_aggregation="token")
    [actual] = toy.record_gradients(hints, task, tmp_path / "second", steps=1, prompts_per_step=20, seed=2, **settings)
    step, counts = NaiveStep(tmp_path / "second", task["model"]), []
    for group in step.groups:
        counts.append(min(2, sum(prompt == group[0]["prompt"] for prompt, _ in stored)))
        assert {(row["prompt"], row["completion"]) for row in group[4 - counts[-1] :]} <= stored
    assert set(counts) == {0, 1, 2} and toy.read_log(tmp_path / "second")[0]["helped_fraction"] == sum(counts) / 80
    step.assert_gradient(actual, -sum(row["grpo"] * row["new"].sum() for row in step.rows) / step.token_count)


BASELINE_FLAGS = SPARSE_REWARD_FLAGS | dict(
    num_minibatches=2, advantage_scale="none", loss_aggregation="token", entropy_coef=0
)


@pytest.fixture(scope="module")
def grpo_gradients(variant_task, tmp_path_factory):
    return toy.record_unsaved_gradients(grpo, variant_task | BASELINE_FLAGS, tmp_path_factory.mktemp("grpo"))


@pytest.mark.parametrize(
    "script, flags",
    [
        (hints, dict(hint_fractions=())),
        (hints, dict(method="prefix", prefix_min=0, prefix_max=0)),
        (hints, dict(method="replay", replayed=0)),
        (relift, dict(experts_per_update=99)),
        (relift, dict(method="sasr", imitation_steps=0)),
    ],
    ids=["GHPO", "Prefix-RFT", "RLEP", "ReLIFT", "SASR"],
)
def test_script_equals_grpo_without_demonstrations(script, flags, task, grpo_gradients, tmp_path):
    toy.assert_same_gradients(
        toy.record_unsaved_gradients(script, task | BASELINE_FLAGS, tmp_path, **flags), grpo_gradients
    )


def compute_sft_loss(model, pairs, entropy_coef):
    losses = []
    for prompt, answer in pairs:
        all_logprobs = model(torch.tensor([[*prompt, *answer]])).logits[0, len(prompt) - 1 : -1].log_softmax(1)
        losses.append(
            -all_logprobs[range(len(answer)), answer] + entropy_coef * (all_logprobs.exp() * all_logprobs).sum(1)
        )
    return torch.cat(losses).mean()


def test_relift_alternates_two_optimizers(task, solutions, tmp_path):
    settings = dict(steps=3, experts_per_update=7, entropy_coef=0.1, learning_rate=1e-3, max_grad_norm=1e6)
    run_directory = toy.train(relift, task | SPARSE_REWARD_FLAGS, tmp_path, **settings)
    model, unsolved, demonstration_counts = toy.load_model(task["model"]), [], []
    optimizers = [torch.optim.AdamW(model.parameters(), 1e-3, weight_decay=0) for _ in range(2)]

    def apply_update(optimizer, loss):
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

    for step_number in (1, 2, 3):
        with patch.object(toy, "load_model", return_value=model):
            step = NaiveStep(run_directory, None, step_number)
        losses = [-row["centred"] * row["new"] - 0.1 * row["entropy"] for row in step.rows]
        apply_update(optimizers[0], torch.cat(losses).mean())
        unsolved += [tuple(group[0]["prompt_ids"]) for group in step.groups if not any(row["reward"] for row in group)]
        demonstration_counts.append(7 * (len(unsolved) >= 7))
        if demonstration_counts[-1]:
            apply_update(optimizers[1], compute_sft_loss(model, [(ids, solutions[ids]) for ids in unsolved[-7:]], 0.1))
            del unsolved[-7:]
    assert [row["demonstrations"] for row in toy.read_log(run_directory)] == demonstration_counts and sum(
        demonstration_counts
    ) >= 14
    weights = [
        torch.cat([p.flatten() for p in m.parameters()]) for m in (toy.load_model(run_directory / "model"), model)
    ]
    assert (weights[0] - weights[1]).abs().mean() < 1e-6


def test_sasr_runs_initial_sft_then_samples_step_type(task, solutions, tmp_path):
    settings = dict(method="sasr", steps=12, imitation_steps=2, gamma=0.5, experts_per_update=99, entropy_coef=0)
    first, *_ = toy.record_gradients(relift, task, tmp_path, **settings)
    step = NaiveStep(tmp_path, task["model"])
    step.assert_gradient(first, compute_sft_loss(step.model, solutions.items(), 0))
    rows = toy.read_log(tmp_path)
    assert rows[0]["expert_grad_norm"] == pytest.approx(first.norm().item(), rel=1e-4)
    g0 = g = rows[1]["expert_grad_norm"]
    for row in rows[2:]:
        assert row["imitation_chance"] == pytest.approx(g / (g + 0.5 * g0))
        assert ("reward" in row) != ("expert_nll" in row)
        g = row.get("expert_grad_norm", g)
    assert {"reward" in row for row in rows[2:]} == {True, False}


def test_alternate_runs_sft_every_second_step():
    args = relift.Args(method="alternate", imitation_steps=2)
    assert [relift.compute_sft_probability(step, [], args) for step in range(1, 7)] == [1, 1, 0, 1, 0, 1]


@pytest.mark.parametrize("script", [hints, relift], ids=toy.get_script_name)
@pytest.mark.parametrize("columns", [{}, {"answer": "1"}, {"answer": "1", "solution": ""}], ids=str)
def test_train_rejects_missing_demonstrations_before_loading_model(script, columns, task, tmp_path):
    dataset = write_rows(tmp_path / "bare.jsonl", [{"prompt": f"a {word}"} | columns for word in "bcd"])
    with patch.object(script, "load_model", side_effect=AssertionError), pytest.raises(InputError, match="`solution`"):
        toy.train(script, task, tmp_path / "run", dataset=dataset)


def test_hints_rejects_demonstrations_of_other_prompts(task, tmp_path):
    experts = write_rows(tmp_path / "other.jsonl", [{"prompt": "a a", "solution": "b b", "answer": "1"}])
    with pytest.raises(InputError, match="the very same prompts"):
        toy.train(hints, task, tmp_path / "run", expert_dataset=experts)
