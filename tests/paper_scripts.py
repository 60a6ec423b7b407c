"""Load the papers' scripts as modules, and build a small task on which each has a nonzero gradient."""

import importlib.util
import json
import re
import sys
from dataclasses import fields
from functools import cache

from plainrl.cli.lab import LAB_DIRECTORY, SCRIPT_SPECIFIC_FLAGS
from plainrl.data.tasks import chains
from plainrl.paths import PAPERS, find_script

STATE_PATTERN = re.compile(r"^\+.*(run\.st|groups\.append|args\.temperature =)", re.MULTILINE)
STATEFUL_PAPERS = [name for name, path in PAPERS.items() if STATE_PATTERN.search(path.read_text())]
# With these flags, a paper's own code has an effect within a few steps on the lab's model.
PAPER_FLAGS = {
    "gated_rewards": dict(environment="guessing-game"),
    "nlpo": dict(least_tokens=1, copy_every=2),
    "serl": dict(examples=4, request="", vote_factor=1),
    "spear": dict(replay_rise_steps=2),
}


@cache
def load_paper(name):
    spec = importlib.util.spec_from_file_location(f"paper_{name}", find_script(name))
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def score_correctness(completions, answer, **_):
    return [float(text.split()[-1:] == [ground_truth]) for text, ground_truth in zip(completions, answer)]


def score_brevity(completions, **_):
    return [0.5 - len(text) / 100 for text in completions]


def build_lab_task(name, directory):
    """Flags for the lab's model on short problems that it often solves, or on short episodes."""
    flags = {field.name: field.default for field in fields(load_paper(name).Args)}
    task = dict(model=str(LAB_DIRECTORY / "model"), sampler="torch", eval_every=0, steps=1, learning_rate=1.5e-3)
    if "sampler" not in flags:  # a supervised script
        return {flag: value for flag, value in task.items() if flag in flags} | dict(dataset=("chains-easy",))
    if "environment" in flags:
        task |= dict(environment="doors", max_turns=3, max_new_tokens=1, max_prompt_tokens=32, max_episode_tokens=64)
        task |= dict(temperature=5.0, update_epochs=1)  # otherwise the model always repeats the room number
    else:
        problems = [(value, ("+1", "*2")) for value in range(6)]
        dataset_path = directory / "rows.jsonl"
        dataset_path.write_text("".join(json.dumps(chains.to_row(problem)) + "\n" for problem in problems))
        task |= dict(
            dataset=(str(dataset_path),),
            reward=(score_correctness, score_brevity),
            prompts_per_step=6,
            max_new_tokens=12,
        )
    for flag, default in flags.items():
        if values := SCRIPT_SPECIFIC_FLAGS.get(flag.replace("_", "-")):
            task[flag] = type(default)(*values)
    return task | PAPER_FLAGS.get(name, {})
