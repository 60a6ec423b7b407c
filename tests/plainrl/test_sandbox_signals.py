"""A scheduler's SIGTERM or SIGUSR1 reaches every process of a run, and must not change a reward."""

import os
import signal
import threading
import time

import pytest

from plainrl.processes import list_descendants
from plainrl.sandbox import Sandbox


@pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGUSR1])
def test_signalled_job_is_repeated(signal_number):
    sandbox = Sandbox()
    [worker] = sandbox.idle_workers
    idle_process_count = len(list_descendants(worker.pid))

    def signal_running_job():
        deadline = time.monotonic() + 20
        while len(processes := list_descendants(worker.pid)) <= idle_process_count and time.monotonic() < deadline:
            time.sleep(0.01)
        for process in processes:
            os.kill(process.pid, signal_number)

    sender = threading.Thread(target=signal_running_job)
    sender.start()
    result = sandbox.call("run_script", "import time; time.sleep(0.5); print('done')")
    sender.join()
    assert (result.status, result.output) == (0, "done\n")


def test_program_receives_own_signal():
    assert Sandbox().call("run_script", "import signal; signal.raise_signal(signal.SIGTERM)").status == -signal.SIGTERM
