"""Find run directories, finished or not, and group the runs that differ only in their seed into experiments."""

import json
import re
import shlex
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from pathlib import Path
from typing import Any

from plainrl.errors import InputError
from plainrl.experiments.commands import get_script_argument, read_commands
from plainrl.experiments.text import redact_secrets
from plainrl.experiments.versions import Version, format_file_names, read_config, read_version
from plainrl.runs.config import get_fork_parent

IGNORED_FLAGS = {"seed", "run_dir", "resume", "save_every", "keep_models", "log_samples", "track"}
IGNORED_FLAGS |= {"save_every_minutes", "keep_checkpoints", "wandb_project_name", "wandb_entity"}
COST_METRICS = {"tokens": "generated_tokens", "time": "time/step"}


@dataclass
class Run:
    run_directory: Path
    rows: list[dict[str, Any]]  # metrics.jsonl, with cumulative `tokens` and `time` added, if the run logs those costs
    version: Version
    parent_directory: Path | None = None  # of the run that it was forked from

    def get_values(self, metric: str) -> dict[int, float]:
        return {row["step"]: row[metric] for row in self.rows if isinstance(row.get(metric), int | float)}

    def get_curve(self, metric: str, axis: str) -> tuple[list[float], list[float]]:
        """The x and y values of `metric`, where x is the cumulative steps, tokens or time."""
        values = self.get_values(metric)
        positions = self.get_values(axis)
        return [positions[step] for step in values], list(values.values())

    def has_axis(self, axis: str) -> bool:
        return all(axis in row for row in self.rows)

    @property
    def last_step(self) -> int:
        return self.rows[-1]["step"] if self.rows else -1


@dataclass
class Experiment:
    script: str
    settings: dict[str, Any]
    command: str | None  # None unless a sweep started the runs
    runs: dict[int, Run] = field(default_factory=dict)  # by seed
    label: str = ""
    failed_seeds: set[int] = field(default_factory=set)  # marked as failed by a sweep, or unreadable; may have no run

    @property
    def fork_steps(self) -> list[int]:
        """The steps at which its runs and their ancestors were forked, latest first."""
        return [step for step, _ in self.settings.get("forks", [])]

    @property
    def seeds(self) -> set[int]:
        return self.runs.keys() | self.failed_seeds

    def get_values_by_seed(self, metric: str) -> dict[int, dict[int, float]]:
        """The values of `metric` as {step: {seed: value}}."""
        values_by_step: dict[int, dict[int, float]] = defaultdict(dict)
        for seed, run in sorted(self.runs.items()):
            for step, value in run.get_values(metric).items():
                values_by_step[step][seed] = value
        return dict(sorted(values_by_step.items()))

    def get_values_by_step(self, metric: str) -> dict[int, list[float]]:
        """The values of `metric` as {step: [value of each seed]}."""
        return {step: list(values.values()) for step, values in self.get_values_by_seed(metric).items()}

    @property
    def version(self) -> Version:
        return next(iter(self.runs.values())).version

    def is_compatible(self, script: str, settings: dict[str, Any], version: Version) -> bool:
        """Whether a run belongs to this experiment."""
        if script != self.script or settings != self.settings:
            return False
        return not any(version.list_differences(run.version) for run in self.runs.values())

    def add_run(self, seed: int, run: Run, notes: list[str]) -> None:
        if seed in self.runs:  # counting a seed twice would narrow the confidence interval
            duplicate, run = sorted([run, self.runs[seed]], key=lambda run: run.last_step)
            notes.append(
                f"{duplicate.run_directory} repeats the settings and seed of {run.run_directory}, and is excluded."
            )
        self.runs[seed] = run


def read_rows(path: Path, notes: list[str]) -> list[dict[str, Any]]:
    rows = []
    lines = path.read_text("utf-8", errors="replace").splitlines()
    for line_number, line in enumerate(lines, 1):
        try:
            row = json.loads(line, parse_constant=lambda _: None)
            rows.append(row | {"steps": int(row["step"])})
        except ValueError, KeyError, TypeError:
            if line_number < len(lines):  # the last line may be partially written
                notes.append(f"{path}: line {line_number} is corrupt, so the later steps are excluded.")
            break  # the cumulative tokens and time of later steps would be too low
    for axis, metric in COST_METRICS.items():
        costs = [row.get(metric) or 0 for row in rows]
        if any(costs) or all(row["steps"] == 0 for row in rows):  # before step 1, every cost is 0
            for row, total in zip(rows, accumulate(costs)):
                row[axis] = total
    return rows


