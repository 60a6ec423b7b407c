"""Split the data of a run into training prompts and evaluation prompts."""

import hashlib
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import chain, zip_longest
from pathlib import Path
from typing import Any

from plainrl.data.chat_format import show_prompt
from plainrl.data.documents import count_held_out, has_documents, match_documents, select_eval_documents
from plainrl.data.eval_template import apply_eval_template
from plainrl.data.loading import (
    EVAL_SPLITS,
    TRAIN_SPLITS,
    Datasets,
    Spec,
    disable_garbage_collection,
    get_dataset_label,
    is_legacy_record,
    is_resumed_record,
    load_datasets,
)
from plainrl.data.overlap import ProblemIndex
from plainrl.data.prompt import Prompt
from plainrl.data.source import DataSource
from plainrl.data.tasks import is_task
from plainrl.errors import InputError, log_message
from plainrl.runs.config import RESTORE_HINT, TRAINED_PROMPTS_FILE, read_config, read_parent_flags
from plainrl.runs.history import record_trained_fingerprints
from plainrl.runs.migration import is_format_v1, migrate_config, recover_v1_trained_prompts, validate_v1_files

HELD_OUT_PROMPTS = 100  # unless --eval-prompts is given
READER_VERSION = 2  # of the rules for table cells and for overlap

Loader = Callable[[Sequence[Spec], tuple[str, ...]], Datasets]  # loads each dataset's first available split


def get_fingerprints(*datasets: Iterable[Prompt]) -> set[bytes]:
    return {prompt.fingerprint for prompt in chain(*datasets)}


def interleave(datasets: Sequence[Iterable[Prompt]], count: int | None) -> list[Prompt]:
    """Return at most `count` prompts, taken round-robin from the datasets."""
    return [prompt for one_per_dataset in zip_longest(*datasets) for prompt in one_per_dataset if prompt is not None][
        :count
    ]


def select_eval_prompts(
    indexes: list[ProblemIndex], count: int, record: dict[str, Any], trained_hashes: set[bytes]
) -> list[Prompt]:
    """Return the held-out prompts: those in `record`, or up to `count` for a new run.

    A new run holds out at most a fifth of a dataset, or one prompt of a dataset with 3 or 4. If its rows have a
    `document_id`, those are counts of documents.
    """
    stored_hashes = set(map(bytes.fromhex, record["held_out"].split())) if "held_out" in record else None
    candidates = []
    train_hashes = set(trained_hashes)  # a training prompt of one dataset is never held out from another
    for index in indexes:
        distinct = dict(zip(index.fingerprints, index.prompts))
        sorted_hashes = sorted(distinct)
        eval_count = count_held_out(len(sorted_hashes))
        if record.get("holds_out_documents") and has_documents(index.prompts):
            eval_hashes = select_eval_documents(index.prompts)
            sorted_hashes.sort(key=lambda key: key not in eval_hashes)
            eval_count = len(eval_hashes)
        candidates.append(
            {key: distinct[key] for key in (sorted_hashes[:eval_count] if stored_hashes is None else sorted_hashes)}
        )
        train_hashes.update(sorted_hashes[eval_count:] if stored_hashes is None else distinct.keys() - stored_hashes)
    held_out = interleave(
        [
            [prompts_by_hash[key] for key in prompts_by_hash if key not in train_hashes]
            for prompts_by_hash in candidates
        ],
        count,
    )
    if stored_hashes is not None and stored_hashes != get_fingerprints(held_out):
        raise InputError(f"the prompts that this run holds out have changed in --dataset. {RESTORE_HINT}")
    record["held_out"] = " ".join(prompt.fingerprint.hex() for prompt in held_out)
    return held_out


def select_eval_problems(eval_datasets: Datasets, count: int | None, record: dict[str, Any]) -> list[Prompt]:
    """Return the distinct problems of the evaluation datasets, or at most `count` of them."""
    distinct_datasets = [{prompt.problem_key: prompt for prompt in reversed(prompts)} for prompts in eval_datasets]
    selected = interleave([[distinct[key] for key in sorted(distinct)] for distinct in distinct_datasets], count)
    digest = hashlib.sha256(b"".join(prompt.fingerprint for prompt in selected)).hexdigest()
    if record.setdefault("evaluated", digest) != digest:
        raise InputError(f"the prompts that this run evaluates have changed in --eval-dataset. {RESTORE_HINT}")
    return selected


def report_duplicates(label: str, index: ProblemIndex) -> None:
    row_count, distinct_count = len(index.prompts), len(set(index.entry_indices))
    if distinct_count < row_count and not is_task(label):
        counts = f"{row_count - distinct_count:,} of {row_count:,} rows repeat the prompt and answer of another row"
        log_message(f"note: {label}: {counts}; training keeps every copy of the {distinct_count:,} distinct rows")


def find_indices(index: ProblemIndex, fingerprints: set[bytes]) -> list[int]:
    return [position for position, fingerprint in enumerate(index.fingerprints) if fingerprint in fingerprints]


