"""A resumed run is bit-identical to an uninterrupted one after any interruption, and saved data is never lost."""

import json
import os
import pickle
import resource
import shutil
import signal
import threading
import time
import warnings
from contextlib import contextmanager, nullcontext
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
import transformers
from filelock import FileLock
from tqdm import tqdm

import grpo
import ppo
import rloo
import toy
from benchmarks.measure import kills
from forks import PROCESSES
from plainrl import InputError
from plainrl.runs import RunDirectory, logs, training_context
from plainrl.runs.checkpoints import Checkpoint
from plainrl.runs.config import FORMAT_VERSION, to_json_flags
from plainrl.runs.digests import compute_digest
from tools.pin_release import FIXTURES


@pytest.fixture(scope="module")
def task(task):
    """Every kind of state is in use: a reference, minibatches, a warm-up, evaluation and a reward that is random."""
    settings = dict(steps=3, save_every=1, eval_every=2, kl_coef=0.1, num_minibatches=2, warmup_steps=5)
    return task | settings | dict(reward=(toy.get_reward_spec("noisy"),), weight_decay=0.1, max_new_tokens=3)


@pytest.fixture(scope="module")
def one_step_run(task, tmp_path_factory):
    return toy.train(grpo, task, tmp_path_factory.mktemp("one_step"), steps=1)


@pytest.fixture
def saved_run(one_step_run, tmp_path):
    """The directory of a run that finished at step 1."""
    return shutil.copytree(one_step_run, tmp_path / "saved")


@pytest.fixture(scope="module")
def uninterrupted_results(task, tmp_path_factory):
    return toy.read_run_results(toy.train(grpo, task, tmp_path_factory.mktemp("unbroken")))


@pytest.mark.parametrize("script, lora_rank", [*((script, 0) for script in toy.SCRIPTS[1:]), (ppo, 2)])
def test_resume_matches_uninterrupted_run(script, lora_rank, task, tmp_path):
    resumed, uninterrupted = toy.run_resumed_and_uninterrupted(
        script, task | dict(lora_rank=lora_rank), tmp_path, stop=2
    )
    assert resumed == uninterrupted


def test_resume_with_more_steps_matches_uninterrupted_run(task, tmp_path):
    task = task | dict(save_every=4, steps=5)
    # With 16 training prompts, 4 a step, step 4 ends an epoch. The second call with steps=4 is a no-op.
    for steps in (2, 4, 4, 5):
        toy.train(grpo, task, tmp_path / "interrupted", steps=steps, resume=True)
    assert toy.read_run_results(tmp_path / "interrupted") == toy.read_run_results(
        toy.train(grpo, task, tmp_path / "uninterrupted")
    )


@pytest.mark.parametrize("case", ["PPO with LoRA", "GRPO on two processes"])
@pytest.mark.slow
def test_resume_matches_uninterrupted_run_after_random_kills(case, tmp_path):
    counts = kills.measure_kills(case, 2, 0, tmp_path)
    assert counts["kills"] == 2 and not counts["broken models"]
    assert counts["equal to the unbroken run"] == counts["runs"] > 0


