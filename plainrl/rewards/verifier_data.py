"""The training rows of a generative verifier, from a run's samples, preference pairs or labelled completions."""

import random
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, NamedTuple

from plainrl.data import loading
from plainrl.data.columns import ReadOptions, extract_answer, get_column_names
from plainrl.data.logged_samples import SAMPLE_COLUMNS, get_correct_rows
from plainrl.data.messages import get_prompt_text
from plainrl.data.prompt import Prompt
from plainrl.data.reply_columns import PAIR_COLUMNS, read_reply_rows
from plainrl.data.rows import Row, RowWithLocation, try_parse_json
from plainrl.data.source import DataSource
from plainrl.errors import InputError
from plainrl.rewards.thinking import strip_reasoning
from plainrl.runs.samples import decode_prompt

if TYPE_CHECKING:
    from plainrl.rewards.verifier import GenerativeVerifier


class Example(NamedTuple):
    row: Row
    reply: str  # the text after the reasoning block, which is what the verifier reads as a reward
    is_positive: bool
    group: object  # examples of one group can be compared


def read_logged_samples(source: str, samples: list[Row], get_label: Callable[[Row], bool] | None) -> Iterator[Example]:
    samples = [sample for sample in samples if sample["reward"] is not None]
    if any("added_columns" not in sample for sample in samples):
        raise InputError(f"{source} has episodes, or samples of an earlier release; pass a new log of grpo.py")
    positives = filter(get_label, samples) if get_label else get_correct_rows(source, samples)
    positive_ids = set(map(id, positives))
    for sample in samples:
        prompt = decode_prompt(sample)
        reply = strip_reasoning(sample["completion"], prompt.opens_thinking) or ""
        yield Example(prompt.row, reply, id(sample) in positive_ids, prompt.problem_key)


def read_pairs(source: str, located_rows: list[RowWithLocation]) -> Iterator[Example]:
    """The ground truth is the column `answer`, if there is one. The pair reader would set it to the chosen reply."""
    answers = {location: extract_answer(row.get("answer")) for location, row in located_rows}
    for location, row in read_reply_rows(source, located_rows, DataSource(""), "reward_model", True).located_rows:
        row["answer"] = answers[location]
        for reply, is_chosen in zip(row["replies"], (True, False)):
            yield Example(row, strip_reasoning(get_prompt_text(reply)) or "", is_chosen, location)


def read_labelled_rows(source: str, located_rows: list[RowWithLocation]) -> Iterator[Example]:
    cells = [(location, row.pop("completion", None), row.pop("label", None)) for location, row in located_rows]
    for (location, completion, label), row in zip(cells, loading.add_prompts(source, located_rows, ReadOptions())):
        label = try_parse_json(str(label).lower())
        if label not in (0, 1) or not isinstance(completion, str):
            raise InputError(f"{source}, {location}: `completion` must be text, and `label` true, false, 1 or 0")
        yield Example(row, strip_reasoning(completion) or "", bool(label), Prompt([], row, source).problem_key)


def read_examples(source: str, get_label: Callable[[Row], bool] | None) -> list[Example]:
    known_columns = {*ReadOptions().get_known_columns(), *PAIR_COLUMNS, "completion"}
    located_rows = loading.read_dataset(source, loading.TRAIN_SPLITS, known_columns)
    rows = [row for _, row in located_rows]
    columns = get_column_names(rows)
    if SAMPLE_COLUMNS.issubset(columns):
        return list(read_logged_samples(source, rows, get_label))
    if get_label:
        raise InputError(f"get_label needs a run's samples.jsonl, which {source} is not")
    if {"completion", "label"}.issubset(columns):
        return list(read_labelled_rows(source, located_rows))
    if set(PAIR_COLUMNS).issubset(columns):
        return list(read_pairs(source, located_rows))
    expected = "a run's samples.jsonl, `chosen` and `rejected`, or `completion` and `label`"
    raise InputError(f"{source} has the columns {', '.join(columns[:20])}, but a verifier needs {expected}")


def iterate_comparisons(examples: list[Example]) -> Iterator[tuple[Row, tuple[str, ...], bool]]:
    """Pair each group's distinct positive and negative replies, and yield each pair in both orders."""
    groups = defaultdict(list)
    for example in examples:
        groups[example.group].append(example)
    for group in groups.values():
        positives = dict.fromkeys(example.reply for example in group if example.is_positive)
        negatives = dict.fromkeys(example.reply for example in group if example.reply not in positives)
        for chosen, rejected in zip(positives, negatives):
            yield group[0].row, (chosen, rejected), True
            yield group[0].row, (rejected, chosen), False


def build_verifier_rows(
    verifier: GenerativeVerifier, source: str, get_label: Callable[[Row], bool] | None, columns: Row
) -> list[Row]:
    """Distinct rows, with the more frequent label downsampled. `document_id` makes a split hold out whole questions."""
    examples = [example._replace(row=example.row | columns) for example in read_examples(source, get_label)]
    verifier.validate_columns([example.row for example in examples])
    pointwise = ((example.row, (example.reply,), example.is_positive) for example in examples)
    rows_by_label: dict[str, dict[str, Row]] = {label: {} for label in verifier.labels}
    for row, replies, is_positive in iterate_comparisons(examples) if verifier.is_pairwise else pointwise:
        prompt, label = verifier.render_prompt(row, *replies), verifier.labels[0 if is_positive else 1]
        document_id = Prompt([], row, source).fingerprint.hex()
        rows_by_label[label][prompt] = dict(prompt=prompt, answer=label, completion=label, document_id=document_id)
    counts = [len(rows) for rows in rows_by_label.values()]
    if not min(counts):
        hint = "Log more samples with --log-samples -1, on prompts that the model sometimes solves."
        raise InputError(f"{source} gives {counts[0]:,} positive and {counts[1]:,} negative rows. {hint}")
    rng = random.Random(0)
    return [row for rows in rows_by_label.values() for row in rng.sample(list(rows.values()), min(counts))]
