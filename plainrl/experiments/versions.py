"""The version of a run: the recorded digests of its script, utils/, library, data, rewards and initial model."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from plainrl.runs.digests import is_shared_code, list_changed_files
from plainrl.runs.migration import read_v1_script_digests

Digests = dict[str, str]  # by file name, such as `grpo.py` or `train.jsonl (--dataset)`
MISSING_SCRIPT_DIGEST = "no copy"  # for a run directory without a copy of its script


@dataclass
class Version:
    digests_by_step: dict[int, Digests]  # keyed by starting step; a resume with changed files adds an entry
    is_complete: bool  # False if the run recorded only its script

    def list_differences(self, other: Version) -> list[str]:
        """The names of the files that differed at any step."""
        steps = sorted(self.digests_by_step | other.digests_by_step)
        names = [name for step in steps for name in self.list_changes(step, other.get_digests(step), other.is_complete)]
        return list(dict.fromkeys(names))

    def list_changes(self, step: int, digests: Digests, is_complete: bool = True) -> list[str]:
        """The names of the files whose `digests` differ from those recorded for `step`.

        A file on only one side counts only if both records are complete. A module of utils/ or the library on only
        one side never counts, since a copied script includes only the modules that it imports.
        """
        recorded = self.get_digests(step)
        names = list_changed_files(recorded, digests)
        required_names = [name for name in names if self.is_complete and is_complete and not is_shared_code(name)]
        return [name for name in names if name in required_names or (name in recorded and name in digests)]

    def get_digests(self, step: int) -> Digests:
        return self.digests_by_step[max(start for start in self.digests_by_step if start <= step)]

    def get_changes_by_resume_step(self) -> dict[int, list[str]]:
        changes = {
            step: self.list_changes(step - 1, digests, self.is_complete)
            for step, digests in self.digests_by_step.items()
            if step
        }
        return {step: names for step, names in changes.items() if names}


def read_config(run_directory: Path) -> dict[str, Any]:
    """Read config.json. Return {} if it is missing or corrupt."""
    try:
        config = json.loads((run_directory / "config.json").read_bytes())
        return config if "script" in config and "seed" in config["args"] else {}
    except OSError, ValueError, KeyError, TypeError:
        return {}


def read_version(run_directory: Path, script: str) -> Version:
    config = read_config(run_directory)
    if "digests" in config:
        resumed_digests = {change["after_step"]: change["digests"] for change in config.get("changes", [])}
        return Version({0: config["digests"]} | resumed_digests, is_complete=True)
    return Version(read_v1_script_digests(run_directory, script, MISSING_SCRIPT_DIGEST), is_complete=False)


def format_file_names(names: list[str]) -> str:
    """Join the first 4 names, with the user's files first. An upgrade of PlainRL changes dozens of files."""
    names = sorted(names, key=lambda name: is_shared_code(name))
    return ", ".join(names[:4]) + (f" and {len(names) - 4} more" if len(names) > 4 else "")
