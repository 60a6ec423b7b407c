"""Multi-process runs over gloo on loopback. A completion's seed is independent of its rank, so rollouts are equal."""

import json
import pickle
import shutil

import pytest
import torch

import forks
import grpo
import ppo
import toy
from forks import find_free_port
from plainrl import InputError
from plainrl.runs.checkpoints import ShardReader

LAUNCH = ["-m", "accelerate.commands.launch", "--config_file"]
# 5 groups of 3 split evenly over neither 2 ranks nor, in 2 minibatches, 3; 3 prompts are evaluated.
UNEVEN = dict(prompts_per_step=5, group_size=3, num_minibatches=2, micro_batch_tokens=32, kl_coef=0.1)
UNEVEN |= dict(eval_every=2, eval_prompts=3, eval_samples=3, warmup_steps=4, learning_rate=0.01)
# Two completions and one micro-batch: some rank has nothing to sample, score or train on.
IDLE = dict(prompts_per_step=1, group_size=2, kl_coef=0, steps=5, num_minibatches=1)
LORA = dict(lora_rank=2, gradient_checkpointing=True, micro_batch_tokens=24, kl_coef=0.1)
# These scripts change only the arithmetic of a parent, on tensors that are not sharded.
COVERED_BY_PARENT = ["rloo", "reinforce_pp", "gspo", "cispo", "nsr", "prorl"]
# These cases have their own handling of networks or of the sampler. The resume tests cover further cases.
SHARDED = ["ppo", "grpo-idle", "ppo-vision-lora", "ppo-bfloat16", "ppo-float16"]
SHARDED += ["forking_tokens", "distill", "multi_turn", "async_rl"]


def launch_jobs(mode, processes, jobs, directory):
    job_specs = [(toy.get_script_name(script), settings, str(directory / name)) for name, script, settings in jobs]
    (directory / "jobs.json").write_text(json.dumps(job_specs))
    forks.run_python_file("tests/distributed_worker.py", mode, directory / "jobs.json", processes=processes)


def assert_same_run(directory, expected):
    samples = [
        [(row["prompt_ids"], row["completion_ids"]) for row in toy.read_log(f, "samples")]
        for f in (directory, expected)
    ]
    assert samples[0] == samples[1], directory.name
    for row, expected_row in zip(toy.read_run_results(directory)[0], toy.read_run_results(expected)[0], strict=True):
        assert row == pytest.approx(expected_row, abs=1e-3), directory.name


@pytest.fixture(scope="module")
def cases(task, variant_task, tmp_path_factory):
    """The scripts, and further cases for PPO, which has every kind of network."""
    cases = {toy.get_script_name(script): (script, task | UNEVEN) for script in toy.SCRIPTS}
    cases |= {
        method: toy.build_recipe(method, variant_task | UNEVEN)
        for method in [*map(toy.get_script_name, toy.VARIANTS), "apo"]
    }
    cases = {name: case for name, case in cases.items() if name not in COVERED_BY_PARENT}
    cases |= {"grpo-idle": (grpo, task | IDLE), "grpo-lora": (grpo, task | LORA)}
    vision = dict(model=toy.make_vision_model(tmp_path_factory.mktemp("vision")))
    low_precision = dict(steps=1, num_minibatches=1, precision="bfloat16")
    ppo_cases = {"idle": IDLE, "vision": vision, "vision-lora": vision | LORA, "entropy": dict(entropy_coef=0.5)}
    ppo_cases |= {"bfloat16": low_precision, "bfloat16-lora": low_precision | LORA}
    ppo_cases |= {"float16": low_precision | dict(precision="float16")}
    return cases | {
        f"ppo-{name}": (ppo, task | dict(micro_batch_tokens=24) | flags) for name, flags in ppo_cases.items()
    }


@pytest.fixture(scope="module")
def single_process_runs(cases, tmp_path_factory):
    directory = tmp_path_factory.mktemp("single_process")
    return directory, {
        name: toy.record_gradients(script, settings, directory / name) for name, (script, settings) in cases.items()
    }


@pytest.mark.parametrize("mode, processes", [("ddp", 2), ("ddp", 3), ("fsdp", 2)])
def test_multi_process_run_equals_single_process_run(mode, processes, cases, single_process_runs, tmp_path):
    names = SHARDED if mode == "fsdp" else ["dapo", "grpo-idle"] if processes == 3 else list(cases)
    launch_jobs(mode, processes, [(name, *cases[name]) for name in names], tmp_path)
    directory, gradients = single_process_runs
    for name in names:
        print(name)
        is_16_bit = "float16" in name
        for rank in range(processes):
            actual = torch.load(tmp_path / f"{name}-{rank}.pt")
            toy.assert_same_gradients(actual, gradients[name], 0.1 if is_16_bit else 1e-4)
        if not is_16_bit:
            assert_same_run(tmp_path / name, directory / name)
            weights = [toy.load_model(run / name / "model").state_dict() for run in (tmp_path, directory)]
            torch.testing.assert_close(*weights, atol=1e-5, rtol=0)
    completion_ids = [row["completion_ids"] for row in toy.read_log(tmp_path / "grpo-idle", "samples")]
    assert completion_ids[0::2] != completion_ids[1::2]  # each half came from its own rank


