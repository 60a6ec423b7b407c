"""SIGTERM and SIGUSR1 save a run at the end of its step, and a resume then equals an uninterrupted run."""

import os
import shutil
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import patch

import psutil
import pytest

import forks
import grpo
import toy
from plainrl import processes
from plainrl.runs import run_directory, signals
from plainrl.sandbox import Sandbox, run_python
from supervised import sft
from toy_children import create_evaluator
from variants import async_rl, multi_turn

# The reward signals at the call that SIGNAL_CALL gives. The game signals once, if trainer.py has written its pid.
SIGNALLING_SOURCE = """
import contextlib, itertools, os, pathlib, signal, time
import psutil

CALLS = itertools.count(1)
PID_FILE = pathlib.Path(__file__).with_name("trainer.pid")


def is_due():
    return str(next(CALLS)) == os.environ.get("SIGNAL_CALL")


def signal_job(trainer_pid):
    '''Signal the trainer and each of its descendants, as a scheduler signals a control group.'''
    trainer = psutil.Process(int(trainer_pid))
    for process in [trainer, *trainer.children(recursive=True)]:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.send_signal(signal.SIGTERM)


def has_a(completions, **_):
    if is_due() and os.environ.get("RANK", "0") in os.environ.get("SIGNALLED_RANKS", "0"):
        signal_job(os.environ["TRAINER_PID"])
        if "SECOND_SIGNAL_DELAY" in os.environ:
            time.sleep(float(os.environ["SECOND_SIGNAL_DELAY"]))
            signal_job(os.environ["TRAINER_PID"])
    return [float("a" in text) for text in completions]


class Game:
    def reset(self, seed):
        return "a b c d", {}

    def step(self, action):
        with contextlib.suppress(FileNotFoundError):
            signal_job(PID_FILE.rename(PID_FILE.with_suffix(".signalled")).read_text())
        return "k l", float("a" in action.split()), "b" in action.split(), False, {}
"""
TRAINER_PROGRAM = """
import os, pathlib, runpy, sys
os.environ["TRAINER_PID"] = str(os.getpid())
pathlib.Path(sys.argv.pop(0)).with_suffix(".pid").write_text(str(os.getpid()))
runpy.run_path(sys.argv[0], run_name="__main__")
"""


@pytest.fixture
def signalling_task(task, tmp_path):
    (tmp_path / "signalling.py").write_text(SIGNALLING_SOURCE)
    (tmp_path / "trainer.py").write_text(TRAINER_PROGRAM)
    return task | dict(reward=(f"{tmp_path}/signalling.py:has_a",), steps=4)


def run_ranks(script, flags, run, rank_count=1, **environment):
    """Run the script in child processes, and return each rank's exit status and their output."""
    arguments = [str(run.with_name("trainer.py")), script.__file__, *toy.format_flags(flags | dict(run_dir=run))]
    log, port, ranks = run.with_suffix(".log"), forks.find_free_port(), []
    for rank in range(rank_count):
        variables = forks.build_torchrun_environment(rank, rank_count, port) if rank_count > 1 else {}
        child_arguments = (arguments, os.environ | variables | environment, log)
        ranks.append(forks.PROCESSES.Process(target=forks.run_child_process, args=child_arguments))
        ranks[-1].start()
    for process in ranks:
        process.join(600)
        process.kill()
    return [process.exitcode for process in ranks], log.read_text()


def train_with_signal(script, task, directory, method, signal_step, **changes):
    """Raise SIGUSR1 in this process when `method` of the run's directory is called for `signal_step`."""
    original = getattr(run_directory.RunDirectory, method)

    def raise_signal(run, step, *arguments):
        if step == signal_step:
            signal.raise_signal(signal.SIGUSR1)
        return original(run, step, *arguments)

    with patch.object(run_directory.RunDirectory, method, raise_signal), pytest.raises(SystemExit) as exit_info:
        toy.train(script, task, directory, **changes)
    assert exit_info.value.code == 75 and signal.getsignal(signal.SIGUSR1) == signal.SIG_DFL


