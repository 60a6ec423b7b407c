"""How well a run's model solved each problem, for a dataset function that selects or generates the next problems."""

import json
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean
from typing import Any

from plainrl.data.rows import Row, get_original_columns
from plainrl.errors import InputError
from plainrl.runs import logs
from plainrl.runs.config import Flags, read_config


@dataclass
class ProblemResult:
    """The samples of one problem. A sample that its reward could not score is omitted."""

    row: Row  # as its dataset has it, so a dataset function can return it
    source: str  # the name of its dataset
    prompt: Any = None  # as the run had it: text or messages
    answer: str | None = None
    group_rewards: list[list[float]] = field(default_factory=list)  # the total rewards of each visit, oldest first
    verdicts: list[bool | None] = field(default_factory=list)  # None where the first reward is not binary
    is_solved_greedily: bool | None = None  # only in an evaluation

    @property
    def pass_rate(self) -> float:
        """The fraction of the samples that the first reward calls correct."""
        if None in self.verdicts:
            hint = "Make the first --reward give 1 or 0, or read `group_rewards`."
            raise InputError(f"the rewards of {self.source} do not mean correct or incorrect. {hint}")
        return fmean(map(bool, self.verdicts))


def validate_logged_flags(run_directory: Path, flags: Flags) -> None:
    """Raise `InputError` unless the run's log has every sample. A subset that depends on the rewards is biased."""
    if not flags:
        raise InputError(f"{run_directory} is not a run directory: it has no config.json")
    if flags.get("log_samples") != -1:
        raise InputError(f"{run_directory} logged only some of its samples. Repeat that run with --log-samples -1.")
    has_filter = flags.get("dynamic_sampling") or flags.get("keep_groups", 1) < 1
    has_filter = has_filter or flags.get("min_pass_rate", 0) > 0 or flags.get("max_pass_rate", 1) < 1
    if flags["steps"] and has_filter:
        hint = "Use a run without a filter, such as grpo, or an evaluation with --steps 0 --eval-samples N."
        raise InputError(f"{run_directory} logged only the groups that passed its filter. {hint}")


def get_verdict(sample: logs.Record) -> bool | None:
    return sample["task_reward"] >= 1 if sample["is_verdict"] else None


def get_dataset_row(sample: logs.Record) -> Row:
    from plainrl.runs.samples import decode_prompt

    if "original_columns" not in sample:  # an episode logs only these two columns
        return {"prompt": sample["prompt"], "answer": sample["answer"]}
    row = decode_prompt(sample).row
    return get_original_columns(row) or {name: value for name, value in row.items() if name != "original_columns"}


def load_pass_rates(run_directory: str | Path) -> list[ProblemResult]:
    """The result of each problem that the run trained on or, with --steps 0, evaluated. It needs --log-samples -1."""
    run_directory = Path(run_directory)
    flags = read_config(run_directory).get("args", {})
    validate_logged_flags(run_directory, flags)
    path = run_directory / (logs.SAMPLES if flags["steps"] else logs.EVAL_SAMPLES)
    results: dict[str, ProblemResult] = {}
    groups: dict[str, dict[tuple[int, int], list[float]]] = defaultdict(dict)
    for step, line in logs.iterate_log_lines(path):
        sample = json.loads(line)
        if "task_reward" not in sample:
            raise InputError(f"{path} has no `task_reward`. Repeat that run with an RL script of this release.")
        if sample["task_reward"] is None or sample["reward"] is None:
            continue
        key = json.dumps([sample["source"], sample["prompt"], sample["answer"]])
        if key not in results:
            results[key] = ProblemResult(get_dataset_row(sample), sample["source"], sample["prompt"], sample["answer"])
        if sample.get("greedy"):
            results[key].is_solved_greedily = get_verdict(sample)
        else:
            results[key].verdicts.append(get_verdict(sample))
            groups[key].setdefault((step, sample["group"]), []).append(sample["reward"])
    if not groups:
        hint = "Finish a step of that run." if flags["steps"] else "Repeat that evaluation with --eval-samples N."
        raise InputError(f"{path} has no scored samples. {hint}")
    for key, rewards_by_group in groups.items():
        results[key].group_rewards = list(rewards_by_group.values())
    return [results[key] for key in groups]
