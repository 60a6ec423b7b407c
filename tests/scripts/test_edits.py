"""Edits that a researcher would make, each applied to a copy of a script. None may fail silently."""

import annotationlib
import importlib.util
import itertools
import json
import re
import sys
from pathlib import Path
from statistics import fmean
from unittest.mock import patch

import pytest
import torch

import grpo
import toy
from plainrl import InputError
from plainrl.hardware import fused_head
from utils import packing

LOSS = "    return (losses * batch.weights).sum(), metrics\n"
LOOP = "        # 1. Sample a group of completions"
ADVANTAGES = "        # 2. Turn the scores"
ENABLE_ENTROPY = ("    return args.entropy_coef != 0\n", "    return True\n")  # an edit of needs_entropy
# Most groups have zero reward variance.
SPARSE_REWARD = dict(reward=(toy.get_reward_spec("few_prompts_only"),), prompts_per_step=8, learning_rate=0.1)


def parse_hunks(diff):
    """Return the old and the new text of each hunk of `diff`."""
    return [
        tuple("".join(line[1:] for line in hunk.splitlines(True) if line[0] in signs) for signs in (" -", " +"))
        for hunk in diff.split("@@\n")
    ]


def read_edits(page):
    """Return the hunks of the first diff in each section of `page`, by heading."""
    sections = re.findall(r"^#+ (.*)\n((?:(?!#+ ).*\n)*)", (toy.ROOT / "docs" / page).read_text(), re.M)
    diffs = {title: re.search(r"```diff\n(.*?)```", text, re.S) for title, text in sections}
    return {title: parse_hunks(diff[1]) for title, diff in diffs.items() if diff}


MANUAL = read_edits("editing.md") | read_edits("lab.md")


@pytest.fixture
def load_edited(tmp_path, monkeypatch):
    """A function that applies (old, new) replacements to a copy of a script, and imports the copy."""
    names = (f"edited_{index}" for index in itertools.count())

    def load(*changes, script="grpo.py"):
        text = (toy.ROOT / script).read_text()
        for old, new in changes:
            assert text.count(old) == 1, old
            text = text.replace(old, new)
        name = next(names)
        (tmp_path / f"{name}.py").write_text(text)
        monkeypatch.syspath_prepend(tmp_path)
        spec = importlib.util.spec_from_file_location(name, tmp_path / f"{name}.py")
        monkeypatch.setitem(sys.modules, name, importlib.util.module_from_spec(spec))
        spec.loader.exec_module(sys.modules[name])
        return sys.modules[name]

    return load


def insert_before(line, new):
    return line, f"{new}\n{line}"


def compare_paths(script, task, directory):
    """Assert that --no-share-prefix changes no gradient or metric. Return the gradients and the samples."""
    fast = toy.record_gradients(script, task, directory / "fast")
    unoptimised = toy.record_gradients(script, task, directory / "unoptimised", share_prefix=False)
    toy.assert_same_gradients([torch.cat(fast)], [torch.cat(unoptimised)])
    for fast_row, expected_row in zip(
        toy.read_log(directory / "fast"), toy.read_log(directory / "unoptimised"), strict=True
    ):
        names = [
            name
            for name in fast_row | expected_row
            if not re.search(r"^(time|system)/|logprob_gap$|^skipped_fraction$", name)
        ]
        assert {name: fast_row[name] for name in names} == pytest.approx(
            {name: expected_row[name] for name in names}, 1e-3, 1e-5
        )
    return fast, toy.read_log(directory / "fast", "samples")


def compute_expected_gradient(task, samples, factor):
    """Return the first step's gradient, where `factor(row)` multiplies each sample's mean negative log-prob."""
    model = toy.load_model(task["model"])
    samples = [row for row in samples if row["step"] == 1]
    for row in samples:
        logprobs = toy.compute_reference_logprobs(model, row["prompt_ids"], row["completion_ids"])
        sampled = torch.tensor(row.get("sampled", [1] * len(logprobs)), dtype=torch.bool)
        (-factor(row) * logprobs[sampled].mean() / len(samples)).backward()
    return [torch.cat([p.grad.flatten() for p in model.parameters()])]


def group_samples(samples):
    return [list(group) for _, group in itertools.groupby(samples, lambda row: (row["step"], row["group"]))]


# The manual's edits ===============================================================================


def test_manual_edits_all_have_tests():
    source = Path(__file__).read_text()
    assert set(re.findall(r'MANUAL\["(.*?)"\]', source)) == set(MANUAL)


