"""Score a file that has a `completion` column: plainrl score --reward math FILE"""

import argparse
import sys
from collections import defaultdict
from contextlib import redirect_stdout, suppress
from itertools import groupby
from statistics import fmean
from typing import NamedTuple

from plainrl.data.columns import ReadOptions, get_column_names, normalize_rows
from plainrl.data.files import read_rows_with_locations
from plainrl.data.loading import get_source_names
from plainrl.data.messages import get_prompt_text
from plainrl.data.prompt import Prompt
from plainrl.data.rows import FORMATS, Row, RowWithLocation, get_file_format
from plainrl.errors import InputError, log_message, report_input_errors
from plainrl.rewards.registry import BUILT_IN
from plainrl.runs.samples import decode_prompt
from utils.rewards import Rewards


class Sample(NamedTuple):
    prompt: Prompt
    text: str
    ids: list[int]
    group_key: str
    progress: tuple[int, int] = (0, 1)  # the step and the step count of `trainer_state`


def read_samples(path: str, prompt_column: str | None, answer_column: str | None) -> list[Sample]:
    """Read a run's log, or a file of completions, whose prompt column is optional."""
    located_rows = read_rows_with_locations(path, {"completion"})
    columns = get_column_names([row for _, row in located_rows])
    if "completion" not in columns:
        raise InputError(f"{path} has no 'completion' column: its columns are {', '.join(map(repr, columns))}")
    for location, row in located_rows:
        if not isinstance(completion := row.get("completion"), str):
            raise InputError(f"{path}, {location}: the completion must be text, not {type(completion).__name__}")
    if {"step", "group", "prompt_ids", "completion_ids", "reward"} <= set(columns):
        if prompt_column or answer_column:
            raise InputError(
                f"{path} is a run's log, whose columns are fixed; omit --prompt-column and --answer-column"
            )
        return [decode_sample(path, located_row) for located_row in located_rows]
    completions = [row.pop("completion") for _, row in located_rows]
    completion_ids = [row.pop("completion_ids", None) or [] for _, row in located_rows]

    rows = normalize_rows(path, located_rows, ReadOptions(prompt_column, answer_column, needs_prompt=False))
    [source] = get_source_names([path])
    prompts = [Prompt([], row, source, opens_thinking=has_open_think_tag(row)) for row in rows]
    group_keys = [str((row["prompt"], row.get("answer"))) for row in rows]
    return list(map(Sample, prompts, completions, completion_ids, group_keys, strict=True))


def decode_sample(path: str, located_row: RowWithLocation) -> Sample:
    """Restore the arguments with which the run scored a logged completion."""
    location, row = located_row
    if row.get("turns"):
        raise InputError(f"{path}, {location} is an episode, whose reward depends on its environment; rerun that")
    try:
        if "added_columns" in row:
            prompt = decode_prompt(row)
        else:  # earlier releases logged only these columns
            columns = {"prompt": row["prompt"], "answer": row.get("answer"), "raw_answer": None}
            prompt = Prompt(row["prompt_ids"], columns, row.get("source", ""), None, has_open_think_tag(row))
        completed_steps = row["step"] if "greedy" in row else row["step"] - 1
        group_key = str((row["step"], row.get("greedy"), row["group"]))
        return Sample(
            prompt, row["completion"], row["completion_ids"], group_key, (completed_steps, row.get("steps", 1))
        )
    except (KeyError, TypeError, AttributeError) as error:
        raise InputError(f"{path}, {location} is not a complete sample ({error!r}); pass the run's own log") from None


def has_open_think_tag(row: Row) -> bool | None:
    """True if the prompt ends with <think>. Otherwise None, since the answer depends on the chat template."""
    return True if get_prompt_text(row["prompt"]).rstrip().endswith("<think>") else None


@report_input_errors()
def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser("plainrl score", description="Print one score for each row of a file.")
    parser.add_argument("file", metavar="FILE.jsonl", help="rows with a `completion` and the rewards' other columns")
    parser.add_argument("--reward", nargs="+", default=[], help=f"{', '.join(BUILT_IN)}, file.py:name or a model")
    parser.add_argument("--reward-weights", nargs="+", type=float, default=[], help="one for each reward")
    parser.add_argument("--prompt-column", help="the column of the prompts; detected by default")
    parser.add_argument("--answer-column", help="the column of the answers; detected by default")
    # --reward has nargs="+" and would consume a file that follows it, so move the file to the front.
    file_first = sorted(
        sys.argv[1:] if argv is None else argv, key=lambda argument: get_file_format(argument) not in FORMATS
    )
    args = parser.parse_args(file_first)
    samples = read_samples(args.file, args.prompt_column, args.answer_column)
    scores = []
    with redirect_stdout(sys.stderr):  # stdout must contain only the scores
        rewards = Rewards(args.reward, args.reward_weights, [sample.prompt for sample in samples], allow_spans=True)
        for progress, batch in groupby(samples, lambda sample: sample.progress):
            prompts, texts, ids, group_keys, _ = map(list, zip(*batch))
            group_ids = {key: index for index, key in enumerate(dict.fromkeys(group_keys))}
            rewards.set_progress(*progress)
            scores += rewards.sum_rewards(prompts, texts, ids, [group_ids[key] for key in group_keys])
    with suppress(BrokenPipeError):  # the reader, such as `head`, closed the pipe
        print(*(score.total for score in scores), sep="\n", flush=True)
    extras: dict[str, list[float]] = defaultdict(list)
    for score in scores:
        for name, value in score.extras.items():
            extras[name] += [value] * score.counts.get(name, 1)
    for name, values in extras.items():
        log_message(f"{name}: {fmean(values):.4f}")
