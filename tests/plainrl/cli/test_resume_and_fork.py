"""`plainrl resume` and `plainrl fork`, on new runs and on those of earlier releases."""

import json
import os
import shutil
import sys
from pathlib import Path
from unittest.mock import patch

import pytest
import torch

import forks
import grpo
import ppo
import toy
from plainrl import cli
from plainrl.experiments import figures
from plainrl.experiments.experiments import find_experiments
from plainrl.runs import checkpoints, error_handling
from tools.pin_release import FIXTURES
from variants import async_rl, partial_rollouts, prorl


@pytest.fixture
def run_command(monkeypatch, tmp_path):
    """Run a `plainrl` command in this process, in `tmp_path`."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(error_handling.STOP_SIGNAL_HANDLER, "install", lambda: None)

    def run(*arguments):
        with patch("sys.argv", ["plainrl"]), patch("sys.path", list(sys.path)):
            cli.main(list(map(str, arguments)))

    return run


@pytest.fixture(scope="module")
def parent(task, tmp_path_factory):
    """A finished run with checkpoints at steps 2, 3 and 4."""
    flags = dict(steps=4, save_every=1, keep_checkpoints=3, eval_every=2, kl_coef=0.1, lr_schedule="cosine")
    return toy.train(grpo, task, tmp_path_factory.mktemp("runs") / "parent", **flags)


def read_files(directory):
    return {path: path.read_bytes() for path in Path(directory).rglob("*") if path.is_file()}


def read_state(run):
    return torch.load(Path(run, "checkpoint", "state.pt"))


def list_prompts(run, step):
    return [row["prompt"] for row in toy.read_log(run, "samples") if row["step"] == step]


@pytest.mark.parametrize("has_hard_links", [True, False])
def test_keep_checkpoints_keeps_the_latest_across_a_resume(has_hard_links, task, run_command, monkeypatch):
    if not has_hard_links:
        monkeypatch.setattr(Path, "hardlink_to", lambda *_: os.link("missing", "link"))
    toy.train(grpo, task, "run", steps=2, save_every=1, keep_checkpoints=3)
    run_command("resume", "run", "--steps", 4)
    steps = {path.name: torch.load(path)["step"] for path in Path("run/checkpoint").iterdir()}
    assert steps == {"state-2.pt": 2, "state-3.pt": 3, "state.pt": 4}


def test_unchanged_fork_equals_parent_and_leaves_parent_unchanged(parent, run_command):
    files = read_files(parent)
    run_command("fork", parent, "fork", "--step", 2)
    assert toy.read_run_results("fork") == toy.read_run_results(parent) and read_files(parent) == files
    assert toy.read_log("fork", "eval_samples") == toy.read_log(parent, "eval_samples")
    assert Path("fork/best/model.safetensors").read_bytes() == (parent / "best" / "model.safetensors").read_bytes()
    torch.testing.assert_close(read_state("fork"), read_state(parent), rtol=0, atol=0)
    timings = [[row["time/step"] for row in toy.read_log(run)[1:]] for run in ("fork", parent)]
    assert timings[0][:2] == timings[1][:2] and timings[0][2] != timings[1][2]  # it trained from step 3
    record = toy.read_config("fork")["fork"]
    assert record == {"parent": os.path.relpath(parent, "fork"), "flags": {}, "step": 2}


@pytest.mark.parametrize("script", [ppo, prorl, partial_rollouts], ids=toy.get_script_name)
def test_unchanged_fork_restores_further_networks_and_state(script, variant_task, run_command):
    flags = toy.build_args(script, variant_task) | dict(steps=3, save_every=1, keep_checkpoints=-1, lora_rank=2)
    toy.train(script, flags, "parent")
    run_command("fork", "parent", "fork", "--step", 1)
    assert toy.read_run_results("fork") == toy.read_run_results("parent")


def test_fork_applies_new_flags_to_the_same_prompts_and_can_be_repeated(parent, run_command):
    command = ["fork", parent, "fork", "--step", 2, "--learning-rate", 0]
    run_command(*command, "--steps", 3)
    assert list_prompts("fork", 3) == list_prompts(parent, 3) and toy.read_log("fork")[-1]["learning_rate"] == 0
    weights = [entry["weight"] for entry in torch.load(parent / "checkpoint" / "state-2.pt")["parameters"]]
    torch.testing.assert_close([entry["weight"] for entry in read_state("fork")["parameters"]], weights, rtol=0, atol=0)
    rows = toy.read_log("fork")
    run_command(*command, "--steps", 4)
    assert toy.read_log("fork")[:-1] == rows
    assert toy.read_config("fork")["fork"]["flags"] == {"learning_rate": {"old": 0.01, "new": 0}}
    model_card = Path("fork/model/README.md").read_text()
    assert "up to 2 are those of a parent run, which had:\n\n    --learning-rate 0.01" in model_card


def test_interrupted_fork_is_completed_by_repeating_the_command(parent, run_command):
    with patch.object(checkpoints.Checkpoint, "write", side_effect=KeyboardInterrupt), pytest.raises(SystemExit):
        run_command("fork", parent, "fork", "--step", 3)
    run_command("fork", parent, "fork", "--step", 3)
    assert toy.read_run_results("fork") == toy.read_run_results(parent)


def test_fork_with_new_data_never_evaluates_on_the_parents_training_prompts(parent, task, run_command):
    with pytest.raises(SystemExit, match="was trained on data with 16 of the 20 prompts"):
        run_command("fork", parent, "fork", "--eval-dataset", task["dataset"][0])
    Path("new.jsonl").write_text("".join(json.dumps({"prompt": f"l k {x} {y}"}) + "\n" for x in "abc" for y in "defgh"))
    run_command("fork", parent, "fork", "--dataset", "new.jsonl", "--steps", 5)
    assert all(prompt.startswith("l k") for prompt in list_prompts("fork", 5))
    assert set((parent / "trained.txt").read_text().split()) < set(Path("fork/trained.txt").read_text().split())
    assert json.loads(Path("fork/best/step.json").read_text())["step"] == 5  # the parent's scores are not comparable


def test_fork_keeps_parents_generated_rows(task, run_command):
    Path("rows.py").write_text("def generate():\n    return [{'prompt': f'a b {x}'} for x in 'cdefgh']\n")
    toy.train(grpo, task, "parent", dataset="rows.py:generate", save_every=1, keep_checkpoints=2)
    Path("rows.py").unlink()
    run_command("fork", "parent", "fork", "--step", 1)
    assert toy.read_run_results("fork") == toy.read_run_results("parent")
    assert list(read_files("fork/generated").values()) == list(read_files("parent/generated").values()) != []


@pytest.mark.slow
def test_kept_sharded_checkpoint_forks_on_one_process(task, run_command, tmp_path):
    flags = task | dict(steps=4, save_every=1, keep_checkpoints=2, resume=True)
    Path("jobs.json").write_text(json.dumps([("grpo", flags, str(tmp_path / "parent"))]))
    forks.run_python_file("tests/distributed_worker.py", "fsdp", tmp_path / "jobs.json", processes=2)
    assert sorted(os.listdir("parent/checkpoint")) == ["shards-3", "shards-4", "state-3.pt", "state.pt"]
    run_command("fork", "parent", "fork", "--step", 3, "--script", "grpo")
    assert toy.read_run_results("fork")[0][-1] == pytest.approx(toy.read_run_results("parent")[0][-1], abs=1e-3)


def test_async_fork_with_another_batch_size_resamples_and_keeps_position(task, run_command):
    toy.train(async_rl, task, "parent", steps=3, save_every=2, keep_checkpoints=2)
    fork_request = sys.modules["plainrl.runs.forks"]
    with fork_request.FORK_REQUEST.set(fork_request.Fork(Path("parent").resolve(), 2)):
        toy.train(async_rl, task, "fork", steps=3, prompts_per_step=2, resume=True)
    assert list_prompts("fork", 3) == list_prompts("parent", 3)[:8] and toy.read_log("fork")[-1]["lag"] == 0


@pytest.mark.parametrize(
    "flags, message",
    [
        (["--step", 1], "no checkpoint at step 1, only at 2, 3, 4"),
        (["--lora-rank", 2], "--lora-rank cannot change"),
        (["--steps", 3], "is at step 4 already"),
        (["--script", "ppo"], "does not match this script's networks"),
        (["--script", "missing.py"], "is no file or algorithm"),
        (["--script", toy.ROOT / "tests" / "toy_rewards.py"], "does not import plainrl.runs"),
        (["--run-dir", "other"], "--run-dir is set by"),
        (["--keep-checkpoints", 0], "make it at least 1"),
    ],
)
def test_invalid_fork_writes_no_run(flags, message, parent, run_command):
    with pytest.raises(SystemExit, match=message):
        run_command("fork", parent, "fork", *flags)
    assert {path.name for path in Path().rglob("*")} <= {"fork", ".lock"}


def test_commands_refuse_unsuitable_directories(parent, task, run_command):
    toy.train(grpo, task, "other", steps=1, save_every=0)
    toy.train(grpo, task, "python", steps=1, reward=lambda completions, **_: [0.0] * len(completions))
    files = read_files("other")
    for arguments, message in [
        (["fork", parent, "other"], "holds another run"),
        (["fork", "other", "other"], "holds another run"),
        (["fork", "other", "new"], "has no checkpoint"),
        (["resume", "missing"], "is not a run"),
        (["resume", "python"], "--reward of python was a Python object"),
        (["resume", "other", "--clip", 0.1], "use `plainrl fork`"),
    ]:
        with pytest.raises(SystemExit, match=message):
            run_command(*arguments)
    assert read_files("other") == files


def test_resume_finds_relative_paths_after_the_project_has_moved(task, run_command, tmp_path):
    Path("project").mkdir()
    os.chdir("project")
    shutil.copy(task["dataset"][0], "data.jsonl")
    toy.train(grpo, task, "runs/mine", dataset="data.jsonl", steps=1)
    os.chdir(tmp_path)
    Path("project").rename("moved")
    Path("data.jsonl").write_text('{"prompt": "l l"}\n')  # an unrelated file of the same name
    run_command("resume", "moved/runs/mine", "--steps", 2)
    os.chdir(tmp_path)
    assert toy.read_run_results("moved/runs/mine")[2] == toy.read_run_results(toy.train(grpo, task, "expected"))[2]
    shutil.copy(toy.ROOT / "tests" / "toy_rewards.py", "mine.py")
    run_command("fork", "moved/runs/mine", "fork", "--steps", 3, "--reward", "mine.py:constant")
    assert toy.read_log(tmp_path / "fork")[-1]["reward"] == pytest.approx(0.7)


def test_fork_uses_an_edit_only_if_script_names_it(task, tmp_path):
    """The copy lacks the flags for long runs, as an earlier copy does."""

    def run_in_child(*arguments):
        return forks.run_python_file("plainrl/__main__.py", *arguments)

    script, parent = tmp_path / "idea" / "grpo.py", tmp_path / "parent"
    cli.main(["copy", "grpo", str(script.parent)])
    lines = script.read_text().splitlines(keepends=True)
    script.write_text("".join(line for line in lines if not line.startswith(("    save_every_", "    keep_check"))))
    forks.run_python_file(script, *toy.format_flags(task | dict(steps=1, run_dir=parent)))
    script.write_text(script.read_text().replace("(advantages * has_variance)", "(-advantages * has_variance)"))
    assert "Add --script" in run_in_child("fork", parent, tmp_path / "control", "--steps", 2)
    run_in_child("fork", parent, tmp_path / "edited", "--steps", 2, "--script", script)
    expected = toy.read_run_results(toy.train(grpo, task, tmp_path / "expected"))[2]
    assert toy.read_run_results(tmp_path / "control")[2] == expected != toy.read_run_results(tmp_path / "edited")[2]
    changes = [toy.read_config(tmp_path / name)["changes"] for name in ("control", "edited")]
    assert changes[0] == [] and [(change["after_step"], change["files"]) for change in changes[1]] == [(1, ["grpo.py"])]
    assert (tmp_path / "edited" / "source" / "grpo.py").read_bytes() == script.read_bytes()


@pytest.mark.slow
def test_two_ranks_fork_a_run_of_one(parent, tmp_path):
    forks.run_python_file("plainrl/__main__.py", "fork", parent, tmp_path / "fork", "--step", 3, processes=2)
    assert toy.read_run_results(tmp_path / "fork")[0][-1] == pytest.approx(
        toy.read_run_results(parent)[0][-1], abs=1e-3
    )


def test_plot_draws_a_fork_from_parents_curve(parent, run_command):
    shutil.copytree(parent, "runs/parent")
    run_command("fork", "runs/parent", "runs/a", "--step", 3, "--seed", 2)
    experiments, notes = find_experiments([Path("runs")])
    assert [experiment.label for experiment in experiments] == ["grpo", "grpo (fork at step 3)"] and not notes

    def list_curve_steps(experiments):
        panels = figures.create_figure(experiments, ["reward", "eval/reward"], "steps").axes
        return [[list(line.get_xdata()) for line in panel.lines if line.get_linestyle() == ":"] for panel in panels]

    assert list_curve_steps(experiments) == [[[1, 2, 3, 4], [3, 4]], [[0, 2, 4], [2, 4]]]
    assert list_curve_steps(experiments[1:]) == [[[1, 2, 3, 4]], [[0, 2, 4]]]


@pytest.mark.parametrize("release", ["2ab2081", "a93dc32", "a84a4cd"])
def test_released_run_resumes_and_forks(release, run_command, tmp_path):
    shutil.unpack_archive(FIXTURES / f"{release}.tar.xz", "project", filter="data")
    for arguments in (["fork", "project/grpo", "fork"], ["resume", "project/grpo"]):
        run_command(*arguments)
        os.chdir(tmp_path)
    assert toy.read_run_results("fork") == toy.read_run_results("project/grpo")
    token_ids = [
        [row["completion_ids"] for row in toy.read_log(run, "samples")] for run in ("fork", "project/expected/grpo")
    ]
    assert token_ids[0] == token_ids[1]


def test_released_run_of_a_copy_needs_script(run_command):
    shutil.unpack_archive(FIXTURES / "a84a4cd.tar.xz", ".", filter="data")
    config = toy.read_config("grpo")
    del config["digests"]["utils/data/__main__.py"]  # `plainrl copy` omitted it
    Path("grpo/config.json").write_text(json.dumps(config))
    with pytest.raises(SystemExit, match=r"ran your own grpo\.py"):
        run_command("resume", "grpo")
