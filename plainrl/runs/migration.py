"""Read the runs and sweeps that earlier releases stored, in format 1 or 2. The current format is 2."""

import glob
import os
import re
from contextlib import redirect_stderr
from dataclasses import replace
from functools import partial
from io import StringIO
from pathlib import Path
from typing import Any

from plainrl.data.loading import TRAIN_SPLITS, get_dataset_label, is_file, load_datasets
from plainrl.data.source import DataSource
from plainrl.errors import InputError
from plainrl.paths import NAMES, ROOT, find_script
from plainrl.runs.config import RESTORE_HINT, Config, Flags, list_project_roots
from plainrl.runs.digests import UNKNOWN_DIGEST, compute_digest
from plainrl.runs.logs import read_metrics

# By script, the value of each flag that reproduces the runs from before that flag was added, if it is not the default.
ADDED_FLAGS: dict[str, Flags] = {
    "sdft.py": {"teacher_rate": 0.0, "skip_tokens": 0},
    "sdpo.py": {"divergence": "sampled"},
    "vineppo.py": {"whiten": False},
}


def migrate_config(run_directory: Path, config: Config) -> Config:
    """Add the flags and the keys that a config of an earlier release lacks."""
    if config:
        config = config | {"args": ADDED_FLAGS.get(config["script"], {}) | migrate_gem_flags(config["args"])}
    if config.get("format_version") != 1:
        return config
    # The first release stored no digests, only the script, and a second copy of it if the run restarted at step 0.
    script = run_directory / config["script"]
    copies = [copy for copy in (script, script.with_stem(f"{script.stem}_from_step_0")) if copy.exists()]
    script_only = {script.name: compute_digest(copies[-1]) if copies else UNKNOWN_DIGEST}
    added = {
        "saved_step": infer_saved_step(run_directory, config),
        "script_digest": script_only,
        "first_format_version": 1,
    }
    added["data"] = {"format_version": 1, "digests": config.get("digests", {})}
    added["changes"] = []
    return added | config | {"args": config["args"] | {"lora_experts": False}}


def migrate_gem_flags(flags: Flags) -> Flags:
    """Replace the built-in `gem:ID` of earlier releases, whose default was 100 turns, by the example."""
    prefix, _, environment_id = str(flags.get("environment")).partition(":")
    if prefix != "gem":
        return flags
    environment = f"{ROOT / 'examples' / 'agents' / 'gem_environment.py'}:{environment_id}"
    return flags | {"environment": environment, "max_turns": flags["max_turns"] or 100}


def migrate_checkpoint_state(state: dict[str, Any]) -> dict[str, Any]:
    """A checkpoint of format 1 may have no `changed_flags`."""
    return {"changed_flags": {}} | state


def get_stored_precision(config: Config) -> str:
    """The precision that a run used. Format 1 stored at most the flag, which may be "auto"."""
    return config.get("precision") or config["args"].get("precision", "auto")


def infer_saved_step(run_directory: Path, config: Config) -> int:
    """Infer the step of the last completed save from the logs, since the first release did not record it."""
    steps = config["args"]["steps"]
    last_logged_step = max((row["step"] for row in read_metrics(run_directory)), default=0)
    first_save = min(config["args"]["save_every"] or steps, steps)
    was_saving = (run_directory / "model.tmp").exists() or (run_directory / "checkpoint").exists()
    has_saved = not was_saving and (last_logged_step == steps or (run_directory / "model").exists())
    return last_logged_step if last_logged_step > first_save or has_saved else 0


def find_unrecorded_script(run_directory: Path, config: Config) -> Path:
    """Find the script of a run that has no source/: an identical file in its project, or the built-in one."""
    name = config["script"]
    stored_digests = read_v1_script_digests(run_directory, name, UNKNOWN_DIGEST)
    last_digest = stored_digests[max(stored_digests)][name]
    for root in [*list_project_roots(run_directory, config), Path.cwd()]:
        for file in [root / name, *sorted(root.glob(f"*/{glob.escape(name)}"))]:
            if file.is_file() and not file.with_name("config.json").exists() and compute_digest(file) == last_digest:
                return file
    # A copy has only the modules of utils/ that its script imports, and no script imports one of these whole sets.
    modules = {module for module in config.get("digests", {}) if module.startswith("utils/")}
    has_all_modules = {"utils/data/__main__.py"} <= modules or {"utils/episodes.py", "utils/supervised.py"} <= modules
    if Path(name).stem not in NAMES or (modules and not has_all_modules):
        raise InputError(f"{run_directory} ran your own {name}, and did not record its path. Pass it as --script.")
    return find_script(Path(name).stem)


