"""Run stages in order. A finished stage is skipped, an interrupted one resumes, and none is ever overwritten."""

import json
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path

from filelock import FileLock, Timeout

from plainrl.errors import InputError, log_message
from plainrl.experiments.text import redact_secrets
from plainrl.runs.config import RESUME_MUTABLE_FLAGS, format_flag, read_config
from plainrl.runs.logs import Record, write_atomically
from plainrl.stages.plan import Stage
from plainrl.stages.transfer import TransferTable, read_transfer_table

RECORD_FILE = "stage.json"  # in a stage's run directory: its script and flags, and whether it has finished
TABLE_FILE = "transfer.json"

type Executor = Callable[[list[str]], int]  # runs the arguments of `python`, and returns the exit status


class StageFailedError(Exception):
    def __init__(self, stage: Stage, status: int) -> None:
        super().__init__(f"stage {stage.name} stopped with exit status {status}. Repeat the command to resume.")
        self.status = status


def build_record(stage: Stage, is_finished: bool) -> Record:
    flags = {name: redact_secrets(arguments) for name, arguments in stage.flags.items()}
    return {"script": stage.script_name, "flags": flags, "finished": is_finished}


def write_json(path: Path, value: Record) -> None:
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(json.dumps(value, indent=2) + "\n")


def read_record(run_directory: Path) -> Record:
    """The stage's record, or {} if its run has not started."""
    if not (run_directory / "config.json").exists():
        return {}
    try:
        record = json.loads((run_directory / RECORD_FILE).read_bytes())
        return {"script": record["script"], "flags": dict(record["flags"]), "finished": record["finished"]}
    except OSError, ValueError, KeyError, TypeError:
        raise InputError(f"{run_directory} holds a run with no valid {RECORD_FILE}. Choose another --out.") from None


def validate_stored_stages(stages: list[Stage], output_directory: Path) -> None:
    """Raise `InputError` if a stored run is not what its stage would produce now."""
    records = {stage.name: read_record(output_directory / stage.name) for stage in stages}
    for stage in stages:
        if not (stored := records[stage.name]):
            continue
        hint = f"Choose another --out, or delete {output_directory / stage.name} to repeat the stage."
        current = build_record(stage, stored["finished"])
        mutable_names = RESUME_MUTABLE_FLAGS - ({"steps", "epochs", "eval_samples"} if stored["finished"] else set())
        names = (stored["flags"].keys() | current["flags"].keys()) - mutable_names
        changes = [format_flag(n) for n in sorted(names) if stored["flags"].get(n) != current["flags"].get(n)]
        if changes := ["script"] * (stored["script"] != stage.script_name) or changes:
            raise InputError(f"stage {stage.name} was started with another {changes[0]}. {hint}")
        if unfinished := sorted(name for name in stage.references if not records[name].get("finished")):
            raise InputError(f"stage {stage.name} used a run of stage {unfinished[0]} that no longer exists. {hint}")


def run_stage(stage: Stage, output_directory: Path, execute: Executor) -> None:
    run_directory = output_directory / stage.name
    write_json(run_directory / RECORD_FILE, build_record(stage, is_finished=False))
    status = execute(stage.build_arguments(output_directory))
    config = {} if status else read_config(run_directory)
    if not config or config["saved_step"] < config["args"]["steps"]:
        raise StageFailedError(stage, status)
    write_json(run_directory / RECORD_FILE, build_record(stage, is_finished=True))


def run_stages(stages: list[Stage], output_directory: Path, metric: str, execute: Executor) -> TransferTable | None:
    """Run the unfinished stages. Return their table of transfer, which is also written to TABLE_FILE."""
    if output_directory.is_file():
        raise InputError(f"{output_directory} is a file. Choose another --out.")
    lock = FileLock(output_directory / ".stages.lock", timeout=0.1)
    try:
        lock.acquire()
    except Timeout:
        raise InputError(f"{output_directory} is in use by another process. Choose another --out.") from None
    try:
        validate_stored_stages(stages, output_directory)
        table = None
        for number, stage in enumerate(stages, 1):
            is_finished = read_record(output_directory / stage.name).get("finished")
            log_message(f"Stage {number} of {len(stages)}: {stage.name}" + (", finished" if is_finished else ""))
            if not is_finished:
                run_stage(stage, output_directory, execute)
            if table := read_transfer_table(stages[:number], output_directory, metric):
                write_json(output_directory / TABLE_FILE, asdict(table) | {"transfer": table.transfer})
        return table
    finally:
        lock.release()
