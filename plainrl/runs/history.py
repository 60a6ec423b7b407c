"""A run's history: the files and the precision that changed at each resume, and the prompts that it trained on."""

import json
import re
import shutil
from pathlib import Path
from typing import Any

from plainrl.errors import InputError, log_message
from plainrl.runs.config import Config
from plainrl.runs.digests import is_shared_code, list_changed_files
from plainrl.runs.logs import write_atomically
from plainrl.runs.migration import get_initial_digests, ignore_v1_weight_digests, is_format_v1

INITIAL_WEIGHTS_PATTERN = re.compile(r"\.(safetensors|bin) \(--model\)")
# The names of the digests on which an evaluation's score depends.
SCORING_PATTERN = re.compile(
    r"\(--([\w-]*reward|(eval-)?dataset|environment|tools|agent|corpus|chat-template)( \d+)?\)$"
    r"|^plainrl/(rewards|environments|sandbox|data/tasks)/|^utils/(rewards|evaluation|episodes|episode_runner)\.py$"
    r"|(reward|score|evaluat).* \(replaced\)$",
    re.IGNORECASE,
)


def update_history(config: Config, step: int, digests: dict[str, str], precision: str, has_work: bool) -> Config:
    """Return the config's `digests`, `precision` and `changes` for a resume at `step`, discarding later changes."""
    if step == 0 or not config:
        return {"digests": digests, "precision": precision, "changes": []}
    initial_digests = get_initial_digests(config, digests)
    changes = [change for change in config["changes"] if change["after_step"] < step or not has_work]
    files = list_changed_files(changes[-1]["digests"] if changes else initial_digests, digests)
    files = ignore_v1_weight_digests(config, files)
    if has_work and config["args"].get("lora_rank") and any(map(INITIAL_WEIGHTS_PATTERN.search, files)):
        raise InputError(
            "the weights of --model have changed, but the adapters were trained on the old ones. Restore them."
        )
    discarded = [change["precision"]["old"] for change in config["changes"][len(changes) :] if "precision" in change]
    old_precision = discarded[0] if discarded else config.get("precision", precision)
    if not has_work:
        return {"digests": initial_digests, "precision": old_precision, "changes": changes}
    names = list(dict.fromkeys(name.partition("/")[0] + "/" if is_shared_code(name) else name for name in files))
    change = {"after_step": step, "files": files, "digests": digests}
    if precision != old_precision:
        names.append(f"the precision ({old_precision} to {precision})")
        change["precision"] = {"old": old_precision, "new": precision}
    if names:
        log_message(
            f"note: changed since step {step} was saved: {', '.join(names)}. config.json records both versions."
        )
        changes.append(change)
    return {"digests": initial_digests, "precision": precision, "changes": changes}


def reset_best_model(run_directory: Path, config: Config, step: int, digests: dict[str, str]) -> None:
    """Move best/ to best-N/ if its score is not comparable with later ones. A restart at step 0 deletes it instead."""
    best = run_directory / "best"
    if not config or not (best / "step.json").exists():
        return
    previous = config["changes"][-1]["digests"] if config["changes"] else get_initial_digests(config, digests)
    files = ignore_v1_weight_digests(config, list_changed_files(previous, digests))
    if step == 0 and files:
        shutil.rmtree(best)
    elif any(map(SCORING_PATTERN.search, files)):
        destination = best.with_name(f"best-{json.loads((best / 'step.json').read_bytes())['step']}")
        shutil.rmtree(destination, ignore_errors=True)
        best.rename(destination)
        log_message(f"note: the scoring has changed, so best/ is selected anew. The previous one is in {destination}.")


def save_script_copy(run_directory: Path, source: bytes, config: Config, step: int) -> None:
    """Save the script's source, and delete the copies of versions that did not contribute to the run."""
    copy_path = run_directory / config["script"]
    for versioned_copy in run_directory.glob(f"{copy_path.stem}_from_step_*{copy_path.suffix}"):
        step_text = versioned_copy.stem.rpartition("_")[2]
        if step_text.isdigit() and int(step_text) >= step:
            versioned_copy.unlink()
    if edit_steps := [change["after_step"] for change in config["changes"] if copy_path.name in change["files"]]:
        copy_path = copy_path.with_stem(f"{copy_path.stem}_from_step_{edit_steps[-1]}")
    with write_atomically(copy_path) as temporary_path:
        temporary_path.write_bytes(source)


def record_trained_fingerprints(record: dict[str, Any], keys: set[bytes]) -> None:
    """Add `keys` to the fingerprints for trained.txt, so that no later run evaluates the model on those prompts."""
    if not is_format_v1(record):
        record.setdefault("trained", []).extend(key.hex() for key in keys)
