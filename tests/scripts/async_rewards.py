"""Rewards that inspect or block the scorer's process."""

import os
import signal
import subprocess
import time
from pathlib import Path

import torch


def inspect_process(completions, trainer_state, log_metric, **_):
    signal.signal(signal.SIGALRM, signal.SIG_DFL)  # only the main thread may, and math-verify's timeout does
    assert trainer_state.global_step <= trainer_state.max_steps
    log_metric("step", trainer_state.global_step)
    log_metric("threads", torch.get_num_threads())
    log_metric("pid", os.getpid())
    return [float("a" in text) for text in completions]


def hang_in_second_step(completions, trainer_state, **_):
    if trainer_state.global_step:
        temporary_path = Path(os.environ["TMPDIR"], "pids.tmp")
        temporary_path.write_text(f"{os.getpid()} {subprocess.Popen(['sleep', '600']).pid}")
        temporary_path.rename(temporary_path.with_name("pids"))
        time.sleep(600)
    return [float(i % 2) for i in range(len(completions))]
