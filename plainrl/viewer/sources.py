"""Read what a page shows of a run or an analysis, apart from the samples."""

import json
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from plainrl.errors import InputError, log_message
from plainrl.runs.config import Config, get_fork_parent, read_config
from plainrl.runs.logs import EVAL_SAMPLES, METRICS, SAMPLES, Record, read_metrics
from plainrl.viewer.selection import SampleLog


@dataclass
class RunSource:
    directory: Path
    label: str
    config: Config
    metrics: list[Record]
    logs: dict[str, SampleLog]  # by split: "training" or "evaluation"


@dataclass
class Analysis:
    summary: Record
    problems: dict[int, Record]  # the rows of problems.jsonl, by group


def read_run(directory: Path, label: str) -> RunSource:
    config = read_config(directory)
    if not config:
        raise InputError(f"{directory} has no config.json. Pass the directory of a run, an evaluation or an analysis.")
    try:
        metrics = read_metrics(directory)
    except ValueError:
        raise InputError(f"{directory / METRICS} is corrupt. Restore it from a copy.") from None
    logs = {"training": SampleLog(directory / SAMPLES), "evaluation": SampleLog(directory / EVAL_SAMPLES)}
    return RunSource(directory, label, config, metrics, logs)


def read_analysis(directory: Path) -> Analysis | None:
    """The output of `plainrl analyze` in `directory`, or None if it holds something else."""
    if (directory / "config.json").exists() or not (directory / "summary.json").is_file():
        return None
    try:
        summary = json.loads((directory / "summary.json").read_bytes())
        if summary.get("kind") != "analysis":
            return None
        problems = map(json.loads, (directory / "problems.jsonl").read_bytes().splitlines())
        return Analysis(summary, {problem["problem"]: problem for problem in problems})
    except OSError, ValueError, KeyError, AttributeError:
        raise InputError(f"the analysis in {directory} is incomplete or corrupt. Repeat `plainrl analyze`.") from None


def read_analysis_runs(directory: Path) -> list[RunSource]:
    """Only the first samples of each problem have log-prob shifts, so the base model shows as many."""
    base, trained = (read_run(directory / name, name) for name in ("base", "trained"))
    shift_log = SampleLog(directory / SAMPLES)
    if group_size := sum(group == 0 for _, group, _ in shift_log.iterate_lines()):
        trained.logs["evaluation"] = shift_log
        base.logs["evaluation"].max_group_size = group_size
    return [base, trained]


def find_run_directories(directory: Path) -> list[Path]:
    """`directory` if it is a run, or else the runs up to two levels below it, as in a sweep."""
    if (directory / "config.json").exists():
        return [directory]
    logs = [*directory.glob(f"*/{METRICS}"), *directory.glob(f"*/*/{METRICS}")]
    return sorted(path.parent for path in logs if path.with_name("config.json").exists()) or [directory]


def build_labels(directories: list[Path]) -> list[str]:
    """Each path relative to the deepest directory that contains them all."""
    root = os.path.commonpath([directory.resolve().parent for directory in directories])
    return [directory.resolve().relative_to(root).as_posix() for directory in directories]


def read_sources(directories: Sequence[Path]) -> tuple[list[RunSource], Analysis | None]:
    """An analysis becomes two runs, of the base and the trained model. A lone fork is preceded by its parent."""
    for directory in directories:
        if analysis := read_analysis(directory):
            if len(directories) > 1:
                raise InputError(f"{directory} is an analysis, which already compares two models. Pass it alone.")
            return read_analysis_runs(directory), analysis
    found = [path for directory in directories for path in find_run_directories(directory)]
    paths = list({path.resolve(): path for path in found}.values())
    parent = get_fork_parent(paths[0], read_config(paths[0])) if len(paths) == 1 else None
    if parent and (parent / "config.json").exists():
        log_message(f"note: {paths[0]} is a fork, so its parent {parent} is shown beside it.")
        paths.insert(0, parent)
    return [read_run(path, label) for path, label in zip(paths, build_labels(paths))], None


def has_common_lineage(first: RunSource, second: RunSource) -> bool:
    """Whether one run is a fork of the other, or both are forks of one run."""

    def get_lineage(run: RunSource) -> set[Path]:
        return set(filter(None, [run.directory.resolve(), get_fork_parent(run.directory, run.config)]))

    return bool(get_lineage(first) & get_lineage(second))