def rename_v1_sweep_directories(
    output_directory: Path, new_names: dict[str, str], commands: dict[str, str]
) -> dict[str, str]:
    """Rename a sweep's directories, whose names earlier releases did not redact. Return `commands` by the new names."""
    for old, new in new_names.items():
        if (output_directory / old).exists() and not (output_directory / new).exists():
            (output_directory / old).rename(output_directory / new)
    return {new_names.get(name, name): command for name, command in commands.items()}


def is_format_v1(record: dict[str, Any]) -> bool:
    """Whether a run's data record is of format 1, whose runs keep the prompts and answers that they started with."""
    return record.get("format_version") == 1


def ignore_v1_weight_digests(config: Config, changed_files: list[str]) -> list[str]:
    """Format 1 hashed only parts of a large weights file, so its digests are not comparable."""
    if config.get("first_format_version") != 1:
        return changed_files
    return [name for name in changed_files if ".safetensors" not in name and ".bin" not in name]


def get_initial_digests(config: Config, digests: dict[str, str]) -> dict[str, str]:
    """The digests at step 0. A run of format 1 may have recorded only its script."""
    return config.get("digests") or dict.fromkeys(digests, UNKNOWN_DIGEST) | config["script_digest"]


def recover_v1_trained_prompts(run_directory: Path, config: Config, args: DataSource, tokenizer: Any) -> set[bytes]:
    """Recompute the fingerprints of a run's training prompts from its data, since format 1 did not store them."""
    from plainrl.data.split import get_fingerprints, split_datasets

    flags = {"prompt_template": None, "expert_dataset": []} | config["args"] | {"model": args.model}
    if not flags.get("dataset") or config["script"] == "ttrl.py":
        return set()  # an agent may have no dataset, and TTRL never sees a label
    parent_source = replace(args, **{name: value for name, value in flags.items() if name in vars(args)})
    load = partial(load_datasets, args=parent_source, tokenizer=tokenizer, is_v1=True)
    try:
        validate_v1_files(parent_source, config["data"])
        with redirect_stderr(StringIO()):  # these messages concern the parent run
            datasets, eval_prompts = split_datasets(parent_source, load, config["data"], set())
            expert_datasets = load(flags["expert_dataset"], TRAIN_SPLITS)
    except InputError:
        reason = f"the data of {run_directory} has moved or changed, so the training prompts of --model are unknown"
        hint = (
            f"Restore {' '.join(parent_source.dataset)}, or copy the model out of its run directory to skip this check"
        )
        raise InputError(f"{reason}. {hint}.") from None
    return get_fingerprints(*datasets) | (get_fingerprints(*expert_datasets) - get_fingerprints(eval_prompts))


def validate_v1_files(args: DataSource, record: dict[str, Any]) -> None:
    """Require unchanged dataset files. Format 1 did not store the split, so only identical files reproduce it."""
    digests = {sha for name, sha in record.get("digests", {}).items() if re.search(r"\(--(eval-)?dataset", name)}
    for spec in filter(os.path.isfile, map(get_dataset_label, (*args.dataset, *args.eval_dataset))):
        if digests and is_file(spec) and compute_digest(Path(spec)) not in digests:
            raise InputError(f"{spec} has changed, so other prompts would be evaluated. {RESTORE_HINT}")


def read_v1_script_digests(directory: Path, script: str, missing: str) -> dict[int, dict[str, str]]:
    """The script's digest by starting step, for a run without digests. Such a run has a copy of each version."""
    stages = {0: {script: compute_digest(directory / script) if (directory / script).is_file() else missing}}
    for copy in directory.glob("*_from_step_*.py"):
        if step := re.fullmatch(r".*_from_step_(\d+)", copy.stem):
            stages[int(step[1])] = {script: compute_digest(copy)}
    return dict(sorted(stages.items()))
