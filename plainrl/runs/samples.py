"""The rows of samples.jsonl and eval_samples.jsonl."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cache
from itertools import chain
from pathlib import Path
from typing import Any

from plainrl.data import tasks
from plainrl.data.prompt import Prompt
from plainrl.data.rows import ORIGINAL_COLUMNS, Row
from plainrl.errors import log_message
from plainrl.runs.logs import EVAL_SAMPLES, SAMPLES, Record, append_rows, to_json_line
from plainrl.runs.serialization import decode_value, encode_value

# The size caps, which --log-samples -1 removes. They do not depend on --steps, so a resume logs the same rows.
INITIAL_BYTES = 10_000_000  # samples.jsonl has at most INITIAL_BYTES + step * BYTES_PER_STEP
BYTES_PER_STEP = 250_000
EVALUATION_BYTES = 5_000_000  # for an evaluation's sampled groups, and again for its greedy rows with per-token values

# These are stored only if they have a value.
OPTIONAL_TURN_FIELDS = ("segment", "messages", "tool_calls")
OPTIONAL_EPISODE_FIELDS = ("final_messages", "error")


def build_sample_row(step: int, group: int, completion: Any) -> Record:
    prompt, score = completion.prompt, completion.score
    row = {"step": step, "group": group, "prompt": prompt.row["prompt"], "completion": completion.text}
    row |= {"answer": prompt.row.get("answer"), "source": prompt.source, "truncated": completion.truncated}
    row |= {"reward": score.total, "parts": score.parts, "extras": score.extras}
    row |= {"task_reward": score.task, "is_verdict": score.is_verdict}
    row |= {"prompt_ids": prompt.ids, "completion_ids": completion.ids}
    if completion.masked_indices or completion.turns:
        masked_indices = set(completion.masked_indices)
        row["sampled"] = [int(index not in masked_indices) for index in range(len(completion.ids))]
    if completion.turns:
        row["turns"] = list(map(encode_turn, completion.turns))
        return row | {name: value for name in OPTIONAL_EPISODE_FIELDS if (value := getattr(completion, name, None))}
    return row | encode_prompt(prompt)


def encode_turn(turn: Any) -> Record:
    return {name: value for name, value in vars(turn).items() if value or name not in OPTIONAL_TURN_FIELDS}


def encode_prompt(prompt: Prompt) -> Record:
    """The rest of what a reward receives: the file's columns, and those that loading added or changed."""
    original = prompt.row.get(ORIGINAL_COLUMNS, {})
    added = {
        name: value
        for name, value in prompt.row.items()
        if name not in ("prompt", "answer", ORIGINAL_COLUMNS) and (name not in original or original[name] is not value)
    }
    fields = {"opens_thinking": prompt.opens_thinking, "has_task_verifier": prompt.verify is not None}
    return fields | {"original_columns": encode_value(original), "added_columns": encode_value(added)}


def decode_prompt(sample: Record) -> Prompt:
    """The prompt of a sample, as its rewards received it."""
    original = decode_columns(sample["original_columns"])
    row = original | decode_columns(sample["added_columns"]) | {name: sample[name] for name in ("prompt", "answer")}
    source = sample["source"]
    verify = tasks.get_task(source).verify if sample["has_task_verifier"] and source in tasks.TASKS else None
    return Prompt(sample["prompt_ids"], row | {ORIGINAL_COLUMNS: original}, source, verify, sample["opens_thinking"])


def decode_columns(encoded: Record) -> Row:
    """Omit a column that was not stored, so that a reward which needs it reports it as missing."""
    columns = {}
    for name, value in encoded.items():
        with suppress(ValueError):
            columns[name] = decode_value(value)
    return columns


def decode_tokens(tokenizer: Any, ids: list[int]) -> list[str]:
    """The text of each token. A character that spans several tokens belongs to the last, and the others are empty."""
    from tokenizers.decoders import DecodeStream

    stream = DecodeStream(skip_special_tokens=False)
    try:
        backend = tokenizer.backend_tokenizer
        texts = [stream.step(backend, token_id) or "" for token_id in ids]
    except Exception:  # there is no Rust backend, or its decoder revised earlier text, which raises a bare Exception
        return [tokenizer.decode([token_id]) for token_id in ids]
    end = max((index + 1 for index, text in enumerate(texts) if text), default=0)
    if end < len(ids):  # the stream withholds an incomplete character
        texts[-1] = tokenizer.decode(ids[end:])
    return texts