def find_runs(directory: Path, notes: list[str]) -> list[tuple[Path, str | None]]:
    """Each run directory, with its sweep command or None. Runs of sweeps come first, in command order."""
    if not directory.is_dir():
        raise InputError(f"{directory} is not a directory. Pass a sweep's --out, or any directory that contains runs.")
    commands: dict[Path, str] = {}
    for path in sorted(directory.rglob("sweep.json")):
        commands |= {path.parent / name: command for name, command in read_commands(path).items()}
    for path in sorted(directory.rglob("seed-*.failed")):
        notes.append(f"Failed: {path.read_text('utf-8', errors='replace').strip()}")
    notes += [f"Not started: {command}" for path, command in commands.items() if not path.exists()]

    command_indices = {path: index for index, path in enumerate(commands)}
    run_directories = sorted(path.parent for path in directory.rglob("metrics.jsonl"))
    run_directories.sort(key=lambda run_directory: len(list_forks(read_config(run_directory))))  # parents first
    run_directories.sort(key=lambda run_directory: command_indices.get(run_directory.parent, len(command_indices)))
    return [(run_directory, commands.get(run_directory.parent)) for run_directory in run_directories]


def find_failed_seeds(directories: list[Path]) -> dict[Path, set[int]]:
    """The seeds that a sweep marked as failed, or whose run directory is unreadable, by their parent directory."""
    failed_seeds = defaultdict(set)
    for path in [path for directory in directories for path in directory.rglob("seed-*")]:
        match = re.fullmatch(r"seed-([0-9]+)(\.failed)?", path.name)
        if match and (match[2] or not (read_config(path) and (path / "metrics.jsonl").exists())):
            failed_seeds[path.parent].add(int(match[1]))
    return failed_seeds


def list_forks(config: dict[str, Any]) -> list[tuple[int, dict[str, Any]]]:
    """The step of each fork in a run's ancestry, latest first, with the earlier values of the flags that it changed."""
    forks = []
    record = config.get("fork")
    while record:
        old_flags = {name: change["old"] for name, change in record["flags"].items() if name not in IGNORED_FLAGS}
        forks.append((record["step"], old_flags))
        record = record.get("parent_fork")
    return forks


def get_settings(config: dict[str, Any]) -> dict[str, Any]:
    """The flags that define an experiment. The precision that "auto" selects depends on the machine.

    If a resume changed the precision, its value is OLD:STEP:NEW.
    """
    settings = {name: value for name, value in config["args"].items() if name not in IGNORED_FLAGS}
    if settings.get("precision") == "auto":
        settings["precision"] = config.get("precision", "auto")
    for change in reversed(config.get("changes", [])):
        if "precision" in change:
            settings["precision"] = f"{change['precision']['old']}:{change['after_step']}:{settings.get('precision')}"
    if forks := list_forks(config):  # a fork shares steps with its parent, so it is not an independent seed of it
        settings["forks"] = forks
    return settings


def find_experiments(directories: list[Path], labels: Sequence[str] = ()) -> tuple[list[Experiment], list[str]]:
    """Return the experiments, and notes about unfinished, failed and excluded runs."""
    experiments: list[Experiment] = []
    notes: list[str] = []
    failed_seeds = find_failed_seeds(directories)
    for run_directory, command in [entry for directory in directories for entry in find_runs(directory, notes)]:
        config = read_config(run_directory)
        if not config:
            notes.append(f"{run_directory} has no readable config.json, and is excluded.")
            continue
        script = config["script"]
        settings = get_settings(config)
        rows = read_rows(run_directory / "metrics.jsonl", notes)
        run = Run(run_directory, rows, read_version(run_directory, script), get_fork_parent(run_directory, config))
        experiment = next((other for other in experiments if other.is_compatible(script, settings, run.version)), None)
        if experiment is None:
            experiment = Experiment(script, settings, command)
            experiments.append(experiment)
        experiment.add_run(config["args"]["seed"], run, notes)
        experiment.failed_seeds |= failed_seeds.get(run_directory.parent, set())

    assign_labels(experiments)
    if labels and experiments and len(labels) != len(experiments):
        default_labels = "; ".join(experiment.label for experiment in experiments)
        raise InputError(f"--labels needs one name for each of these {len(experiments)} experiments: {default_labels}.")
    for experiment, label in zip(experiments, labels):
        experiment.label = label
    for index, experiment in enumerate(experiments):
        notes += describe_file_changes(experiment, experiments[:index]) + describe_unfinished_runs(experiment)
    return experiments, notes


