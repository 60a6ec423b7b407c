"""Compare the oneDNN kernels, which use private torch operators, with torch's public ones."""

from unittest.mock import patch

import pytest
import torch
from torch import nn

import grpo
import toy
from plainrl.hardware import kernels
from plainrl.hardware.devices import has_bfloat16_cpu
from utils.precision import autocast
from utils.sampler import GenerationRequest, TorchSampler
from utils.tokenization import build_stop_criteria, load_tokenizer

pytestmark = pytest.mark.skipif(not kernels.has_onednn(), reason="this torch has no oneDNN")


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("is_trainable", [True, False])
@pytest.mark.parametrize("shape", [(48,), (1, 48), (0, 48), (3, 1, 48), (5, 7, 48)])
def test_onednn_linear_matches_torch_output_and_gradients(shape, is_trainable, bias):
    reference = nn.Linear(48, 20, bias).requires_grad_(is_trainable)
    onednn_layer = kernels.OnednnLinear(48, 20, bias).requires_grad_(is_trainable)
    onednn_layer.load_state_dict(reference.state_dict())
    inputs = torch.randn(*shape[:-1], 96)
    results = []
    for layer in (reference, onednn_layer):
        source = inputs.clone().requires_grad_()
        output = layer(source[..., ::2]).mul_(2)  # models pass strided inputs, and modify outputs in place
        output.sin().sum().backward(retain_graph=True)
        output.sum().backward()  # this gradient is an expanded scalar
        results.append([output, source.grad, *(weight.grad for weight in layer.parameters())])
    torch.testing.assert_close(results[1], results[0], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    "flags", [{}, {"lora_rank": 2}, {"gradient_checkpointing": True}, {"precision": "bfloat16"}], ids=str
)
def test_model_gradient_is_equal_with_mkl_and_onednn(flags, accelerator, tmp_path):
    model_directory = toy.make_model(tmp_path, "qwen2", hidden_size=256, intermediate_size=256)
    ids = torch.randint(4, 12, (3, 9))
    gradients = {}
    for is_slow in (False, True):
        torch.manual_seed(0)
        args = grpo.Args(model=model_directory, **flags)
        with patch.object(kernels, "is_mkl_slow", return_value=is_slow):
            model = grpo.load_model(args, trainable=True)
        with patch.object(kernels, "create_onednn_linear", wraps=kernels.create_onednn_linear) as create_linear:
            with autocast(model.device, args.precision):
                loss = model(ids, labels=ids, use_cache=False).loss
            loss.backward()
        assert create_linear.called == (is_slow and "precision" not in flags)
        gradients[is_slow] = {name: weight.grad for name, weight in model.named_parameters() if weight.requires_grad}
    assert any(gradient.any() for gradient in gradients[False].values())
    torch.testing.assert_close(gradients[True], gradients[False], atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize(("speedup", "expected", "later_speedup"), [(0.9, "mkl", 2.0), (2.0, "onednn", 0.9)])
def test_matmul_backend_follows_measurement_and_resume_keeps_it(
    speedup, expected, later_speedup, task, tmp_path, monkeypatch
):
    monkeypatch.setenv(kernels.MATMUL_BACKEND_ENV_VAR, "")  # so that the test restores the variable
    for steps, measured in [(1, speedup), (2, later_speedup)]:
        monkeypatch.delenv(kernels.MATMUL_BACKEND_ENV_VAR)
        with patch.object(kernels, "measure_onednn_speedup", return_value=measured):
            toy.train(grpo, task, tmp_path, steps=steps, resume=True)
            assert kernels.get_matmul_backend() == toy.read_config(tmp_path)["matmul_backend"] == expected


@pytest.mark.parametrize(
    "tokens, lora_rank, precision, packed_layer_count",
    [
        (64, 0, "float32", 2 * 5),
        (63, 0, "float32", 0),
        (64, 2, "float32", 0),
        (64, 0, "bfloat16", 2 * 5 * has_bfloat16_cpu()),
    ],
)
def test_packed_weights_match_reference_logprobs_and_restore_model(
    tokens, lora_rank, precision, packed_layer_count, accelerator, tmp_path
):
    model_directory = toy.make_model(tmp_path, "qwen2", hidden_size=256, intermediate_size=256)  # q_proj has a bias
    args = grpo.Args(model=model_directory, micro_batch_tokens=1024, lora_rank=lora_rank, precision=precision)
    model = grpo.load_model(args, trainable=True)
    sampler = TorchSampler(model, build_stop_criteria(model, load_tokenizer(args), ()), 100, args)
    requests = [GenerationRequest([4, 5, 6 + seed % 2], seed, tokens, 2.0) for seed in range(8)]
    for _ in range(2):  # the second call must use the new weights
        with torch.no_grad():
            for weight in model.parameters():
                weight += 0.01 * torch.randn_like(weight)
        with patch.object(kernels, "create_packed_forward", wraps=kernels.create_packed_forward) as create_forward:
            outputs = sampler.generate(requests)
        assert create_forward.call_count == packed_layer_count
        assert not any("forward" in vars(module) for module in model.modules())
        for request, (ids, logprobs) in zip(requests, outputs):
            reference = toy.compute_reference_logprobs(model, request.ids, ids, 2.0).tolist()
            assert logprobs == pytest.approx(reference, abs=1e-4 if precision == "float32" else 0.05)