@pytest.mark.parametrize(
    "script, method, step, flags",
    [
        (grpo, "log", 1, dict(save_every=0)),
        (grpo, "log", 2, dict(eval_every=2)),  # the resume runs the evaluation that the signal skipped
        (grpo, "log_evaluation", 2, dict(eval_every=2, save_every=2)),
        (grpo, "log", 3, dict(eval_every=3)),
        (async_rl, "log", 1, dict(save_every=0)),
    ],
)
def test_resume_after_signal_equals_uninterrupted_run(script, method, step, flags, task, tmp_path):
    task = task | flags | dict(steps=3)
    train_with_signal(script, task, tmp_path / "run", method, step)
    assert toy.read_log(tmp_path / "run")[-1]["step"] == toy.read_config(tmp_path / "run")["saved_step"] == step
    timings = [row.get("time/step") for row in toy.read_log(tmp_path / "run")]
    resumed = toy.train(script, task, tmp_path / "run", resume=True)
    assert [row.get("time/step") for row in toy.read_log(resumed)][: len(timings)] == timings
    assert toy.read_run_results(resumed) == toy.read_run_results(toy.train(script, task, tmp_path / "expected"))


def test_signal_saves_supervised_run(variant_task, tmp_path):
    flags = {name: variant_task[name] for name in ("model", "dataset", "prompts_per_step", "eval_every")}
    flags |= dict(steps=3, answer_column="solution")
    train_with_signal(sft, flags, tmp_path / "run", "log", 1)
    [row] = toy.read_log(tmp_path / "run")
    assert row["system/tokens_per_second"] == row["trained_tokens"] / row["time/step"]
    resumed, expected = toy.train(sft, flags, tmp_path / "run", resume=True), toy.train(sft, flags, tmp_path / "other")
    assert toy.read_log(resumed)[0] == row and toy.read_run_results(resumed) == toy.read_run_results(expected)


def test_signal_on_one_rank_saves_and_stops_every_rank(signalling_task, tmp_path):
    run = tmp_path / "run"
    statuses, output = run_ranks(grpo, signalling_task, run, 2, SIGNAL_CALL="2", SIGNALLED_RANKS="1")
    assert statuses == [75, 75] and f"Saved step 2. To continue: plainrl resume {run}" in output, output
    assert run_ranks(grpo, dict(resume=True), run, 2)[0] == [0, 0]
    assert run_ranks(grpo, signalling_task, tmp_path / "expected", 2)[0] == [0, 0]
    assert toy.read_run_results(run) == toy.read_run_results(tmp_path / "expected")


@pytest.mark.parametrize("delay, is_saved", [(0, True), (signals.DUPLICATE_SIGNAL_SECONDS + 0.1, False)])
def test_second_signal_exits_without_saving_unless_it_duplicates_the_first(delay, is_saved, signalling_task, tmp_path):
    run = tmp_path / "run"
    statuses, output = run_ranks(grpo, signalling_task, run, SIGNAL_CALL="2", SECOND_SIGNAL_DELAY=str(delay))
    assert statuses == [75] and "Traceback" not in output, output
    assert (run / "checkpoint" / "state.pt").exists() == is_saved and len(toy.read_log(run)) == 1 + is_saved


def test_episodes_survive_signal_to_every_process(signalling_task, tmp_path):
    flags = toy.build_args(multi_turn, signalling_task) | dict(environment=f"{tmp_path}/signalling.py:Game", steps=2)
    statuses, output = run_ranks(multi_turn, flags, tmp_path / "run")
    assert statuses == [75], output
    resumed = toy.train(multi_turn, flags, tmp_path / "run", resume=True)
    assert toy.read_run_results(resumed) == toy.read_run_results(toy.train(multi_turn, flags, tmp_path / "expected"))


