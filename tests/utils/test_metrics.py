"""The metrics of a training step: those that a loss returns, and the number of generated tokens."""

import random

import pytest

import grpo
import toy
from plainrl import InputError
from utils.sampler import GenerationRequest, TorchSampler
from variants import partial_rollouts


def add_loss_metric(monkeypatch, compute_metric):
    compute_loss = grpo.compute_loss

    def compute_loss_with_metric(logprobs, batch, args):
        loss, metrics = compute_loss(logprobs, batch, args)
        return loss, metrics | {"custom": compute_metric(logprobs * batch.mask)}

    monkeypatch.setattr(grpo, "compute_loss", compute_loss_with_metric)


@pytest.mark.parametrize(
    "compute_metric",
    [lambda x: x.max(), lambda x: x.mean().item(), lambda x: x.sum(1), lambda x: x.mean(0, keepdim=True)],
    ids=["scalar", "float", "vector", "mean_over_completions"],
)
def test_backward_rejects_a_reduced_metric(compute_metric, task, tmp_path, monkeypatch):
    add_loss_metric(monkeypatch, compute_metric)
    with pytest.raises(InputError, match=r"metric 'custom' has the shape \[.*\], but must be \[N, T\]"):
        toy.train(grpo, task, tmp_path, steps=1, micro_batch_tokens=10_000)


def test_per_completion_metric_is_independent_of_micro_batch_size(task, tmp_path, monkeypatch):
    add_loss_metric(monkeypatch, lambda x: x.sum(1, keepdim=True))
    runs = [toy.train(grpo, task, tmp_path / str(size), steps=1, micro_batch_tokens=size) for size in (16, 10_000)]
    small, large = (toy.read_log(run_directory)[-1]["custom"] for run_directory in runs)
    assert small == pytest.approx(large, rel=1e-4) and small < 0


def test_generated_tokens_include_extra_samples_and_exclude_evaluation(task, tmp_path, monkeypatch):
    sample = grpo.sample
    expected = []

    def sample_with_extras(sampler, prompts, *arguments):
        [(ids, _)] = sampler.generate([GenerationRequest(prompts[0].ids, 0, 3, 1.0)])
        extra_completions = sample(sampler, prompts, 2, 1.0, random.Random(0))
        completions = sample(sampler, prompts, *arguments)
        expected.append(len(ids) + sum(len(c.ids) for c in extra_completions + completions))
        return completions

    monkeypatch.setattr(grpo, "sample", sample_with_extras)
    rows = toy.read_log(toy.train(grpo, task, tmp_path, steps=2, eval_every=1, eval_samples=2))
    assert [row.get("generated_tokens") for row in rows] == [None, *expected]


def test_generated_tokens_include_unfinished_partial_rollouts(task, tmp_path, monkeypatch):
    stream = TorchSampler.stream
    streamed_outputs = []

    def record_outputs(sampler, requests, outputs):
        streamed_outputs.extend(outputs)
        return stream(sampler, requests, outputs)

    monkeypatch.setattr(TorchSampler, "stream", record_outputs)
    [row] = toy.read_log(toy.train(partial_rollouts, task, tmp_path, steps=1, eval_every=0))
    assert row["generated_tokens"] == sum(len(ids) for ids, _ in streamed_outputs)
