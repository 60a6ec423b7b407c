"""Detect the columns of a supervised dataset, and add `prompt` and `replies` to each row."""

import random
import re
from dataclasses import dataclass, replace
from itertools import chain, takewhile
from typing import Any

from plainrl.data import loading
from plainrl.data.columns import PREFIX_NAMES, PROMPT_NAMES, format_cell, get_cell, get_column_names
from plainrl.data.messages import (
    decode_tool_calls,
    get_prompt_text,
    normalize_message,
    parse_messages,
    parse_structured_cell,
    parse_transcript,
    split_prompt,
)
from plainrl.data.replies import Reply
from plainrl.data.rows import Row, RowWithLocation, is_finite, normalize_column_name, try_parse_json
from plainrl.data.source import DataSource
from plainrl.data.tasks import is_task
from plainrl.errors import InputError

PAIR_COLUMNS = ["chosen", "rejected"]
CHAT_COLUMNS = ["messages", "conversations", "conversation"]
# The columns that may contain the SFT target, in order of priority.
SFT_COLUMNS = ["completion", *CHAT_COLUMNS, *loading.DEMONSTRATION_COLUMNS, "text"]
REASONING_COLUMNS = ["reasoning", "reasoning_content", "thinking", "thought", "chain_of_thought", "complex_cot"]
# The names of columns that describe a row, and are not input for the model.
METADATA_NAME = re.compile(
    r"(^|_)(id|url|title|date|time|timestamp|source|dataset|author|licen[sc]e|language|category|domain|topic|label"
    r"|model|meta|metadata|path|file|filename|tag|annotator|rationale|feedback)s?($|_)"
)


@dataclass
class ReplyRows:
    """The usable rows of a dataset. Each has a `prompt`, and a list of one or two `replies`."""

    located_rows: list[RowWithLocation]
    are_chats: bool = False  # the reply columns hold whole conversations
    are_documents: bool = False  # they hold whole texts, to which no chat template applies


def select_reply_columns(name: str, rows: list[Row], data_source: DataSource, stage: str) -> list[str]:
    """Return one column for SFT, or two for pairs. For pairs, add a `rejected` column to a built-in task."""
    names = {normalize_column_name(column): column for column in get_column_names(rows)}
    flag_column = data_source.answer_column if stage == "sft" else None
    if not flag_column and ({"completion", "label"} <= names.keys() or {"completions", "labels"} <= names.keys()):
        method = "KTO" if "label" in names else "step rewards"
        raise InputError(f"{name} has the format for {method}, which is unsupported. Pass target replies or pairs.")
    if stage != "sft" and names.keys() >= set(PAIR_COLUMNS):
        return [names[column] for column in PAIR_COLUMNS]
    column = next(
        (
            names[candidate]
            for candidate in ([normalize_column_name(flag_column)] if flag_column else SFT_COLUMNS)
            if candidate in names
        ),
        "",
    )
    if not column or (stage != "sft" and not is_task(name)):
        required = (
            "`messages`, `completion`, `text` or --answer-column" if stage == "sft" else "`chosen` and `rejected`"
        )
        raise InputError(f"{name} has the columns {', '.join(names.values())}, but {stage} needs {required}.")
    if not flag_column and normalize_column_name(column) == "answer":
        one_word_count = sum(len(format_cell(row.get(column)).split()) < 2 for row in rows)
        if is_task(name) or one_word_count > len(rows) / 2:
            hint = f"Pass worked solutions, or train SFT on the final answers with --answer-column {column}."
            raise InputError(f"{name} has only final answers. {hint}")
    if stage == "sft":
        return [column]
    shuffled_rows = random.Random(0).sample(rows, len(rows))
    for row, other in zip(shuffled_rows, shuffled_rows[1:] + shuffled_rows[:1]):
        row["rejected"] = other[column]  # the worked answer to another problem
    return [column, "rejected"]


def is_empty_cell(value: Any) -> bool:
    return value != value or not format_cell(value).strip()  # the first is NaN


def parse_reply(value: Any) -> Reply:
    """A cell's messages, or else its text."""
    value = parse_messages(value)
    if type(value) is not list:
        return split_prompt(format_cell(value), keep_reply=True)[0]
    messages = decode_tool_calls(list(map(normalize_message, value)))
    return split_prompt(messages, keep_reply=True)[0] if get_prompt_text(messages).strip() else messages


def add_replies(
    name: str, located_rows: list[RowWithLocation], columns: list[str], stage: str
) -> list[RowWithLocation]:
    """Return the rows in which every reply column is filled, with those values added as `replies`."""
    located_rows = [item for item in located_rows if not any(is_empty_cell(get_cell(item[1], c)) for c in columns)]
    for location, row in located_rows:
        try:
            row["replies"] = [parse_reply(get_cell(row, column)) for column in columns]
        except ValueError as error:
            raise InputError(f"{name}, {location}: a reply {error}") from None
        if len(set(map(type, row["replies"]))) > 1:
            raise InputError(f"{name}, {location}: one reply is text, and the other messages. Use one format.")
        if stage == "reward_model":
            margin = next((row[column] for column in row if normalize_column_name(str(column)) == "margin"), 0)
            row["margin"] = try_parse_json(margin or 0)
            if not is_finite(row["margin"]):
                raise InputError(f"{name}, {location}: the `margin` must be a number, such as 0.5")
    return located_rows


def get_cell_text(value: Any, is_prompt: bool) -> str:
    """The text of a cell that could be model input. Outside a prompt column, one word is taken for metadata."""
    match parse_structured_cell(value):
        case [*_, {"content": str(text)} | {"value": str(text)}] | [[str(text), str()], *_]:
            return text.strip()
        case str(text) if is_prompt or " " in text.strip() or not text.isascii():
            return text.strip()
    return ""