@pytest.mark.slow
def test_async_generator_and_scorer_survive_signal_to_every_process(signalling_task, tmp_path):
    statuses, output = run_ranks(async_rl, signalling_task, tmp_path / "run", SIGNAL_CALL="2")
    assert statuses == [75] and 0 < toy.read_config(tmp_path / "run")["saved_step"] < 4, output
    resumed = toy.train(async_rl, signalling_task, tmp_path / "run", resume=True)
    expected = toy.train(async_rl, signalling_task, tmp_path / "expected")
    assert toy.read_run_results(resumed) == toy.read_run_results(expected)


def test_worker_survives_stop_signals_but_subprocess_does_not():
    worker = processes.Worker(create_evaluator, cpu_seconds=10, memory_bytes=1 << 32)
    pids = worker.call("os.getpid(), os.getppid()")
    for pid in pids:
        for signal_number in processes.STOP_SIGNALS:
            os.kill(pid, signal_number)
    assert worker.call("os.getpid(), os.getppid()") == pids
    command = [sys.executable, "-c", "import os; os.kill(os.getpid(), 15)"]
    assert worker.call(f"__import__('subprocess').run({command}).returncode") == -15
    worker.idle_children.popitem()[1].stop()


@pytest.mark.slow
def test_tracked_run_saves_after_signal_to_every_process(signalling_task, tmp_path):
    statuses, output = run_ranks(grpo, signalling_task | dict(track=True), tmp_path / "run", SIGNAL_CALL="2")
    assert statuses == [75] and toy.read_config(tmp_path / "run")["saved_step"] == 2, output


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("bwrap"), reason="needs bubblewrap")
def test_sandboxed_program_gives_result_after_signal_to_every_process():
    other_processes = set(psutil.Process().children(recursive=True))
    sandbox = Sandbox()
    idle_processes = set(psutil.Process().children(recursive=True))
    with ThreadPoolExecutor(1) as executor:
        output = executor.submit(run_python, "import time; time.sleep(2); print(42)", sandbox=sandbox)
        while not output.done() and set(psutil.Process().children(recursive=True)) <= idle_processes:
            time.sleep(0.01)
        for process in set(psutil.Process().children(recursive=True)) - other_processes:
            process.terminate()
    assert output.result() == "42\n"


def test_save_every_minutes_saves_when_the_interval_has_passed(task, tmp_path):
    """Each step advances the clock by 40 seconds."""
    seconds = 0
    log = run_directory.RunDirectory.log

    def log_and_advance_clock(*arguments):
        nonlocal seconds
        seconds += 40
        log(*arguments)

    with patch.object(run_directory, "time", wraps=run_directory.time) as clock:
        clock.monotonic = lambda: seconds
        with patch.object(run_directory.RunDirectory, "log", log_and_advance_clock):
            toy.train(grpo, task, tmp_path, steps=5, save_every=0, save_every_minutes=1, keep_checkpoints=-1)
    assert sorted(os.listdir(tmp_path / "checkpoint")) == ["state-2.pt", "state-4.pt", "state.pt"]


def test_each_step_logs_learning_rate_memory_and_speed_and_prints_one_line(task, tmp_path, capsys):
    rows = toy.read_log(toy.train(grpo, task, tmp_path, warmup_steps=4))
    assert [row["learning_rate"] for row in rows] == [0.0025, 0.005]
    assert all(row["system/tokens_per_second"] == row["generated_tokens"] / row["time/step"] for row in rows)
    assert all(0.1 < row["system/peak_memory_gb"] < 100 for row in rows)
    output = capsys.readouterr().err
    lines = [line for line in output.splitlines() if line.startswith("[")]
    assert [line.split(",")[0] for line in lines] == [f"[{row['step']}/2] reward {row['reward']:.4g}" for row in rows]
    assert "\r" not in output and "lr 0.005" in lines[1]


def test_terminal_shows_progress_bar_instead_of_lines(task, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    toy.train(grpo, task, tmp_path)
    output = capsys.readouterr().err
    assert "100%" in output and "[1/2]" not in output
