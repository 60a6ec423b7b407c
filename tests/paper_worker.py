"""One rank of a test job: `paper_worker.py DIRECTORY NAME...`. Train each paper, then resume its first checkpoint."""

import shutil
import sys
from pathlib import Path
from unittest.mock import patch

import torch
from accelerate import PartialState

import toy
from paper_scripts import build_lab_task, load_paper
from plainrl.distributed import run_on_main_process
from plainrl.runs import RunDirectory


def build_longer_task(name, directory):
    """At a small learning rate, papers that normalise a log-ratio to the reference would magnify its rounding error."""
    task = run_on_main_process(lambda: build_lab_task(name, directory))
    return task | dict(steps=4, save_every=3, resume=True, log_samples=-1, micro_batch_tokens=48, learning_rate=0.03)


def stop_and_resume(name, directory):
    task = build_longer_task(name, directory)
    save = RunDirectory.save_if_due

    def save_and_copy(run, step, position):
        save(run, step, position)
        if step == 3:
            run_on_main_process(lambda: shutil.copytree(run.directory, directory / "resumed"))

    with patch.object(RunDirectory, "save_if_due", save_and_copy):
        toy.record_gradients(load_paper(name), task, directory / "whole")
    gradients = toy.record_gradients(load_paper(name), task, directory / "resumed")
    run_on_main_process(lambda: torch.save(gradients, directory / "gradients.pt"))


if __name__ == "__main__":
    PartialState(cpu=True)
    for name in sys.argv[2:]:
        directory = Path(sys.argv[1], name)
        directory.mkdir(exist_ok=True)
        stop_and_resume(name, directory)
    PartialState().destroy_process_group()
