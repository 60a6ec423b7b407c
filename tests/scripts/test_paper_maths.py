"""Test each paper's formula on precomputed values, and the limiting cases in which it equals its parent script."""

import itertools
import math
import random
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

import dapo
import grpo
import ppo
import toy
from examples import attempts_reward, patch_reward, pattern_reward
from examples.lab.working_rewards import right_steps
from paper_scripts import build_lab_task, load_paper, score_brevity, score_correctness
from plainrl import InputError
from plainrl.data import Prompt
from plainrl.data.tasks import chains
from plainrl.environments.nim import Nim
from utils.completions import Score, Turn, create_demonstration
from utils.dataset import load_prompts
from utils.tokenization import load_tokenizer
from variants import archer, distill, gspo, multi_turn, spiral

pytestmark = pytest.mark.usefixtures("accelerator")


def approx(values):
    return pytest.approx(values, abs=1e-4)


def to_tensor(values):
    return torch.tensor(values, dtype=torch.float32)


def build_batch(script, lengths, group_size=None, **fields):
    """Completions of these lengths, in one group or in groups of `size`. Every token has a weight of 1."""
    mask = (torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]).float()
    group = torch.arange(len(lengths)) // (group_size or len(lengths))
    batch = script.Batch(1, group, mask, -mask, advantages=mask.clone(), weights=mask)
    vars(batch).update(fields)
    return batch


def compute_paper_advantages(name, rewards, lengths=None, group_size=None, **flags):
    """Return the advantage of each completion's first token."""
    script = load_paper(name)
    batch = build_batch(script, lengths or [1] * len(rewards), group_size)
    return script.compute_advantages(to_tensor(rewards), batch, script.Args(**flags))[:, 0].tolist()


def compute_loss_and_gradient(script, advantage, new, old, sampler=None, fields=None, **flags):
    """Return one completion's loss, then its gradient by log-prob. `new`, `old` and `sampler` are probabilities."""
    logprobs = to_tensor([new]).log().requires_grad_()
    batch = build_batch(script, [len(new)], old_logprobs=to_tensor([old]).log(), **fields or {})
    batch.sampler_logprobs = to_tensor([sampler or old]).log()
    batch.advantages *= advantage
    loss, _ = script.compute_loss(logprobs, batch, script.Args(**flags))
    loss.backward()
    return [loss.item(), *logprobs.grad[0].tolist()]


def create_completion(ids, **fields):
    return replace(create_demonstration(Prompt([3], {}, "rows"), ids), **fields)


def train(name, directory, **flags):
    """Train the lab's model, and return the metrics and the samples."""
    run = toy.train(
        load_paper(name), build_lab_task(name, directory), directory / "run", log_samples=-1, save_every=0, **flags
    )
    return toy.read_log(run), toy.read_log(run, "samples")


def assert_same_run(name, parent, directory, paper_flags, parent_flags=None, **flags):
    """Assert that the paper with `paper_flags` has the gradients of its parent with `parent_flags`."""
    task = build_lab_task(name, directory) | dict(steps=2) | flags
    paper_gradients = toy.record_unsaved_gradients(load_paper(name), task | paper_flags, directory / "paper")
    shared = {flag: value for flag, value in task.items() if flag in parent.Args.__annotations__} | (parent_flags or {})
    toy.assert_same_gradients(paper_gradients, toy.record_unsaved_gradients(parent, shared, directory / "parent"))


# Losses of other trainers =============================================================================================


@pytest.mark.parametrize(
    "name, flags, weights",
    [
        ("icepop", {}, [0, 2, 0]),
        ("sequence_mask", {}, [0, 0, 0]),
        ("sequence_mask", {"max_weight": 5}, [4.8, 4.8, 4.8]),
        ("sequence_mask", {"geometric": True}, [0.4, 2, 6]),
        ("sequence_mask", {"geometric": True, "min_weight": 0.999, "max_weight": 1.001}, [0, 0, 0]),
        ("off_policy_mask", {}, [0.4, 2, 2]),
    ],
)
def test_masks_weight_tokens_by_sampler_mismatch(name, flags, weights):
    old = [0.04, 0.2, 0.6]
    assert compute_loss_and_gradient(load_paper(name), -1, old, old, [0.1] * 3, **flags)[1:] == approx(weights)


@pytest.mark.parametrize("name", ["icepop", "sequence_mask", "off_policy_mask", "dual_clip", "sapo", "dppo"])
@pytest.mark.parametrize("advantage", [1.5, -0.5])
def test_loss_has_grpo_gradient_when_on_policy(name, advantage):
    p = [0.1, 0.5, 1.0]
    expected = compute_loss_and_gradient(grpo, advantage, p, p)[1:]
    assert compute_loss_and_gradient(load_paper(name), advantage, p, p)[1:] == approx(expected)


@pytest.mark.parametrize("advantage, sampler, gradient", [(-1, 0.2, 0), (-1, 0.15, 2 / 3), (1, 0.2, -0.5)])
def test_off_policy_mask_drops_drifted_completion_if_advantage_is_negative(advantage, sampler, gradient):
    assert compute_loss_and_gradient(load_paper("off_policy_mask"), advantage, [0.1], [0.1], [sampler])[1] == approx(
        gradient
    )


@pytest.mark.parametrize(
    "advantage, ratio, expected", [(-1, 5, [3, 0]), (-1, 2, [2, 2]), (-1, 0.5, [0.8, 0]), (1, 5, [-1.2, 0])]
)
def test_dual_clip_bounds_loss_only_if_advantage_is_negative(advantage, ratio, expected):
    assert compute_loss_and_gradient(load_paper("dual_clip"), advantage, [0.1 * ratio], [0.1]) == approx(expected)


@pytest.mark.parametrize("divergence", ["tv", "kl"])
def test_dppo_masks_by_probability_change_instead_of_ratio(divergence):
    new, old = [0.05, 0.98], [0.01, 0.82]
    assert compute_loss_and_gradient(load_paper("dppo"), 1, new, old, divergence=divergence)[1:] == approx([-5, 0])
    assert compute_loss_and_gradient(load_paper("dppo"), -1, new, old, divergence=divergence)[1:] == approx(
        [5, 0.98 / 0.82]
    )
    assert compute_loss_and_gradient(grpo, 1, new, old)[1:] == approx([0, -0.98 / 0.82])