def find_omitted_column(rows: list[Row], columns: list[str], is_prompt: bool = False) -> str | None:
    """The first of `columns` whose text is missing from the replies of most rows that have such a text."""
    for column in columns:
        texts = [(text, row) for row in rows if (text := get_cell_text(row.get(column), is_prompt))]
        included_count = sum(any(text in get_prompt_text(reply) for reply in row["replies"]) for text, row in texts)
        if included_count < len(texts) / 2:
            return column
    return None


def split_common_prefix(replies: list[Any], allows_partial_word: bool = False) -> Row:
    """Split off the prompt: the common prefix of a pair, or a single chat up to its first reply."""
    first, last = replies[0], replies[-1]
    length = sum(1 for _ in takewhile(lambda items: items[0] == items[1], zip(first, last)))
    if isinstance(first, str):
        is_inside_word = first[:length][-1:].isalnum() and any(text[length:][:1].isalnum() for text in replies)
        if is_inside_word and not allows_partial_word:
            length = max(first.rfind(" ", 0, length), first.rfind("\n", 0, length)) + 1 or length
        length = len(first[:length].removesuffix(" "))
    elif len(replies) == 1:
        length = next((i for i in range(1, length) if first[i]["role"] == "assistant" != first[i - 1]["role"]), 0)
    else:
        while length and first[length - 1]["role"] == "assistant":
            length -= 1
    return {"prompt": first[:length], "replies": [reply[length:] for reply in replies]}


def read_reply_rows(
    name: str,
    located_rows: list[RowWithLocation],
    data_source: DataSource,
    stage: str,
    has_template: bool,
    is_legacy: bool = False,
) -> ReplyRows:
    """Read a prompt column as for RL. Without one, the prompt is the common prefix of the replies.

    With `is_legacy`, the prompts are those that a run of an earlier release started with.
    """
    rows = [row for _, row in located_rows]
    columns = select_reply_columns(name, rows, data_source, stage)
    other_names = {c: normalize_column_name(c) for c in get_column_names(rows) if c not in columns}
    prompt_columns = [column for column in other_names if other_names[column] in chain(*PROMPT_NAMES)]
    has_prompts = bool(data_source.prompt_column or data_source.prompt_template or prompt_columns)
    located_rows = add_replies(name, located_rows, columns, stage)
    rows = [row for _, row in located_rows]
    reply_name = normalize_column_name(columns[0])

    if stage != "sft" and not has_prompts and has_template and not is_legacy:
        transcripts = [[isinstance(text, str) and parse_transcript(text) for text in row["replies"]] for row in rows]
        if sum(map(all, transcripts)) > len(rows) / 2:
            for row, chats in zip(rows, transcripts):
                row["replies"] = [chat or [] for chat in chats]

    def is_chat(reply: Reply) -> bool:
        roles = [message["role"] for message in reply] if isinstance(reply, list) else []
        has_greeting = "user" in roles and (not has_prompts or reply_name in CHAT_COLUMNS)
        return bool(roles) and (roles[0] != "assistant" or has_greeting)

    are_chats = any(is_chat(reply) for row in rows for reply in row["replies"])
    are_documents = not are_chats and (reply_name == "text" or (stage != "sft" and not has_prompts))
    if are_documents and reply_name == "text" and not is_legacy:  # beside a prompt that it omits, `text` is the reply
        has_flag = data_source.prompt_column or data_source.prompt_template not in (None, "{prompt}")
        are_documents = not (has_flag or find_omitted_column(rows, prompt_columns, is_prompt=True))
    if not is_legacy:
        validate_other_columns(name, rows, other_names, data_source, are_chats, are_documents)

    read_options = replace(
        loading.get_read_options(data_source, is_legacy=is_legacy), answer_column=f"{columns[0]}:verbatim"
    )
    if are_chats or are_documents:
        read_options = replace(read_options, prompt_column="prompt", template=data_source.prompt_template or "{prompt}")
        for row in rows:
            row |= split_common_prefix(row["replies"], allows_partial_word=is_legacy)
        located_rows = [(location, row) for location, row in located_rows if get_prompt_text(row["prompt"]).strip()]
    if are_documents or not located_rows:
        return ReplyRows(located_rows, are_chats, are_documents)
    rows = loading.add_prompts(name, located_rows, read_options)
    return ReplyRows([(location, row) for (location, _), row in zip(located_rows, rows)], are_chats)


def validate_other_columns(
    name: str, rows: list[Row], names: dict[str, str], data_source: DataSource, are_chats: bool, are_documents: bool
) -> None:
    """Raise `InputError` for a column of text that would not reach the model. `names` has the normalised names."""
    reasoning_columns = [column for column in names if names[column] in REASONING_COLUMNS]
    if not data_source.answer_column and (column := find_omitted_column(rows, reasoning_columns)):
        hint = "Move it to the reply's `reasoning_content` or between <think> tags, or remove the column."
        raise InputError(f"{name}: the replies omit the column {column!r}. {hint}")
    if are_documents and not data_source.prompt_template:
        columns = [column for column in names if "." not in column and not METADATA_NAME.search(names[column])]
        if column := find_omitted_column(rows, columns):
            hint = f"Pass --prompt-column {column!r} if it is the prompt, or remove the column."
            raise InputError(f"{name}: the texts omit the column {column!r}. {hint}")
    if are_chats and not data_source.prompt_template:
        columns = [column for column in names if names[column] in ("prompt", "question", "document", *PREFIX_NAMES)]
        if column := find_omitted_column(rows, columns, is_prompt=True):
            hint = "Move it into the messages, or omit it with --prompt-template '{prompt}'."
            raise InputError(f"{name}: the conversations omit the column {column!r}. {hint}")
