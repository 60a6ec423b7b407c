"""`plainrl analyze` with the official vLLM wheel, which runs each evaluation in a child process."""

import json

import pytest

import toy


@pytest.mark.slow
def test_analyze_samples_with_top_k_in_one_engine_for_each_model(tmp_path):
    task = toy.make_task(tmp_path)
    model = toy.make_model(task["model"], hidden_size=128, head_dim=32)  # the kernels support only some head sizes
    flags = ["--dataset", *task["dataset"], "--reward", *task["reward"], "--prompts", 3, "--max-new-tokens", 6]
    flags += ["--sampler", "vllm", "--samples", 4, "--top-k", 1, "--no-noise-floor", "--out", tmp_path / "out"]
    output = toy.run_python_process("-m", "plainrl", "analyze", model, model, *flags)
    assert output.count("with VllmSampler") == 2 and "Traceback" not in output
    assert json.loads((tmp_path / "out" / "summary.json").read_text())["token_shift"]["top1_agreement"] == 1
