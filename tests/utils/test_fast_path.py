"""Compare the sampler, prefix sharing and the unoptimised path with the model's own unpadded forward pass."""

import collections
import random
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch
from torch.testing import assert_close

import grpo
import ppo
import toy
from plainrl.data import Prompt
from plainrl.zero_gradient import report_failed_proof
from utils import packing
from utils.completions import create_demonstration
from utils.packing import build_model_inputs, pack_completions, pad
from utils.sampler import GenerationRequest
from utils.tokenization import StopCriteria

PROMPTS = [Prompt(ids, {}, "toy") for ids in ([4, 5, 6, 7, 8, 9], [4, 5, 6, 7, toy.EOS, 11, 12, 13, 14], [9, 8], [7])]
NO_PREFIX_SHARING = {"gemma2", "lfm2", "qwen3_5_text", "bloom"}
NONLINEAR_HEAD = {"gemma2", "granite"}
LLAMA_LAYOUT = {"qwen2", "qwen3", "mistral", "granite"}  # the same layers to adapt and to save


def sample(model, args, n=4, seed=0, prompts=PROMPTS, temperature=None):
    sampler = grpo.TorchSampler(model, StopCriteria([toy.EOS, toy.END]), 20, args)
    return grpo.sample(
        sampler, prompts, n, args.temperature if temperature is None else temperature, random.Random(seed)
    )


def create_completion(prompt_ids, ids):
    return create_demonstration(Prompt(prompt_ids, {}, "toy"), ids)


@pytest.mark.parametrize(
    "family, attention",
    [*((family, "default") for family in toy.FAMILIES), *((family, "eager") for family in ("llama", "gpt2", "gemma2"))],
)
def test_logprobs_and_gradient_match_reference_for_each_family(family, attention, accelerator, tmp_path):
    args = grpo.Args(model=toy.make_model(tmp_path, family), max_new_tokens=8, temperature=0.7, micro_batch_tokens=64)
    model = grpo.load_model(args, trainable=True)
    if attention == "eager":
        model.set_attn_implementation("eager")
    completions = sample(model, args)
    reference = [toy.compute_reference_logprobs(model, c.prompt.ids, c.ids, 0.7) for c in completions]
    reference = torch.nn.utils.rnn.pad_sequence(reference, batch_first=True)
    assert_close(pad([c.logprobs for c in completions]), reference, atol=2e-5, rtol=0)

    policy = grpo.Policy(model, args)
    batcher = grpo.MicroBatcher(accelerator, args, grpo.can_share_prefixes(model, args))
    weights = torch.randn_like(reference)
    for index, (values, _), _ in batcher.iterate_micro_batches(
        policy, completions, list(range(16)), with_entropy=False
    ):
        assert_close(values, reference[index], atol=2e-5, rtol=0)
        (values * weights[index]).sum().backward()
    expected = torch.autograd.grad((reference * weights).sum(), list(model.parameters()))
    flatten = torch.nn.utils.parameters_to_vector
    toy.assert_same_gradients(
        [flatten(p.grad.contiguous() for p in model.parameters())], [flatten(g.contiguous() for g in expected)]
    )
    assert batcher.share_prefix == (family not in NO_PREFIX_SHARING and attention == "default")
    assert policy.has_linear_head == (family not in NONLINEAR_HEAD)


@pytest.mark.parametrize(
    "family, lora_rank",
    [*((family, 2) for family in toy.FAMILIES if family not in LLAMA_LAYOUT), ("gpt2", 0), ("qwen3_moe", 0)],
)
def test_ppo_trains_and_saves_loadable_model_for_each_family(family, lora_rank, task, tmp_path):
    base_model = toy.make_model(tmp_path / "start", family)
    settings = dict(model=base_model, lora_rank=lora_rank, gradient_checkpointing=bool(lora_rank), num_minibatches=1)
    settings |= dict(
        prompts_per_step=2, max_new_tokens=3, reward=toy.get_reward_spec("noisy"), save_every=1, keep_models=True
    )
    trained = toy.load_model(toy.train(ppo, task, tmp_path / "run", **settings) / "model-1")
    first, second = toy.read_log(tmp_path / "run")
    assert abs(first["kl"]) < 1e-6 < abs(second["kl"]) and first["clip_fraction"] == 0  # so there is no dropout
    rows = [row for row in toy.read_log(tmp_path / "run", "samples") if row["step"] == 2]
    logprobs = torch.cat(
        [toy.compute_reference_logprobs(trained, row["prompt_ids"], row["completion_ids"]) for row in rows]
    )
    assert second["entropy"] == pytest.approx(-logprobs.mean().item(), abs=1e-5)  # the saved model is the policy
    assert second["sampler_logprob_gap"] < 1e-5


