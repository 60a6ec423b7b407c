"""variants/async_rl.py with real vLLM in the generators' processes."""

import pytest
import torch
from test_real_vllm import task  # noqa: F401

import forks
import toy


def run_async_script(settings):
    output = forks.run_python_file("variants/async_rl.py", *toy.format_flags(settings))
    assert "with VllmSampler" in output and "Traceback" not in output


@torch.no_grad()
def assert_sampled_by_older_weights(settings):
    """`entropy` is the mean of vLLM's own log-probs, so it identifies the saved model that the engine used."""
    run_directory = settings["run_dir"]
    models = [
        toy.load_model(settings["model"]),
        *(toy.load_model(f"{run_directory}/model-{step}") for step in range(1, 4)),
    ]
    rows = [row for row in toy.read_log(run_directory) if row["step"]]
    assert len(rows) == settings["steps"]
    for row in rows:
        ids = [
            (s["prompt_ids"], s["completion_ids"])
            for s in toy.read_log(run_directory, "samples")
            if s["step"] == row["step"]
        ]
        logprobs = [
            [toy.compute_reference_logprobs(model, *pair, settings["temperature"]) for pair in ids] for model in models
        ]
        matching_steps = [
            i for i, values in enumerate(logprobs) if abs(torch.cat(values).mean() + row["entropy"]) < 1e-4
        ]
        assert matching_steps == [max(0, row["step"] - 1 - settings["lag"])]


@pytest.fixture
def settings(task):  # noqa: F811
    task |= dict(reward=(toy.get_reward_spec("noisy"),))  # so that every step changes the weights
    return task | dict(lag=1, prompts_per_step=2, save_every=1, keep_models=True, eval_every=2, resume=True)


@pytest.mark.slow
def test_generators_sample_with_lagged_weights_regardless_of_their_count(settings, tmp_path):
    run_async_script(settings)
    assert_sampled_by_older_weights(settings)
    run_async_script(settings | dict(generators=2, run_dir=tmp_path / "two"))
    assert toy.read_run_results(tmp_path / "two") == toy.read_run_results(settings["run_dir"])


def test_lora_engine_resumes_with_pending_rollout(settings):
    settings |= dict(lora_rank=4, learning_rate=1e-2)
    toy.async_rl.train(toy.async_rl.Args(**settings | dict(sampler="torch", steps=1)))
    run_async_script(settings)
    assert_sampled_by_older_weights(settings)
