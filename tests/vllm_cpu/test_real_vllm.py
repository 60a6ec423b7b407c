"""The official vLLM wheel. An engine reseeds torch and starts a process group, so each gets a process."""

import json

import pytest

import forks
import toy

WORKER = "tests/vllm_cpu/worker.py"
WIDE = dict(hidden_size=128, head_dim=32)  # the kernels support only some head sizes


@pytest.fixture
def task(tmp_path):
    """Prompts longer than one cache block of 128 tokens, so that a stale prefix cache is detected."""
    task = toy.make_task(tmp_path, prefix="a b c d e f g " * 20)
    toy.make_model(task["model"], **WIDE)
    return task | dict(sampler="vllm", steps=4, temperature=0.7, learning_rate=1e-3, run_dir=str(tmp_path / "run"))


def read_logprob_gaps(task):
    return [row["sampler_logprob_gap"] for row in toy.read_log(task["run_dir"]) if row["step"]]


def test_cli_trains_pretrained_model(tmp_path):
    settings = dict(sampler="vllm", steps=3, prompts_per_step=1, group_size=2, max_new_tokens=8, temperature=0.7)
    settings |= dict(
        reward=toy.get_reward_spec("noisy"), system_prompt="Count with care. " * 35, eval_prompts=1, save_every=0
    )
    settings |= dict(precision="float32")  # so that rounding cannot explain a gap
    output = toy.run_python_process("grpo.py", *toy.format_flags(settings), "--run-dir", tmp_path)
    assert max(read_logprob_gaps({"run_dir": tmp_path})) < 1e-3 and "VllmSampler" in output
    assert "Traceback" not in output and "RotaryEmbedding" not in output


@pytest.mark.parametrize("fault", ["skip_weight_update", "skip_cache_reset"])
def test_run_fails_when_engine_has_stale_weights_or_cache(fault, task):
    task |= dict(learning_rate=0.03)
    output = forks.run_python_file(WORKER, "grpo", json.dumps(task), fault, succeeds=False)
    assert read_logprob_gaps(task)[0] < 1e-3 and "may be stale" in output and "Traceback" not in output


def test_run_fails_when_update_omits_weight(task):
    output = forks.run_python_file(WORKER, "grpo", json.dumps(task | dict(steps=1)), "omit_weight", succeeds=False)
    assert "the update did not load" in output and "model.norm.weight" in output


def test_engine_supports_stop_strings_options_and_bfloat16(task):
    task |= dict(
        stop=["c", "d e", "x", "y", "z"], vllm_kwargs='{"max_num_seqs": 3}', precision="bfloat16", max_new_tokens=12
    )
    output = forks.run_python_file(WORKER, "dapo", json.dumps(task | dict(steps=2, dynamic_sampling=False)))
    assert "Attempted to load weight" not in output
    texts = [row["completion"] for row in toy.read_log(task["run_dir"], "samples")]
    assert any(text.endswith("c") for text in texts) and not any("c " in text or "d e " in text for text in texts)
    assert 1e-4 < max(read_logprob_gaps(task)) < 0.05


def test_two_engines_load_adapter_after_resume(task):
    task |= dict(lora_rank=4, learning_rate=1e-2, resume=True, prompts_per_step=1, group_size=8)
    toy.train(toy.ppo, {k: v for k, v in task.items() if k != "run_dir"}, task["run_dir"], sampler="torch", steps=2)
    output = forks.run_python_file(WORKER, "ppo", json.dumps(task), processes=2)
    last = [row["completion_ids"] for row in toy.read_log(task["run_dir"], "samples")][-8:]
    assert len(read_logprob_gaps(task)) == 4 and max(read_logprob_gaps(task)) < 1e-4 and last[:4] != last[4:]
    assert "reloading" not in output


def test_fsdp_with_tensor_parallelism_equals_single_process_run(task, tmp_path):
    toy.make_model(task["model"], "qwen3", **WIDE)  # its head is not tied
    task |= dict(prompts_per_step=3, group_size=5, steps=3)  # the ranks get unequal request counts
    forks.run_python_file(WORKER, "grpo", json.dumps(task))
    assert max(read_logprob_gaps(task)) < 1e-3
    samples = [row["completion_ids"] for row in toy.read_log(task["run_dir"], "samples")]
    assert set() < {ids[-1] for ids in samples if len(ids) < 6} <= {toy.EOS, toy.END}

    parallel_task = task | dict(tensor_parallel_size=2, run_dir=str(tmp_path / "shared"))
    forks.run_python_file(WORKER, "grpo", json.dumps(parallel_task), "fsdp", processes=2)
    assert max(read_logprob_gaps(parallel_task)) < 1e-3
    assert [row["completion_ids"] for row in toy.read_log(parallel_task["run_dir"], "samples")] == samples
    norms = [[row["grad_norm"] for row in toy.read_log(run["run_dir"])] for run in (task, parallel_task)]
    assert norms[1] == pytest.approx(norms[0], rel=1e-3) and norms[0][1] > 0  # the last rollout follows an update
    assert list((tmp_path / "shared").glob("checkpoint/shards-3/*.distcp"))


@pytest.mark.parametrize(
    "family, shape", [("gpt2", dict(n_embd=128, n_positions=256)), ("qwen3_moe", WIDE | dict(moe_intermediate_size=64))]
)
@pytest.mark.slow
def test_engine_loads_other_weight_layouts(family, shape, task):
    toy.make_model(task["model"], family, **shape)
    forks.run_python_file(WORKER, "grpo", json.dumps(task))
    assert max(read_logprob_gaps(task)) < 1e-3


@pytest.mark.slow
def test_multi_turn_runs_on_two_engines(task):
    task = toy.build_args(toy.multi_turn, task) | dict(steps=3, prompts_per_step=1, group_size=3)
    output = forks.run_python_file(WORKER, "variants.multi_turn", json.dumps(task), processes=2)
    assert output.count("reloading") == 2 * 3  # each engine, once a step
    assert max(read_logprob_gaps(task)) < 1e-3 and any(
        0 in row["sampled"] for row in toy.read_log(task["run_dir"], "samples")
    )
