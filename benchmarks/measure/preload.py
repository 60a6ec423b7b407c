"""Imported once by the fork server of the claims' runs, so that no run repeats this initialisation."""

import gc
import importlib
import io
import tempfile
from contextlib import redirect_stderr

import tyro

import grpo
from plainrl.cli.lab import get_lab_flags
from plainrl.paths import find_script

importlib.import_module("benchmarks.measure.claim_tables")  # transitively imports the dependencies of claims.py

# The libraries import many modules on first use, which takes about as long as an entire run.
with tempfile.TemporaryDirectory() as directory, redirect_stderr(io.StringIO()):
    flags = [*get_lab_flags(find_script("grpo")), "--steps", "1", "--eval-prompts", "9", "--run-dir", directory]
    grpo.train(tyro.cli(grpo.Args, args=flags))
gc.disable()  # a run is too short to need garbage collection