@pytest.fixture(scope="module")
def sharded_runs(cases, tmp_path_factory):
    """Uninterrupted, stopped and resumed FSDP runs with a critic, a moving reference, a second optimiser or LoRA."""
    directory = tmp_path_factory.mktemp("sharded")
    runs = {name: (cases[name][0], cases[name][1] | dict(resume=True)) for name in ("ppo", "t1", "relift", "grpo-lora")}
    runs = {name: (script, settings | dict(eval_every=0)) for name, (script, settings) in runs.items()}
    toy.train(*runs["ppo"], directory / "ppo-from-one", steps=1)
    jobs = [("ppo-from-one", *runs["ppo"])]
    for name, (script, settings) in runs.items():
        jobs += [(f"{name}-uninterrupted", script, settings), (f"{name}-stopped", script, settings | dict(steps=1))]
        jobs += [(f"{name}-resumed", script, settings | dict(steps=steps)) for steps in (1, 2)]
    launch_jobs("fsdp", 2, jobs, directory)
    return directory, runs


def test_sharded_run_resumes_exactly(sharded_runs):
    directory, runs = sharded_runs
    for name in runs:
        assert toy.read_run_results(directory / f"{name}-resumed") == toy.read_run_results(
            directory / f"{name}-uninterrupted"
        )
        assert [path.name for path in (directory / f"{name}-resumed" / "checkpoint").glob("shards-*")] == ["shards-2"]
        assert len(list((directory / f"{name}-resumed").glob("checkpoint/shards-2/*.distcp"))) == 2


def test_run_resumes_with_different_world_size(sharded_runs, tmp_path):
    directory, runs = sharded_runs
    assert_same_run(directory / "ppo-from-one", directory / "ppo-uninterrupted")
    for name in runs:
        resumed = toy.train(*runs[name], shutil.copytree(directory / f"{name}-stopped", tmp_path / name))
        assert_same_run(resumed, directory / f"{name}-uninterrupted")
    shutil.copytree(directory / "ppo-stopped", tmp_path / "three")
    launch_jobs("fsdp", 3, [("three", *runs["ppo"])], tmp_path)
    assert_same_run(tmp_path / "three", directory / "ppo-uninterrupted")


def test_resume_rejects_corrupt_shard_metadata_without_executing_it(sharded_runs, tmp_path):
    directory, runs = sharded_runs
    shards = shutil.copytree(directory / "ppo-stopped", tmp_path / "run") / "checkpoint" / "shards-1"
    (shards / ".metadata").write_bytes(pickle.dumps(print))
    with pytest.raises(InputError, match="is damaged"):
        toy.train(*runs["ppo"], tmp_path / "run")
    with pytest.raises(InputError, match="not plain data"):
        ShardReader(shards).read_metadata()


@pytest.mark.slow
def test_two_launchers_equal_single_process_run(task, tmp_path):
    options = ["--num_processes", 2, "--main_process_ip", "127.0.0.1", "--main_process_port", find_free_port()]
    command = ["grpo.py", *toy.format_flags(task | dict(run_dir=tmp_path / "two"))]
    config = "examples/accelerate/two_machines.yaml"
    machines = [
        toy.start_python_process(*LAUNCH, config, *options, "--machine_rank", rank, *command) for rank in (0, 1)
    ]
    first, second = map(toy.wait_for_process, machines)
    assert "on 2 x cpu" in first and "Done" not in second
    assert_same_run(tmp_path / "two", toy.train(grpo, task, tmp_path / "one"))


@pytest.mark.slow
def test_job_exits_when_one_rank_fails(task, tmp_path):
    options = ["examples/accelerate/ddp.yaml", "--num_processes", 2, "--main_process_port", find_free_port()]
    settings = task | dict(run_dir=tmp_path, reward=(toy.get_reward_spec("raises_on_rank_one"),))
    assert "error: " in (
        output := toy.run_python_process(*LAUNCH, *options, "grpo.py", *toy.format_flags(settings), succeeds=False)
    )
    assert "raises_on_rank_one" in output and "oops" in output
