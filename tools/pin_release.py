"""Write the test fixtures of a release to tests/release/.

COMMIT.tar.xz has interrupted runs that the release wrote, and its logs after resuming them. COMMIT-copy.tar.xz has the
output of its `plainrl copy grpo`.

python -m tools.pin_release COMMIT
"""

import argparse
import itertools
import json
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from contextlib import chdir, suppress
from importlib import import_module
from pathlib import Path
from typing import Any
from unittest.mock import patch

import tyro

FIXTURES = Path(__file__).resolve().parents[1] / "tests" / "release"
MODEL_SHAPE = dict(
    hidden_size=8, intermediate_size=8, num_hidden_layers=1, num_attention_heads=2, num_key_value_heads=1
)
REWARD_SOURCE = '''"""`has_a` decrements the file `countdown`, if it exists, and raises KeyboardInterrupt at 0."""

from pathlib import Path


def has_a(completions, **_):
    countdown = Path("countdown")
    if countdown.exists():
        calls = int(countdown.read_text())
        if not calls:
            countdown.unlink()
            raise KeyboardInterrupt
        countdown.write_text(str(calls - 1))
    return [float("a" in text) for text in completions]


def some_are_hard(prompts, completions, **_):
    return [float("a" in text and prompt.split()[5] in "ab") for prompt, text in zip(prompts, completions)]


class Chatty:
    def reset(self, seed):
        return "a b c " + "defg"[seed % 4], {}

    def step(self, action):
        return "k l", float("a" in action.split()), "b" in action.split(), False, {}
'''
RUN_FLAGS = "--model model --sampler torch --steps 5 --prompts-per-step 4 --group-size 4 --learning-rate 0.01"
RUN_FLAGS += " --warmup-steps 4 --eval-every 5 --save-every 2 --log-samples -1"
TASK_FLAGS = f"{RUN_FLAGS} --dataset prompts.jsonl --reward reward.py:has_a --max-new-tokens 6"
HARD_FLAGS = f"{TASK_FLAGS} --reward reward.py:some_are_hard"
SUPERVISED_FLAGS = "--model model --steps 5 --prompts-per-step 4 --learning-rate 0.01 --eval-every 5 --save-every 2"
# One run for each kind of state that a checkpoint can hold.
COMMANDS = {
    "grpo": f"grpo {TASK_FLAGS} --lora-rank 2 --kl-coef 0.1",
    "ppo": f"ppo {TASK_FLAGS} --num-minibatches 2",
    "cispo": f"cispo {TASK_FLAGS} --retire-at 0.25",
    "curriculum": f"curriculum {HARD_FLAGS} --dataset prompts.jsonl easy.jsonl --reweight-datasets --max-group-size 8",
    "tba": f"regression {TASK_FLAGS} --method tba --beta 0.3 --replay-share 0.5",
    "apo": f"regression {TASK_FLAGS} --dataset easy.jsonl --method apo --beta 0.3 --value-samples 3",
    "relift": f"relift {HARD_FLAGS} --experts-per-update 3",
    "sasr": f"relift {HARD_FLAGS} --experts-per-update 3 --method sasr --imitation-steps 1",
    "prorl": f"prorl {TASK_FLAGS} --ref-every 2 --no-reset-optimizer",
    "t1": f"t1 {TASK_FLAGS} --ref-decay 0.5 --kl-coef 0.1",
    "rlpr": f"rlpr {TASK_FLAGS} --answer-marker b --advantage-scale none",
    "partial_rollouts": f"partial_rollouts {TASK_FLAGS} --max-new-tokens 40",
    "async_rl": f"async_rl {TASK_FLAGS} --lag 1",
    "multi_turn": f"multi_turn {RUN_FLAGS} --environment reward.py:Chatty --max-new-tokens 6 --eval-prompts 4",
    "turn_ppo": f"turn_ppo {RUN_FLAGS} --environment reward.py:Chatty --max-new-tokens 6 --eval-prompts 4",
    "sft": f"sft {SUPERVISED_FLAGS} --dataset prompts.jsonl",
    "dpo": f"dpo {SUPERVISED_FLAGS} --dataset pairs.jsonl",
    "reward_model": f"reward_model {SUPERVISED_FLAGS} --dataset pairs.jsonl --lora-rank 2",
    # These two depend on defaults, which a later release may change.
    "defaults": f"grpo {RUN_FLAGS} --dataset own.jsonl --eval-dataset exam.jsonl --reward reward.py:has_a",
    "lab": f"lab grpo {RUN_FLAGS} --reward reward.py:has_a --log-samples 1 --eval-dataset chains-test-easy",
}


def train(command: str, run_directory: str, *extra_flags: str) -> None:
    """Run the equivalent of `plainrl COMMAND` in this process, with whichever version of the project is imported."""
    name, *flags = shlex.split(command)
    algorithms = import_module("plainrl.paths").ALGORITHMS
    if name == "lab":
        name, *command_flags = flags
        flags = import_module("plainrl.cli.lab").get_lab_flags(algorithms[name]) + command_flags
    package = algorithms[name].parent.name
    script = import_module(f"{package}.{name}" if package in ("variants", "supervised") else name)
    script.train(tyro.cli(script.Args, args=[*flags, "--run-dir", run_directory, *extra_flags]))