@contextmanager
def limit_file_size(max_file_size):
    """Simulate a full disk: writes past `max_file_size` bytes fail."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (max_file_size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@pytest.mark.parametrize("max_file_size, name", [(60_000, "model"), (200_000, "state.pt")])
def test_save_keeps_previous_checkpoint_when_disk_is_full(max_file_size, name, task, saved_run, uninterrupted_results):
    before = (saved_run / "checkpoint" / "state.pt").read_bytes()
    with (
        limit_file_size(max_file_size),
        pytest.raises(InputError, match=rf"(?s)saving \S+{name} failed.*Free some disk"),
    ):
        toy.train(grpo, task, saved_run, resume=True)
    assert toy.read_log(saved_run)[-1]["step"] == 2 and not list(saved_run.rglob("*.tmp"))
    assert (saved_run / "checkpoint" / "state.pt").read_bytes() == before and toy.load_model(saved_run / "model")
    assert toy.read_run_results(toy.train(grpo, task, saved_run, resume=True))[1:] == uninterrupted_results[1:]


def test_resume_removes_partial_log_line(task, saved_run):
    with (saved_run / "metrics.jsonl").open("a") as log:
        log.write('{"step": 2, "rew')
    assert [row["step"] for row in toy.read_log(toy.train(grpo, task, saved_run, steps=2, resume=True))] == [0, 1, 2]


def test_train_never_overwrites_existing_run(task, saved_run):
    before = read_files(saved_run)
    for script, change, message in [
        (grpo, {}, "is in use"),
        (grpo, dict(resume=True, learning_rate=0.5), "--learning-rate was 0.01"),
        (grpo, dict(resume=True, eval_prompts=2), "--eval-prompts was None"),
        (grpo, dict(resume=True, steps=0), "at step 1 already"),
        (rloo, dict(resume=True), "the script was grpo.py"),
    ]:
        with pytest.raises(InputError, match=message):
            toy.train(script, task, saved_run, **change)
        assert read_files(saved_run) == before


def test_resume_fails_without_resumable_run(task, tmp_path):
    toy.train(grpo, task, tmp_path / "run", steps=1, save_every=0)
    with pytest.raises(InputError, match="without a checkpoint"):
        toy.train(grpo, task, tmp_path / "run", resume=True)
    with pytest.raises(InputError, match="is in use"):
        toy.train(grpo, task, tmp_path, resume=True)
    with pytest.raises(InputError, match="needs --run-dir"):
        grpo.train(grpo.Args(**task, resume=True))


def test_resume_rejects_newer_format(task, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"format_version": FORMAT_VERSION + 1}))
    with pytest.raises(InputError, match=f"format version {FORMAT_VERSION + 1}"):
        toy.train(grpo, task, tmp_path, resume=True)


class Payload:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_resume_executes_no_code_from_checkpoint(task, saved_run, tmp_path):
    torch.save({"step": Payload(tmp_path / "ran")}, saved_run / "checkpoint" / "state.pt", pickle_module=pickle)
    with pytest.raises(InputError, match="damaged"):
        toy.train(grpo, task, saved_run, resume=True)
    assert not (tmp_path / "ran").exists()


def read_files(run_directory):
    return {path: path.read_bytes() for path in run_directory.rglob("*") if path.is_file() and path.name != ".lock"}


def open_run_directory(task, run_directory):
    grpo.create_accelerator()
    return RunDirectory(grpo.Args(**task, run_dir=str(run_directory), resume=True), Path(grpo.__file__))


def assert_resume_fails(message, task, run_directory, **changes):
    """Assert a one-line `InputError` that matches `message`, and that no file of the run changed."""
    before = read_files(run_directory)
    with pytest.raises(InputError, match=message) as error_info:
        toy.train(grpo, task, run_directory, resume=True, **changes)
    assert read_files(run_directory) == before and "\n" not in str(error_info.value)


@pytest.fixture
def v1_run(tmp_path, monkeypatch):
    """A run of the first release that was interrupted after a save, and its flags."""
    shutil.unpack_archive(FIXTURES / "2ab2081.tar.xz", tmp_path)
    monkeypatch.chdir(tmp_path)
    flags = json.loads(Path("grpo/config.json").read_text())["args"]
    del flags["run_dir"], flags["resume"]
    return Path("grpo"), {name: tuple(value) if isinstance(value, list) else value for name, value in flags.items()}


@pytest.mark.parametrize("deleted", [["checkpoint"], ["checkpoint", "model"], ["checkpoint/state.pt", "model"]])
def test_resume_fails_when_checkpoint_was_deleted(deleted, task, saved_run):
    for name in deleted:
        (saved_run / name).unlink() if name.endswith(".pt") else shutil.rmtree(saved_run / name)
    assert_resume_fails("reached step 1, and can't resume without a checkpoint. Choose another", task, saved_run)


@pytest.mark.parametrize(
    "steps, save_every, last_logged_step, directories, should_fail",
    [
        (4, 2, 4, ["model"], True),
        (4, 2, 4, [], True),
        (2, 10, 2, [], True),
        (4, 2, 2, ["model"], True),
        (4, 0, 4, ["model"], True),
        (4, 2, 1, [], False),
        (4, 2, 2, [], False),
        (2, 10, 2, ["model.tmp"], False),
        (2, 10, 2, ["model", "checkpoint"], False),
    ],
)
def test_resume_infers_saved_step_from_v1_logs(steps, save_every, last_logged_step, directories, should_fail, tmp_path):
    flags = to_json_flags(vars(grpo.Args(steps=steps, save_every=save_every)))
    config = {"format_version": 1, "script": "grpo.py", "args": flags}
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "metrics.jsonl").write_text("".join(f'{{"step": {step}}}\n' for step in range(last_logged_step + 1)))
    for name in directories:
        (tmp_path / name).mkdir()
    with training_context(), pytest.raises(InputError, match="without a checkpoint") if should_fail else nullcontext():
        assert open_run_directory({}, tmp_path).start(None, None) == (0, 0) and not toy.read_log(tmp_path)


def test_resume_fails_for_v1_run_without_checkpoint(v1_run):
    run_directory, task = v1_run
    shutil.rmtree(run_directory / "checkpoint")
    assert_resume_fails("without a checkpoint", task, run_directory)


def test_resume_uses_second_script_copy_of_restarted_v1_run(v1_run):
    run_directory, task = v1_run
    (run_directory / "grpo_from_step_0.py").write_text("# edited before the first save\n")
    config = json.loads((toy.train(grpo, task, run_directory, resume=True) / "config.json").read_text())
    assert config["digests"]["grpo.py"] == compute_digest(run_directory / "grpo_from_step_0.py")
    assert [change["files"] for change in config["changes"]] == [["grpo.py"]]


@pytest.mark.parametrize(
    "error, expected", [(OSError("disk full"), InputError), (KeyboardInterrupt(), KeyboardInterrupt)]
)
def test_sharded_save_unwraps_checkpoint_exception(error, expected, tmp_path, accelerator):
    checkpoint = Checkpoint(tmp_path)
    checkpoint.register_state([torch.zeros(2)])
    with (
        patch("plainrl.runs.checkpoints.is_sharded", return_value=True),
        patch("torch.distributed.checkpoint.filesystem._write_item", side_effect=error),
        warnings.catch_warnings(action="ignore"),  # there is no process group
        pytest.raises(expected, match=str(error) or None),
    ):
        checkpoint.write({"step": 1})


def test_resume_assumes_default_for_flag_missing_from_config(v1_run):
    run_directory, task = v1_run
    assert_resume_fails("--lr-schedule was constant", task, run_directory, lr_schedule="cosine")


def test_resume_restarts_when_first_save_was_interrupted(task, one_step_run, tmp_path):
    task = task | dict(steps=1)
    with patch.object(Checkpoint, "write", side_effect=KeyboardInterrupt), pytest.raises(KeyboardInterrupt):
        toy.train(grpo, task, tmp_path)
    assert (tmp_path / "model").exists()
    assert toy.read_run_results(toy.train(grpo, task, tmp_path, resume=True)) == toy.read_run_results(one_step_run)


def hold_lock(task, run_directory, connection):
    """Start a run, fork a child that inherits the lock's file descriptor, and wait to be killed.

    This runs in a process of the fork server, and must stay single-threaded until the fork.
    """
    tqdm.monitor_interval = 0  # disables tqdm's monitor thread
    run = open_run_directory(task, run_directory)
    run.start(None, None)
    assert threading.active_count() == 1
    if child_pid := os.fork():
        connection.send(child_pid)
    time.sleep(120)


def test_lock_is_held_by_live_run_but_not_by_orphaned_child(task, tmp_path):
    parent_connection, child_connection = PROCESSES.Pipe()
    process = PROCESSES.Process(target=hold_lock, args=(task, tmp_path, child_connection))
    process.start()
    child_connection.close()  # so that recv raises EOFError if the process fails
    assert parent_connection.poll(120)
    orphan_pid = parent_connection.recv()
    try:
        assert_resume_fails("in use by another process", task, tmp_path)
        process.kill()
        while process.is_alive():  # join would wait for the child too
            time.sleep(0.01)
        assert toy.read_log(toy.train(grpo, task, tmp_path, steps=1, resume=True))[-1]["step"] == 1
    finally:
        os.kill(orphan_pid, signal.SIGKILL)
        process.kill()


def patch_evaluation_to_fail(at_step):
    evaluate = grpo.evaluate

    def evaluate_or_fail(step, *rest):
        if step == at_step:
            raise ConnectionError("the judge is down")
        return evaluate(step, *rest)

    return patch.object(grpo, "evaluate", evaluate_or_fail)


def test_train_releases_lock_on_exception(task, tmp_path):
    with patch_evaluation_to_fail(0), pytest.raises(ConnectionError) as first:
        toy.train(grpo, task, tmp_path, steps=2)
    with patch_evaluation_to_fail(0), pytest.raises(ConnectionError) as second:
        toy.train(grpo, task, tmp_path, steps=2, resume=True)
    with FileLock(tmp_path / ".lock", timeout=0) as lock:
        assert lock.is_locked and first.tb and second.tb  # the tracebacks keep both runs alive


@pytest.mark.parametrize("save_every, lora_rank", [(10, 0), (0, 2)])
def test_resume_repeats_only_failed_final_evaluation(save_every, lora_rank, task, tmp_path):
    task = task | dict(steps=1, save_every=save_every, lora_rank=lora_rank, eval_samples=2)
    interrupted, uninterrupted = tmp_path / "interrupted", toy.train(grpo, task, tmp_path / "uninterrupted")
    with patch_evaluation_to_fail(1), pytest.raises(ConnectionError):
        toy.train(grpo, task, interrupted)
    assert toy.read_run_results(interrupted)[1:] == toy.read_run_results(uninterrupted)[1:]
    assert "eval/reward" not in toy.read_log(interrupted)[1]
    with patch.object(grpo, "optimizer_step", side_effect=AssertionError):
        toy.train(grpo, task, interrupted, resume=True)
    assert toy.read_run_results(interrupted) == toy.read_run_results(uninterrupted)
    assert toy.read_log(interrupted, "eval_samples") == toy.read_log(uninterrupted, "eval_samples")
    assert json.loads((interrupted / "config.json").read_text())["args"]["model"] == task["model"]


@pytest.mark.parametrize("can_swap", [True, False])
def test_save_removes_files_of_previous_save(can_swap, task, saved_run, monkeypatch):
    if not can_swap:
        monkeypatch.setattr(logs, "swap_directories", lambda *_: False)
    save = transformers.PreTrainedModel.save_pretrained
    monkeypatch.setattr(
        transformers.PreTrainedModel, "save_pretrained", lambda *a, **k: save(*a, **k, max_shard_size="20KB")
    )
    toy.train(grpo, task, saved_run, steps=2, resume=True)
    trained = [parameter["weight"] for parameter in torch.load(saved_run / "checkpoint" / "state.pt")["parameters"]]
    assert len(list(saved_run.glob("model/model-*.safetensors"))) > 2
    assert [path.name for path in saved_run.glob("model*")] == ["model"]
    assert all(map(torch.equal, toy.load_model(saved_run / "model").parameters(), trained, strict=True))


def test_resume_restores_model_after_kill_between_renames(task, saved_run):
    before = toy.read_run_results(saved_run)
    (saved_run / "model").rename(saved_run / "model.replaced")
    assert toy.read_run_results(toy.train(grpo, task, saved_run, steps=1, resume=True)) == before


def test_resume_reports_damaged_file(task, saved_run):
    for name in ("checkpoint/state.pt", "config.json"):
        content = (saved_run / name).read_bytes()
        half = len(content) // 2
        for damaged in (content[:half] + bytes(64) + content[half + 64 :], content[:half], b"", b"[]", b"{}"):
            (saved_run / name).write_bytes(damaged)
            assert_resume_fails(f"{name} is damaged", task, saved_run)


@pytest.mark.parametrize(
    "lora_rank, change, message",
    [(0, dict(num_hidden_layers=3), "state.pt does not match"), (2, dict(initializer_range=0.2), "trained on the old")],
)
def test_resume_rejects_checkpoint_of_different_model(lora_rank, change, message, task, tmp_path):
    task = task | dict(model=toy.make_model(tmp_path / "start"), lora_rank=lora_rank, eval_every=0)
    toy.train(grpo, task, tmp_path / "run", steps=1)
    toy.make_model(tmp_path / "start", **change)
    assert_resume_fails(message, task, tmp_path / "run")
