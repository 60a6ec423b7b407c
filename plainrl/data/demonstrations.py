"""Load demonstrations (worked answers), and match them to the prompts of a run."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from plainrl.data import loading
from plainrl.data.chat_format import get_end_of_turn_token, make_prompts
from plainrl.data.columns import REPLY_COLUMN, get_cell, get_column_names
from plainrl.data.loading import DEMONSTRATION_COLUMNS, TRAIN_SPLITS, Spec, get_dataset_label
from plainrl.data.messages import normalize_message, parse_messages
from plainrl.data.overlap import find_overlap
from plainrl.data.prompt import Prompt
from plainrl.data.rows import Row, normalize_column_name
from plainrl.data.source import DataSource
from plainrl.errors import InputError, log_message

MISSING_DEMONSTRATIONS_HINT = "Add a `solution` column of worked answers, or set --expert-column or --expert-dataset."


def read_demonstrations(spec: Spec, column: str | None, data_source: DataSource) -> tuple[list[Row], list[Any]]:
    """Return the rows and their demonstrations, which are read before `answer` is reduced to the final answer."""
    read_options = loading.get_read_options(data_source)
    located_rows = loading.read_dataset(
        spec, TRAIN_SPLITS, {*read_options.get_known_columns(), normalize_column_name(column or "")}
    )
    names = get_column_names([row for _, row in located_rows])
    if column and column not in names:
        hint = f"only {', '.join(names)}. Choose one with --expert-column."
        raise InputError(f"{get_dataset_label(spec)} has no column {column!r}, {hint}")
    column = column or next(
        (name for candidate in DEMONSTRATION_COLUMNS for name in names if normalize_column_name(name) == candidate),
        None,
    )
    cells = [get_cell(row, column) for _, row in located_rows] if column else []
    rows = loading.add_prompts(spec, located_rows, read_options if column else replace(read_options, keep_reply=False))
    if not column:
        return rows, [row.get(REPLY_COLUMN) for row in rows]
    return rows, list(map(get_demonstration_text, cells))


def get_demonstration_text(cell: Any) -> Any:
    """The content of a cell's last message, or else the cell itself."""
    with suppress(ValueError):
        if isinstance(messages := parse_messages(cell), list) and messages:
            return normalize_message(messages[-1])["content"]
    return cell


def load_demonstrations(
    specs: Sequence[Spec],
    column: str | None,
    data_source: DataSource,
    tokenizer: Any,
    held_out: list[Prompt],
    max_tokens: float,
) -> list[tuple[Prompt, list[int]]]:
    """Return each prompt that is not held out with its demonstration's ids, including the end-of-turn token."""
    end_of_turn_id, _ = get_end_of_turn_token(tokenizer, data_source.chat_template_kwargs)
    end_id = tokenizer.eos_token_id if end_of_turn_id is None else end_of_turn_id
    demonstrations = []
    for spec in specs:
        rows, texts = read_demonstrations(spec, column, data_source)
        name = get_dataset_label(spec)
        prompts = make_prompts(
            rows, name, tokenizer, data_source.system_prompt, data_source.chat_template_kwargs, data_source.prompt_limit
        )
        usable = []
        for prompt, text in zip(prompts, texts):
            if prompt.ids and isinstance(text, str) and text.strip():
                ids = [*tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"], end_id]
                if len(prompt.ids) + len(ids) <= max_tokens:
                    usable.append((prompt, ids))
        if not usable:
            raise InputError(
                f"{name} has no text demonstration within the model's context length. {MISSING_DEMONSTRATIONS_HINT}"
            )
        if len(usable) < len(rows):
            log_message(
                f"note: {name}: {len(rows) - len(usable):,} of {len(rows):,} demonstrations are missing or too long"
            )
        overlaps = find_overlap([prompt for prompt, _ in usable], [held_out])
        demonstrations += [demonstration for demonstration, is_held_out in zip(usable, overlaps) if not is_held_out]
    if not demonstrations:
        raise InputError("every demonstration belongs to an evaluation prompt. Choose another --expert-dataset.")
    return demonstrations


def match_demonstrations(
    prompts: Iterable[Prompt],
    loaded: list[tuple[Prompt, list[int]]],
    specs: Sequence[Spec],
    column: str | None,
    tokenizer: Any,
) -> dict[tuple[int, ...], list[list[int]]]:
    """Group `loaded` by the ids of `prompts`. Final answers without a derivation raise `InputError`."""
    prompt_keys = {tuple(prompt.ids) for prompt in prompts}
    demonstrations_by_prompt = defaultdict(list)
    answer_only_count = 0
    for prompt, ids in loaded:
        ground_truth = str(prompt.row["answer"])
        answer_only_count += (
            len(ground_truth.split()) < 8 and tokenizer.encode(ground_truth, add_special_tokens=False) == ids[:-1]
        )
        if tuple(prompt.ids) in prompt_keys:
            demonstrations_by_prompt[tuple(prompt.ids)].append(ids)
    if not column and answer_only_count > len(loaded) / 2:
        labels = ", ".join(map(get_dataset_label, specs))
        raise InputError(f"{labels} has final answers, but no demonstrations. {MISSING_DEMONSTRATIONS_HINT}")
    if not demonstrations_by_prompt:
        raise InputError("no prompt of --expert-dataset is in --dataset. Both must have the very same prompts.")
    if missing_count := len(prompt_keys) - len(demonstrations_by_prompt):
        log_message(
            f"note: {missing_count:,} of {len(prompt_keys):,} prompts have no demonstration, and train without one"
        )
    return dict(demonstrations_by_prompt)
