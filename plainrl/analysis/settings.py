"""Select the script that evaluates a model, and its flags: those of the command, or else those of the model's run."""

import re
import shlex
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any

from plainrl.analysis.flags import EvaluationFlags
from plainrl.data.generated import GeneratedRows
from plainrl.errors import InputError
from plainrl.runs.config import Config, Flags, format_flag, read_parent_config, resolve_stored_path
from plainrl.runs.migration import migrate_config
from plainrl.runs.stored_flags import to_flag_values

# The command's flags that have the prefix `eval_` in a script.
PREFIXED_FLAGS = {"dataset", "prompts", "prompt_template", "samples", "temperature", "top_p", "top_k", "max_new_tokens"}

# The flags that are inherited from a run. `validate_args` adds the system prompt and the chat template's arguments
# and, for a run without an environment, the reward, the token limits and the stop strings.
DATASET_FLAGS = {"dataset", "eval_dataset", "eval_prompts"}
PROMPT_FLAGS = {"prompt_column", "answer_column", "prompt_template", "eval_prompt_template"}
SAMPLING_FLAGS = {"seed", "temperature", "eval_samples", "eval_temperature", "eval_top_p", "eval_top_k"}
AGENT_SELECTORS = {"environment", "tools", "agent"}
AGENT_FLAGS = AGENT_SELECTORS | {"corpus", "environment_variables", "tool_timeout", "parallel_episodes", "max_turns"}
AGENT_FLAGS |= {"startup_timeout", "max_prompt_tokens", "max_episode_tokens"}
AGENT_TASK_FLAGS = AGENT_FLAGS | {"reward", "reward_weights", "max_new_tokens", "eval_max_new_tokens", "stop"}

PATH_FLAGS = AGENT_SELECTORS | {"dataset", "eval_dataset", "corpus", "reward"}
CODE_OR_URL = re.compile(r"\.py\b|://")


@dataclass(frozen=True)
class Evaluation:
    """A run of `script` with --steps 0. A flag that `flags` lacks has the value that the script resolves."""

    script: str  # a module, such as variants.multi_turn
    flags: Flags
    generated_lines: dict[str, list[str]] = field(default_factory=dict)  # the run's rows of each generated dataset

    def override_flags(self, **flags: Any) -> Evaluation:
        return replace(self, flags=self.flags | flags)


def resolve_model(name: str) -> str:
    """The model of a run directory, or else `name`, which is then a model directory or a hub id."""
    path = Path(name)
    if (path / "metrics.jsonl").exists():
        if not (path / "model").is_dir():
            hint = f"Pass {path / 'best'}" if (path / "best").is_dir() else "Pass a run that has saved one, or a model"
            raise InputError(f"the run {name} has no model/ directory. {hint}.")
        path = path / "model"
        name = str(path)
    if read_parent_config(name).get("script") == "reward_model.py":
        raise InputError(f"{name} is a reward model, which generates no text. Use `plainrl score`.")
    return name


def read_run_config(model: str) -> Config:
    """The config of the run that saved `model`, in the current format, or an empty dict if there is no such run."""
    return migrate_config(Path(model).resolve().parent, read_parent_config(model))


def get_command_flags(command: EvaluationFlags) -> Flags:
    """The flags that the command sets, by their names in a script."""
    values = {flag.name: getattr(command, flag.name) for flag in fields(EvaluationFlags)}
    flags = {f"eval_{name}" if name in PREFIXED_FLAGS else name: v for name, v in values.items() if v is not None}
    if command.max_new_tokens is not None:
        flags["max_new_tokens"] = command.max_new_tokens
    if command.dataset == ():
        raise InputError("--dataset needs at least one built-in task, file or hub id.")
    return flags | {name: None for name in ("prompt_column", "answer_column") if flags.get(name) == ""}


def to_tuple(value: Any) -> tuple[Any, ...]:
    return value if isinstance(value, tuple) else (value,) if value else ()


def is_same_task(stored: Flags, given: Flags) -> bool:
    """Whether the command keeps the run's environment, or its lack of one. A file may be given by another path."""
    if not AGENT_SELECTORS & given.keys():
        return True
    return Path(given.get("environment") or "").name == Path(stored.get("environment") or "").name


