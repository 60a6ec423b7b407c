"""Load the datasets of a run as rows and as tokenized prompts."""

import gc
import os
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from copy import copy
from dataclasses import replace
from pathlib import Path
from typing import Any

from plainrl.data import tasks
from plainrl.data.chat_format import check_template, make_prompts, parse_template_kwargs
from plainrl.data.columns import ReadOptions, normalize_rows
from plainrl.data.containers import collect_rows
from plainrl.data.generated import is_function_spec, parse_function_spec, read_generated_rows
from plainrl.data.prompt import Prompt
from plainrl.data.rows import (
    FORMATS,
    ORIGINAL_COLUMNS,
    Row,
    RowWithLocation,
    add_row_locations,
    convert_arrow_rows,
    get_file_format,
    validate_rows,
)
from plainrl.data.source import DataSource
from plainrl.errors import InputError, log_message

Spec = str | Iterable[Row]  # a task, file, function or hub id; in Python also what `collect_rows` converts
Datasets = list[list[Prompt]]

TRAIN_SPLITS = ("train",)
EVAL_SPLITS = ("test", "validation")
# The columns that may contain a demonstration, in order of priority.
DEMONSTRATION_COLUMNS = ("demonstration", "completion", "response", "solution", "output", "answer")
# A split name in a file name, as in sums_train.csv.
SPLIT_NAME = re.compile(r"(^|[-_. ])(train|training|test|validation|valid|val|dev|eval)(?=$|[-_. ])", re.IGNORECASE)


def get_dataset_label(spec: Spec) -> str:
    return spec if isinstance(spec, str) else "rows"


def is_file(spec: str) -> bool:
    has_data_suffix = get_file_format(spec) in FORMATS and not os.path.isdir(spec)
    return not tasks.is_task(spec) and not is_function_spec(spec) and (has_data_suffix or os.path.isfile(spec))


def is_resumed_record(record: Row) -> bool:
    return not record.keys().isdisjoint(["keep_shared", "format_version"])


def is_legacy_record(record: Row) -> bool:
    """Whether a stored run predates `reader_version`. It keeps the cell values and the split that it started with."""
    return is_resumed_record(record) and "reader_version" not in record


def read_dataset(
    spec: Spec, splits: tuple[str, ...], known_columns: Collection[str], is_legacy: bool = False
) -> list[RowWithLocation]:
    """Read the raw rows. `known_columns` has the normalised names of the expected columns."""
    if not isinstance(spec, str):
        spec = collect_rows(spec)
        rows = list(map(copy, spec))  # do not modify the caller's rows
        return validate_rows(
            "rows", add_row_locations(rows) if isinstance(spec, list | tuple) else convert_arrow_rows(rows)
        )
    if tasks.is_task(spec):
        return add_row_locations(tasks.load_task_rows(spec))
    if is_function_spec(spec):
        return read_generated_rows(spec)
    from plainrl.data import files  # a lazy import, since a built-in task needs no file reader

    if is_file(spec):
        return files.read_rows_with_locations(spec, known_columns, is_legacy)
    if os.path.isdir(name := spec.partition(":")[0]) or re.fullmatch(r"\w[\w.-]*/[\w.-]+", name):
        return files.read_hub_rows(spec, splits)
    task_names = f"{', '.join(tasks.TASKS)}, {tasks.GYM_PREFIX}NAME"
    raise InputError(f"{spec!r} is not a file, a hub id (such as openai/gsm8k:main) or a built-in task ({task_names})")


def get_read_options(data_source: DataSource, is_v1: bool = False, is_legacy: bool = False) -> ReadOptions:
    keep_reply = bool(parse_template_kwargs(data_source.chat_template_kwargs).get("continue_final_message"))
    return ReadOptions(
        data_source.prompt_column,
        data_source.answer_column,
        data_source.prompt_template,
        keep_reply,
        is_v1=is_v1,
        is_legacy=is_v1 or is_legacy,
    )


def add_prompts(spec: Spec, located_rows: list[RowWithLocation], read_options: ReadOptions) -> list[Row]:
    """Return the rows with `prompt` and `answer` added. A built-in task's rows change only with a template."""
    if tasks.is_task(get_dataset_label(spec)):
        if not read_options.template:
            return [row for _, row in located_rows]
        read_options = ReadOptions("prompt", "answer:verbatim", read_options.template)
    return normalize_rows(get_dataset_label(spec), located_rows, read_options)