def test_sapo_gate_matches_formula():
    assert compute_loss_and_gradient(load_paper("sapo"), 1, [0.3], [0.2]) == approx([-2.4898, -1.4100])
    assert compute_loss_and_gradient(load_paper("sapo"), -1, [0.3], [0.2])[0] == approx(
        4 / 1.05 / (1 + math.exp(-0.525))
    )


def test_gspo_applies_importance_weight_per_token():
    old = [0.05, 0.15]
    assert compute_loss_and_gradient(gspo, 1, old, old, [0.1, 0.1])[1:] == approx([-0.5, -1.5])


@pytest.mark.parametrize("scale", [10, 0.1])
def test_gdpo_is_invariant_to_reward_scale(scale):
    assert compute_paper_advantages("gdpo", [[1, scale], [1, 0], [0, 0], [0, 0]]) == approx(
        [1.3321, 0.2061, -0.7691, -0.7691]
    )


def test_gdpo_whitens_over_tokens_and_ignores_missing_reward():
    assert compute_paper_advantages("gdpo", [[1, math.nan], [0, 5]], lengths=[1, 3]) == approx([1.5, -0.5])
    assert compute_paper_advantages("gdpo", [[1, 0], [0, 1]], reward_weights=(1, 2)) == approx([-0.7071, 0.7071])
    assert compute_paper_advantages("gdpo", [[0.7, 0.1]] * 7) == [0] * 7


def test_maxrl_divides_by_group_mean():
    assert compute_paper_advantages("maxrl", [1, 0, 0, 0, 0, 0, 0, 0], group_size=4) == approx(
        [3, -1, -1, -1, 0, 0, 0, 0]
    )
    with pytest.raises(InputError, match="rewards of 0 or more"):
        compute_paper_advantages("maxrl", [1, -1])


def test_maxrl_averages_loss_over_tokens():
    script = load_paper("maxrl")
    assert script.loss_weights(build_batch(script, [1, 3]).mask, script.Args()).tolist() == [[0.25, 0, 0], [0.25] * 3]


# Teachers =============================================================================================================


def test_sdpo_conditions_teacher_on_other_correct_completion(tmp_path):
    script = load_paper("sdpo")
    args = script.Args(**build_lab_task("sdpo", tmp_path))
    tokenizer = load_tokenizer(args)
    prompt = load_prompts(args, tokenizer)[0].get_prompt(0)
    correct = replace(create_demonstration(prompt, [5, 1]), text="21 22", score=Score(1, 1, {}))
    incorrect = replace(correct, text="3", score=Score(0, 0, {}))
    other_group = replace(incorrect, group=1)
    group = [correct, incorrect, other_group]
    inputs = [script.condition_on_example(c, group, tokenizer, args) for c in group]
    assert inputs[0] is correct and inputs[2] is other_group and inputs[1].ids == incorrect.ids
    assert f"{prompt.row['prompt']} 21 22" in tokenizer.decode(inputs[1].prompt.ids)


@pytest.mark.parametrize("name, flags", [("sdpo", dict(divergence="sampled")), ("sdft", dict(method="distill"))])
def test_sampled_self_distillation_has_zero_gradient_without_hint(name, flags, tmp_path, monkeypatch):
    monkeypatch.setattr(Prompt, "build_hinted_row", lambda prompt, _: prompt.row)
    [row] = toy.read_log(toy.train(load_paper(name), build_lab_task(name, tmp_path) | flags, tmp_path / "run"))
    assert row["taught_fraction"] > 0 and row["grad_norm"] < 1e-4


def compute_reference_distribution(model, prompt_ids, completion_ids):
    """The probabilities over the vocabulary at each position of the completion, from the model's own forward pass."""
    return model(torch.tensor([prompt_ids + completion_ids])).logits[0, len(prompt_ids) - 1 : -1].softmax(1)


def record_teacher_prompts(script, monkeypatch):
    """Return a list that receives each completion's teacher prompt ids, or None if it has no example."""
    teacher_prompts = []
    condition_on_example = script.condition_on_example

    def record_teacher_prompt(completion, *arguments):
        conditioned = condition_on_example(completion, *arguments)
        teacher_prompts.append(None if conditioned is completion else conditioned.prompt.ids)
        return conditioned

    monkeypatch.setattr(script, "condition_on_example", record_teacher_prompt)
    return teacher_prompts


@pytest.mark.parametrize("name", ["sdft", "sdpo"])
def test_self_distillation_gradient_matches_divergence_over_vocabulary(name, tmp_path, monkeypatch):
    script, task = load_paper(name), build_lab_task(name, tmp_path)
    teacher_prompts = record_teacher_prompts(script, monkeypatch)
    flags = dict(group_size=3, temperature=1.0, log_samples=-1, micro_batch_tokens=60, entropy_coef=0.1)
    [gradient] = toy.record_unsaved_gradients(script, task | flags, tmp_path / "run")
    model, rows = toy.load_model(task["model"]), toy.read_log(tmp_path / "run", "samples")
    token_count = sum(len(row["completion_ids"]) for row in rows)
    assert any(teacher_prompts)
    for row, teacher_prompt in zip(rows, teacher_prompts, strict=True):
        p = compute_reference_distribution(model, row["prompt_ids"], row["completion_ids"])
        q = compute_reference_distribution(model, teacher_prompt or row["prompt_ids"], row["completion_ids"]).detach()
        entropy_bonus = -0.1 * (p * p.log()).sum(1)
        if name == "sdft":
            loss = ((q * (q / p).log()).sum(1) - entropy_bonus)[3:].mean() / len(rows)
        else:  # the lab's vocabulary is smaller than top_k
            divergence = (p * (2 * p / (p + q)).log() + q * (2 * q / (p + q)).log()).sum(1) / 2
            loss = (divergence - entropy_bonus).sum() / token_count
        loss.backward()
    toy.assert_same_gradients([gradient], [torch.cat([p.grad.flatten() for p in model.parameters()])], 1e-3)