def write_prompts(name: str, prompts: list[str]) -> None:
    rows = [{"prompt": prompt, "answer": "c", "solution": "a b c"} for prompt in prompts]
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))


def write_task() -> None:
    import_module("toy").make_model(Path("model"), **MODEL_SHAPE)
    Path("reward.py").write_text(REWARD_SOURCE)
    prompts = [f"a b c d {x} {y}" for x, y in itertools.product("efghi", "abcd")]
    write_prompts("prompts.jsonl", prompts)
    pairs = [{"prompt": prompt, "chosen": " a b", "rejected": " c d"} for prompt in prompts]
    Path("pairs.jsonl").write_text("".join(json.dumps(pair) + "\n" for pair in pairs))
    write_prompts("easy.jsonl", [f"l l l l {x} a" for x in "efghi"])
    too_long = "l " * 600  # for the default --max-prompt-tokens
    write_prompts("own.jsonl", [too_long, *prompts])
    unseen = [" ".join(letters) for letters in itertools.product("efghi", repeat=3)]  # over the default --eval-prompts
    write_prompts("exam.jsonl", [*prompts[::2], *unseen])


def save_expected_logs(run_directory: Path, name: str) -> None:
    expected = Path("expected", name)
    expected.mkdir(parents=True)
    for log in ("metrics.jsonl", "samples.jsonl"):
        shutil.copy(run_directory / log, expected)


def write_runs() -> None:
    """Interrupt each run in step 4, so that its logs end one step after its checkpoint."""
    run_directory_class = import_module("plainrl.runs.run_directory").RunDirectory
    log = run_directory_class.log

    def log_or_interrupt(run: Any, step: int, *rest: Any) -> None:
        if step == 4:
            raise KeyboardInterrupt
        log(run, step, *rest)

    for name, command in COMMANDS.items():
        with patch.object(run_directory_class, "log", log_or_interrupt), suppress(KeyboardInterrupt):
            train(command, name)
        resumed = Path(shutil.copytree(name, "resumed"))
        train(command, "resumed", "--resume")
        save_expected_logs(resumed, name)
        shutil.rmtree(resumed)
    Path("commands.json").write_text(json.dumps(COMMANDS, indent=2))


def write_sweep(release_directory: Path) -> None:
    """Write a sweep whose first seed has finished, and whose second was interrupted in step 4."""
    sweep = import_module("plainrl.cli.sweep")
    commands = (f"grpo {RUN_FLAGS} --dataset prompts.jsonl --reward reward.py:has_a",)
    with patch.dict(os.environ, PYTHONPATH=str(release_directory), PYTHONWARNINGS="ignore"):
        sweep.run_sweep(commands, Path("sweep"), seeds=1)
        Path("countdown").write_text("4")  # the reward succeeds for the first evaluation and three steps
        with suppress(SystemExit, import_module("plainrl.errors").InputError):
            sweep.run_sweep(commands, Path("sweep"), seeds=2)
        resumed = Path(shutil.copytree("sweep", "resumed"))
        sweep.run_sweep(commands, resumed, seeds=2)
    save_expected_logs(next(resumed.glob("*/seed-2")), "sweep")
    shutil.rmtree(resumed)


def write_copy(release_directory: Path, commit: str) -> None:
    """Archive the output of the release's `plainrl copy grpo`."""
    with tempfile.TemporaryDirectory() as directory:
        subprocess.run([sys.executable, "-m", "plainrl", "copy", "grpo", directory], cwd=release_directory, check=True)
        print(f"Wrote {shutil.make_archive(str(FIXTURES / f'{commit}-copy'), 'xztar', directory)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("commit", help="the release's commit hash or tag")
    commit = parser.parse_args().commit
    archive = subprocess.run(["git", "archive", commit], capture_output=True)
    if archive.returncode:
        sys.exit(f"error: {commit} is not a commit here. Run this in a clone that has the release.")
    os.environ |= {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1", "PYTHONDONTWRITEBYTECODE": "1"}
    sys.dont_write_bytecode = True
    with (
        tempfile.TemporaryDirectory() as release_directory,
        tempfile.TemporaryDirectory() as working_directory,
        chdir(working_directory),
    ):
        subprocess.run(["tar", "-x", "-C", release_directory], input=archive.stdout, check=True)
        sys.path[:0] = [
            release_directory,
            str(Path(release_directory, "tests")),
        ]  # every import from here on is the release's
        write_copy(Path(release_directory), commit)
        write_task()
        write_runs()
        write_sweep(Path(release_directory))
        print(f"Wrote {shutil.make_archive(str(FIXTURES / commit), 'xztar')}")


if __name__ == "__main__":
    main()
