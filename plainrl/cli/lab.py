"""The lab: flags that select a tiny model and its task, so that a run takes seconds on one CPU core."""

import re
import shlex
import sys
from pathlib import Path

from plainrl.paths import ROOT

LAB_DIRECTORY = ROOT / "examples" / "lab"
FLAGS = {
    "model": [str(LAB_DIRECTORY / "model")],
    "dataset": ["chains"],
    "eval-dataset": ["chains-test-easy", "chains-test-medium", "chains-test-hard"],
    "steps": ["60"],
    "prompts-per-step": ["40"],
    "max-new-tokens": ["36"],  # the longest demonstration has 32 tokens
    "learning-rate": ["1.5e-3"],
    "sampler": ["torch"],  # vLLM would take longer to start than the run takes
    "eval-prompts": ["500"],
    "eval-every": ["5"],
}
AGENT_FLAGS = {  # replaces FLAGS for a script that has --environment
    "model": [str(LAB_DIRECTORY / "model")],
    "environment": ["doors"],
    "credit": ["rebn"],
    "gamma": ["0.5"],  # a door's reward is immediate, so later rewards are mostly noise
    "steps": ["30"],  # after 60 steps, episode-level credit scores as well as turn-level credit
    "group-size": ["8"],
    "max-prompt-tokens": ["32"],
    "max-new-tokens": ["1"],
    "max-episode-tokens": ["64"],
    "loss-aggregation": ["token"],
    "learning-rate": ["1.5e-3"],
    "update-epochs": ["1"],
    "sampler": ["torch"],
    "eval-prompts": ["50"],
}
SCRIPT_SPECIFIC_FLAGS = {
    "critic-learning-rate": ["1.5e-3"],
    "teacher": [str(LAB_DIRECTORY / "teacher")],
    "hint-intro": [""],  # the model's vocabulary has no words
    "exit-text": ["="],
    "step-end": ["="],
    "step-reward": [f"{LAB_DIRECTORY / 'working_rewards.py'}:right_steps"],
    "verifier-template": ["{prompt} ? {completion}"],
    "reference-template": ["{completion} ? {answer}"],
    "yes-label": ["1"],
    "no-label": ["0"],
    "rewrite-template": ["{prompt}"],  # the teacher cannot read a completion, so it solves the problem again
}


def get_lab_flags(script: Path) -> list[str]:
    """The lab's flags for `script`. Its source is parsed and not imported, since importing torch takes seconds."""
    source = script.read_text(encoding="utf-8", errors="replace")
    args_class = re.search(r"^class Args:.*?(?=^[^\s#]|\Z)", source, re.MULTILINE | re.DOTALL)
    declarations = args_class[0] if args_class else source  # a variable outside Args may have a flag's name
    fields = {name.replace("_", "-") for name in re.findall(r"^\s+(\w+) *: ", declarations, re.MULTILINE)}
    flags = AGENT_FLAGS if "environment" in fields else FLAGS
    flags = flags | {name: values for name, values in SCRIPT_SPECIFIC_FLAGS.items() if name in fields}
    if args_class:  # a supervised script has no sampling flags
        flags = {name: values for name, values in flags.items() if name in fields}
    return [argument for name, values in flags.items() for argument in (f"--{name}", *values)]


def print_lab_flags(flags: list[str]) -> None:
    print(f"The lab's flags, which yours override: {shlex.join(flags)}", file=sys.stderr, flush=True)
