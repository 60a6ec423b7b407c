"""Checks of the kernels and the graph sampler against plain references. They run on a CPU and on a GPU."""

import random
from dataclasses import replace

import torch
from torch import nn

import grpo
import toy
from plainrl.data import Prompt
from plainrl.hardware import compute_fused_logprobs
from utils.completions import create_demonstration
from utils.sampler import CudaGraphSampler, GenerationRequest
from utils.tokenization import StopCriteria

ATTENTION_FAMILIES = ["llama", "qwen2", "qwen3", "gpt2", "mistral", "gemma3_text", "granite"]


def compute_relative_error(actual, expected):
    return ((actual.cpu().float() - expected.cpu()).norm() / expected.norm()).item()


def create_branching_completions(seed, count=12, max_length=40):
    """Completions over three tokens, so that prompts and completions share prefixes at many depths."""
    rng = random.Random(seed)

    def draw_ids(length):
        return rng.choices([4, 5, 6], k=rng.randint(1, length))

    prompts = [Prompt(draw_ids(12), {}, "toy") for _ in range(3)]
    return [create_demonstration(rng.choice(prompts), draw_ids(max_length)) for _ in range(count)]


def measure_packed_errors(args, accelerator, seed=0):
    """The relative errors of the update's log-probs and gradient, against unpadded float32 forward passes on a CPU."""
    completions = create_branching_completions(seed)
    reference = toy.load_model(args.model)
    expected = [toy.compute_reference_logprobs(reference, c.prompt.ids, c.ids, args.temperature) for c in completions]
    expected = nn.utils.rnn.pad_sequence(expected, batch_first=True)
    weights = torch.randn(expected.shape, generator=torch.Generator().manual_seed(seed))
    (expected * weights).sum().backward()

    model = grpo.load_model(args, trainable=True).to(accelerator.device)
    policy = grpo.Policy(model, args)
    batcher = grpo.MicroBatcher(accelerator, args, grpo.can_share_prefixes(model, args))
    assert batcher.share_prefix == args.share_prefix
    actual = torch.zeros_like(expected)
    for index, outputs, _ in batcher.iterate_micro_batches(policy, completions, list(range(len(completions))), False):
        (outputs.values * weights.to(index.device)[index]).sum().backward()
        actual[index.cpu()] = outputs.values.detach().cpu()
    gradients = (torch.cat([p.grad.flatten() for p in network.parameters()]) for network in (model, reference))
    return compute_relative_error(actual, expected.detach()), compute_relative_error(*gradients)


def measure_fused_head_errors(device, dtype, temperature, with_entropy, has_bias, use_compile=False):
    """The relative error of each output and gradient, against float64 autograd on a CPU."""
    torch.manual_seed(0)
    head = nn.Linear(64, 1000, bias=has_bias).to(dtype).float()
    states, targets = (3 * torch.randn(37, 64)).to(dtype).float(), torch.randint(1000, (37,))
    weights = torch.randn(2, 37)

    def collect_results(logprobs, entropy, inputs):
        outputs = [logprobs, entropy] if with_entropy else [logprobs]
        loss = sum((output * weight.to(output)).sum() for output, weight in zip(outputs, weights))
        return [tensor.detach().cpu().float() for tensor in (*outputs, *torch.autograd.grad(loss, inputs))]

    exact_states = states.double().requires_grad_()
    distribution = torch.distributions.Categorical(logits=head.double()(exact_states) / temperature)
    expected = collect_results(
        distribution.log_prob(targets), distribution.entropy(), [exact_states, *head.parameters()]
    )
    head, states = head.float().to(device), states.to(device).requires_grad_()
    with torch.autocast(device, torch.bfloat16 if dtype == torch.float32 else dtype, enabled=dtype != torch.float32):
        outputs = compute_fused_logprobs(states, head, targets.to(device), temperature, with_entropy, use_compile)
    actual = collect_results(*outputs, [states, *head.parameters()])
    return list(map(compute_relative_error, actual, expected, strict=True))


def create_mixed_requests(count=24):
    """Requests that differ in prompt, token limit, temperature and top-p. Some share a prompt."""
    rng = random.Random(0)
    prompts = [rng.choices(range(4, 16), k=rng.randint(1, 12)) for _ in range(count // 3)]
    distributions = [(0.0, 1.0), (1.0, 1.0), (0.7, 1.0), (1.3, 0.8)]
    return [
        GenerationRequest(rng.choice(prompts), seed, rng.randint(1, 40), *rng.choice(distributions))
        for seed in range(count)
    ]


def create_graph_sampler(args, device="cpu", stop_ids=(toy.EOS,), strings=()):
    model = grpo.load_model(args, trainable=True).to(device)
    return CudaGraphSampler(model, StopCriteria(list(stop_ids), strings, grpo.load_tokenizer(args)), 64, args)


@torch.no_grad()
def measure_sampler_gap(sampler, requests):
    """The mean absolute difference between the sampler's log-probs and those of the model's float32 forward pass."""
    requests = [replace(request, top_p=1.0) for request in requests]
    gaps = []
    for request, (ids, logprobs) in zip(requests, sampler.generate(requests), strict=True):
        expected = toy.compute_reference_logprobs(sampler.model, request.ids, ids, request.temperature or 1)
        gaps.append((expected.cpu() - torch.tensor(logprobs)).abs())
    return torch.cat(gaps).mean().item()
