"""Partial rollouts: group selection, resuming the pool, and the importance weight of stale tokens."""

import random
from types import SimpleNamespace

import pytest
import torch

import grpo
import toy
from plainrl import InputError
from plainrl.data import Prompt
from utils.sampler import GenerationRequest, TorchSampler
from utils.tokenization import StopCriteria
from variants import partial_rollouts

LONG_COMPLETIONS = dict(
    max_new_tokens=30, prompts_per_step=2, group_size=2
)  # the toy model ends after 8 tokens on average


def load_state(run_directory):
    return torch.load(run_directory / "checkpoint" / "state.pt")


@pytest.mark.parametrize("settings", [{}, dict(micro_batch_tokens=4, num_minibatches=2, stop=("c d",), eval_every=3)])
def test_oversample_one_matches_grpo(settings, task, tmp_path):
    task = task | settings | dict(steps=3, max_new_tokens=12)
    metrics, *actual = toy.read_run_results(toy.train(partial_rollouts, task, tmp_path / "partial", oversample=1))
    grpo_metrics, *expected = toy.read_run_results(toy.train(grpo, task, tmp_path / "grpo"))
    assert actual == expected
    assert all(row.items() >= other.items() for row, other in zip(metrics, grpo_metrics, strict=True))
    assert not any(row.get("stale_fraction") for row in metrics)


class ScriptedSampler(TorchSampler):
    """Each completion of the prompt [n] has n tokens."""

    def stream(self, requests, outputs):
        unfinished = list(range(len(requests)))
        while unfinished:
            for i in unfinished:
                ids, logprobs = outputs[i]
                ids.append(toy.EOS if len(ids) + 1 == requests[i].ids[0] else 9)
                logprobs.append(-1.0)
            unfinished = [i for i in unfinished if outputs[i][0][-1] != toy.EOS]
            yield unfinished


def test_sample_first_groups_takes_earliest_and_prefers_older_in_tie(accelerator):
    lengths = [9, 3, 2, 3, 3, 1, 7, 8]
    prompts = SimpleNamespace(get_prompt=lambda position: Prompt([lengths[position]], {"position": position}, ""))
    args = partial_rollouts.Args(prompts_per_step=2, group_size=2)
    sampler = ScriptedSampler(None, StopCriteria([toy.EOS]), 100, args)
    pool = {}

    def run_step(*positions):
        pool.update({position: [([], []), ([], [])] for position in positions})
        completions, stale, decode_steps = partial_rollouts.sample_first_groups(
            sampler, pool, prompts, random.Random(0), args
        )
        return [
            (c.prompt.row["position"], len(c.ids), length) for c, length in zip(completions[::2], stale[::2])
        ], decode_steps

    assert run_step(0, 1, 2, 3, 4) == ([(1, 3, 0), (2, 2, 0)], 3)
    assert run_step(5, 6) == ([(3, 3, 3), (4, 3, 3)], 0)
    assert run_step(7) == ([(0, 9, 3), (5, 1, 0)], 6)
    assert {position: len(group[0][0]) for position, group in pool.items()} == {6: 6, 7: 6}


def test_resume_preserves_pooled_groups_and_tokens(task, tmp_path):
    task = task | LONG_COMPLETIONS | dict(oversample=2.5, resume=True)
    args = partial_rollouts.Args(**task)
    stream = grpo.load_prompts(args, grpo.load_tokenizer(args))[0]
    previous_pool, carried_tokens = {}, 0
    for step in range(1, 6):
        state = load_state(toy.train(partial_rollouts, task, tmp_path / "resumed", steps=step))
        assert state["position"] == 2 * step + 3 and len(state["pool"]) == 3
        started = [*previous_pool, *range(2 * step + 1 if previous_pool else 0, state["position"])]
        trained = [position for position in started if position not in state["pool"]]
        rows = toy.read_log(tmp_path / "resumed", "samples")[-4:]
        assert [row["prompt_ids"] for row in rows[::2]] == [stream.get_prompt(position).ids for position in trained]

        current_ids = {position: [ids for ids, _ in group] for position, group in state["pool"].items()}
        current_ids |= {
            position: [row["completion_ids"] for row in rows[2 * i :][:2]] for i, position in enumerate(trained)
        }
        for position, group in previous_pool.items():
            assert [ids[: len(old)] for ids, (old, _) in zip(current_ids[position], group)] == [old for old, _ in group]
            carried_tokens += sum(len(old) for old, _ in group)
        previous_pool = state["pool"]
    assert carried_tokens > 20
    uninterrupted = toy.train(partial_rollouts, task, tmp_path / "uninterrupted", steps=5)
    assert toy.read_run_results(tmp_path / "resumed") == toy.read_run_results(uninterrupted)