def test_manual_edit_drops_negative_advantages(load_edited, task, tmp_path):
    _, samples = compare_paths(load_edited(*MANUAL["Copy, change, compare"]), task | dict(steps=1), tmp_path)
    original = [row["advantage"] for row in toy.read_log(toy.train(grpo, task, tmp_path / "grpo", steps=1), "samples")]
    assert min(original) < 0
    assert [row["advantage"] for row in samples] == pytest.approx([max(0, advantage) for advantage in original])


def test_manual_edit_removes_baseline(load_edited, task, tmp_path):
    gradients, samples = compare_paths(load_edited(*MANUAL["2. Remove the baseline"]), task, tmp_path)
    toy.assert_same_gradients(gradients[:1], compute_expected_gradient(task, samples, lambda row: row["reward"]))


def test_manual_edit_adds_length_penalty_without_warning(load_edited, task, tmp_path, capsys):
    task = task | dict(reward=(toy.get_reward_spec("constant"),), steps=3, learning_rate=1e-3)
    _, samples = compare_paths(load_edited(*MANUAL["A length penalty"]), task, tmp_path)
    for group in group_samples(samples):
        mean = fmean(len(row["completion_ids"]) for row in group)
        assert all(row["advantage"] > 0 for row in group if len(row["completion_ids"]) < mean)
    assert "teaches nothing" not in capsys.readouterr().err
    toy.train(grpo, task, tmp_path / "unedited")
    assert "teaches nothing" in capsys.readouterr().err


def test_manual_edit_uses_step_in_loss(load_edited, task, tmp_path):
    task = task | SPARSE_REWARD | dict(steps=3, entropy_coef=0.6)
    gradients, _ = compare_paths(load_edited(*MANUAL["The step number in the loss"]), task, tmp_path)
    annealed = load_edited(insert_before(LOOP, "        args.entropy_coef = 0.6 / step"))
    toy.assert_same_gradients(gradients, toy.record_gradients(annealed, task, tmp_path / "annealed"))


def test_manual_edit_supports_ragged_groups(load_edited, task, tmp_path):
    task = task | dict(prompts_per_step=8)
    gradients, samples = compare_paths(load_edited(*MANUAL["Uneven groups"]), task, tmp_path)
    groups = group_samples(samples)
    assert len({len(group) for group in groups}) > 1 and not any(row["truncated"] for row in samples)
    means = {(group[0]["step"], group[0]["group"]): fmean(row["reward"] for row in group) for group in groups}
    expected = compute_expected_gradient(task, samples, lambda row: row["reward"] - means[row["step"], row["group"]])
    toy.assert_same_gradients(gradients[:1], expected)


def test_manual_edit_adds_prefix_and_token_limit(load_edited, task, tmp_path):
    gradients, samples = compare_paths(load_edited(*MANUAL["A prefix and a token limit"]), task, tmp_path)
    prefixed = [group[0] for group in group_samples(samples)]
    assert all(
        row["completion_ids"][0] == toy.WORDS.index("<unk>") and row["sampled"][:2] == [0, 1] for row in prefixed
    )
    assert max(len(row["completion_ids"]) for row in prefixed) == 4
    toy.assert_same_gradients(gradients[:1], compute_expected_gradient(task, samples, lambda row: row["advantage"]))

    original = toy.read_log(toy.train(grpo, task, tmp_path / "grpo", steps=1), "samples")
    others = [(row, original_row) for row, original_row in zip(samples, original) if "sampled" not in row]
    assert len(others) == 12 and all(
        row["completion_ids"] == original_row["completion_ids"] for row, original_row in others
    )


def test_manual_edit_uses_column_and_reward_in_loss(load_edited, task, tmp_path):
    prompts = [row["prompt"] for row in toy.read_log(Path(task["dataset"][0]).parent, "prompts")]
    rows = [{"prompt": prompt, "answer": "17", "difficulty": i % 5} for i, prompt in enumerate(prompts)]
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    with patch.object(toy, "WORDS", [*toy.WORDS[:6], "17", "17.0", "17.00"]):
        model = toy.make_model(tmp_path / "model")
    task = task | dict(model=model, dataset=(str(tmp_path / "rows.jsonl"),), prompts_per_step=8, steps=1)
    task |= dict(reward=(toy.get_reward_spec("constant"), "math"), reward_weights=(1, 0))
    gradients, samples = compare_paths(load_edited(*MANUAL["A column or a reward in the loss"]), task, tmp_path)

    def get_imitation_weight(row):
        return 0.1 * (prompts.index(row["prompt"]) % 5) * row["parts"]["math"]

    assert not any(row["advantage"] for row in samples)  # so an unedited loss would skip them all
    toy.assert_same_gradients(gradients, compute_expected_gradient(task, samples, get_imitation_weight))


