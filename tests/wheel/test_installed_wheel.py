"""One step of each main script. `make test-wheel` copies this file outside the checkout, and runs it on the wheel."""

import json
import math
import os
import subprocess
import sys
from pathlib import Path

import pytest

import plainrl


def test_package_is_imported_from_virtual_environment():
    assert Path(plainrl.__file__).is_relative_to(sys.prefix)


@pytest.mark.parametrize("script_name", ["grpo", "ppo", "dapo", "rloo", "reinforce_pp", "sft"])
def test_script_trains_evaluates_and_saves(script_name, tmp_path):
    command = [Path(sys.executable).with_name("plainrl"), "lab", script_name]
    flags = ["--steps", "1", "--eval-prompts", "4", "--run-dir", "run"]
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "PYTHONWARNINGS": "error::FutureWarning"}
    subprocess.run(command + flags, cwd=tmp_path, env=environment, check=True, timeout=300)

    rows = [json.loads(line) for line in (tmp_path / "run/metrics.jsonl").read_text().splitlines()]
    [gradient_norm] = [row["grad_norm"] for row in rows if "grad_norm" in row]
    assert 0 < gradient_norm < math.inf
    assert math.isfinite(rows[-1]["eval/loss" if script_name == "sft" else "eval/reward"])
    assert (tmp_path / "run/model/model.safetensors").is_file()
