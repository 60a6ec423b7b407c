"""`make test-gpu`: bfloat16, prefix sharing against the unoptimised path, and memory. Nothing is downloaded."""

from statistics import fmean
from unittest.mock import patch

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import grpo
import toy
from benchmarks.measure import workloads
from plainrl.hardware.devices import has_bfloat16_gpu

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU and `make test-gpu`")
needs_bfloat16 = pytest.mark.skipif(not has_bfloat16_gpu(), reason="this GPU computes in float32")
has_32_gb = torch.cuda.is_available() and torch.cuda.get_device_properties(0).total_memory > 30e9
needs_memory = pytest.mark.skipif(not has_32_gb, reason="needs a GPU with 32 GB")


@pytest.fixture(scope="module")
def qwen_task(tmp_path_factory):
    """Arguments for one step with a random model of Qwen2.5-0.5B's shape."""
    return workloads.build_arguments("gpu-short", tmp_path_factory.mktemp("qwen")) | dict(steps=1, prompts_per_step=2)


def generate_random_outputs(sampler, requests):
    length = sampler.args.max_new_tokens
    generators = [torch.Generator().manual_seed(request.seed) for request in requests]
    return [(torch.randint(1, 1000, (length,), generator=g).tolist(), [-12.0] * length) for g in generators]


def measure_peak_memory(task, run_directory, **changes):
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    with (
        patch.object(grpo.RunDirectory, "save_if_due"),
        patch.object(grpo.TorchSampler, "generate", generate_random_outputs),
    ):
        toy.train(grpo, task, run_directory, **changes)
    print(changes, f"{(peak := (torch.cuda.max_memory_allocated() - before) / 1e9):.1f} GB")
    return peak


@pytest.mark.parametrize("lora_rank", [0, 8])
def test_script_learns_and_resumes(script, lora_rank, task, tmp_path):
    settings = dict(group_size=8, lora_rank=lora_rank, kl_coef=1e-3, learning_rate=2e-2 if lora_rank else 3e-3)
    for steps in (10, 20):
        toy.train(script, task, tmp_path, **settings, steps=steps, resume=True, gradient_checkpointing=bool(lora_rank))
    rewards = [row["reward"] for row in toy.read_log(tmp_path)]
    assert len(rewards) == 20 and fmean(rewards[-3:]) > rewards[0] + 0.3
    assert max(row["sampler_logprob_gap"] for row in toy.read_log(tmp_path)) < 0.02


def test_float16_learns_with_loss_scaling(task, tmp_path):
    toy.train(grpo, task, tmp_path, precision="float16", group_size=8, learning_rate=3e-3, steps=20)
    rewards = [row["reward"] for row in toy.read_log(tmp_path)]
    assert fmean(rewards[-3:]) > rewards[0] + 0.3


@needs_bfloat16
def test_trained_weights_are_float32_and_frozen_weights_bfloat16(task, tmp_path):
    lora = grpo.load_model(grpo.Args(**task, lora_rank=2), trainable=True)
    assert {(p.requires_grad, p.dtype) for p in lora.parameters()} == {(True, torch.float32), (False, torch.bfloat16)}
    output_dtypes = set()
    with torch.nn.modules.module.register_module_forward_hook(
        lambda module, _, out: (
            output_dtypes.add(out.dtype) if isinstance(module, torch.nn.Linear) and out.is_cuda else None
        )
    ):
        saved = torch.load(toy.train(grpo, task, tmp_path, kl_coef=0.1) / "checkpoint" / "state.pt")["parameters"]
    assert output_dtypes == {torch.bfloat16} and {t.dtype for p in saved for t in p.values()} == {torch.float32}


@pytest.mark.parametrize("family", toy.FAMILIES)
def test_sampler_and_trainer_agree_for_each_family(family, task, tmp_path):
    toy.train(grpo, task, tmp_path / "run", model=toy.make_model(tmp_path / "start", family), kl_coef=0.1)
    assert all(row["sampler_logprob_gap"] < 0.02 and row["grad_norm"] > 0 for row in toy.read_log(tmp_path / "run"))


@needs_bfloat16
@needs_memory
def test_prefix_sharing_gradient_error_is_near_unoptimised_path(qwen_task, tmp_path):
    task = qwen_task | dict(max_new_tokens=16, log_samples=-1)
    with patch.object(grpo.RunDirectory, "save_if_due"):
        [fast], [unoptimised] = (
            toy.record_gradients(grpo, task, tmp_path / str(is_shared), share_prefix=is_shared)
            for is_shared in (True, False)
        )
    model, rows = toy.load_model(task["model"]).cuda(), toy.read_log(tmp_path / "True", "samples")
    assert rows == toy.read_log(tmp_path / "False", "samples")
    for row in rows:
        logprobs = toy.compute_reference_logprobs(model, row["prompt_ids"], row["completion_ids"])
        (-row["advantage"] * logprobs.mean() / 16).backward()
    exact = torch.cat([p.grad.flatten() for p in model.parameters()])
    errors = [((gradient - exact).norm() / exact.norm()).item() for gradient in (fast, unoptimised)]
    print(
        "errors of the fast and the unoptimised path:",
        errors,
        "gap:",
        toy.read_log(tmp_path / "True")[0]["sampler_logprob_gap"],
    )
    assert errors[0] < 0.05 and errors[0] < 1.5 * errors[1]


@needs_bfloat16
@needs_memory
def test_long_completions_need_only_flash_attention(qwen_task, tmp_path):
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):  # it accepts no mask, so a prefix tree would raise
        measure_peak_memory(qwen_task, tmp_path, max_new_tokens=1024)
    assert toy.read_log(tmp_path)[0]["grad_norm"] > 0


@needs_bfloat16
@needs_memory
def test_peak_memory_depends_on_micro_batch_not_rollout(qwen_task, tmp_path):
    task = qwen_task | dict(max_new_tokens=896, micro_batch_tokens=4096)
    base = measure_peak_memory(task, tmp_path / "a")
    assert measure_peak_memory(task, tmp_path / "b", prompts_per_step=20) < 1.05 * base
    assert measure_peak_memory(task, tmp_path / "c", gradient_checkpointing=True) < 0.8 * base
    assert measure_peak_memory(task, tmp_path / "d", gradient_checkpointing=True, lora_rank=16) < 0.4 * base
    # The float32 logits of one such completion would be 10 GB, and training holds three copies.
    long_settings = dict(max_new_tokens=16_384, prompts_per_step=1, group_size=2, gradient_checkpointing=True)
    assert measure_peak_memory(task, tmp_path / "e", **long_settings) < 16
