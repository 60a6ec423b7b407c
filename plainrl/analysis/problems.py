"""Read an evaluation's completions by problem, and write problems.jsonl and summary.json."""

import json
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean

from plainrl.runs import logs
from plainrl.runs.logs import Record

PROBLEMS_FILE = "problems.jsonl"
SUMMARY_FILE = "summary.json"
RESULT_FIELDS = ("completion", "truncated", "reward", "task_reward", "is_verdict")


def has_reward_failure(sample: Record) -> bool:
    """A failed reward is logged as null. The completion is then neither correct nor incorrect."""
    return None in sample["parts"].values()


def is_correct(sample: Record) -> bool:
    return (sample["task_reward"] or 0) >= 1


@dataclass
class Problem:
    """The rows of eval_samples.jsonl that belong to one problem."""

    index: int
    first_row: Record
    greedy: Record | None = None
    samples: list[Record] = field(default_factory=list)  # excludes those on which a reward failed

    @property
    def key(self) -> str:
        """Equal for the same problem in two evaluations. Tasks with equal first observations differ in their index."""
        row = self.first_row
        return json.dumps([row["source"], row["prompt"], self.index if row.get("turns") else row["answer"]])

    @property
    def correct_count(self) -> int:
        return sum(map(is_correct, self.samples))

    def describe(self) -> Record:
        return {"problem": self.index} | {name: self.first_row[name] for name in ("source", "prompt", "answer")}

    def count_results(self, is_binary: bool) -> Record:
        """`mean_reward` excludes the unscored samples, which count as incorrect."""
        rewards = [sample["reward"] for sample in self.samples if sample["reward"] is not None]
        return {
            "sample_count": len(self.samples),
            "correct_count": self.correct_count if is_binary else None,
            "truncated_count": sum(sample["truncated"] for sample in self.samples),
            "unscored_count": len(self.samples) - len(rewards),
            "mean_reward": fmean(rewards) if rewards else None,
        }


def read_problems(directory: Path, full_sample_count: int = 0) -> list[Problem]:
    """The problems of the evaluation in `directory`, in the order in which they were evaluated.

    Per-token values can take gigabytes, so a problem's samples after `full_sample_count` keep only RESULT_FIELDS.
    """
    problems: dict[int, Problem] = {}
    for _, line in logs.iterate_log_lines(directory / logs.EVAL_SAMPLES):
        row = json.loads(line)
        problem = problems.setdefault(row["group"], Problem(row["group"], row))
        if row["greedy"]:
            problem.greedy = row
        elif not has_reward_failure(row):
            is_full = len(problem.samples) < full_sample_count
            problem.samples.append(row if is_full else {name: row[name] for name in RESULT_FIELDS})
    return list(problems.values())


def has_binary_reward(problems: Iterable[Problem]) -> bool:
    """Whether every score of the first reward is a verdict, so that a completion is either correct or incorrect."""
    rows = [row for problem in problems for row in problem.samples or [problem.first_row]]
    return {row["is_verdict"] for row in rows if row["task_reward"] is not None} == {True}


def read_evaluation_metrics(directory: Path) -> Record:
    [row] = logs.read_metrics(directory)
    return {name.removeprefix("eval/"): value for name, value in row.items() if name.startswith("eval/")}


def write_rows(path: Path, rows: Iterable[Record]) -> None:
    with logs.write_atomically(path) as temporary_path, temporary_path.open("wb") as file:
        file.writelines(map(logs.to_json_line, rows))


def write_summary(directory: Path, summary: Record) -> None:
    with logs.write_atomically(directory / SUMMARY_FILE) as temporary_path:
        temporary_path.write_text(json.dumps(json.loads(logs.to_json_line(summary)), indent=2) + "\n")


def write_evaluation_report(directory: Path, model: str) -> None:
    """Add problems.jsonl and summary.json to the directory of a finished evaluation."""
    problems = read_problems(directory)
    sources = {problem.first_row["source"] for problem in problems}
    is_binary = {name: has_binary_reward(p for p in problems if p.first_row["source"] == name) for name in sources}
    rows = [
        problem.describe()
        | {"greedy_reward": problem.greedy and problem.greedy["reward"]}
        | problem.count_results(is_binary[problem.first_row["source"]])
        for problem in problems
    ]
    write_rows(directory / PROBLEMS_FILE, rows)
    write_summary(directory, {"kind": "evaluation", "model": model, "metrics": read_evaluation_metrics(directory)})