def test_manual_edit_checkpoints_additional_network(load_edited, task, tmp_path):
    register, renew = MANUAL["A further network in the checkpoint"]
    task = task | dict(kl_coef=0.1, steps=6, prompts_per_step=2)

    def train_and_resume(script, directory):
        toy.train(script, task, directory, steps=5)
        return toy.train(script, task, directory, resume=True)

    edited_script = load_edited(register, renew)
    compare_paths(edited_script, task, tmp_path)
    uninterrupted = toy.train(edited_script, task, tmp_path / "uninterrupted")
    assert [row["kl"] < 1e-6 for row in toy.read_log(uninterrupted)] == [True, False, False, False, False, True]
    assert toy.read_run_results(train_and_resume(edited_script, tmp_path / "saved")) == toy.read_run_results(
        uninterrupted
    )
    assert toy.read_log(train_and_resume(load_edited(renew), tmp_path / "unsaved"))[-1]["kl"] > 1e-3


# The fast path under any edit =====================================================================


@pytest.mark.parametrize(
    "term, minibatch_count",
    [
        ("logprobs", 1),
        ("(logprobs - old_logprobs) ** 2", 3),  # zero gradient until the first update
        ("(-logprobs - 3).relu()", 1),  # zero gradient except on unlikely tokens
        ("torch.where((ratio > 1.02) & (ratio < 1.2), ratio, 0)", 4),  # zero gradient outside a narrow range
        ("batch.entropy", 1),
        ("logprobs * batch.entropy.detach()", 1),
        ("(batch.entropy if batch.step > 1 else 0)", 1),
        ("(batch.entropy * (batch.group[:, None] == 3) if (batch.group == 3).any() else 0)", 1),
    ],
)
def test_fast_path_matches_unoptimised_with_advantage_free_term(term, minibatch_count, load_edited, task, tmp_path):
    task = task | SPARSE_REWARD | dict(num_minibatches=minibatch_count)
    changes = [insert_before(LOSS, f"    losses = losses + {term}"), *([ENABLE_ENTROPY] if "entropy" in term else [])]
    gradients, _ = compare_paths(load_edited(*changes), task, tmp_path)
    assert toy.read_log(tmp_path / "fast")[0]["zero_advantage_fraction"] > 0.5
    with pytest.raises(AssertionError):  # the term changes the gradient
        toy.assert_same_gradients(toy.record_gradients(grpo, task, tmp_path / "unedited"), gradients)


def test_fast_path_matches_unoptimised_with_stale_sample_term(load_edited, task, tmp_path):
    term = insert_before(LOSS, "    losses = losses + 0.1 * mismatch.detach() * logprobs")
    edited_script = load_edited(term, script="variants/async_rl.py")
    task = task | SPARSE_REWARD | dict(steps=3, lag=1)
    gradients, _ = compare_paths(edited_script, task, tmp_path)
    assert toy.read_log(tmp_path / "fast")[-1]["zero_advantage_fraction"] > 0.5
    with pytest.raises(AssertionError):
        toy.assert_same_gradients(toy.record_gradients(toy.async_rl, task, tmp_path / "unedited"), gradients)


def test_update_raises_when_skipped_completion_gets_advantage(load_edited, task, tmp_path):
    shift = insert_before("            update = batcher.backward(", "            batch.advantages += 0.1 * batch.mask")
    with pytest.raises(InputError, match="select_active_indices skipped it"):
        toy.train(load_edited(shift), task | SPARSE_REWARD, tmp_path / "fast")
    toy.train(load_edited(shift), task | SPARSE_REWARD, tmp_path / "unoptimised", share_prefix=False)


@pytest.mark.parametrize("share_prefix", [True, False])
def test_ref_logprobs_access_names_kl_coef_when_reference_is_missing(share_prefix, load_edited, task, tmp_path):
    edited_script = load_edited(insert_before(LOSS, "    losses = losses + batch.advantages * batch.ref_logprobs"))
    with pytest.raises(InputError, match="--kl-coef"):
        toy.train(edited_script, task | SPARSE_REWARD, tmp_path / "run", share_prefix=share_prefix)


