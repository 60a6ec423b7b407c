"""Run a sweep's commands in the test's process, since a new interpreter spends seconds on imports."""

import runpy
import sys
from contextlib import redirect_stderr
from types import SimpleNamespace
from unittest.mock import patch

import plainrl.cli
from plainrl.cli import sweep


def run_in_process(command, stderr, **_):
    with patch.object(sys, "path", list(sys.path)), patch.object(sys, "argv", command[1:]), redirect_stderr(stderr):
        if command[1:3] == ["-m", "plainrl"]:
            plainrl.cli.main(command[3:])
        else:
            runpy.run_path(command[1], run_name="__main__")
    return SimpleNamespace(returncode=0, poll=lambda: 0)


def run_sweep_in_process(*arguments, **options):
    with patch.object(sweep, "subprocess", SimpleNamespace(Popen=run_in_process)):
        sweep.run_sweep(*arguments, **options)
