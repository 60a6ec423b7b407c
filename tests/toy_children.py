"""Targets for child processes, and helpers that poll them. Few modules are imported, so children start quickly."""

import os
import subprocess
import sys
import time

from plainrl import InputError


def create_evaluator():
    setup_pid = os.getpid()
    return lambda text: eval(text, {"os": os, "time": time, "setup_pid": setup_pid})


def echo_messages(parent, prefix):
    print("not a message")
    for message in parent:
        if message == "invalid":
            raise InputError("invalid message")
        parent.send(prefix + message)


def start_daemon_and_hang(parent):
    parent.send([os.getpid(), subprocess.Popen(["sleep", "600"], start_new_session=True).pid])
    time.sleep(600)


def spawn_child_and_hang(parent):
    from plainrl.processes import spawn

    child = spawn(start_daemon_and_hang)
    parent.send(child.receive())
    time.sleep(600)


def start_child_without_prctl(parent):
    program = (
        "import os, time, psutil; from plainrl import processes; processes.HAS_PARENT_DEATH_SIGNAL = False; "
        "processes.exit_on_parent_death_signal(); print(psutil.Process().num_threads(), flush=True); time.sleep(600)"
    )
    child = subprocess.Popen([sys.executable, "-c", program], stdout=subprocess.PIPE, start_new_session=True)
    parent.send((child.pid, int(child.stdout.readline())))
    time.sleep(600)


def run_in_sandbox(parent, program):
    from plainrl.sandbox import Limits, run_python

    run_python(program, Limits(wall_seconds=600))


def count_children_as_subreaper(parent, programs):
    import ctypes

    import psutil

    from plainrl.sandbox import run_python

    ctypes.CDLL(None).prctl(36, 1, 0, 0, 0)  # PR_SET_CHILD_SUBREAPER: inherit orphans, as process 1 does
    for program in programs:
        run_python(program)
    parent.send(len(psutil.Process().children()))


def has_ended(pid):
    import psutil

    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def has_sleep_descendant(pid):
    """Whether a descendant is named `sleep`. A process gets that name only once it has called exec."""
    import psutil

    try:
        return "sleep" in [process.name() for process in psutil.Process(pid).children(recursive=True)]
    except psutil.NoSuchProcess:  # a descendant exited during the scan
        return False


def wait_until(condition):
    """Poll `condition`. The timeout only turns a deadlock into a failure."""
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def create_evaluator_without_fork():
    from plainrl import processes

    processes.CAN_FORK = False
    return create_evaluator()
