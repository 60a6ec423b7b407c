"""Test the papers that change which samples an update uses, or which policy trains on them."""

import math
import random
from statistics import fmean
from unittest.mock import patch

import pytest
import torch
from test_paper_maths import approx, build_batch, compute_loss_and_gradient

import grpo
import toy
from examples.lab.cyclic_preference import compare_residues
from naive import NaiveStep, compute_row_logprobs
from paper_scripts import load_paper
from plainrl import InputError
from plainrl.data import Prompt
from utils.completions import Completion, Score

pytestmark = pytest.mark.usefixtures("accelerator")


def build_group(rewards, lengths=None, group=0):
    prompt = Prompt([1], {}, "")
    return [
        Completion(prompt, group, ids=[4] * length, score=Score(reward, reward, {}))
        for reward, length in zip(rewards, lengths or [1] * len(rewards))
    ]


def record_calls(script, name):
    return patch.object(script, name, wraps=getattr(script, name))


@pytest.mark.parametrize(
    "advantage, log_ratio_sum, has_gradient", [(2, 0.4 - math.log(4), [0, 1]), (-2, math.log(2) - 0.4, [1, 0])]
)
def test_gmpo_clips_each_token_inside_the_geometric_mean(advantage, log_ratio_sum, has_gradient):
    """The ratios are 2 and 1/4. Both tokens have a weight of 1, so the loss is twice the completion's."""
    objective = advantage * math.exp(log_ratio_sum / 2)
    loss, *gradient = compute_loss_and_gradient(load_paper("gmpo"), advantage, [0.8, 0.1], [0.4, 0.4])
    assert loss == approx(-2 * objective) and gradient == approx([-objective * flag for flag in has_gradient])


@pytest.mark.parametrize(
    "name, flags, grpo_flags",
    [
        ("gmpo", dict(num_minibatches=1), {}),
        ("swarm", dict(policies=1), {}),
        ("rorecomp", dict(priority_fraction=1), {}),
        ("reinforce_ada", dict(max_rounds=1, round_size=4), dict(advantage_scale="none", loss_aggregation="token")),
    ],
)
def test_limiting_case_has_the_gradient_of_grpo(name, flags, grpo_flags, task, tmp_path):
    actual = toy.record_unsaved_gradients(load_paper(name), task, tmp_path / name, **flags)
    toy.assert_same_gradients(actual, toy.record_unsaved_gradients(grpo, task, tmp_path / "grpo", **grpo_flags))


@pytest.mark.parametrize(
    "rewards, is_unfinished, expected_group",
    [
        ([0] * 6, (True, True), [0, 0, 0, 0]),
        ([0, 0, 0, 0, 0, 1], (True, False), [1, 0, 0, 0]),
        ([1, 1, 1, 1, 0, 0], (False, False), [1, 1, 0, 0]),
        ([1, 1, 1, 1, 1, 0], (True, False), [1, 1, 1, 0]),
    ],
)
def test_reinforce_ada_exit_rules_and_selection(rewards, is_unfinished, expected_group):
    script, pool = load_paper("reinforce_ada"), build_group(rewards)
    decisions = [script.needs_more_samples(pool, script.Args(exit_rule=rule)) for rule in ("balanced", "positive")]
    assert tuple(decisions) == is_unfinished
    assert [c.score.total for c in script.select_group(pool, script.Args())] == expected_group


def test_reinforce_ada_subtracts_the_mean_of_all_rounds(task, tmp_path):
    script = load_paper("reinforce_ada")
    with record_calls(script, "select_group") as select_group:
        [gradient] = toy.record_unsaved_gradients(script, task, tmp_path, steps=1, round_size=4)
    pools = [[c.score.total for c in call.args[0]] for call in select_group.call_args_list]
    assert len(set(map(len, pools))) > 1 and toy.read_log(tmp_path)[0]["reward"] == fmean(fmean(p[:4]) for p in pools)
    step = NaiveStep(tmp_path, task["model"])
    terms = [(row["reward"] - fmean(pool)) * row["new"].sum() for pool, rows in zip(pools, step.groups) for row in rows]
    step.assert_gradient(gradient, -sum(terms) / step.token_count)
    with pytest.raises(InputError, match="at least --group-size"):
        script.Args(group_size=16)


def test_c3po_weights_the_tokens_inside_the_budget():
    script = load_paper("c3po")
    mask = build_batch(script, [3, 4, 5]).mask
    assert (6 * script.loss_weights(mask, script.Args(token_budget=6))).sum(1).tolist() == approx([3, 3, 0])
    token_mean = grpo.loss_weights(mask, grpo.Args(loss_aggregation="token"))
    assert torch.equal(script.loss_weights(mask, script.Args(token_budget=12)), token_mean)


def test_rorecomp_selects_short_correct_and_long_wrong_completions():
    script = load_paper("rorecomp")
    completions = build_group([1, 1, 0, 0], [5, 9, 4, 12])
    assert [len(completions[i].ids) for i in script.select_priority_indices(completions, script.Args())] == [5, 12]


