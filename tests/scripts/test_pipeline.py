"""Runs the commands of docs/pipeline.md, and its exercises' code.

By default each run has at most 2 steps. PLAINRL_TEST_TUTORIAL=1 runs all steps, and checks the tutorial's results.
"""

import os
import re
import shlex
import sys
from pathlib import Path

import pytest

import plainrl.cli
import toy

PAGE = (toy.ROOT / "docs" / "pipeline.md").read_text()
IS_FULL_RUN = bool(os.environ.get("PLAINRL_TEST_TUTORIAL"))


def extract_code_blocks(language):
    return "".join(re.findall(rf"^```{language}\n(.*?)^```", PAGE, re.M | re.S))


COMMANDS = [shlex.split(line)[1:] for line in extract_code_blocks("sh").replace("\\\n", " ").splitlines()]


def find_command(run_directory):
    return next(arguments for arguments in COMMANDS if arguments[-2:] == ["--run-dir", run_directory])


def run_command(arguments):
    if arguments[0] == "lab" and not IS_FULL_RUN:
        steps = min(2, int(arguments[arguments.index("--steps") + 1]))
        arguments = [*arguments, "--steps", str(steps), "--prompts-per-step", "8", "--eval-prompts", "20"]
        if "--dataset" not in arguments:  # small datasets load faster, and easy problems yield preference pairs
            arguments += ["--dataset", "chains-easy" if "runs/pairs" in arguments else "chains-hard"]
            arguments += ["--eval-dataset", "chains-test-easy"]
    plainrl.cli.main(arguments)


def read_metric(run_directory, name):
    return [row[name] for row in toy.read_log(run_directory) if name in row]


@pytest.fixture(scope="module")
def tutorial(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("tutorial"))
        patch.setattr(sys, "path", list(sys.path))
        patch.setattr(sys, "argv", list(sys.argv))
        patch.setattr("signal.signal", lambda *_: None)
        for arguments in COMMANDS:
            run_command([*arguments, "--x", "steps"] if arguments[0] == "plot" else arguments)
        yield


def test_pipeline_chains_stages_and_ppo_uses_only_reward_model(tutorial):
    assert read_metric("runs/ppo/free", "reward") == read_metric("runs/ppo/free", "reward/model")
    assert read_metric("runs/ppo/free", "eval/reward/task")[0] == read_metric("runs/pairs", "eval/reward")[-1]
    assert read_metric("runs/dpo", "margin")[-1] != 0 and read_metric("runs/dpo_score", "eval/reward")
    assert Path("runs/ppo/curves_steps.png").exists()


def test_exercise_code_runs(tutorial):
    namespace = {}
    exec(extract_code_blocks("python"), namespace)
    assert namespace["follows"](["7 +6 *2"] * 2, ["7 +6 = 13 *2 = 3", "7 +6 = 13 = ="]) == [1, 0]
    added, context = (line[1:] for line in extract_code_blocks("diff").splitlines(keepends=True))
    Path("anchored.py").write_text(plainrl.paths.ALGORITHMS["dpo"].read_text().replace(context, added + context))
    run_command(["lab", "anchored.py", *find_command("runs/dpo")[2:], "--run-dir", "runs/anchored"])
    assert read_metric("runs/anchored", "loss")[1] > read_metric("runs/dpo", "loss")[1]


@pytest.mark.skipif(not IS_FULL_RUN, reason="it takes minutes: set PLAINRL_TEST_TUTORIAL=1")
def test_kl_penalty_prevents_reward_hacking(tutorial):
    model_rewards = read_metric("runs/ppo/free", "eval/reward/model")
    without_kl, with_kl = (read_metric(f"runs/ppo/{name}", "eval/reward/task") for name in ("free", "tied"))
    assert model_rewards[-1] > model_rewards[0] + 0.5 and without_kl[-1] < without_kl[0] - 0.15
    assert with_kl[-1] > without_kl[-1] + 0.15
    assert read_metric("runs/dpo_score", "eval/reward")[0] < without_kl[0] - 0.15