@disable_garbage_collection()
def split_datasets(
    data_source: DataSource, loader: Loader, record: dict[str, Any], trained_keys: set[bytes]
) -> tuple[Datasets, list[Prompt]]:
    """Return the training datasets and the evaluation prompts, and record the keys of the trained problems.

    `trained_keys` identifies the problems that --model was trained on, which are never evaluated.
    """
    indexes = list(map(ProblemIndex, loader(data_source.dataset, TRAIN_SPLITS)))
    eval_prompts: list[Prompt] = []
    excluded_hashes: set[bytes] = set()
    excluded_problems: list[tuple[ProblemIndex, list[int] | None]] = []  # a dataset and the indices of its prompts
    if data_source.eval_every and data_source.eval_dataset:
        eval_datasets = loader(data_source.eval_dataset, EVAL_SPLITS)
        eval_prompts = select_eval_problems(eval_datasets, data_source.eval_prompts, record)
        eval_indexes = list(map(ProblemIndex, eval_datasets))
        validate_untrained(
            eval_prompts, set().union(*(index.match_stored_keys(trained_keys) for index in eval_indexes))
        )
        if not is_format_v1(record) and not record.get("keep_shared"):
            excluded_hashes = set().union(*(index.fingerprints for index in eval_indexes))
            excluded_problems = [(index, None) for index in eval_indexes]
    elif data_source.eval_every:
        trained_hashes = set().union(*(index.match_stored_keys(trained_keys) for index in indexes))
        eval_prompts = select_eval_prompts(
            indexes, data_source.eval_prompts or HELD_OUT_PROMPTS, record, trained_hashes
        )
        excluded_hashes = get_fingerprints(eval_prompts)
        excluded_problems = [(index, find_indices(index, excluded_hashes)) for index in indexes]
        for index in indexes if record.get("holds_out_documents") else []:
            if has_documents(index.prompts):
                excluded_hashes |= match_documents(index.prompts, get_fingerprints(eval_prompts))

    datasets, new_keys = [], set()
    for label, index in zip(map(get_dataset_label, data_source.dataset), indexes):
        report_duplicates(label, index)
        overlap_hashes = set(excluded_hashes)
        for other, other_indices in [] if is_legacy_record(record) else excluded_problems:
            if other is not index:
                overlap_hashes |= index.match_problems(other, other_indices)
        train_indices = find_indices(index, set(index.fingerprints) - overlap_hashes)
        if not train_indices and data_source.steps:
            raise InputError(f"every prompt of {label} is in --eval-dataset too; evaluate on other prompts")
        if train_indices and data_source.eval_dataset and (overlap_count := len(index.prompts) - len(train_indices)):
            log_message(f"note: {label}: {overlap_count:,} prompt(s) also in --eval-dataset are not trained on")
        datasets.append([index.prompts[position] for position in train_indices] or list(index.prompts))
        if not record.get("keep_shared"):
            new_keys |= index.get_stored_keys(train_indices or None)
    record_trained_fingerprints(record, trained_keys | new_keys)
    return datasets, eval_prompts


def validate_untrained(eval_prompts: list[Prompt], trained_hashes: set[bytes]) -> None:
    if trained_hashes and (overlap_count := sum(prompt.fingerprint in trained_hashes for prompt in eval_prompts)):
        hint = "Evaluate on other prompts, or copy the model out of its run directory to skip this check."
        raise InputError(
            f"--model was trained on data with {overlap_count:,} of the {len(eval_prompts):,} prompts. {hint}"
        )


def read_trained_fingerprints(data_source: DataSource, tokenizer: Any) -> set[bytes]:
    """The fingerprints of the prompts that --model was trained on, in any run of its lineage."""
    hashes_by_run: dict[Path, set[bytes]] = {}
    model = data_source.model
    while read_parent_flags(model) and (run_directory := Path(model).resolve().parent) not in hashes_by_run:
        if (run_directory / TRAINED_PROMPTS_FILE).exists():  # it includes the parent runs
            hashes_by_run[run_directory] = set(
                map(bytes.fromhex, (run_directory / TRAINED_PROMPTS_FILE).read_text().split())
            )
            break
        config = migrate_config(run_directory, read_config(run_directory))
        hashes_by_run[run_directory] = recover_v1_trained_prompts(run_directory, config, data_source, tokenizer)
        model = config["args"]["model"]
    return set().union(*hashes_by_run.values())


def load_split(
    data_source: DataSource,
    tokenizer: Any,
    record: dict[str, Any] | None = None,
    keep_shared: bool = False,
    loader: Loader | None = None,
    show_example: bool = True,
) -> tuple[Datasets, list[Prompt]]:
    """Return the training prompts of each dataset, and the evaluation prompts. The split does not depend on the seed.

    The split is stored in `record`, which a resumed run passes in again.
    With `keep_shared`, the prompts of --eval-dataset stay in the training data, so training must not use labels.
    """
    if not data_source.dataset and (data_source.steps or not data_source.eval_dataset):
        raise InputError("--dataset needs at least one built-in task, file or hub id")
    record = {} if record is None else record
    trained_keys: set[bytes] = set()
    if not is_resumed_record(record):
        trained_keys = read_trained_fingerprints(data_source, tokenizer)
        trained_keys |= set(map(bytes.fromhex, record.get("trained", ())))  # of a fork's parent run
        record["reader_version"] = READER_VERSION
        record["holds_out_documents"] = True  # a stored run keeps the split that it has
    record["keep_shared"] = keep_shared
    if data_source.eval_every and not record.keys() & {"held_out", "evaluated"}:
        validate_v1_files(data_source, record)
    loader = loader or partial(
        load_datasets,
        args=data_source,
        tokenizer=tokenizer,
        is_v1=is_format_v1(record),
        is_legacy=is_legacy_record(record),
    )
    datasets, eval_prompts = split_datasets(data_source, loader, record, trained_keys)
    if data_source.eval_every and not eval_prompts:
        reason = "--dataset has too few prompts for a held-out split that --model was not trained on"
        if not data_source.steps:
            raise InputError(f"{reason}; pass evaluation prompts with --eval-dataset")
        log_message(f"note: {reason}, so nothing is evaluated")
    if data_source.eval_prompt_template is not None and not data_source.eval_dataset:
        eval_prompts = apply_eval_template(eval_prompts, data_source, tokenizer)
    if show_example:
        show_prompt(datasets[0][0] if data_source.steps or not eval_prompts else eval_prompts[0], tokenizer)
    return datasets, eval_prompts