@pytest.mark.parametrize("metric", ["logprobs.exp()", "batch.advantages.abs()"])  # the second allows skipping
def test_custom_metric_is_mean_over_all_tokens(metric, load_edited, task, tmp_path):
    task = task | SPARSE_REWARD | dict(steps=1)
    _, samples = compare_paths(load_edited(insert_before(LOSS, f'    metrics["custom"] = {metric}')), task, tmp_path)
    model = toy.load_model(task["model"])
    values = []
    for row in samples:
        probabilities = toy.compute_reference_logprobs(model, row["prompt_ids"], row["completion_ids"]).exp().tolist()
        values += probabilities if "logprobs" in metric else [abs(row["advantage"])] * len(probabilities)
    [row] = toy.read_log(tmp_path / "fast")
    assert row["zero_advantage_fraction"] > 0.5 and row["custom"] == pytest.approx(fmean(values), rel=1e-4)


def test_update_still_skips_when_term_is_multiple_of_advantage(load_edited, task, tmp_path):
    edited_script = load_edited(insert_before(LOSS, "    losses = losses + batch.advantages * logprobs**2"))
    with patch.object(packing, "pack_completions", wraps=packing.pack_completions) as pack:
        rows = toy.read_log(toy.train(edited_script, task | SPARSE_REWARD, tmp_path / "run", steps=1), "samples")
    assert sorted(pack.call_args.args[1]) == [i for i, row in enumerate(rows) if row["advantage"]] != []


# The entropy ======================================================================================


@pytest.mark.parametrize("family, micro_batch_tokens", [("llama", 6), ("gemma2", 1024)])
def test_entropy_bonus_gradient_matches_full_vocabulary_entropy(family, micro_batch_tokens, task, tmp_path):
    task = task | dict(model=toy.make_model(tmp_path / "start", family), reward=(toy.get_reward_spec("constant"),))
    settings = dict(steps=1, entropy_coef=0.3, temperature=0.7, micro_batch_tokens=micro_batch_tokens)
    actual = toy.record_gradients(grpo, task, tmp_path / "run", **settings)
    model, rows = toy.load_model(task["model"]), toy.read_log(tmp_path / "run", "samples")
    for row in rows:
        logits = model(torch.tensor([row["prompt_ids"] + row["completion_ids"]])).logits[0]
        p = (logits[len(row["prompt_ids"]) - 1 : -1] / 0.7).softmax(1)
        (0.3 * (p * p.log()).sum(1).mean() / len(rows)).backward()
    toy.assert_same_gradients(actual, [torch.cat([p.grad.flatten() for p in model.parameters()])])


@pytest.mark.parametrize("script", toy.SCRIPTS + toy.VARIANTS, ids=toy.get_script_name)
@pytest.mark.slow
def test_entropy_bonus_is_linear_in_entropy_coef_for_each_script(script, variant_task, tmp_path):
    task = toy.build_args(script, variant_task) | dict(steps=1, num_minibatches=1, update_epochs=1)
    first = task.get("critic_steps", 0)  # ArCHer's critic takes its own steps before the policy's
    none, some, twice = (
        toy.record_gradients(script, task, tmp_path / str(c), entropy_coef=c)[first] for c in (0, 1, 2)
    )
    toy.assert_same_gradients([twice - some], [some - none], 1e-3)


def test_entropy_is_not_computed_when_unused(task, tmp_path):
    with patch.object(fused_head, "compute_statistics", wraps=fused_head.compute_statistics) as compute_statistics:
        toy.train(grpo, task, tmp_path / "unused", kl_coef=0.1, num_minibatches=2)
        assert {call.args[2] for call in compute_statistics.call_args_list} == {False}  # with_entropy
        toy.train(grpo, task, tmp_path / "used", entropy_coef=0.1, steps=1)
        assert compute_statistics.call_args.args[2]


@pytest.mark.parametrize("share_prefix", [True, False])
def test_entropy_access_names_needs_entropy_when_not_computed(share_prefix, load_edited, task, tmp_path):
    edited_script = load_edited(insert_before(LOSS, "    losses = losses + batch.advantages * batch.entropy"))
    with pytest.raises(InputError, match=r"batch\.entropy.*needs_entropy"):
        toy.train(edited_script, task | SPARSE_REWARD, tmp_path / "run", share_prefix=share_prefix)


# Groups, flags and state ==========================================================================


@pytest.mark.parametrize("condition", ["i != 5", "i not in (1, 2, 7, 13)"])  # the second keeps 3 * 4 rows
def test_by_group_rejects_ragged_groups(condition, load_edited, task, tmp_path):
    edited_script = load_edited(
        insert_before(ADVANTAGES, f"        completions = [c for i, c in enumerate(completions) if {condition}]")
    )
    with pytest.raises(InputError, match="requires contiguous groups of equal size"):
        toy.train(edited_script, task, tmp_path / "run")


