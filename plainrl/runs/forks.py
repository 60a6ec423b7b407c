"""Start a run from another run's checkpoint. `plainrl fork` sets `FORK_REQUEST`, and then runs the script."""

import os
import re
import shutil
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from plainrl.errors import InputError, log_message
from plainrl.runs import logs
from plainrl.runs.config import RESUME_MUTABLE_FLAGS, TRAINED_PROMPTS_FILE, Config, Flags, format_flag, write_config

# The flags that give the checkpoint's tensors their meaning.
WEIGHT_FLAGS = {"model", "lora_rank", "lora_alpha", "lora_experts"}
# The flags that determine the training and evaluation prompts.
DATA_FLAGS = {"dataset", "eval_dataset", "eval_prompts", "expert_dataset", "environment", "corpus", "max_length"}
DATA_FLAGS |= {"prompt_column", "answer_column", "prompt_template", "eval_prompt_template", "max_prompt_tokens"}
DATA_FLAGS |= {"system_prompt", "chat_template", "chat_template_kwargs", "tools", "agent"}
# The keys of `run.state` that hold completions by their position in the prompt stream, and the flags they depend on.
ROLLOUT_STATE_KEYS = {"pending", "pool", "store"}
ROLLOUT_FLAGS = {"seed", "dataset_weights", "prompts_per_step", "group_size", "max_new_tokens", "stop", "lag"}
ROLLOUT_FLAGS |= {"temperature"}
# The other flags on which the score of best/ depends.
SCORING_FLAG_PATTERN = re.compile(r"reward|^(eval_(?!every)|judge_|best_|stop$|max_(new|episode)_tokens|max_turns)")


@dataclass
class Fork:
    parent_directory: Path
    step: int | None  # None selects the latest checkpoint

    def build_config(self, parent_config: Config, directory: Path, defaults: Flags, flags: Flags) -> Config:
        """The parent's config with a `fork` record, whose step `create_directory` sets. Writes nothing."""
        parent_flags = defaults | parent_config["args"]  # the defaults are for flags that the parent's script lacks
        changes = {
            name: {"old": parent_flags[name], "new": value}
            for name, value in flags.items()
            if parent_flags.get(name, value) != value and name not in RESUME_MUTABLE_FLAGS - {"eval_samples"}
        }
        hint = f"Start a new run with --model {self.parent_directory / 'model'}."
        for name in sorted(changes.keys() & WEIGHT_FLAGS):
            raise InputError(f"a fork continues its parent's weights, so {format_flag(name)} cannot change. {hint}")
        record: Config = {"parent": os.path.relpath(self.parent_directory, directory.resolve()), "flags": changes}
        if "fork" in parent_config:
            record["parent_fork"] = parent_config["fork"]
        config = {name: value for name, value in parent_config.items() if name != "wandb_id"} | {"fork": record}
        if changes_data(changes):
            trained_prompts = self.parent_directory / TRAINED_PROMPTS_FILE
            if not trained_prompts.exists() and parent_flags.get("dataset"):
                reason = f"{self.parent_directory} has no {TRAINED_PROMPTS_FILE}, so a fork cannot change its data"
                raise InputError(f"{reason}. {hint}")
            # A record without a split makes a new one, which holds out none of the prompts in `trained`.
            config["data"] = {"trained": trained_prompts.read_text().split()} if trained_prompts.exists() else {}
        return config

    def create_directory(self, directory: Path, config: Config, step: int) -> None:
        """Write the config, and copy the parent's files as they were at `step`. The caller saves the checkpoint."""
        parent = self.parent_directory
        config["fork"]["step"] = step
        write_config(directory, config | {"saved_step": step})  # first, so that repeating the command can complete it
        for name in logs.STEP_LOGS:
            if (parent / name).exists():
                logs.copy_log(parent / name, directory / name, step)
        script_copies = [parent / config["script"], *parent.glob("*_from_step_*.py")]
        for file in filter(Path.exists, [parent / TRAINED_PROMPTS_FILE, *script_copies]):
            if int((re.findall(r"_from_step_(\d+)", file.name) or [0])[0]) < step:
                shutil.copyfile(file, directory / file.name)
        if (parent / "generated").exists():
            shutil.copytree(parent / "generated", directory / "generated", dirs_exist_ok=True)
        changes = config["fork"]["flags"]
        has_same_scoring = not changes_data(changes) and not any(map(SCORING_FLAG_PATTERN.search, changes))
        for name in ["model-0", "best"] if has_same_scoring else ["model-0"]:
            if logs.read_model_record(parent / name).get("step", step + 1) <= step:
                with logs.write_atomically(directory / name) as temporary_path:
                    shutil.copytree(parent / name, temporary_path, dirs_exist_ok=True)
        descriptions = [f"{format_flag(name)} {change['old']} -> {change['new']}" for name, change in changes.items()]
        log_message(f"Forked {parent} at step {step}" + (f", with {', '.join(descriptions)}." if changes else "."))


FORK_REQUEST: ContextVar[Fork | None] = ContextVar("FORK_REQUEST", default=None)


def changes_data(changes: Flags) -> bool:
    """Whether the split must be made anew. Only a run with evaluations holds prompts out."""
    return bool(changes.keys() & DATA_FLAGS) or 0 in changes.get("eval_every", {}).values()


def adapt_parent_state(state: dict[str, Any], changes: Flags) -> dict[str, Any]:
    """Remove the entries of the parent's checkpoint that the flags in `changes` override or invalidate."""
    invalid_keys = state.keys() & ROLLOUT_STATE_KEYS if changes.keys() & ROLLOUT_FLAGS else set()
    if changes_data(changes):
        invalid_keys = state.keys() - {"step", "position", "changed_flags"}
    if invalid_keys:
        log_message(f"note: the fork's flags reset these keys of run.state: {', '.join(sorted(invalid_keys))}.")
    loop_changes = {name: value for name, value in state["changed_flags"].items() if name not in changes}
    return {key: value for key, value in state.items() if key not in invalid_keys} | {"changed_flags": loop_changes}


def is_incomplete_fork(directory: Path, config: Config) -> bool:
    """Whether the fork was interrupted while it was created, and so holds nothing that its parent lacks."""
    has_weights = (directory / "checkpoint" / "state.pt").exists() or (directory / "model").exists()
    last_step = max((step for step, _ in logs.iterate_log_lines(directory / logs.METRICS)), default=0)
    return "fork" in config and not has_weights and last_step <= config["fork"]["step"]
