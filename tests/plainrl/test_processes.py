"""Child processes: messages, errors, resource limits and termination."""

import os
import signal

import pytest

import toy_children
from plainrl import processes
from plainrl.processes import Worker, spawn
from toy_children import has_ended, wait_until


@pytest.mark.parametrize("message, reason", [("invalid", "^invalid message$"), (1, "it raised TypeError")])
def test_spawn_delivers_messages_and_errors_to_parent(message, reason):
    child = spawn(toy_children.echo_messages, "got ")
    child.send("é" * 10**6)
    assert child.receive() == "got " + "é" * 10**6
    child.send(message)
    with pytest.raises(ChildProcessError, match=reason):
        child.receive()
    with pytest.raises(ChildProcessError, match="crashed"):
        child.receive()
    child.stop()


def test_stop_kills_descendants():
    child = spawn(toy_children.start_daemon_and_hang)
    pids = child.receive()
    child.stop()
    wait_until(lambda: all(map(has_ended, pids)))


def test_child_exits_when_parent_is_killed():
    trainer = spawn(toy_children.spawn_child_and_hang)
    pids = trainer.receive()
    os.kill(trainer.pid, signal.SIGKILL)
    wait_until(lambda: all(map(has_ended, pids)))
    trainer.stop()


def test_worker_enforces_limits_and_reuses_setup():
    worker = Worker(toy_children.create_evaluator, 0.1, 1 << 30)
    setup_pid = worker.call("setup_pid")
    assert worker.call("time.sleep(0.2) or 7") == 7  # only CPU time counts
    for expensive_expression in ["9**9**9**9", "bytes(2 << 30)"]:
        with pytest.raises(TimeoutError):
            worker.call(expensive_expression)
        assert worker.call("setup_pid") == setup_pid
    for failing_expression in ["1 / 0", "os.kill(os.getpid(), 9)"]:
        with pytest.raises(ChildProcessError):
            worker.call(failing_expression)
    assert worker.call("setup_pid") != setup_pid


def test_worker_times_out_without_fork(monkeypatch):
    monkeypatch.setattr(processes, "CAN_FORK", False)
    worker = Worker(toy_children.create_evaluator_without_fork, 0.05, 1 << 30)
    with pytest.raises(TimeoutError):
        worker.call("9**9**9**9")
    assert worker.call("1 + 1") == 2


def test_watcher_process_replaces_prctl_without_a_thread():
    trainer = spawn(toy_children.start_child_without_prctl)
    child_pid, thread_count = trainer.receive()
    [watcher] = processes.list_descendants(child_pid)
    os.kill(trainer.pid, signal.SIGKILL)
    wait_until(lambda: has_ended(child_pid) and has_ended(watcher.pid))
    trainer.stop()
    assert thread_count == 1


def test_spawned_child_is_single_threaded_so_it_can_fork():
    worker = Worker(toy_children.create_evaluator, 1, 1 << 30)
    assert worker.call("__import__('psutil').Process(setup_pid).num_threads()") == 1
