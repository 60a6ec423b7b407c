"""A resume and an evaluation take omitted flags from the stored run, and a run records what no flag or file shows."""

import json
import os
import shutil
import sys
from functools import partial
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
import tyro
from safetensors.torch import load_file

import grpo
import toy
from plainrl import InputError
from plainrl.experiments.experiments import find_experiments
from plainrl.runs import RunDirectory, training_context
from plainrl.runs.stored_flags import drop_inherited_flags


def train_from_command_line(*arguments):
    with patch.object(sys, "argv", ["grpo.py", *map(str, arguments)]):
        return grpo.train(tyro.cli(grpo.Args))


@pytest.fixture(scope="module")
def stored_run(task, tmp_path_factory):
    flags = dict(steps=1, seed=2, reward_weights=(3.0,), keep_models=True)
    return toy.train(grpo, task, tmp_path_factory.mktemp("stored"), **flags)


def test_resume_restores_omitted_flags_and_rejects_explicit_defaults(stored_run, tmp_path):
    directory = shutil.copytree(stored_run, tmp_path / "run")
    with pytest.raises(InputError, match=r"--group-size was 4, not 8; --seed was 2, not 1\."):
        train_from_command_line("--run-dir", directory, "--resume", "--seed=1", "--group-size", 8)
    train_from_command_line("--run-dir", directory, "--resume")
    assert toy.read_log(directory) == toy.read_log(stored_run)
    train_from_command_line("--run-dir", directory, "--resume", "--steps", 2, "--no-keep-models")
    changed = dict(run_dir=str(directory), resume=True, steps=2, keep_models=False)
    assert toy.read_config(directory)["args"] == toy.read_config(stored_run)["args"] | changed


def test_resume_from_python_restores_only_immutable_flags(stored_run):
    args = grpo.Args(run_dir=str(stored_run), resume=True, steps=30)
    assert (args.seed, args.max_new_tokens, args.steps) == (2, 6, 30)


def test_evaluation_inherits_reward_and_token_limit_unless_overridden(task, stored_run, tmp_path, capsys):
    flags = dict(model=str(stored_run / "model"), steps=0, eval_dataset=[{"prompt": "l k"}])
    config = toy.read_config(toy.train(grpo, flags, tmp_path / "evaluation"))["args"]
    assert (config["reward"], config["reward_weights"], config["max_new_tokens"]) == (list(task["reward"]), [3], 6)
    assert config["dataset"] == config["eval_dataset"]
    assert f"Reward: {task['reward'][0]}" in capsys.readouterr().err
    args = grpo.Args(**flags, reward="math", max_new_tokens=9)
    assert (args.reward, args.reward_weights, args.max_new_tokens) == (("math",), (), 9)
    assert grpo.Args(**flags | {"steps": 1}).reward == ()
    with pytest.raises(InputError, match=r"Pass --reward \S+has_a"):
        grpo.Args(**flags | {"model": shutil.copytree(stored_run, tmp_path / "downloaded") / "model"})


def test_preset_flags_do_not_override_stored_run(stored_run, tmp_path):
    drop_flags = partial(drop_inherited_flags, ["--max-new-tokens", "36", "--steps", "60"])
    assert drop_flags([f"--run-dir={stored_run}", "--resume"]) == []
    assert drop_flags(["--model", f"{stored_run}/model", "--steps", "0"]) == ["--steps", "60"]
    assert len(drop_flags(["--run-dir", str(tmp_path), "--resume"])) == 4


def test_judge_settings_are_stored_and_restored_as_flags(tmp_path, task, monkeypatch, accelerator):
    def start_run():
        with training_context():
            args = grpo.Args(**task | {"reward": "judge"}, run_dir=str(tmp_path), resume=True)
            RunDirectory(args, Path(grpo.__file__)).start(None, None)
            return os.environ["JUDGE_MODEL"], json.loads(os.environ["JUDGE_OPTIONS"])

    with patch.dict(os.environ, JUDGE_MODEL="lenient", JUDGE_OPTIONS='{"temperature": 0}'):
        start_run()
    assert toy.read_config(tmp_path)["args"]["judge_model"] == "lenient"
    assert start_run() == ("lenient", {"temperature": 0}) and "JUDGE_MODEL" not in os.environ
    monkeypatch.setenv("JUDGE_MODEL", "strict")
    with pytest.raises(InputError, match="JUDGE_MODEL was lenient, not strict"):
        start_run()


def test_resume_records_redefined_reward_function(task, tmp_path):
    for steps, value in [(1, 1.0), (2, 1.0), (3, 0.0)]:
        namespace = {}
        exec(f"def score(completions): return [{value}] * len(completions)", namespace)
        toy.train(grpo, task, tmp_path, reward=namespace["score"], steps=steps, resume=True)
    changes = toy.read_config(tmp_path)["changes"]
    assert [(change["after_step"], change["files"]) for change in changes] == [(2, ["score (--reward)"])]


def test_replaced_function_is_recorded_and_separates_experiments(task, tmp_path):
    def compute_raw_advantages(rewards, batch, args):
        return rewards[:, None] * batch.mask

    stock = toy.train(grpo, task, tmp_path / "stock", steps=1)
    with patch.object(grpo, "compute_advantages", compute_raw_advantages):
        config = toy.read_config(toy.train(grpo, task, tmp_path / "replaced", steps=1, seed=2))
    assert toy.read_config(stock)["sources"] == {}
    assert "def compute_raw_advantages" in config["sources"][config["digests"]["grpo.compute_advantages (replaced)"]]
    assert len(find_experiments([tmp_path])[0]) == 2


def test_resume_keeps_precision_and_records_explicit_change(task, tmp_path):
    for steps, precision in [(1, "bfloat16"), (2, "auto"), (3, "float32")]:
        toy.train(grpo, task, tmp_path, steps=steps, precision=precision, resume=True)
    [change] = toy.read_config(tmp_path)["changes"]
    assert (change["after_step"], change["precision"]) == (2, {"old": "bfloat16", "new": "float32"})


def test_difference_from_initial_model_excludes_dither_noise(task, tmp_path):
    start = toy.make_model(tmp_path / "start", dtype=torch.bfloat16)
    directory = toy.train(grpo, task, tmp_path / "run", model=start, steps=1, learning_rate=1e-6, precision="bfloat16")
    initial, final = (load_file(directory / name / "model.safetensors") for name in ("model-0", "model"))
    assert max((final[name] - initial[name]).abs().max().item() for name in final) == pytest.approx(1e-6, rel=0.1)