def test_sdpo_pools_tokens_outside_student_top_k():
    student, teacher = to_tensor([[[0.6, 0.3, 0.1]]]).log(), to_tensor([[[0.2, 0.1, 0.7]]]).log()
    # (0.6, 0.4) against (0.2, 0.8), with the mixture (0.4, 0.6)
    assert load_paper("sdpo").compute_jensen_shannon(student, teacher, top_k=1).item() == approx(0.0863)


@pytest.mark.parametrize("new, weight", [(0.15, 1.5), (0.5, 2)])
def test_sdpo_weights_divergence_by_truncated_ratio(new, weight):
    script = load_paper("sdpo")
    batch = build_batch(script, [1], old_logprobs=to_tensor([[0.1]]).log(), divergence=to_tensor([[0.25]]))
    batch.sampler_logprobs = batch.old_logprobs
    assert script.compute_loss(to_tensor([[new]]).log(), batch, script.Args())[0].item() == approx(0.25 * weight)


@pytest.mark.parametrize("name, rate", [("sdft", 0.01), ("sdpo", 0.05)])
def test_self_distillation_teacher_is_moving_average_of_policy(name, rate, tmp_path):
    task = build_lab_task(name, tmp_path)
    run = toy.train(load_paper(name), task, tmp_path / "run")
    weights = [entry["weight"] for entry in torch.load(run / "checkpoint" / "state.pt")["parameters"]]
    initial_weights = list(toy.load_model(task["model"]).parameters())
    policy_weights, teacher_weights = weights[: len(initial_weights)], weights[len(initial_weights) :]
    for initial, policy, teacher in zip(initial_weights, policy_weights, teacher_weights, strict=True):
        torch.testing.assert_close(teacher, (1 - rate) * initial + rate * policy, atol=1e-6, rtol=0)


def test_g_opd_extrapolates_teacher_and_equals_distill_at_1(tmp_path):
    script = load_paper("g_opd")
    batch = build_batch(script, [1], ref_logprobs=to_tensor([[-2]]), teacher_logprobs=to_tensor([[-0.4]]))
    assert script.compute_advantages(to_tensor([0]), batch, script.Args()).item() == approx(1.25 * 1.6 - 1)
    assert_same_run("g_opd", distill, tmp_path, dict(extrapolation=1))


@pytest.mark.parametrize("is_expert, p, q, loss", [(1, 0.36, 0.36, -0.5538), (0, 0.6, 0.2, -3)])
def test_rl_plus_reshapes_demonstration_ratio_without_clip(is_expert, p, q, loss):
    fields = {"expert_mask": to_tensor([[is_expert]])}
    assert compute_loss_and_gradient(load_paper("rl_plus"), 1, [p], [q], fields=fields) == approx([loss, loss])


def test_seele_bisects_then_fits_pass_rate_curve():
    estimate_hint_fraction = load_paper("seele").estimate_hint_fraction
    assert estimate_hint_fraction([(1.0, 1.0)]) == 0.5
    assert estimate_hint_fraction([(1.0, 1.0), (0.5, 0.1)]) == 0.75
    curve = [(fraction, 0.2 + 0.8 / (1 + math.exp(-8 * (fraction - 0.7)))) for fraction in (0.3, 0.6, 0.8, 1.0)]
    assert estimate_hint_fraction(curve) == approx(0.7 + math.log(0.3 / 0.5) / 8)


def test_seele_merges_rounds_into_one_group_with_shrinking_hints(tmp_path):
    _, samples = train("seele", tmp_path, group_size=2, rounds=2)
    assert [row["group"] for row in samples] == sorted(list(range(6)) * 4)
    assert [row["sampled"].count(0) for row in samples[:4]] == [7, 7, 4, 4]  # of a demonstration's 8 tokens


def test_a_lol_keeps_positive_advantages_and_clamps_ratio():
    script = load_paper("a_lol")
    args = script.Args(group_size=2)

    def create_scored(*pairs):
        return [create_completion([1], group=group, score=Score(reward, reward, {})) for group, reward in pairs]

    samples = create_scored((0, 1), (0, 0), (1, 0.2), (1, 0.2))
    offline = create_scored((0, 1), (0, 0.4), (1, 0.4), (1, math.nan))
    assert script.compute_advantages(offline, samples, args) == approx([0.5, 0, 0.2, 0])
    with pytest.raises(InputError, match="no answer outscores"):
        script.compute_advantages(offline[1:2], samples, args)
    for ref, weight in [([0.5, 0.4], 1.25), ([0.1, 0.1], 1.9), ([1, 1], 0.25)]:
        actual = compute_loss_and_gradient(script, 2, [0.5, 0.5], ref, fields={"ref_logprobs": to_tensor([ref]).log()})
        assert actual == approx([-2 * weight * math.log(0.25), -2 * weight, -2 * weight])


def test_rlgf_shares_prefix_in_group_and_equals_ppo_without_guide(tmp_path):
    _, samples = train("rlgf", tmp_path, guided_share=1)
    prefixes = {(row["group"], *row["completion_ids"][: row.get("sampled", [1]).index(1)]) for row in samples}
    assert len(prefixes) == 6 and len(set(map(len, prefixes))) > 2
    assert_same_run("rlgf", ppo, tmp_path, dict(guided_share=0), num_minibatches=1)


# Length ===============================================================================================================


def test_siri_cycles_token_limit_and_equals_dapo_if_constant(tmp_path):
    script = load_paper("siri")
    args = script.Args(max_new_tokens=16384, period=640)
    assert [script.get_token_limit(1 + steps, args) for steps in (0, 160, 320, 640)] == [16384, 12288, 8192, 16384]
    _, samples = train("siri", tmp_path, steps=2, period=2, least_share=0.25)
    assert max(len(row["completion_ids"]) for row in samples if row["step"] == 2) == 3
    assert_same_run("siri", dapo, tmp_path, dict(least_share=1), overlong_penalty=0)


