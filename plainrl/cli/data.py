"""`plainrl data FILE` prints a dataset's rows as training receives them."""

import argparse
import json
import math
import sys
from collections.abc import Iterator
from dataclasses import fields
from itertools import groupby
from pathlib import Path
from typing import Any

from plainrl.data.chat_format import ChatFormat, check_template, decode_exactly, make_prompts
from plainrl.data.loading import TRAIN_SPLITS, get_read_options, load_rows
from plainrl.data.logged_samples import SAMPLE_COLUMNS
from plainrl.data.prompt import Prompt
from plainrl.data.replies import Reply, TokenizedReply
from plainrl.data.reply_columns import PAIR_COLUMNS, read_reply_rows
from plainrl.data.rows import ORIGINAL_COLUMNS, UNTEMPLATED_PROMPT, Row, normalize_column_name
from plainrl.data.source import DataSource
from plainrl.data.supervised import ExampleLoader, read_supervised_rows
from plainrl.errors import InputError, report_input_errors
from plainrl.runs.config import get_prompt_settings, read_config


@report_input_errors()
def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser("plainrl data", description="Print rows as training receives them, as JSONL.")
    parser.add_argument("dataset", help="a file, a built-in task or a hub id")
    parser.add_argument(
        "--script",
        choices=["grpo", "sft", "dpo", "reward_model"],
        help="whose examples to print; dpo if the rows are pairs, and otherwise grpo",
    )
    parser.add_argument("--prompt-column", help="the column of the prompts; detected by default")
    parser.add_argument("--answer-column", help="the column of the answers; NAME:from1 also sets their format")
    parser.add_argument("--prompt-template", help="builds the prompt from columns, as in '{Body} {Question}'")
    parser.add_argument("--all-columns", action="store_true", help="also print the columns passed to rewards")
    parser.add_argument("--model", help="also print this model's exact text, with [[ ]] around tokens with a loss")
    parser.add_argument("--system-prompt", help="as in training")
    parser.add_argument("--chat-template", help="as in training")
    parser.add_argument("--chat-template-kwargs", help="as in training")
    parser.add_argument("--trust-remote-code", action="store_true", help="as in training")
    args = parser.parse_args(argv)
    if not args.model and (args.system_prompt or args.chat_template):
        parser.error("--system-prompt and --chat-template affect only the model input; add --model")
    is_sample_log = args.script in ("sft", "dpo") and args.dataset.endswith("samples.jsonl")
    sample_flags = read_config(Path(args.dataset).parent).get("args", {}) if is_sample_log else {}
    for name, value in get_prompt_settings(args.model or "").items():  # the defaults are those of training
        if getattr(args, name) is None:
            setattr(args, name, sample_flags.get(name, value))
    args.dataset = (args.dataset,)
    source = DataSource(**{flag.name: vars(args)[flag.name] for flag in fields(DataSource) if flag.name in vars(args)})
    tokenizer = source.model_source.load_tokenizer(args.chat_template) if args.model else None
    for record in build_records(args, source, tokenizer):
        line = json.dumps(record, ensure_ascii=False, default=str)
        line = "".join(char if char.isprintable() else json.dumps(char)[1:-1] for char in line)  # escape control codes
        sys.stdout.buffer.write(f"{line}\n".encode())  # UTF-8, regardless of the locale


def build_records(args: argparse.Namespace, source: DataSource, tokenizer: Any) -> Iterator[Row]:
    if args.script not in (None, "grpo"):
        return build_example_records(args.script, source, tokenizer)
    try:
        rows = load_rows(source.dataset[0], get_read_options(source))
    except InputError:  # pairs need no prompt column
        if args.script or not has_pairs(read_supervised_rows(source.dataset[0], TRAIN_SPLITS, source)[0][1]):
            raise
        return build_example_records("dpo", source, tokenizer)
    if not args.script and has_pairs(rows[0]):
        return build_example_records("dpo", source, tokenizer)
    return build_prompt_records(rows, source, tokenizer, args.all_columns)


def has_pairs(row: Row) -> bool:
    return set(map(normalize_column_name, row)) >= set(PAIR_COLUMNS)


def build_prompt_records(rows: list[Row], source: DataSource, tokenizer: Any, all_columns: bool) -> Iterator[Row]:
    if tokenizer:
        check_template(source.dataset[0], rows, tokenizer, source.chat_template_kwargs, source.system_prompt)
        prompts = make_prompts(rows, "", tokenizer, source.system_prompt, source.chat_template_kwargs, math.inf)
    for row in rows:
        record: dict[str, Any] = {name: row[name] for name in ("prompt", "answer", "accepted_answers") if name in row}
        if all_columns:
            record |= {name: value for name, value in row.items() if name not in (ORIGINAL_COLUMNS, UNTEMPLATED_PROMPT)}
        if tokenizer:
            ids = next(prompts).ids
            record |= {"model_input": decode_exactly(tokenizer, ids), "tokens": len(ids)}
        yield record


def build_example_records(stage: str, source: DataSource, tokenizer: Any) -> Iterator[Row]:
    """The examples of a supervised script: their messages or, with a tokenizer, the text of each segment."""
    [name] = source.dataset
    if not tokenizer:
        located_rows = read_supervised_rows(name, TRAIN_SPLITS, source)
        if located_rows[0][1].keys() >= SAMPLE_COLUMNS:
            raise InputError(f"{name} has logged token ids. Add the --model that sampled them.")
        for _, row in read_reply_rows(name, located_rows, source, stage, has_template=True).located_rows:
            yield {"prompt": row["prompt"]} | dict(
                zip(["completion"] if stage == "sft" else PAIR_COLUMNS, row["replies"])
            )
        return
    max_tokens = int(min(source.model_source.context_length, sys.maxsize))
    loader = ExampleLoader(
        source, tokenizer, stage, max_tokens, encode_for_scoring if stage == "reward_model" else None
    )
    for example in loader.load(name, TRAIN_SPLITS):
        replies = example.row["replies"]
        texts = [reply.prompt.row.get("text") or format_segment(reply, tokenizer) for reply in replies]
        record: Row = {"segments": texts} if stage == "sft" else dict(zip(PAIR_COLUMNS, texts))
        yield record | ({"margin": replies[0].prompt.row["margin"]} if stage == "reward_model" else {})


def encode_for_scoring(row: Row, reply: Reply, tokenizer: Any) -> TokenizedReply:
    text = ChatFormat(tokenizer).render_for_scoring(row["prompt"], reply, row)
    ids = tokenizer(text, add_special_tokens=not tokenizer.chat_template, verbose=False)["input_ids"]
    return TokenizedReply(Prompt(ids, {"text": text, "margin": row.get("margin", 0)}, ""), ids=[0])


def format_segment(reply: TokenizedReply, tokenizer: Any) -> str:
    """The decoded segment, with [[ ]] around the tokens that have a loss."""
    text = decode_exactly(tokenizer, ids := list(reply.prompt.ids))
    length = len(text)
    for is_masked, indices in groupby(range(len(reply.ids)), set(reply.masked_indices).__contains__):
        ids += [reply.ids[index] for index in indices]
        piece = decode_exactly(tokenizer, ids)[length:]  # in isolation, a token may lose its leading space
        length += len(piece)
        text += piece if is_masked else f"[[{piece}]]"
    return text