def test_stale_token_is_weighted_by_importance_ratio(task, tmp_path):
    task = task | LONG_COMPLETIONS | dict(reward=(toy.get_reward_spec("alternating"),), learning_rate=0.3, resume=True)
    toy.record_gradients(partial_rollouts, task, tmp_path, steps=1)
    initial_model, model = toy.load_model(task["model"]), toy.load_model(tmp_path / "model")
    prefixes = [ids for group in load_state(tmp_path)["pool"].values() for ids, _ in group]
    [actual] = toy.record_gradients(partial_rollouts, task, tmp_path, steps=2)

    weights, stale_tokens = [], 0
    for row in toy.read_log(tmp_path, "samples")[-4:]:
        ids = row["completion_ids"]
        stale = max((len(old) for old in prefixes if ids[: len(old)] == old), default=0)
        logprobs = toy.compute_reference_logprobs(model, row["prompt_ids"], ids)
        weight = (
            (logprobs - toy.compute_reference_logprobs(initial_model, row["prompt_ids"], ids))
            .exp()
            .clamp(max=2)
            .detach()
        )
        weight[stale:] = 1
        (-row["advantage"] * (weight * logprobs).mean() / 4).backward()
        weights += weight.tolist()
        stale_tokens += stale
    toy.assert_same_gradients([actual], [torch.cat([p.grad.flatten() for p in model.parameters()])])
    assert min(weights) < 0.8 and max(weights) > 1.2

    metrics = toy.read_log(tmp_path)[-1]
    assert metrics["stale_fraction"] == stale_tokens / len(weights)
    assert metrics["sampler_logprob_gap"] < 1e-5 and metrics["stale_logprob_gap"] > 0.01


@pytest.mark.parametrize("family", toy.FAMILIES)
def test_stream_continues_partial_output_exactly(family, accelerator, tmp_path):
    args = partial_rollouts.Args(model=toy.make_model(tmp_path, family), max_new_tokens=40)
    model = partial_rollouts.load_model(args, trainable=True)
    sampler = TorchSampler(model, StopCriteria([]), 50, args)
    prompts = [[4, 5, 6 + i % 3] + [7] * (i % 2) for i in range(7)] + [[4]]
    requests = [GenerationRequest(ids, 0, 40, 0.0) for ids in prompts]
    expected = sampler.generate(requests)
    outputs = [
        (ids[:length], logprobs[:length]) for (ids, logprobs), length in zip(expected, [0, 39, 1, 20, 21, 0, 35, 0])
    ]
    assert len(list(sampler.stream(requests, outputs))) == 40
    for (ids, logprobs), (expected_ids, expected_logprobs) in zip(outputs, expected):
        assert ids == expected_ids and logprobs == pytest.approx(expected_logprobs, abs=1e-4)


def test_prefill_has_no_padding_and_computes_shared_prompt_once(task, accelerator):
    args = partial_rollouts.Args(**task | LONG_COMPLETIONS)
    model = partial_rollouts.load_model(args, trainable=True)
    sampler = TorchSampler(model, StopCriteria([]), 50, args)
    outputs = [(ids, [-1.0] * len(ids)) for ids in ([8] * 25, [9] * 2, [])]
    input_sizes = []
    model.get_input_embeddings().register_forward_hook(lambda _, inputs, __: input_sizes.append(inputs[0].numel()))
    next(sampler.stream([GenerationRequest([4, 5, 6, 7], 0, 30, 1.0)] * 3, outputs))
    assert input_sizes == [4 + 25 + 2, 3]


def test_token_limit_and_stop_strings_include_stale_tokens(task, tmp_path):
    settings = dict(max_new_tokens=5, stop=("c d", "e e", "f g", "h a"), steps=8, prompts_per_step=8, group_size=2)
    rows = toy.read_log(
        toy.train(partial_rollouts, task, tmp_path, **settings, oversample=4, learning_rate=0), "samples"
    )
    assert max(len(row["completion_ids"]) for row in rows) == 5
    assert any(row["completion"].endswith(settings["stop"]) for row in rows)
    assert not any(f"{string} " in row["completion"] for row in rows for string in settings["stop"])


def test_args_reject_oversample_below_one():
    with pytest.raises(InputError, match=r"--oversample is 0\.5; make it at least 1"):
        partial_rollouts.Args(oversample=0.5)
