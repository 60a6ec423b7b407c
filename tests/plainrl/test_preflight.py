"""--help and a mistyped flag are answered before torch is imported."""

from plainrl.preflight import load_args_class

import pytest

import grpo
import toy
from plainrl.paths import ALGORITHMS


@pytest.mark.parametrize("command", [["grpo.py"], ["-m", "plainrl", "sapo"], ["-m", "supervised.dpo"]])
@pytest.mark.parametrize(("flag", "expected"), [("--help", "AdamW's learning rate"), ("--stepz", "--steps INT")])
def test_script_answers_without_importing_torch(command, flag, expected):
    output = toy.run_python_process("-X", "importtime", *command, flag, succeeds=flag == "--help", COLUMNS="200")
    assert expected in output and " torch\n" not in output and " tyro\n" in output


def test_every_scripts_flags_load_without_the_script():
    assert all(load_args_class(path) for path in ALGORITHMS.values())
    assert load_args_class(ALGORITHMS["grpo"]).__annotations__ == grpo.Args.__annotations__


def test_args_that_depend_on_the_script_are_left_to_it(tmp_path):
    (tmp_path / "script.py").write_text("STEPS = 3\n\n@dataclass\nclass Args:\n    steps: int = STEPS\n")
    assert load_args_class(tmp_path / "script.py") is None
