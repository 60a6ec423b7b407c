"""Run files of stages in the test's own process, which has already imported torch."""

import sys
from pathlib import Path
from unittest.mock import patch

import plainrl.cli
from plainrl.cli.stages import load_stages
from plainrl.stages.runner import run_stages


def run_command(arguments):
    """Run the arguments of `python -m plainrl`, and return the exit status."""
    with patch("sys.argv", list(sys.argv)), patch("sys.path", list(sys.path)), patch("signal.signal"):
        plainrl.cli.main(list(map(str, arguments)))
    return 0


def run_file(path, output_directory, overrides="", execute=lambda arguments: run_command(arguments[2:])):
    file, stages = load_stages(Path(path), overrides.split())
    return run_stages(stages, output_directory, file.metric, execute)