def test_grpo_gradient_matches_naive_implementation(task, tmp_path):
    [actual] = toy.record_gradients(grpo, task, tmp_path, steps=1, temperature=0.5)
    model, rows = toy.load_model(task["model"]), toy.read_log(tmp_path, "samples")
    for row in rows:
        group = torch.tensor([other["reward"] for other in rows if other["group"] == row["group"]])
        advantage = (row["reward"] - group.mean()) / (group.std() + 1e-6)
        assert row["advantage"] == pytest.approx(advantage.item(), abs=1e-5)
        logprobs = toy.compute_reference_logprobs(model, row["prompt_ids"], row["completion_ids"], 0.5)
        (-advantage * logprobs.mean() / len(rows)).backward()
    toy.assert_same_gradients([actual], [torch.cat([p.grad.flatten() for p in model.parameters()])])


@pytest.mark.parametrize("kl_coef", [0, 0.1])
def test_gradient_is_independent_of_micro_batch_layout(script, kl_coef, task, tmp_path):
    task = task | dict(kl_coef=kl_coef, num_minibatches=3, learning_rate=0.1, steps=1)
    unoptimised = toy.record_unsaved_gradients(script, task, tmp_path / "unoptimised", share_prefix=False)
    layouts = [dict(micro_batch_tokens=30, gradient_checkpointing=bool(kl_coef))]
    layouts += [{}, dict(micro_batch_tokens=1)] if script is grpo and not kl_coef else []
    for i, layout in enumerate(layouts):
        toy.assert_same_gradients(toy.record_unsaved_gradients(script, task, tmp_path / str(i), **layout), unoptimised)


def test_optimizer_steps_when_entire_minibatch_is_skipped(task, tmp_path):
    task = task | dict(reward=(toy.get_reward_spec("few_prompts_only"),), num_minibatches=4)
    fast = toy.record_gradients(grpo, task, tmp_path / "a")
    unoptimised = toy.record_gradients(grpo, task, tmp_path / "b", share_prefix=False)
    assert any(not gradient.any() for gradient in fast) and len({len(gradient) for gradient in fast}) == 1
    toy.assert_same_gradients(fast, unoptimised)


def test_update_skips_zero_advantage_completions_and_unused_reference(task, tmp_path):
    with (
        patch.object(packing, "pack_completions", wraps=pack_completions) as pack,
        patch.object(grpo, "load_model", wraps=grpo.load_model) as load,
    ):
        toy.train(grpo, task, tmp_path, steps=1, prompts_per_step=16, reward=(toy.get_reward_spec("few_prompts_only"),))
    active_indices = [i for i, row in enumerate(toy.read_log(tmp_path, "samples")) if row["advantage"]]
    assert 0 < len(active_indices) < 64 and load.call_count == 1
    # There is one call, so no forward pass computes the old log-probs.
    assert [sorted(call.args[1]) for call in pack.call_args_list] == [active_indices]


@pytest.mark.parametrize("share_prefix", [True, False])
def test_skipped_fraction_is_logged(share_prefix, task, tmp_path):
    settings = dict(steps=1, prompts_per_step=16, reward=toy.get_reward_spec("few_prompts_only"))
    [row] = toy.read_log(toy.train(grpo, task, tmp_path, share_prefix=share_prefix, **settings))
    assert 0 < row["zero_advantage_fraction"] < 1
    assert row["skipped_fraction"] == pytest.approx(row["zero_advantage_fraction"] if share_prefix else 0)


def test_reason_for_not_skipping_is_printed_once(task, tmp_path, capsys):
    report_failed_proof.cache_clear()  # an earlier test may have printed the same reason
    settings = dict(steps=3, prompts_per_step=8, learning_rate=0, reward=toy.get_reward_spec("few_prompts_only"))
    rows = toy.read_log(toy.train(grpo, task, tmp_path, entropy_coef=0.1, **settings))
    assert all(row["zero_advantage_fraction"] > 0 and row["skipped_fraction"] == 0 for row in rows)
    assert capsys.readouterr().err.count("completions with zero advantage") == 1