def test_rorecomp_compensates_with_the_ratio_to_the_sampling_policy(task, tmp_path):
    script = load_paper("rorecomp")
    flags = dict(compensate_every=1, steps=1, clip=1e6)
    with record_calls(script, "select_priority_indices") as select:
        _, gradient = toy.record_gradients(script, task, tmp_path / "both", **flags)
    priority = script.select_priority_indices(*select.call_args.args)
    toy.record_gradients(script, task, tmp_path / "priority", **flags | dict(compensate_every=2))
    step = NaiveStep(tmp_path / "both", tmp_path / "priority" / "model")
    deferred = [row for i, row in enumerate(step.rows) if i not in priority and row["grpo"]]
    ratios = [(row["new"] - compute_row_logprobs(task["model"], row)).exp().mean() for row in deferred]
    step.assert_gradient(gradient, -sum(row["grpo"] * ratio for row, ratio in zip(deferred, ratios)) / len(deferred))


def test_swarm_shares_only_groups_whose_rewards_vary():
    script = load_paper("swarm")
    groups = script.select_shared_groups(build_group([1, 1]) + build_group([1, 0], group=1))
    drawn = script.draw_shared_completions(groups, random.Random(0), script.Args(group_size=2))
    assert [c.score.total for c in drawn] == [1, 0]


def test_swarm_trains_the_second_policy_on_the_first_policys_groups_as_own(task, tmp_path):
    _, gradient = toy.record_unsaved_gradients(load_paper("swarm"), task, tmp_path)
    first, second = (NaiveStep(tmp_path, task["model"], step) for step in (1, 2))  # the second has not been updated
    shared_rows = [row for group in first.groups if group[0]["grpo"] for row in group]
    count = len(shared_rows) + len(second.rows)
    gradients = [
        step.compute_gradient(-sum(row["grpo"] * row["new"].mean() for row in rows) / count)
        for step, rows in [(first, shared_rows), (second, second.rows)]
    ]
    toy.assert_same_gradients([gradient], [sum(gradients)])


def test_nash_mp_advantage_and_cyclic_preference():
    script = load_paper("nash_mp")
    logprobs = dict(old_logprobs=torch.tensor([[-1.0]]), ref_logprobs=torch.tensor([[-2.0]]))
    batch = build_batch(script, [1], anchor_logprobs=torch.tensor([[-1.2]]), **logprobs)
    assert script.compute_advantages(torch.tensor([0.75]), batch, script.Args()).item() == approx(0.1)
    assert script.compute_win_rates(build_group([1, 0]), build_group([0, math.nan]), None, None) == [0.75, 0.5]
    assert compare_residues(["= 4", "5", "12", "4", "", "7"], ["3", "4", "5", "5", "1", "10"]) == [1, 1, 1, 0, 0, 0.5]


def test_nash_mp_refreshes_the_opponent_twice_as_often_as_the_anchor(task, tmp_path):
    (tmp_path / "longer.py").write_text(
        "def f(completions, opponent, **_):\n    return [float(len(a) > len(b)) for a, b in zip(completions, opponent)]"
    )
    flags = dict(steps=4, phase_steps=1, save_every=1, keep_checkpoints=-1, preference=f"{tmp_path}/longer.py:f")
    run = toy.train(load_paper("nash_mp"), task, tmp_path / "run", **flags)

    def read_networks(name):
        """The weights of the policy, the anchor and the opponent."""
        entries = torch.load(run / "checkpoint" / name)["parameters"]
        return torch.cat([entry["weight"].flatten() for entry in entries]).chunk(3)

    _, anchor, opponent = read_networks("state.pt")
    assert torch.equal(anchor, read_networks("state-2.pt")[0]) and torch.equal(opponent, read_networks("state-3.pt")[0])
    rows = sorted(toy.read_log(run, "samples")[:4], key=lambda row: len(row["completion"]))
    assert [row["advantage"] for row in rows] == approx(sorted(row["advantage"] for row in rows))
    assert not torch.equal(anchor, opponent) and rows[0]["advantage"] < rows[-1]["advantage"]


def test_cory_shares_rewards_and_swaps_roles_at_step_6():
    script = load_paper("cory")
    answers, revisions = build_group([1]), build_group([0])
    script.share_rewards(answers, revisions)
    assert answers[0].score.total == revisions[0].score.total == 1
    assert [script.get_roles(step, script.Args()) for step in (1, 5, 6, 11)] == [(0, 1), (0, 1), (1, 0), (0, 1)]


def test_cory_observer_sees_the_pioneers_answer_and_both_copies_train(task, tmp_path):
    script = load_paper("cory")
    with record_calls(script, "sample") as sample, record_calls(script, "optimizer_step") as optimizer_step:
        toy.train(script, task, tmp_path, swap_every=1, hint_intro=" l ", num_minibatches=1, update_epochs=1)
    models = [call.args[0].model for call in sample.call_args_list]
    optimizers = [call.args[0] for call in optimizer_step.call_args_list]
    assert models[0] is models[3] is not models[1] is models[2]
    assert all(next(m.parameters()) is o.param_groups[0]["params"][0] for m, o in zip(models, optimizers, strict=True))
    for row, prompt in zip(toy.read_log(tmp_path, "samples"), sample.call_args_list[1].args[1]):
        answer_ids = [toy.WORDS.index(word) for word in row["completion"].split()]
        assert prompt.ids == [*row["prompt_ids"], toy.WORDS.index("l"), *answer_ids]