def test_efficient_reasoning_penalises_only_correct_answers():
    script = load_paper("efficient_reasoning")
    is_correct = to_tensor([1, 1, 1, 0, 1, 0, 0, 0])
    penalties = script.compute_length_penalties(
        is_correct, build_batch(script, [10, 20, 30, 99] * 2, group_size=4), script.Args()
    )
    assert (is_correct - penalties).tolist() == approx([0.9773, 0.95, 0.9227, 0, 0.95, 0, 0, 0])


def test_cosine_reward_matches_formula():
    script = load_paper("cosine_reward")
    rewards = script.compute_length_rewards(
        to_tensor([1, 0]), build_batch(script, [25, 25]), script.Args(max_new_tokens=100)
    )
    assert rewards.tolist() == approx([0.8682, -0.8682])


def test_length_target_computes_fixed_and_adaptive_targets():
    script = load_paper("length_target")
    args = script.Args(max_new_tokens=32, group_size=6)
    assert script.compute_length_rewards(to_tensor([1, 1, 0]), build_batch(script, [8, 9, 1]), args).tolist() == [
        1.5,
        1,
        -0.5,
    ]
    is_correct = to_tensor([1, 0, 0, 0, 0, 0] + [1, 1, 0, 0, 0, 0] + [1, 1, 1, 1, 1, 1])
    targets = script.compute_adaptive_targets(
        is_correct, build_batch(script, [3, 7, 11, 15, 19, 23] * 3, group_size=6), args
    )
    assert targets[::6].tolist() == [24, 12, 8]  # the 1, 1/2 and 1/4 quantiles, rounded up to a multiple of 2


def test_rlsp_rewards_length_unless_truncated():
    script = load_paper("rlsp")
    bonuses = [
        script.compute_length_bonus(create_completion([5] * 5, finish_reason=end), script.Args(max_new_tokens=10))
        for end in ("token", None)
    ]
    assert bonuses == approx([0.1, 0])


def test_s_grpo_truncates_one_trace_and_halves_later_rewards(tmp_path):
    script = load_paper("s_grpo")
    rewards = script.compute_decaying_rewards(to_tensor([0, 1, 1, 0, 1]), build_batch(script, [1] * 5))
    assert rewards.tolist() == [0, 1, 0.5, 0, 0.25]
    _, samples = train("s_grpo", tmp_path)
    *exits, unmodified = [row for row in samples if row["group"] == 0]
    assert all(unmodified.get("sampled", [1]))
    traces = [row["completion_ids"][: row["sampled"].index(0)] for row in exits] + [unmodified["completion_ids"]]
    assert len(traces) == 8 and len(traces[0]) < len(traces[-1])
    assert all(later[: len(earlier)] == earlier for earlier, later in itertools.pairwise(traces))


def test_s_grpo_counts_only_reasoning_tokens(tmp_path):
    script = load_paper("s_grpo")
    tokenizer = load_tokenizer(script.Args(**build_lab_task("s_grpo", tmp_path)))
    tokenizer.add_tokens("</think>")
    trace = create_completion(tokenizer.encode("1 2 3 </think> 4 5", add_special_tokens=False))
    assert script.count_reasoning_tokens(trace, tokenizer) == 3


def test_thinkless_discounts_reasoning_and_weights_first_token_separately():
    script = load_paper("thinkless")
    assert script.compute_mode_rewards(to_tensor([1, 1, 0, 0]), to_tensor([0, 1, 0, 1]), script.Args()).tolist() == [
        1,
        0.5,
        -1,
        -1,
    ]
    weights = script.loss_weights(build_batch(script, [2, 4]).mask, script.Args())
    assert (1000 * weights).tolist() == [approx([0.5, 250, 0, 0]), approx([0.5, 250, 250, 250])]


def test_attempts_reward_discounts_second_attempt():
    texts = ["<think>a</think> 4", "<think>a</think> 3 <think>b</think> 4", "<think>a</think> 4 <think>b</think> 3"]
    assert [attempts_reward.first_attempt(text, "4")["score"] for text in texts] == [1, 0.7, 0]


# Entropy and stability ================================================================================================


def test_ead_anneals_temperature_and_equals_grpo_if_constant(tmp_path):
    script = load_paper("ead")
    temperatures = [script.compute_temperature(position, script.Args(max_new_tokens=100)) for position in (0, 50, 101)]
    assert temperatures == approx([1.2, 0.7517, 0.1])
    assert_same_run("ead", grpo, tmp_path, dict(hottest=1, coldest=1, stages=1))
    [row], samples = train("ead", tmp_path, hottest=1, coldest=1, stages=6)
    assert row["stale_logprob_gap"] < 1e-4 and max(len(sample["completion_ids"]) for sample in samples) > 6


def test_e3_increases_temperature_when_entropy_decreases():
    script = load_paper("e3")
    args = script.Args(steps=100)
    assert script.compute_next_temperature(0.4, 0.5, 40, 1, args) == approx(1.0447)
    assert script.compute_next_temperature(0.45, 0.5, 40, 100, args) == approx(1)


@pytest.mark.parametrize("penalty, bounds", [(1, [0.6, 1.2]), (2, [0.8, 1.6]), (9, [0.8, 2])])
def test_bapo_increases_bounds_until_advantages_balance(penalty, bounds):
    script = load_paper("bapo")
    actual = script.find_balanced_bounds(to_tensor([3, 0.78]), to_tensor([1.01, -penalty]), script.Args())
    assert list(actual) == approx(bounds)
    assert compute_loss_and_gradient(script, -1, [0.5], [0.1]) == approx([3, 0])


def test_bapo_equals_dapo_with_fixed_bounds(tmp_path):
    bounds = dict(low_range=(0.8, 0.8), high_range=(1.28, 1.28))
    assert_same_run(
        "bapo", dapo, tmp_path, bounds, dict(dynamic_sampling=False, overlong_penalty=0), learning_rate=1e-3
    )