def round_values(values: Sequence[float]) -> list[float]:
    """Round to 4 significant digits, so that a tiny advantage keeps its sign."""
    return [float(f"{value:.4g}") for value in values]


def build_token_fields(completion: Any, tokenizer: Any, advantages: Any = None) -> Record:
    """The per-token values. `advantages`, [T], is omitted if it is the same for every sampled token."""
    logprobs = [round(value, 3) for value in completion.logprobs]
    fields: Record = {"tokens": decode_tokens(tokenizer, completion.ids), "logprobs": logprobs}
    if advantages is not None:
        values = round_values(advantages[: len(completion.ids)].tolist())
        masked_indices = set(completion.masked_indices)
        if len({value for index, value in enumerate(values) if index not in masked_indices}) > 1:
            fields["token_advantages"] = values
    return fields


def list_group_indices(completions: list[Any], max_groups: int) -> list[list[int]]:
    """The indices of the completions in each of the first `max_groups` groups, or in all if it is negative."""
    indices: dict[int, list[int]] = {}
    for index, completion in enumerate(completions):
        indices.setdefault(completion.group, []).append(index)
    return list(indices.values())[: max_groups if max_groups >= 0 else None]


@cache
def report_size_cap(path: Path) -> None:
    log_message(f"note: {path} omits some samples to stay within its size cap. --log-samples -1 removes the cap.")


def select_rows_within_cap(groups: Iterator[list[Record]], max_bytes: int | None, path: Path) -> list[Record]:
    """The rows of the leading groups that fit in `max_bytes`. None is no cap."""
    if max_bytes is None:
        return list(chain.from_iterable(groups))
    rows: list[Record] = []
    for group in groups:
        max_bytes -= sum(len(to_json_line(row)) for row in group)
        if max_bytes < 0:
            report_size_cap(path)
            break
        rows += group
    return rows


def write_training_samples(
    run: Any, step: int, completions: list[Any], advantages: list[float], token_advantages: Any = None
) -> list[Record]:
    """Append the step's groups to samples.jsonl of the `RunDirectory`, and return their rows."""

    def build_row(group: int, index: int) -> Record:
        row = build_sample_row(step, group, completions[index])
        row |= {"advantage": advantages[index], "steps": run.args.steps}
        values = None if token_advantages is None else token_advantages[index]
        return row | build_token_fields(completions[index], run.tokenizer, values)

    path, max_groups = run.directory / SAMPLES, run.args.log_samples
    max_bytes = INITIAL_BYTES + step * BYTES_PER_STEP - (path.stat().st_size if path.exists() else 0)
    group_indices = list_group_indices(completions, max_groups)
    groups = ([build_row(group, index) for index in indices] for group, indices in enumerate(group_indices))
    rows = select_rows_within_cap(groups, max_bytes if max_groups >= 0 else None, path)
    append_rows(path, rows)
    return rows


def write_evaluation_samples(run: Any, step: int, greedy: list[Any], sampled: list[Any]) -> list[Record]:
    """Append an evaluation to eval_samples.jsonl. Greedy rows beyond the cap are kept, without per-token values."""
    path, max_groups = run.directory / EVAL_SAMPLES, run.args.log_samples
    if not max_groups:
        return []

    def build_row(group: int, completion: Any, is_greedy: bool, has_tokens: bool = True) -> Record:
        row = build_sample_row(step, group, completion) | {"greedy": is_greedy, "steps": run.args.steps}
        return row | build_token_fields(completion, run.tokenizer) if has_tokens else row

    max_bytes = EVALUATION_BYTES if max_groups >= 0 else None
    rows = select_rows_within_cap(([build_row(group, c, True)] for group, c in enumerate(greedy)), max_bytes, path)
    rows += [build_row(group, greedy[group], True, has_tokens=False) for group in range(len(rows), len(greedy))]
    group_indices = list_group_indices(sampled, max_groups)
    groups = ([build_row(group, sampled[i], False) for i in indices] for group, indices in enumerate(group_indices))
    rows += select_rows_within_cap(groups, max_bytes, path)
    append_rows(path, rows)
    return rows