@pytest.mark.parametrize("metric", [lambda batch: batch.advantages > 0, lambda batch: batch.advantages <= 0])
def test_custom_metric_mean_includes_skipped_completions(metric, task, tmp_path):
    def compute_loss_with_metric(logprobs, batch, args, compute_loss=grpo.compute_loss):
        loss, metrics = compute_loss(logprobs, batch, args)
        return loss, metrics | {"custom": metric(batch)}

    with patch.object(grpo, "compute_loss", compute_loss_with_metric):
        toy.train(grpo, task, tmp_path, steps=1, prompts_per_step=16, reward=(toy.get_reward_spec("few_prompts_only"),))
    rows = toy.read_log(tmp_path, "samples")
    advantages = torch.tensor([row["advantage"] for row in rows for _ in row["completion_ids"]])
    assert (advantages == 0).any() and advantages.any()
    expected = metric(SimpleNamespace(advantages=advantages)).float().mean().item()
    assert toy.read_log(tmp_path)[0]["custom"] == pytest.approx(expected)


def test_loss_weights_sum_to_one_in_each_minibatch(script, task, tmp_path):
    sums, backward = [], script.MicroBatcher.backward

    def record_weight_sum(self, network, loss_function, completions, indices, batch, *rest):
        sums.append(batch.weights[indices].sum().item())
        return backward(self, network, loss_function, completions, indices, batch, *rest)

    with patch.object(script.MicroBatcher, "backward", record_weight_sum):
        toy.train(script, task, tmp_path, steps=1, num_minibatches=3, update_epochs=2, share_prefix=False)
    assert sums == pytest.approx([1] * (12 if script is ppo else 6))


def test_pack_completions_stores_shared_prefix_once():
    completions = [
        create_completion([4, 5, 6], [7, 8, 2]),
        create_completion([4, 5, 6], [7, 9, 9, 2]),
        create_completion([4, 5, 10], [2]),
    ]
    [[row]] = pack_completions(completions, [0, 1, 2], max_tokens=100, share_prefix=True)
    assert row.tokens == [4, 5, 6, 7, 8, 9, 9, 10] and row.positions == [0, 1, 2, 3, 4, 4, 5, 2]
    assert row.logit_indices == {0: [2, 3, 4], 1: [2, 3, 5, 6], 2: [7]}


def test_pack_completions_respects_max_tokens_and_needs_no_mask_for_padded_rows(accelerator):
    completions = [create_completion([4] * 100, [5 + i] * (1024 - 10 * i)) for i in range(8)]
    micro_batches = pack_completions(completions, list(range(8)), max_tokens=4096, share_prefix=False)
    assert [len(rows) for rows in micro_batches] == [3, 3, 2]
    assert all("attention_mask" not in build_model_inputs(rows) for rows in micro_batches)


def test_policy_head_receives_only_completion_tokens_in_chunks(task, accelerator):
    args = grpo.Args(**task, micro_batch_tokens=210)
    model, sizes = grpo.load_model(args, trainable=True), []
    policy, batcher = grpo.Policy(model, args), grpo.MicroBatcher(accelerator, args, False)
    head = policy.compute_token_logprobs
    policy.compute_token_logprobs = lambda states, *rest, **kwargs: (
        sizes.append(len(states)) or head(states, *rest, **kwargs)
    )
    batcher.infer(policy, [create_completion([4] * 100, [5] * 4)] * 8, list(range(8)))
    assert sizes == [8] * 4
    sizes.clear()
    grpo.MicroBatcher(accelerator, args, True).infer(
        policy, [create_completion([4], [5, 6, 7]), create_completion([4], [5, 6, 8])], [0, 1]
    )
    assert sizes == [4]  # the shared prefix is scored once
    sizes.clear()
    batcher.infer(policy, [create_completion([4], [5] * 500)], [0])
    assert sum(sizes) == 500 and max(sizes) <= args.micro_batch_tokens + 1


def test_gradient_checkpointing_recomputes_layers_and_preserves_samples(task, accelerator):
    generated_ids, calls = [], []
    for checkpointing in (False, True):
        args = grpo.Args(**task | dict(max_new_tokens=16), gradient_checkpointing=checkpointing)
        model = grpo.load_model(args, trainable=True)
        completions = sample(model, args, n=1, temperature=0)
        generated_ids.append([c.ids for c in completions])
        policy = grpo.Policy(model, args)
        model.model.layers[0].self_attn.register_forward_hook(
            lambda *_, is_enabled=checkpointing: calls.append(is_enabled)
        )
        batcher = grpo.MicroBatcher(accelerator, args, False)
        for _, outputs, _ in batcher.iterate_micro_batches(policy, completions, [0], with_entropy=False):
            outputs.values.sum().backward()
    assert generated_ids[0] == generated_ids[1] and calls == [False, True, True]


