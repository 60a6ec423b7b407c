"""`make test-gpu`: each GPU-only call against its CPU reference."""

from dataclasses import replace

import pytest
import torch

import grpo
import toy
from hardware_checks import (
    ATTENTION_FAMILIES,
    compute_relative_error,
    create_graph_sampler,
    create_mixed_requests,
    measure_fused_head_errors,
    measure_packed_errors,
    measure_sampler_gap,
)
from plainrl.hardware import attention, slot_decoder
from plainrl.hardware.devices import has_bfloat16_gpu

pytestmark = pytest.mark.skipif(not has_bfloat16_gpu(), reason="needs an Ampere or later GPU and `make test-gpu`")


@pytest.fixture
def accelerator():
    return grpo.create_accelerator()


@pytest.mark.parametrize("window", [None, 50])
@pytest.mark.parametrize("query_lengths", [[300, 1, 17], [1, 1, 1]])
@pytest.mark.parametrize("key_lengths", [None, [310, 5, 200]])
def test_varlen_kernel_aligns_causal_mask_to_last_key(query_lengths, key_lengths, window):
    torch.manual_seed(0)
    tensors = [torch.randn(n, heads, 64).bfloat16() for n, heads in [(sum(query_lengths), 14), (1200, 2), (1200, 2)]]
    results = []
    for device, dtype in [("cuda", torch.bfloat16), ("cpu", torch.float32)]:
        inputs = [tensor.to(device, dtype).requires_grad_(key_lengths is None) for tensor in tensors]
        offsets = [torch.tensor([0, *n], device=device).cumsum(0).int() for n in (query_lengths, [400] * 3)]
        lengths = key_lengths and torch.tensor(key_lengths, dtype=torch.int32, device=device)
        output = attention.run_varlen_kernel(*inputs, offsets, (max(query_lengths), 512), 0.2, window, lengths)
        results.append([output.detach(), *([] if key_lengths else torch.autograd.grad(output.square().sum(), inputs))])
    assert max(map(compute_relative_error, *results, strict=True)) < 0.02


@pytest.mark.parametrize("use_compile", [False, True])
@pytest.mark.parametrize(("temperature", "with_entropy", "has_bias"), [(1, False, False), (0.6, True, True)])
def test_fused_head_equals_cpu_autograd(temperature, with_entropy, has_bias, use_compile):
    errors = measure_fused_head_errors("cuda", torch.bfloat16, temperature, with_entropy, has_bias, use_compile)
    assert errors[0] < 1e-5 and max(errors) < 1e-2


@pytest.mark.parametrize(
    ("family", "use_compile"), [*((family, False) for family in ATTENTION_FAMILIES), ("gemma3_text", True)]
)
def test_packed_gradient_is_as_accurate_as_unoptimised_path(family, use_compile, accelerator, tmp_path):
    args = grpo.Args(model=toy.make_model(tmp_path, family), micro_batch_tokens=150, precision="bfloat16")
    _, baseline_error = measure_packed_errors(replace(args, share_prefix=False), accelerator)
    logprob_error, gradient_error = measure_packed_errors(replace(args, compile=use_compile), accelerator)
    assert logprob_error < 0.01 and gradient_error < 1.5 * baseline_error < 0.1


def test_packed_gradient_is_exact_in_float32(task, accelerator):
    assert max(measure_packed_errors(grpo.Args(model=task["model"], precision="float32"), accelerator)) < 1e-4


@pytest.mark.parametrize(
    ("family", "flags"),
    [
        *((family, {}) for family in ATTENTION_FAMILIES),
        ("qwen2", dict(compile=True)),
        ("llama", dict(lora_rank=2, precision="float16")),
    ],
)
def test_graph_sampler_logprobs_match_the_model_after_a_weight_update(
    family, flags, accelerator, tmp_path, monkeypatch
):
    monkeypatch.setattr(slot_decoder, "MAX_SLOTS", 16)  # fewer than the requests, so slots are refilled
    sampler = create_graph_sampler(grpo.Args(model=toy.make_model(tmp_path, family), **flags), "cuda")
    requests = create_mixed_requests()
    assert sampler.generate(requests) == sampler.generate(requests)
    for parameter in sampler.model.parameters():
        parameter.data += 0.05 * torch.randn_like(parameter) * parameter.requires_grad
    sampler.invalidate_weights()
    assert measure_sampler_gap(sampler, requests) < 0.02


@pytest.mark.parametrize("method", ["ppo", "multi_turn", "sft"])
def test_scripts_train_with_compile_and_graph_sampler(method, variant_task, tmp_path):
    from supervised import sft

    if method == "sft":
        script, flags = sft, {name: variant_task[name] for name in ("model", "dataset", "steps", "eval_every")}
    else:
        script = getattr(toy, method)
        flags = toy.build_args(script, variant_task) | dict(sampler="cuda-graph", learning_rate=1e-3, kl_coef=0.1)
    flags |= dict(compile=True, lora_rank=2 * (method == "ppo"), gradient_checkpointing=method == "ppo")
    rows = toy.read_log(toy.train(script, flags, tmp_path))
    assert max(row.get("sampler_logprob_gap", 0) for row in rows) < 0.02 and max(row["grad_norm"] for row in rows) > 0
