"""Decide whether a `RunDirectory` may use its directory: as a new run, or by resuming the stored one."""

from typing import Any

from filelock import Timeout

from plainrl.errors import InputError
from plainrl.runs import config, logs
from plainrl.runs.evaluation_flags import get_selection_flags
from plainrl.runs.forks import is_incomplete_fork
from plainrl.runs.judge_settings import JUDGE_ENV_VARS
from plainrl.runs.migration import migrate_config

LOCK_FILE = ".lock"
RUN_FILES = {"config.json", config.TRAINED_PROMPTS_FILE, *logs.STEP_LOGS}


def read_stored_config(run: Any) -> config.Config:
    """The config of the run to resume, or {} for a new run. Unrelated files, such as a job's log, are allowed."""
    if (run.directory / LOCK_FILE).exists():
        acquire_lock(run)
    if run.directory.is_file():
        raise InputError(f"{run.directory} is a file. Choose another --run-dir.")
    if run.args.resume and (stored := config.read_config(run.directory)):
        if run.fork and not is_incomplete_fork(run.directory, stored):
            raise InputError(f"{run.directory} holds another run. Choose another NEW_RUN.")
        return migrate_config(run.directory, stored)
    names = sorted(
        path.name
        for path in run.directory.glob("*")
        if path.is_dir() or path.name in RUN_FILES or path.name == run.script.name or "_from_step_" in path.name
    )
    if not names:
        return {}
    hint = ", or add --resume if it holds your run" if "config.json" in names else ", or move that"
    reason = f"{run.directory} is in use: it contains {', '.join(names[:3])}{', ...' if names[3:] else ''}"
    raise InputError(f"{reason}. Choose another --run-dir{hint}.")


def acquire_lock(run: Any) -> None:
    """Lock the directory. The operating system releases the lock when the process exits."""
    try:
        run.lock.acquire()
    except Timeout:
        hint = "Stop that process, or choose another --run-dir."
        raise InputError(f"{run.directory} is in use by another process. {hint}") from None


def validate_resume(run: Any) -> None:
    """Raise `InputError` if the script or an immutable flag changed, or if the checkpoint is missing."""
    if not run.config:
        return
    old = run.get_default_flags() | run.config["args"]  # the defaults are for flags that are newer than the run
    mutable_flags = config.RESUME_MUTABLE_FLAGS - get_selection_flags(old)
    if run.script.name != run.config["script"]:
        reasons = [f"the script was {run.config['script']}, not {run.script.name}"]
    else:
        reasons = [
            f"{JUDGE_ENV_VARS.get(name) or config.format_flag(name)} was {old[name]}, not {value}"
            for name, value in run.command_flags.items()
            if name not in mutable_flags and old.get(name, value) != value
        ]
    if reasons:
        raise InputError(f"in {run.directory}, {'; '.join(reasons)}. Restore that, or use `plainrl fork`.")
    if old.get("epochs") and old["epochs"] == run.command_flags.get("epochs") and run.args.steps:
        run.args.steps = old["steps"]
    step = run.config["saved_step"]
    model = run.directory / "model"
    if run.checkpoint.path.exists() or not step:
        return
    # With --save-every 0 there is no checkpoint, but the last evaluation needs only the final model.
    if step == run.args.steps and model.exists() and run.needs_evaluation(step):
        run.args.model = str(model)
        run.state["step"] = step
        return
    hint = f", with --model {model} to continue from that model" if model.exists() else ""
    reason = f"{run.directory} reached step {step}, and can't resume without a checkpoint"
    raise InputError(f"{reason}. Choose another --run-dir{hint}.")
