"""The table of transfer: the score on each evaluation dataset before the first stage, and after each stage."""

from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

from plainrl.data.loading import SPLIT_NAME, get_source_names
from plainrl.data.tasks import get_token_limit
from plainrl.errors import InputError, escape_control_characters
from plainrl.runs.config import Flags, format_flag
from plainrl.runs.logs import Record, read_metrics
from plainrl.stages.plan import Stage

type Scores = dict[str, float]  # by evaluation dataset

# The flags on which a score depends, besides the token limit.
PROBLEM_FLAGS = ["eval_dataset", "eval_prompts", "prompt_column", "answer_column", "system_prompt", "chat_template"]
PROBLEM_FLAGS += ["chat_template_kwargs", "stop", "eval_greedy", "corpus", "max_turns", "max_episode_tokens"]
REWARD_FLAGS = ["reward", "reward_weights", "environment", "tools", "agent"]
SAMPLING_FLAGS = ["eval_samples", "eval_top_p", "eval_top_k"]


# Comparable scores ====================================================================================================


def get_eval_token_limit(stage: Stage) -> int:
    """0 for an agent's default, which depends on the model."""
    values = stage.values
    default = 0 if "environment" in values else get_token_limit(values["dataset"] + values["eval_dataset"])
    return values["eval_max_new_tokens"] or values["max_new_tokens"] or default


def get_scoring_settings(stage: Stage, metric: str) -> Flags:
    """What `metric` depends on. One named reward, such as reward/correct, does not depend on the other rewards."""
    values = stage.values
    settings = {name: values.get(name) for name in PROBLEM_FLAGS + REWARD_FLAGS * ("/" not in metric)}
    if not values["eval_dataset"]:  # a part of the training data is held out
        settings["dataset"] = values["dataset"]
    eval_template = values.get("eval_prompt_template") if values["eval_dataset"] else None
    settings["prompt_template"] = values["prompt_template"] if eval_template is None else eval_template
    if "@" in metric or not values.get("eval_greedy", True):
        settings |= {name: values.get(name) for name in SAMPLING_FLAGS}
        settings["eval_temperature"] = values["eval_temperature"] or values["temperature"]
    return settings | {"eval_max_new_tokens": get_eval_token_limit(stage)}


def align_evaluations(stages: list[Stage], metric: str) -> None:
    """Evaluate every stage with the largest token limit. Raise `InputError` if their scores would differ otherwise."""
    scored_stages = [stage for stage in stages if stage.is_scored]
    limits = set(map(get_eval_token_limit, scored_stages))
    if len(limits) > 1 and 0 not in limits and not any(s.values["eval_max_new_tokens"] for s in scored_stages):
        for stage in scored_stages:
            stage.set_flag("eval_max_new_tokens", max(limits))
    for stage in scored_stages:
        first = scored_stages[0]
        expected, actual = get_scoring_settings(first, metric), get_scoring_settings(stage, metric)
        if name := next((name for name in expected if expected[name] != actual.get(name)), None):
            hint = "Add --eval-dataset to `flags`" if name == "dataset" else "Set it only in `flags`"
            if name in REWARD_FLAGS:
                hint += ', or compare one reward that both have, with metric = "reward/NAME"'
            reason = f"stages {first.name} and {stage.name} differ in {format_flag(name)}"
            raise InputError(f"{reason}, so their scores cannot be compared. {hint}.")
        if stage.domain and stage.domain not in (names := get_eval_names(stage)):
            raise InputError(f"the domain of stage {stage.name} must be an evaluation dataset: {', '.join(names)}.")


# The table ============================================================================================================


def get_eval_names(stage: Stage) -> list[str]:
    return get_source_names(stage.values["eval_dataset"] or stage.values["dataset"])