@pytest.mark.parametrize(
    "flags, expected",
    [
        ({}, [0.5, 0, 0.5, -1]),
        ({"between_weight": 0}, [0, 0.5, 0, -0.5]),
        ({"between_weight": 0.5}, [0.25, 0.25, 0.25, -0.75]),  # R minus the group's mean
        ({"upper_weight": 0.9}, [0.55, -0.1, 0.55, -1]),
    ],
)
def test_canon_compares_group_halves(flags, expected):
    script = load_paper("canon")
    batch = build_batch(script, [1] * 4, sort_key=to_tensor([2, 4, 1, 3]))
    actual = script.compute_advantages(to_tensor([1, 1, 1, 0]), batch, script.Args(**flags))
    assert actual[:, 0].tolist() == approx(expected)


def test_stable_reinforce_clamps_ratio_and_masks_outliers():
    script = load_paper("stable_reinforce")
    assert compute_loss_and_gradient(script, -1, [0.5], [1e-6], kl_coef=0) == pytest.approx([1000, 0], abs=0.01)
    assert script.mask_outliers(to_tensor([-3.1, 2.9, 4]), script.Args()).tolist() == approx([0, 2.9, 0])


def test_nlpo_samples_and_scores_within_action_mask(tmp_path):
    script = load_paper("nlpo")
    logits = to_tensor([[0.05, 0.6, 0.25, 0.06, 0.04]]).log()
    for least_tokens, allowed in [(1, [0, 1, 1, 0, 1]), (3, [0, 1, 1, 1, 1])]:
        policy = script.MaskedPolicy(None, None, [4], script.Args(top_p=0.8, least_tokens=least_tokens))
        assert policy.build_action_mask(logits)[0].tolist() == allowed

    # The frozen copy initially equals the policy, so a tiny top_p allows only the argmax and the special tokens.
    rows, samples = train("nlpo", tmp_path, top_p=0.01, temperature=3, steps=2, copy_every=5)
    assert max(row["sampler_logprob_gap"] for row in rows) < 1e-4 and rows[0]["kl"] > 0.1
    model = toy.load_model(build_lab_task("nlpo", tmp_path)["model"])
    for prompt, ids in {(tuple(row["prompt_ids"]), tuple(row["completion_ids"])) for row in samples}:
        argmax_ids = model(torch.tensor([prompt + ids])).logits[0, len(prompt) - 1 : -1].argmax(1)
        assert all(token in (best, 0, 1, 2) for token, best in zip(ids, argmax_ids))


def test_nlpo_equals_ppo_without_mask(tmp_path):
    assert_same_run("nlpo", ppo, tmp_path, dict(top_p=1))


# Values ===============================================================================================================


@pytest.mark.parametrize("name", ["tbrm", "shiq"])
def test_bellman_loss_is_zero_at_optimal_policy(name):
    """Use 2 tokens and 2 positions. The optimal logits are the reference's plus the value of the next state."""
    script = load_paper(name)
    args = script.Args(beta=0.5)
    rewards, first_ref, second_ref = (
        to_tensor([[1, 0], [0.3, 0.6]]),
        to_tensor([0.2, -1]),
        to_tensor([[1, 2], [0.5, 0]]),
    )
    second = second_ref.log_softmax(1) + rewards / args.beta
    first = first_ref.log_softmax(0) + second.logsumexp(1)
    if name == "shiq":  # its logits keep the reference's own log-sum-exp
        first, second = first + first_ref.logsumexp(0), second + second_ref.logsumexp(1, keepdim=True)

    def compute_outputs(first, second):
        paths = list(itertools.product((0, 1), repeat=2))
        logprobs = to_tensor([[first.log_softmax(0)[a], second[a].log_softmax(0)[b]] for a, b in paths])
        return logprobs, to_tensor([[first.logsumexp(0), second[a].logsumexp(0)] for a, _ in paths])

    batch = build_batch(script, [2] * 4)
    batch.advantages = script.compute_advantages(rewards.flatten(), batch, args)
    batch.ref_logprobs, batch.ref_lse = compute_outputs(first_ref, second_ref)
    for shift, is_best in [(0, True), (0.3, False)]:
        logprobs, batch.lse = compute_outputs(first + shift, second)
        assert (script.compute_loss(logprobs, batch, args)[0] < 1e-9) == is_best


def test_tbrm_gradient_matches_unpacked_forward_passes(tmp_path):
    task = build_lab_task("tbrm", tmp_path) | dict(beta=0.5, log_samples=-1)
    [gradient] = toy.record_gradients(load_paper("tbrm"), task, tmp_path / "run")
    model = toy.load_model(task["model"])
    for row in toy.read_log(tmp_path / "run", "samples"):
        logprob = toy.compute_reference_logprobs(model, row["prompt_ids"], row["completion_ids"]).sum()
        value = model(torch.tensor([row["prompt_ids"]])).logits[0, -1].logsumexp(0)
        ((0.5 * (value + logprob - logprob.detach()) - row["reward"]) ** 2 / 6).backward()
    toy.assert_same_gradients([gradient], [torch.cat([p.grad.flatten() for p in model.parameters()])])


def test_rover_doubles_grpo_gradient_then_bootstraps_from_next_token(tmp_path):
    script = load_paper("rover")
    task = build_lab_task("rover", tmp_path) | dict(num_minibatches=1, loss_aggregation="token")
    [paper_gradients], [grpo_gradient] = (
        toy.record_gradients(module, task, tmp_path / module.__name__) for module in (script, grpo)
    )
    toy.assert_same_gradients([paper_gradients], [2 * grpo_gradient])
    fields = dict(uniform=to_tensor([[-9, -4]]), old_uniform=to_tensor([[-5, -4.5]]))
    assert compute_loss_and_gradient(script, 1, [0.5, 0.5], [0.5, 0.5], fields=fields) == approx([3.25, -3, -2])


def test_hl_gauss_target_mean_equals_return():
    script = load_paper("hl_gauss")
    args = script.Args()
    targets = script.compute_histograms(to_tensor([[0, 0.33, 1, 50]]), args)
    assert targets.sum(2).tolist() == [approx([1] * 4)]
    assert script.compute_expected_values(targets.log(), args)[0, :3].tolist() == approx([0, 0.33, 1])
    assert script.compute_expected_values(torch.zeros(51), args).item() == approx(0.5)