def test_sampler_follows_temperature_scaled_distribution(task, accelerator):
    args = grpo.Args(**task | dict(max_new_tokens=2), temperature=0.5, micro_batch_tokens=10_000)
    model = grpo.load_model(args, trainable=True)
    counts = collections.Counter(tuple(c.ids) for c in sample(model, args, n=8000, prompts=PROMPTS[:1]))
    for ids, count in counts.most_common(10):
        expected = 8000 * toy.compute_reference_logprobs(model, PROMPTS[0].ids, list(ids), 0.5).sum().exp().item()
        assert abs(count - expected) < 4 * expected**0.5


@pytest.mark.parametrize("uses_top_k", [False, True])
def test_truncated_sampling_renormalises_top_tokens(uses_top_k, task, accelerator):
    args = grpo.Args(**task)
    model = grpo.load_model(args, trainable=True)
    probs, tokens = model(torch.tensor([[4, 5]])).logits[0, -1].softmax(0).sort(descending=True)
    top_p = probs[:2].sum().item() + 0.01  # the cumulative probability exceeds it at the third token
    sampler = grpo.TorchSampler(model, StopCriteria([toy.EOS]), 20, args)
    options = dict(top_k=3) if uses_top_k else dict(top_p=top_p)
    outputs = sampler.generate([GenerationRequest([4, 5], seed, 1, 1.0, **options) for seed in range(2000)])
    counts = collections.Counter(ids[0] for ids, _ in outputs)
    expected = dict(zip(tokens[:3].tolist(), (2000 * probs[:3] / probs[:3].sum()).tolist()))
    assert counts == pytest.approx(expected, abs=80)


def test_stop_token_ends_completion_and_is_included(task, tmp_path):
    toy.train(grpo, task, tmp_path, steps=1, prompts_per_step=16)
    completions = [row["completion_ids"] for row in toy.read_log(tmp_path, "samples")]
    truncated = [ids for ids in completions if ids[-1] not in (toy.EOS, toy.END)]
    assert {toy.EOS, toy.END} <= {ids[-1] for ids in completions} and {len(ids) for ids in truncated} == {6}
    assert not any({toy.EOS, toy.END} & set(ids[:-1]) for ids in completions)
    assert any(len(ids) == 6 and ids not in truncated for ids in completions)  # a final stop token is not truncation
    assert toy.read_log(tmp_path)[0]["truncated_fraction"] == len(truncated) / 64


def test_decode_shares_identical_rows_and_drops_finished_rows(task, accelerator):
    args, rows = grpo.Args(**task), []
    model = grpo.load_model(args, trainable=True)
    model.register_forward_pre_hook(lambda _, inputs: rows.append(len(inputs[0])))
    completions = sample(model, args, n=8)
    unfinished_prefixes = [{(*c.prompt.ids, -1, *c.ids[:t]) for c in completions if len(c.ids) > t} for t in range(6)]
    assert rows == [len(prefixes) for prefixes in unfinished_prefixes] and rows[0] == 4


def test_seed_determines_samples(task, accelerator):
    args = grpo.Args(**task)
    model = grpo.load_model(args, trainable=True)
    first, again, different = ([c.ids for c in sample(model, args, seed=seed)] for seed in (0, 0, 1))
    assert first == again != different


def test_critic_reads_hidden_state_before_each_token(task, accelerator):
    args = ppo.Args(**task)
    critic = ppo.Critic(ppo.load_model(args, trainable=True))
    torch.nn.init.normal_(critic.head.weight)
    completions = [create_completion([4, 5, 6], [7, 8, 2]), create_completion([4, 5, 6], [7, 9, 2])]
    values = ppo.MicroBatcher(accelerator, args, 100).infer(critic, completions, [0, 1])
    for c, row in zip(completions, values):
        for t in range(3):
            state = critic.backbone(torch.tensor([c.prompt.ids + c.ids[:t]]))[0][0, -1]
            assert row[t].item() == pytest.approx(critic.head(state).item(), abs=1e-4)
