"""Fill in omitted flags from a stored run: the run being resumed, or the run whose model is being evaluated."""

import argparse
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from plainrl.data.tasks import TASKS, get_token_limit
from plainrl.errors import InputError
from plainrl.runs.config import (
    RESUME_MUTABLE_FLAGS,
    Dataclass,
    Flags,
    get_default_flags,
    read_config,
    read_parent_config,
    resolve_stored_path,
)
from plainrl.runs.forks import FORK_REQUEST

EVALUATION_FLAGS = ("max_new_tokens", "eval_max_new_tokens", "stop")  # inherited in addition to the reward


def get_flag_names(arguments: Sequence[str]) -> set[str]:
    """The field names of the flags in `arguments`. --no-track sets `track`."""
    names = {argument[2:].partition("=")[0].replace("-", "_") for argument in arguments if argument.startswith("--")}
    return names | {name.removeprefix("no_") for name in names}


def get_omitted_flags(args: Dataclass) -> set[str]:
    """The flags that have their default values and are absent from the command line."""
    flags = vars(args)
    defaults = get_default_flags(args)
    names = {name for name, value in defaults.items() if type(flags[name]) is type(value) and flags[name] == value}
    return names - get_flag_names(sys.argv[1:])


def to_flag_values(stored: Flags) -> Flags:
    return {name: tuple(value) if isinstance(value, list) else value for name, value in stored.items()}


def restore_flags(args: Dataclass) -> set[str]:
    """With --resume, set each omitted flag to the stored value of the run or a new fork's parent. Return the names.

    In a call from Python, an omitted flag cannot be distinguished from one that is set to its default, so a flag that
    may change at a resume keeps the call's value.
    """
    flags = vars(args)
    if not (flags.get("resume") and isinstance(flags.get("run_dir"), str | Path)):
        return set()
    from plainrl.runs.migration import migrate_config  # it imports NumPy, which `plainrl --help` does not need

    run_directory = fork.parent_directory if (fork := FORK_REQUEST.get()) else Path(flags["run_dir"])
    config = migrate_config(run_directory, read_config(run_directory))
    stored = to_flag_values(config.get("args", {}))
    names = (get_omitted_flags(args) & stored.keys()) - {"trust_remote_code", *config.get("object_flags", ())}
    command_line_flags = get_flag_names(sys.argv[1:])
    if "resume" not in command_line_flags:
        names -= RESUME_MUTABLE_FLAGS - {"micro_batch_tokens"}
    if "steps" in command_line_flags:  # a stored --epochs would override it
        names -= {"epochs"}
    flags.update({name: stored[name] for name in names})
    return names


def inherit_evaluation_flags(args: Dataclass, restored_flags: set[str]) -> None:
    """With --steps 0, set the omitted reward, token limits and stop strings to those of the run that saved --model."""
    flags = vars(args)
    config = read_parent_config(flags["model"]) if flags["steps"] == 0 and "reward" in flags else {}
    stored = to_flag_values(config.get("args", {}))
    if "reward" not in stored or "environment" in flags or "environment" in stored:
        return
    names = (get_omitted_flags(args) & stored.keys()) - restored_flags
    datasets = flags["eval_dataset"] or flags["dataset"]
    stored_datasets = stored["dataset"] + stored.get("eval_dataset", ())
    is_built_in = all(isinstance(spec, str) and spec in TASKS for spec in datasets)
    if is_built_in and stored["max_new_tokens"] == get_token_limit(stored_datasets):
        names -= {"max_new_tokens"}  # the run used its task's default, and these tasks have their own
    flags.update({name: stored[name] for name in names.intersection(EVALUATION_FLAGS)})
    if "reward" not in names or not stored["reward"]:
        return
    run_directory = Path(flags["model"]).resolve().parent
    specs = " ".join(stored["reward"])
    if "reward" in config.get("object_flags", ()):
        raise InputError(f"the reward of {run_directory}, {specs}, was a Python object. Pass it, or another --reward.")
    # The config of a downloaded run must not select code to execute.
    if ".py" in specs and config.get("directory") != str(run_directory):
        raise InputError(f"{run_directory} was trained with a reward file. Pass --reward {specs}, or another reward.")
    flags["reward"] = tuple(resolve_stored_path(spec, run_directory, config) for spec in stored["reward"])
    if "reward_weights" in names:
        flags["reward_weights"] = stored["reward_weights"]
    if "dataset" in names:  # the reward validates every dataset, and the default one may lack its columns
        flags["dataset"] = datasets


def drop_inherited_flags(preset_flags: list[str], user_flags: list[str]) -> list[str]:
    """Remove the `preset_flags`, such as the lab's, that would override the values of a stored run."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    for name in ("--run-dir", "--model", "--steps"):
        parser.add_argument(name, nargs="?", default="", const="")
    parsed: Any = parser.parse_known_args([flag.replace("--run_dir", "--run-dir") for flag in user_flags])[0]
    if "--resume" in user_flags and parsed.run_dir and os.path.isfile(os.path.join(parsed.run_dir, "config.json")):
        return []
    is_evaluation = parsed.steps == "0" and "--environment" not in preset_flags
    if is_evaluation and "reward" in read_parent_config(parsed.model).get("args", {}):
        names = ["--max-new-tokens"] + ["--dataset"] * ("eval_dataset" in get_flag_names(user_flags))
        for index in sorted((preset_flags.index(name) for name in names if name in preset_flags), reverse=True):
            preset_flags = preset_flags[:index] + preset_flags[index + 2 :]  # each has one value
    return preset_flags