def test_vineppo_advantage_is_value_difference_per_step():
    script = load_paper("vineppo")
    values, starts = to_tensor([0.5, 0.75, 0.25, 0.4]), [[0, 2, 3], [0]]
    inputs = (to_tensor([0, 1]), values, starts, build_batch(script, [5, 2]))
    whitened = script.compute_advantages(*inputs, script.Args())  # the mean is 0.1, and the std 0.4378
    assert whitened.tolist() == [approx([0.3426, 0.3426, -1.3705, -0.7995, -0.7995]), approx([1.1421, 1.1421, 0, 0, 0])]
    actual = script.compute_advantages(*inputs, script.Args(whiten=False))
    assert actual.tolist() == [approx([0.25, 0.25, -0.5, -0.25, -0.25]), approx([0.6, 0.6, 0, 0, 0])]
    continuations = script.create_vines(
        [create_completion([5, 6, 7, 8, 1])], starts[:1], random.Random(1), script.Args(continuations=2)
    )
    assert [c.ids for c in continuations] == [[], [], [5, 6], [5, 6], [5, 6, 7], [5, 6, 7]]


def test_treerl_values_segment_by_descendant_leaves():
    script = load_paper("treerl")
    leaves = [create_completion(ids) for ids in ([9, 5, 6, 7], [9, 5, 6, 8], [9, 4, 1], [9, 3])]
    assert script.compute_advantages(to_tensor([1, 1, 0, 0]), leaves)[0].tolist() == approx([0, 0.7071, 0.7071, 0.5])
    trunk = create_completion([5, 6, 7, 8], logprobs=[-0.1, -2, -0.2, -1])
    assert [c.ids for c in script.fork_completion(trunk, random.Random(1), script.Args())] == [[5], [5, 6, 7]] * 2


def test_prime_adds_token_rewards_to_rloo_advantage():
    script = load_paper("prime")
    args = script.Args(group_size=2)
    batch = build_batch(script, [2, 1], token_rewards=torch.zeros(2, 2))
    for token_rewards, returns in [([[0, 0], [0, 0]], [1, 1, -1]), ([[0.3, 0.2], [-0.1, 9]], [2.4, 1.5, -1.7])]:
        batch.token_rewards = to_tensor(token_rewards)
        whitened = (to_tensor(returns) - to_tensor(returns).mean()) / to_tensor(returns).std()
        actual = script.compute_advantages(to_tensor([1, 0]), batch, args)
        assert actual[batch.mask > 0].tolist() == approx(whitened.tolist())
    batch = build_batch(script, [1], ref_logprobs=to_tensor([[-21]]), is_correct=to_tensor([1]))
    assert script.compute_grader_loss(to_tensor([[-1]]), batch, args)[0].item() == approx(0.3133)


def test_spo_ranks_only_all_incorrect_groups(tmp_path):
    solution = "7 *5 = 12 +3 = 15 *2 = 7"
    texts = [solution, "7 *5 = 12 +3 = 14 *2 = 7", "7 *5 = 11 +3 = 15 *2 = 7", ""]
    assert right_steps(texts, [solution] * 4) == approx([1, 1 / 3, 0, 0])

    def is_solved(prompts, **_):
        return [float(prompt.startswith("0 ")) for prompt in prompts]

    [row], samples = train("spo", tmp_path, reward=(is_solved,), advantage_scale="none", temperature=2)
    assert row["judged_fraction"] == approx(5 / 6) and row["grad_norm"] > 0
    for start in range(0, 48, 8):
        group = samples[start : start + 8]
        value = int(group[0]["prompt"].split()[0])
        demonstration = chains.to_row((value, ("+1", "*2")))["demonstration"]
        fractions = to_tensor(right_steps([sample["completion"] for sample in group], [demonstration] * 8)) * (
            value > 0
        )
        assert [sample["advantage"] for sample in group] == approx((fractions - fractions.mean()).tolist())


# Rewards and prompts ==================================================================================================


def test_laser_balances_classes_and_equals_grpo_with_zero_coefficients(tmp_path):
    script = load_paper("laser")
    weights = script.compute_class_weights(to_tensor([1, 0, 0, 0, 1]), to_tensor([1, 1, 1, 1, 0]))
    assert weights.tolist() == approx([2, *[2 / 3] * 3, 0])
    fields = dict(score_mask=to_tensor([[1]]), is_correct=to_tensor([1]), class_weights=to_tensor([2]), offset=-5)
    assert compute_loss_and_gradient(script, 0, [1], [1], fields=fields) == approx([0.1 * 2 * 0.25, -0.02])
    mixed = script.mix_advantages(to_tensor([2, 0, 0.1, 0]), build_batch(script, [1] * 4, group_size=2), script.Args())
    assert mixed[:, 0].tolist() == approx([0.9707, 0.8293, 1, 1])
    assert_same_run("laser", grpo, tmp_path, dict(score_coef=0, mix_weight=0, mix_after=0))


def test_reward_weights_follow_gradients_and_equal_grpo_for_identical_rewards(tmp_path):
    script = load_paper("reward_weights")
    gradients = [[to_tensor([1, 0]), to_tensor([1])], [to_tensor([0, 1]), to_tensor([0])]]
    log_weights = script.update_log_weights([0, 0], gradients, script.Args(learning_rate=1e-4))
    assert to_tensor(log_weights).exp().tolist() == approx([0.7311, 0.2689])
    identical_rewards = (score_correctness, lambda completions, answer, **_: score_correctness(completions, answer))
    assert_same_run("reward_weights", grpo, tmp_path, {}, reward=identical_rewards)


@pytest.mark.parametrize("floors, expected", [(False, [0.5, -0.2]), (True, [0.125, -0.05])])
def test_constrained_increases_multiplier_below_target(floors, expected):
    script = load_paper("constrained")
    assert script.update_multipliers([0, 0], to_tensor([0.3, 1]), script.Args(floors=floors)) == approx(expected)
    batch = build_batch(script, [1, 1], old_logprobs=to_tensor([[-1], [-2]]), ref_logprobs=to_tensor([[-2], [-2]]))
    actual = script.compute_advantages(to_tensor([[1, 0], [5, 5]]), to_tensor([0.5, 0.25]), batch)
    assert actual[:, 0].tolist() == approx([(0.5 - 1.25) * 0.7071, (1.25 - 0.5) * 0.7071])