def get_domains(stage: Stage, eval_names: list[str]) -> list[str]:
    """The evaluation datasets that `stage` trains for: its `domain`, or those with the names of its datasets.

    A dataset that is made from an earlier stage's run has that stage's domains.
    """
    if stage.domain:
        return [stage.domain]
    train_names = {SPLIT_NAME.sub("", name) for name in get_source_names(stage.values["dataset"])}
    inherited_names = {name for other in stage.data_stages for name in get_domains(other, eval_names)}
    return [name for name in eval_names if SPLIT_NAME.sub("", name) in train_names or name in inherited_names]


def extract_scores(row: Record, eval_names: list[str], metric: str) -> Scores:
    """The score on each dataset. A metric that is not logged for each gives one score, under its own name."""
    keys = {name: f"eval/dataset/{name}" + (f"/{metric}" if metric != "reward" else "") for name in eval_names}
    if scores := {name: row[key] for name, key in keys.items() if row.get(key) is not None}:
        return scores
    if row.get(f"eval/{metric}") is None:
        names = [key.removeprefix("eval/") for key in row if key.startswith("eval/")]
        names = [name for name in names if not name.startswith(("low/", "high/", "dataset/"))]
        if not names:
            raise InputError("the stages evaluate no prompts. Add --eval-dataset to `flags`.")
        raise InputError(f"no evaluation has the metric {metric!r}. Set `metric` to one of: {', '.join(names)}.")
    return {eval_names[0] if len(eval_names) == 1 else metric: row[f"eval/{metric}"]}


def compute_backward_transfer(scores: list[Scores], domains: list[list[str]]) -> float | None:
    """The mean of final score - score after the last stage that trained for a dataset, if that was an earlier stage.

    `scores` and `domains` have one item for each stage in the lineage of the final model.
    """
    last_indices = {name: index for index, names in enumerate(domains) for name in names}
    changes = [
        scores[-1][name] - scores[index][name]
        for name, index in last_indices.items()
        if index < len(scores) - 1 and name in scores[index] and name in scores[-1]
    ]
    return fmean(changes) if changes else None


@dataclass
class TransferTable:
    metric: str
    baseline_name: str  # of the model that the first scored stage starts from
    baseline: Scores
    scores: dict[str, Scores]  # by stage
    backward_transfer: float | None

    @property
    def transfer(self) -> dict[str, Scores]:
        """For each stage, its scores less the baseline's."""
        return {
            stage: {name: scores[name] - value for name, value in self.baseline.items() if name in scores}
            for stage, scores in self.scores.items()
        }

    def format_text(self) -> str:
        rows = [[f"{self.metric} (transfer)", *self.baseline]]
        rows.append([self.baseline_name, *(f"{value:.3f}" for value in self.baseline.values())])
        for stage, transfer in self.transfer.items():
            cells = {name: f"{self.scores[stage][name]:.3f} ({change:+.3f})" for name, change in transfer.items()}
            rows.append([stage, *(cells.get(name, "") for name in self.baseline)])
        widths = [max(map(len, column)) for column in zip(*rows)]
        lines = ["  ".join(map(str.ljust, row, widths, strict=True)).rstrip() for row in rows]
        if self.backward_transfer is not None:
            lines.append(f"backward_transfer: {self.backward_transfer:+.3f}")
        return escape_control_characters("\n".join(lines))


def read_transfer_table(stages: list[Stage], output_directory: Path, metric: str) -> TransferTable | None:
    """The table of these finished stages, or None if none is scored."""
    scored_stages = [stage for stage in stages if stage.is_scored]
    if not scored_stages:
        return None
    first = scored_stages[0]
    eval_names = get_eval_names(first)
    rows = {stage.name: read_metrics(output_directory / stage.name) or [{}] for stage in scored_stages}
    baseline = extract_scores(rows[first.name][0], eval_names, metric)
    scores = {name: extract_scores(stage_rows[-1], eval_names, metric) for name, stage_rows in rows.items()}
    lineage = [stage for stage in scored_stages[-1].lineage if stage.is_scored]
    domains = [get_domains(stage, eval_names) for stage in lineage]
    backward_transfer = compute_backward_transfer([scores[stage.name] for stage in lineage], domains)
    return TransferTable(metric, first.parent.name if first.parent else "base", baseline, scores, backward_transfer)
