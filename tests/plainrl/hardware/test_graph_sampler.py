"""--sampler cuda-graph on a CPU, where nothing is captured and a reference loop replaces the attention kernel."""

from dataclasses import replace
from unittest.mock import patch

import numpy as np
import pytest
import torch
from torch._subclasses import FakeTensorMode

import grpo
import toy
from hardware_checks import ATTENTION_FAMILIES, create_graph_sampler, create_mixed_requests, measure_sampler_gap
from plainrl import InputError
from plainrl.hardware import graph_sampler, slot_decoder
from utils.sampler import GenerationRequest, TorchSampler


def assert_matches_torch_sampler(sampler, requests):
    expected = TorchSampler(sampler.model, sampler.stops, sampler.max_length, sampler.args).generate(requests)
    outputs = sampler.generate(requests)
    assert [ids for ids, _ in outputs] == [ids for ids, _ in expected]
    assert np.allclose(*(np.concatenate([logprobs for _, logprobs in each]) for each in (outputs, expected)), atol=1e-4)
    return outputs


@pytest.mark.parametrize("family", ATTENTION_FAMILIES)
def test_samples_equal_the_torch_samplers(family, accelerator, tmp_path):
    sampler = create_graph_sampler(grpo.Args(model=toy.make_model(tmp_path, family)), strings=["c d", "e"])
    outputs = assert_matches_torch_sampler(sampler, create_mixed_requests())
    assert {sampler.stops.get_finish_reason(ids) for ids, _ in outputs} >= {"string", None}


def test_requests_beyond_the_cache_limit_refill_finished_slots(task, accelerator, monkeypatch):
    monkeypatch.setattr(slot_decoder, "CPU_KV_CACHE_BYTES", 3 * 64 * 256)  # 3 slots of 64 tokens of 256 bytes
    sampler = create_graph_sampler(grpo.Args(model=task["model"]), stop_ids=[])
    assert_matches_torch_sampler(sampler, create_mixed_requests())
    assert sampler.engine.decoder.slot_count == 3


def test_next_turn_reuses_the_kv_cache_until_the_weights_change(task, accelerator):
    sampler = create_graph_sampler(grpo.Args(model=task["model"]), stop_ids=[])
    requests = [
        GenerationRequest([4, 5, 6 + seed % 2], seed, 3 + 9 * seed, 1.0, keep_kv_cache=True) for seed in range(3)
    ]

    def count_prefilled_tokens(prepare):
        outputs = sampler.generate(requests)
        turns = [replace(r, ids=r.ids + ids + [7, 8], max_tokens=5) for r, (ids, _) in zip(requests, outputs)]
        prepare()
        with patch.object(sampler.engine.decoder, "prefill", wraps=sampler.engine.decoder.prefill) as prefill:
            assert_matches_torch_sampler(sampler, turns[::-1])
        return sum(len(ids) for _, _, ids in prefill.call_args.args[0])

    assert count_prefilled_tokens(lambda: None) == 3 * 2
    assert count_prefilled_tokens(sampler.invalidate_weights) == 3 * 4 + 3 + 12 + 21


@pytest.mark.parametrize("lora_rank", [0, 2])
def test_invalidated_sampler_loads_the_current_weights_in_bfloat16(lora_rank, task, accelerator):
    sampler = create_graph_sampler(grpo.Args(model=task["model"], precision="bfloat16", lora_rank=lora_rank))
    requests = create_mixed_requests(6)
    sampler.generate(requests)
    for parameter in sampler.model.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter) * parameter.requires_grad
    stale_gap = measure_sampler_gap(sampler, requests)
    sampler.invalidate_weights()
    assert measure_sampler_gap(sampler, requests) < 0.03 < stale_gap


@pytest.mark.parametrize("method", ["apo", "multi_turn", "partial_rollouts", "async_rl"])
def test_scripts_train_with_the_graph_sampler(method, variant_task, tmp_path):
    script, task = toy.build_recipe(method, variant_task | dict(lora_rank=2, learning_rate=0.02, steps=3))
    rows = toy.read_log(toy.train(script, task, tmp_path, sampler="cuda-graph"))
    assert max(row.get("sampler_logprob_gap", 0) for row in rows) < 1e-4 < max(row["grad_norm"] for row in rows)


@pytest.mark.parametrize("family", ["lfm2", "qwen3_5_text", "qwen3_moe", "bloom", "gemma2"])
def test_unsupported_model_raises_input_error(family, task, tmp_path):
    with pytest.raises(InputError, match="cuda-graph cannot serve"):
        toy.train(grpo, task, tmp_path / "run", model=toy.make_model(tmp_path / "model", family), sampler="cuda-graph")


def test_decode_steps_have_static_shapes_and_never_read_the_device(task, accelerator, monkeypatch):
    """A fake tensor has no values, so reading one on the host, or deriving a shape from one, raises."""
    sampler = create_graph_sampler(grpo.Args(model=task["model"], precision="bfloat16"))
    requests = create_mixed_requests(8)
    sampler.generate(requests)
    engine, decoder = sampler.engine, sampler.engine.decoder

    def create_fake(tensor):
        return torch.empty(tensor.shape, dtype=tensor.dtype, device="cuda")

    monkeypatch.setattr(graph_sampler, "copy_to_device", lambda array, _: create_fake(torch.tensor(array.tolist())))
    monkeypatch.setattr(decoder, "get_decode_step", lambda row_count: decoder.compute_logits)
    with FakeTensorMode(allow_non_fake_inputs=True), torch.no_grad():
        for module in decoder.replica.modules():
            for store in (module._parameters, module._buffers, vars(module)):
                store.update({name: create_fake(t) for name, t in store.items() if isinstance(t, torch.Tensor)})
        decoder.device, decoder.dummy_mask = torch.device("cuda"), create_fake(decoder.dummy_mask)
        tokens, _ = engine.run_steps(np.zeros((4, 8), np.int64), np.ones((8, 2), np.float32), requests)
    assert tokens.shape == (8, 2)