def test_sec_favours_dataset_with_larger_advantages():
    script = load_paper("sec")
    assert script.compute_dataset_probabilities([0.4, 0.1], script.Args())[0] == approx(0.5744)
    values = {"rows": 0.2, "other": 0.3}
    script.update_values(values, [create_completion([1])] * 2, [1.5, -0.5])
    assert values == approx({"rows": 0.6, "other": 0.3})


def test_unsolved_samples_only_prompts_that_greedy_decoding_fails(tmp_path):
    def is_solved(prompts, **_):
        return [float(int(prompt.split()[0]) < 4) for prompt in prompts]

    [row], samples = train("unsolved", tmp_path, reward=(is_solved, score_brevity))
    assert row["solved_fraction"] == approx(4 / 6) and {sample["prompt"][0] for sample in samples} == {"4", "5"}


@pytest.mark.parametrize(
    "name, flags, loss",
    [
        ("online_dpo", {}, 0.5544),
        ("inpo", {"ref_share": 1}, (3 - 5) ** 2 * 0.1 / 2),  # IPO on sums
        ("inpo", {}, (3 / 3 + 2 * 2 / 3 - 5) ** 2 * 0.1 / 2),
        ("adpo", {"target_temperature": 0.01}, math.log(1 + math.exp(-0.2))),  # DPO, with the old policy as anchor
    ],
)
def test_pairwise_loss_matches_formula(name, flags, loss):
    """The chosen completion's log-prob margin has increased by 3 from the reference, and by 2 from the old policy."""
    script = load_paper(name)
    anchors = dict(ref_logprobs=to_tensor([[-7], [-5]]), old_logprobs=to_tensor([[-8], [-5]]))
    batch = build_batch(script, [1, 1], rewards=to_tensor([0, 1]), **anchors)
    args = script.Args(group_size=2, **flags)
    advantage, actual = script.compute_advantages(to_tensor([[-9], [-4]]), batch, 0.1, args)
    assert actual == approx(loss) and advantage[0] < 0 < advantage[1]
    batch.rewards = to_tensor([1, 1])
    assert not script.compute_advantages(batch.old_logprobs, batch, 0.1, args)[0].any()


def test_serl_accepts_only_novel_questions():
    script = load_paper("serl")
    assert script.compute_rouge_l(list("abcde"), list("axcbe")) == approx(0.6)
    known = ["What is 2 plus 3 ?"]
    assert script.is_novel("? 3 plus 2 is what", known) and not script.is_novel("what is 2 plus 4 ?", known)
    assert not script.is_novel(" ", known)


def test_serl_keeps_generated_questions_with_intermediate_agreement(tmp_path):
    [row], samples = train("serl", tmp_path, examples=1, request="", vote_factor=1)
    generated = [[s for s in samples if s["group"] == group and s["source"] == "written"] for group in range(6)]
    kept = [group for group in generated if 2 <= sum(sample["reward"] for sample in group) <= 6]
    assert row["own_questions"] == len(kept) > 0
    assert not any(sample["advantage"] for group in generated if group not in kept for sample in group)


def test_covo_rewards_early_and_consistent_answer(tmp_path):
    script = load_paper("covo")
    assert script.compute_trajectory_vector([True, False, True, True]) == approx(
        complex(0.75 * math.cos(0.5), 0.75 * math.sin(0.5))
    )
    args = script.Args(**build_lab_task("covo", tmp_path) | dict(answer_intro=""))
    tokenizer = load_tokenizer(args)

    def infer(_, queries):
        """Stub a model whose log-prob of an answer increases with the answer's count in the prompt."""
        return to_tensor([[query.prompt.ids.count(query.ids[0]) - query.ids[0] / 100 - 9] for query in queries])

    def score_texts(*texts):
        group = [create_completion([*tokenizer.encode(text), 1], text=text) for text in texts]
        return script.compute_covo_rewards(group, SimpleNamespace(infer=infer), None, tokenizer, args)

    assert score_texts("5 = 5 = 5", "5 = 7 = 7", "5 = 5 = 7 7 7", "=") == [1, 0, 0, 0]  # the majority answer gets 0
    assert score_texts("5 = 5", "7 = 5") == [0, 0]
    assert len(script.build_step_prefixes(create_completion(tokenizer.encode("= " * 40)), tokenizer, args)) == 15


def test_patch_reward_compares_patches_per_file():
    one = "diff --git a/x.py b/x.py\nindex 1..2\n--- a/x.py\n+++ b/x.py\n@@ -1 +1 @@\n-a = 1\n+a = 2\n"
    other = one.replace("x.py", "y.py")
    patches = [one + other, one, (one + other).replace("= 2", "= 3"), one.replace("x.py", "z.py"), "a = 2\n"]
    scores = [patch_reward.patch_similarity(f"Here:\n```diff\n{text}```", one + other) for text in patches]
    assert scores == approx([1, 0.5, 24 / 25, 0, -1])  # a file's hunk has 25 characters
    assert patch_reward.patch_similarity(f"<think>\n```diff\n{one}```", one) == -1


def test_pattern_reward_counts_phrases_once_and_penalises_repetition():
    reward = pattern_reward.reasoning_patterns
    assert len(set(pattern_reward.PHRASES)) == 40 and reward(", ".join(pattern_reward.PHRASES)) == 1
    assert reward("Wait, wait. Therefore the country is waiting.") == approx(0.1)
    assert reward("wait thus hence " + "a " * 21) == 0 < reward("wait thus hence " + "a " * 20)


# Agents ===============================================================================================================


def create_episode(script, rewards, **fields):
    """Each turn has one action token, followed by one observation token."""
    turns = [Turn("", "", (2 * k, 2 * k + 1), reward) for k, reward in enumerate(rewards)]
    return script.Episode(Prompt([3], {}, "rows"), 0, turns=turns, **fields)