def describe_file_changes(experiment: Experiment, previous_experiments: list[Experiment]) -> list[str]:
    """Warnings about files that changed during a run, or that differ from those of a previous experiment."""
    notes = []
    for step, names in experiment.version.get_changes_by_resume_step().items():
        change = f"{format_file_names(names)} changed after step {step}"
        if step in experiment.fork_steps:
            notes.append(f"In {experiment.label}, {change}.")
        else:
            notes.append(f"WARNING: {experiment.label} mixes versions: {change}.")
    for other in sorted(previous_experiments, key=lambda other: other.settings != experiment.settings):
        differences = experiment.version.list_differences(other.version)
        if experiment.fork_steps or other.fork_steps:  # an edit at a fork is intended, so compare the initial files
            differences = experiment.version.list_changes(0, other.version.get_digests(0), other.version.is_complete)
        if names := [name for name in differences if is_common_file(name, experiment, other)]:
            return [
                *notes,
                f"WARNING: {experiment.label} and {other.label} ran on different {format_file_names(names)}.",
            ]
    return notes


def is_common_file(name: str, experiment: Experiment, other: Experiment) -> bool:
    """Whether both experiments are configured to use the file `name`, so that a difference is unintended."""
    if flag := re.search(r" \(--([\w-]+)( \d+)?\)$", name):
        setting = flag[1].replace("-", "_")
        return experiment.settings.get(setting) == other.settings.get(setting)
    return experiment.script == other.script or (
        name in experiment.version.get_digests(0) and name in other.version.get_digests(0)
    )


def describe_unfinished_runs(experiment: Experiment) -> list[str]:
    steps = experiment.settings.get("steps", 0)
    return [
        f"Unfinished: {experiment.label}, seed {seed}, at step {max(0, run.last_step)} of {steps}."
        for seed, run in experiment.runs.items()
        if run.last_step < steps
    ]


def assign_labels(experiments: list[Experiment]) -> None:
    """Label each experiment with the settings that differ. If its command is known, omit the script's defaults."""
    for experiment in experiments:
        same_script = [other for other in experiments if other.script == experiment.script]
        explicit_flags = get_explicit_flags(experiment)
        parts = [
            f"{name}={format_setting(name, value)}"
            for name, value in experiment.settings.items()
            if name != "forks" and has_different_values(name, experiments if name in explicit_flags else same_script)
        ]
        if len(same_script) < len(experiments) or not parts:
            parts.insert(0, Path(experiment.script).stem)
        experiment.label = " ".join(parts + [f"(fork at step {step})" for step in experiment.fork_steps[:1]])
    labels = [experiment.label for experiment in experiments]
    for i, experiment in enumerate(experiments):
        same_label = [other for other, label in zip(experiments, labels) if label == labels[i]]
        if len(same_label) == 1:
            continue
        # These experiments have the same settings, but different file digests.
        scripts = {get_script_argument(shlex.split(other.command)) for other in same_label if other.command}
        if experiment.command and len(scripts) == len(same_label):
            experiment.label += f" ({get_script_argument(shlex.split(experiment.command))})"
        else:
            experiment.label += f" (version {labels[: i + 1].count(labels[i])})"


def get_explicit_flags(experiment: Experiment) -> set[str]:
    if experiment.command is None:
        return set(experiment.settings) - {"exp_name"}
    flags = [argument.partition("=")[0] for argument in shlex.split(experiment.command) if argument.startswith("--")]
    return {flag.removeprefix("--").removeprefix("no-").replace("-", "_") for flag in flags}


def has_different_values(name: str, experiments: list[Experiment]) -> bool:
    return len({json.dumps(other.settings[name]) for other in experiments if name in other.settings}) > 1


def format_setting(name: str, value: Any) -> str:
    values = value if isinstance(value, list) else [value]
    text = ",".join(redact_secrets([f"--{name}", *map(str, values)])[1:]) if values else "none"
    if len(text) > 40:
        text = "..." + text[-37:]
    return " ".join(text.split())