@pytest.mark.parametrize("condition, sizes", [("i >= 4", [4, 4, 4]), ("i % 4", [3, 3, 3, 3])])
def test_advantages_support_dropped_or_uniformly_shrunk_groups(condition, sizes, load_edited, task, tmp_path):
    edited_script = load_edited(
        insert_before(ADVANTAGES, f"        completions = [c for i, c in enumerate(completions) if {condition}]")
    )
    groups = group_samples(
        toy.read_log(toy.train(edited_script, task, tmp_path / "run", steps=1, advantage_scale="none"), "samples")
    )
    assert [len(group) for group in groups] == sizes
    for group in groups:
        mean = fmean(row["reward"] for row in group)
        assert [row["advantage"] for row in group] == pytest.approx([row["reward"] - mean for row in group], abs=1e-6)


def test_masked_completion_has_no_loss_but_counts_in_group_mean(load_edited, task, tmp_path):
    edited_script = load_edited(
        insert_before("        batch.advantages = compute_advantages(", "        batch.mask[::4] = 0")
    )
    task = task | dict(steps=1)
    gradients, _ = compare_paths(edited_script, task, tmp_path)
    original = toy.read_log(toy.train(grpo, task, tmp_path / "grpo"), "samples")
    unmasked = [row for group in group_samples(original) for row in group[1:]]
    toy.assert_same_gradients(gradients, compute_expected_gradient(task, unmasked, lambda row: row["advantage"]))


def test_sampler_and_trainer_follow_annealed_temperature(load_edited, task, tmp_path, capsys):
    edited_script = load_edited(insert_before(LOOP, "        args.temperature *= 0.5"))
    for steps in (1, 2):
        toy.train(edited_script, task, tmp_path / "run", steps=steps, resume=True, learning_rate=0, kl_coef=0.1)
    rows = toy.read_log(tmp_path / "run")
    assert all(row["sampler_logprob_gap"] < 1e-5 and abs(row["kl"]) < 1e-6 for row in rows)
    model, last = toy.load_model(task["model"]), toy.read_log(tmp_path / "run", "samples")[-16:]
    logprobs = torch.cat(
        [toy.compute_reference_logprobs(model, row["prompt_ids"], row["completion_ids"], 0.25) for row in last]
    )
    assert rows[-1]["entropy"] == pytest.approx(-logprobs.mean().item(), abs=1e-4)
    assert "WARNING" not in capsys.readouterr().err


def test_run_state_restores_deque_on_resume(load_edited, task, tmp_path):
    code = """        from collections import deque
        recent = run.state.setdefault("recent", deque(maxlen=2))
        recent.append(step)
        metrics["recent"] = sum(recent)"""
    edited_script = load_edited(insert_before("        # 4. Log", code))
    for steps in (2, 4):
        toy.train(edited_script, task, tmp_path / "run", steps=steps, resume=True)
    assert [row["recent"] for row in toy.read_log(tmp_path / "run")] == [1, 3, 5, 7]


def test_run_state_rejects_unloadable_value_at_first_save(load_edited, task, tmp_path):
    edited_script = load_edited(insert_before(LOOP, '        run.state["noise"] = random.Random(0)'))
    with pytest.raises(InputError, match="noise"):
        toy.train(edited_script, task, tmp_path / "run")


def test_validate_args_applies_only_declared_bounds(load_edited):
    flag = insert_before(
        "    # Optimiser\n", "    shift: float = -1.0  # a new flag\n    huge: int = 2**40  # another new flag\n"
    )
    edited_script = load_edited(flag)
    assert edited_script.Args(shift=-5).shift == -5 and edited_script.Args().huge == 2**40
    edited_script = load_edited(flag, ('"clip": 0}', '"clip": 0, "shift": -2}'))
    with pytest.raises(InputError, match=r"--shift is -5(\.0)?; make it at least -2"):
        edited_script.Args(shift=-5)


@pytest.mark.parametrize("script", toy.SCRIPTS + toy.VARIANTS, ids=toy.get_script_name)
def test_args_declares_bound_for_each_numeric_field(script):
    annotations = annotationlib.get_annotations(script.Args, format=annotationlib.Format.STRING)
    numeric_fields = [name for name, annotation in annotations.items() if annotation.startswith(("int", "float"))]
    assert len(numeric_fields) > 20
    for name in numeric_fields:
        with pytest.raises(InputError, match="make it at"):
            script.Args(**{name: -(10**12)})
        with pytest.raises(InputError):
            script.Args(**{name: float("nan")})