def test_turn_penalty_increases_linearly_beyond_free_turns(tmp_path):
    script = load_paper("turn_penalty")
    args = script.Args(free_turns=6, max_turns=10)
    assert [script.compute_turn_penalty(turn_count, args) for turn_count in (5, 8, 10)] == [0, -0.5, -1]
    _, samples = train("turn_penalty", tmp_path, environment="guessing-game")
    for row in samples:
        assert row["turns"][-1]["reward"] == row["reward"] - (len(row["turns"]) - 1) / 2


@pytest.mark.parametrize("outcome, total", [(1, 1.2), (0, 0), (-1, -1)])
def test_gated_rewards_count_only_if_outcome_is_positive(outcome, total):
    script = load_paper("gated_rewards")
    e = create_episode(script, [0.1, 0.1, outcome], is_done=True)
    script.apply_gate(e, script.Args())
    assert e.total == approx(total)


def test_gated_rewards_ignore_last_turn_reward_if_episode_is_unfinished(tmp_path):
    [row], samples = train("gated_rewards", tmp_path, environment="doors", max_turns=1)
    assert row["reward"] == 0 < max(sample["reward"] for sample in samples)


def test_spa_rl_redistributes_reward_at_turn_ends():
    script = load_paper("spa_rl")
    args = script.Args(prompts_per_step=1, group_size=1)
    progress = to_tensor([[9, 0.2, 9, 0.3]]).requires_grad_()
    batch = build_batch(script, [4], ends=to_tensor([[0, 1, 0, 1]]), errors=to_tensor([0.2 + 0.3 - 1]))
    script.compute_progress_loss(progress, batch, args)[0].backward()
    assert progress.grad.tolist() == [approx([0, -1, 0, -1])]  # the gradient of (0.2 + 0.3 - 1)^2
    e = create_episode(script, [0, 1], infos=[{"valid": 1.0}, {}])
    script.redistribute_rewards([0.2, 0.3], [e], args)
    assert [turn.reward for turn in e.turns] == approx([0.7, 0.3])


def test_archer_bootstraps_q_from_next_state_and_v_from_resampled_action():
    def infer(_, queries):
        """Stub a critic whose value is the sequence length plus a tenth of the head index."""
        return to_tensor([[len(query.prompt.ids) + query.ids[0] / 10] for query in queries])

    batcher = SimpleNamespace(infer=infer)
    turns = list(archer.iterate_transitions(create_episode(archer, [0.5, 1], ids=[5, 6, 7])))
    actions = [create_demonstration(Prompt(turn["state"], {}, ""), [8] * 4) for turn in turns]
    queries, batch = archer.make_critic_batch(turns, actions, None, batcher, archer.Args(gamma=0.5))
    assert [c.prompt.ids for c in queries[::2]] == [[3, 5], [3, 5, 6, 7], [3], [3, 5, 6]]
    assert [c.ids[0] for c in queries] == [0, 1, 0, 1, 2, 3, 2, 3]
    assert batch.returns[:, 0].tolist() == approx([2.1, 2.15, 1, 1, 5, 5.1, 7, 7.1])  # a last turn's Q is its reward
    assert archer.compute_advantages(actions, None, batcher)[:, 0].tolist() == approx([3.8, 3.8])


def test_spear_uses_median_baseline_and_equals_loop_with_zero_coefficients(tmp_path):
    script = load_paper("spear")
    assert [script.compute_cosine_ramp(step, 100) for step in (0, 25, 50, 100, 300)] == approx([0, 0.1464, 0.5, 1, 1])
    record = script.to_record(
        create_episode(script, [0.5, 0.5], ids=[5, 6, 7], logprobs=[-1, 0, -2], masked_indices=[1])
    )
    _, batch = script.make_replay_batch([record], 0.25, 50, script.Args())
    assert batch.advantages.tolist() == [[0.75, 0, 0.75]] and batch.weights.tolist() == [approx([0.25, 0, 0.25])]
    assert batch.old_logprobs.tolist() == [[-1, 0, -2]]
    assert_same_run("spear", multi_turn, tmp_path, dict(replay_coef=0, turn_bonus=0))


def test_spiral_subtracts_per_role_baseline():
    baselines = [0.0, 0.0]
    games = [create_episode(spiral, [0, 0, 1]), create_episode(spiral, [0, 1])]  # player 1 wins, and then player 2
    assert spiral.compute_advantages(games, baselines, spiral.Args()) == approx([1, -1, 1, -1.05, 1.05])
    assert baselines == approx([-0.0025, 0.0025])


def test_spiral_divides_move_loss_by_token_limit():
    weights = spiral.loss_weights(build_batch(spiral, [1, 2]).mask, spiral.Args(max_new_tokens=4))
    assert weights.tolist() == [[0.125, 0], [0.125, 0.125]]


def test_spiral_conditions_move_only_on_own_observation(tmp_path):
    task = build_lab_task("turn_penalty", tmp_path) | dict(log_samples=-1)  # flags for `doors`
    [gradient] = toy.record_unsaved_gradients(spiral, task, tmp_path / "run", prompts_per_step=2)
    model, tokenizer = toy.load_model(task["model"]), load_tokenizer(spiral.Args(**task))
    turns = [(row, turn) for row in toy.read_log(tmp_path / "run", "samples") for turn in row["turns"]]
    for row, turn in turns:
        prompt_ids = tokenizer.encode(f"{turn['observation']} ?")
        action_ids = row["completion_ids"][slice(*turn["span"])]
        logprobs = toy.compute_reference_logprobs(model, prompt_ids, action_ids, task["temperature"])
        (-turn["advantage"] * logprobs.sum() / len(turns)).backward()
    toy.assert_same_gradients([gradient], [torch.cat([p.grad.flatten() for p in model.parameters()])])


def test_nim_rewards_last_stone_and_penalises_illegal_move():
    game = Nim()
    game.reset(0)
    game.stones = 5
    steps = [game.step(action_ids) for action_ids in ("I take 1", "3", "1")]
    assert [step[1:3] for step in steps] == [(0, False), (0, False), (1, True)] and steps[0][0].endswith(" 4")
    assert steps[-1][4] == {"best_moves": 1}
    for action_ids in ("4", "0", "none"):
        game.reset(0)
        assert game.step(action_ids)[1:3] == (-1, True)