def load_rows(spec: Spec, read_options: ReadOptions | None = None, splits: tuple[str, ...] = TRAIN_SPLITS) -> list[Row]:
    read_options = read_options or ReadOptions()
    located_rows = read_dataset(spec, splits, read_options.get_known_columns(), read_options.is_legacy)
    return add_prompts(spec, located_rows, read_options)


def get_source_names(specs: Sequence[Spec]) -> list[str]:
    """A unique name for each dataset, without the split: rewards see gsm8k/train.jsonl as `gsm8k`."""
    names: list[str] = []
    for spec in map(get_dataset_label, specs):
        if is_file(spec):
            path = Path(os.path.abspath(re.sub(r"(?i)\.gz$", "", spec)))
            base = SPLIT_NAME.sub("", path.stem).strip("-_. ") or path.parent.name or path.stem
        elif is_function_spec(spec):
            base = parse_function_spec(spec).function_name or "rows"
        else:
            base = Path(os.path.abspath(spec.removeprefix(tasks.GYM_PREFIX).partition(":")[0])).name
        candidates = [base] + [f"{base}-{suffix}" for suffix in range(2, len(specs) + 1)]
        names.append(next(name for name in candidates if name not in names))
    return names


@contextmanager
def disable_garbage_collection() -> Iterator[None]:
    """Loading allocates millions of containers without cycles, which the collector would traverse repeatedly."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def tokenize_distinct_rows(
    name: str, rows: list[Row], source: str, args: DataSource, tokenizer: Any, is_legacy: bool
) -> list[Prompt]:
    """A prompt for each row. Rows with equal prompts and tools are tokenized once, and share one list of ids."""
    first_indices: dict[str, int] = {}
    indices = [first_indices.setdefault(repr((row["prompt"], row.get("tools"))), i) for i, row in enumerate(rows)]
    distinct_rows = [rows[index] for index in first_indices.values()]
    if not is_legacy:  # a stored run resumes with the prompts that it had
        check_template(name, distinct_rows, tokenizer, args.chat_template_kwargs, args.system_prompt)
    settings = (args.system_prompt, args.chat_template_kwargs, args.prompt_limit, is_legacy)
    prompts = dict(zip(first_indices.values(), make_prompts(distinct_rows, source, tokenizer, *settings)))
    return [
        prompts[index] if prompts[index].row is row else replace(prompts[index], row=row)
        for index, row in zip(indices, rows)
    ]


def load_datasets(
    specs: Sequence[Spec],
    splits: tuple[str, ...],
    args: DataSource,
    tokenizer: Any,
    is_v1: bool,
    is_legacy: bool = False,
) -> Datasets:
    """Tokenize each dataset. An overlong prompt is dropped from training, but raises `InputError` in evaluation.

    Dropping it there would change the evaluation dataset.
    """
    if splits == EVAL_SPLITS and args.eval_prompt_template is not None:
        args = replace(args, prompt_template=args.eval_prompt_template or None)
    max_tokens = args.prompt_limit
    limit_description = (
        f"--max-prompt-tokens {max_tokens}"
        if max_tokens == args.max_prompt_tokens
        else f"the model's {max_tokens} tokens"
    )
    datasets = []
    for spec, source in zip(specs, get_source_names(specs)):
        name = get_dataset_label(spec)
        rows = load_rows(spec, get_read_options(args, is_v1, is_legacy), splits)
        for row in rows if is_legacy else []:  # such a run's rewards got the extracted answer as `answer`
            row.pop(ORIGINAL_COLUMNS, None)
        encoded = tokenize_distinct_rows(name, rows, source, args, tokenizer, is_v1 or is_legacy)
        prompts = [prompt for prompt in encoded if prompt.ids]
        summary = f"{name}: {len(rows) - len(prompts):,} of {len(rows):,} prompts are longer than {limit_description}"
        if not prompts or (len(prompts) < len(rows) and splits == EVAL_SPLITS and not is_v1):
            raise InputError(f"{summary}, chat template included; shorten or remove those rows")
        if len(prompts) < len(rows):
            log_message(f"note: {summary}, and were dropped")
        for prompt in prompts:
            prompt.verify = tasks.get_task(name).verify if name in tasks.TASKS else None
        datasets.append(prompts)
    return datasets