def select_inherited_names(stored: Flags, given: Flags) -> set[str]:
    """The flags of the run that apply to this evaluation. Another environment has its own data and limits."""
    names = set(SAMPLING_FLAGS)
    if is_same_task(stored, given):
        names |= PROMPT_FLAGS | (set() if "eval_dataset" in given else DATASET_FLAGS)
        names |= AGENT_TASK_FLAGS if any(map(stored.get, AGENT_SELECTORS)) else set()
        names |= {"reward", "reward_weights"} if given.get("tools") else set()  # an agent returns its own reward
    if {"tools", "agent"} & given.keys():  # each replaces the other
        names -= {"tools", "agent"}
    if "reward" not in stored:  # in a supervised run, that column has the demonstration and not the ground truth
        names -= {"answer_column"}
    if "reward" in given:
        names -= {"reward_weights"}
    return (names & stored.keys()) - given.keys()


def read_generated_lines(model: str, config: Config, inherited: Flags) -> dict[str, list[str]]:
    """The stored rows of the inherited datasets. Calling a function again could give other problems."""
    rows = GeneratedRows(Path(model).resolve().parent, config.get("data", {}))
    specs = [*inherited.get("dataset", ()), *inherited.get("eval_dataset", ())]
    return {spec: rows.load_lines(spec) for spec in specs if has_stored_rows(spec, config)}


def has_stored_rows(spec: str, config: Config) -> bool:
    return bool(config.get("data", {}).get("generated", {}).get(spec))


def inherit_flags(model: str, config: Config, given: Flags) -> Flags:
    """The stored flags of the run that saved `model`, with paths that are valid in the working directory."""
    run_directory = Path(model).resolve().parent
    stored = to_flag_values(config.get("args", {}))
    inherited = {name: stored[name] for name in sorted(select_inherited_names(stored, given))}
    if inherited.get("eval_dataset"):
        del inherited["dataset"]
    for name, value in inherited.items():
        flag = format_flag(name).replace("--eval-dataset", "--dataset")
        if name in config.get("object_flags", ()):
            raise InputError(f"{flag} of {run_directory} was a Python object, which is not stored. Pass {flag}.")
        # The config of a downloaded run must not select code to execute, a server to call, or secrets to pass on.
        specs = to_tuple(value) if name in PATH_FLAGS else ()
        stored_specs = {spec for spec in specs if name in DATASET_FLAGS and has_stored_rows(spec, config)}
        selects_code = any(map(CODE_OR_URL.search, set(specs) - stored_specs))
        is_moved = config.get("directory") != str(run_directory)
        if is_moved and (selects_code or (name == "environment_variables" and value)):
            reason = f"{run_directory} was moved or copied, so its {flag} is not inherited"
            raise InputError(f"{reason}. If you trust it, pass {flag} {shlex.join(to_tuple(value))}")
        if specs:
            paths = tuple(s if s in stored_specs else resolve_stored_path(s, run_directory, config) for s in specs)
            inherited[name] = paths if isinstance(value, tuple) else paths[0]
    return inherited


def plan_evaluation(name: str, command: EvaluationFlags) -> Evaluation:
    """The evaluation of `name`, which is a run directory, a model directory or a hub id."""
    model = resolve_model(name)
    config = read_run_config(model)
    given = get_command_flags(command)
    inherited = inherit_flags(model, config, given)
    generated_lines = read_generated_lines(model, config, inherited)
    flags = inherited | given
    flags |= {"model": model, "steps": 0, "log_samples": -1, "exp_name": "eval"}
    if flags.get("eval_dataset"):
        flags["dataset"] = ()  # no training data is read
    if not any(map(flags.get, AGENT_SELECTORS)):
        if names := sorted((AGENT_FLAGS - AGENT_SELECTORS) & given.keys()):
            raise InputError(
                f"{format_flag(names[0])} applies only to an agent. Add --environment, --tools or --agent."
            )
        flags = {name: value for name, value in flags.items() if name not in AGENT_FLAGS}
        return Evaluation("grpo", flags, generated_lines)
    is_self_play = config.get("script") == "spiral.py" and is_same_task(config["args"], given)
    return Evaluation("variants.spiral" if is_self_play else "variants.multi_turn", flags, generated_lines)


def validate_output_directory(directory: Path) -> None:
    if directory.exists() and not (directory.is_dir() and not any(directory.iterdir())):
        raise InputError(f"{directory} exists, and is not an empty directory. Choose another --out.")
