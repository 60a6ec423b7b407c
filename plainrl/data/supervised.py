"""Datasets for supervised/: each prompt has one target reply, or a chosen and a rejected reply."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from plainrl.data import loading
from plainrl.data.chat_format import MAX_CHARACTERS_PER_TOKEN, check_template
from plainrl.data.conversation import Renderer, parse_completion
from plainrl.data.logged_samples import (
    SAMPLE_COLUMNS,
    select_samples,
    split_sample,
    validate_sample_prompts,
    validate_sample_tokenizer,
)
from plainrl.data.messages import get_prompt_text, to_messages
from plainrl.data.prompt import Prompt
from plainrl.data.replies import Reply, ReplyEncoder, TokenizedReply, load_stop_tokens, validate_roles_and_weights
from plainrl.data.reply_columns import PAIR_COLUMNS, SFT_COLUMNS, read_reply_rows
from plainrl.data.rows import UNTEMPLATED_PROMPT, Row, RowWithLocation
from plainrl.data.source import DataSource
from plainrl.data.split import load_split
from plainrl.errors import InputError, log_message
from plainrl.runs.config import get_prompt_settings

# A row with the prompt that decides its split, and its segments: any number for SFT, and two for a pair.
Example = tuple[Row, list[TokenizedReply]]
Encoder = Callable[[Row, Reply, Any], TokenizedReply]  # called with a row, one of its replies and the tokenizer


def load_examples(
    data_source: DataSource, tokenizer: Any, record: Row, stage: str, max_length: int, encode: Encoder | None = None
) -> tuple[list[list[Prompt]], list[Prompt]]:
    """Return the training datasets and the held-out examples of the script `stage`, split as for RL.

    A reply is tokenized as the model would generate it, unless `encode` is given.
    """
    max_tokens = int(min(max_length, data_source.model_source.context_length))
    loader = ExampleLoader(data_source, tokenizer, stage, max_tokens, encode, loading.is_legacy_record(record))
    return load_split(
        data_source, tokenizer, record, loader=lambda specs, splits: [loader.load(spec, splits) for spec in specs]
    )


def read_supervised_rows(
    spec: loading.Spec, splits: tuple[str, ...], data_source: DataSource, is_legacy: bool = False
) -> list[RowWithLocation]:
    known_columns = {*loading.get_read_options(data_source).get_known_columns(), *PAIR_COLUMNS, *SFT_COLUMNS}
    return loading.read_dataset(spec, splits, known_columns, is_legacy=is_legacy)


@dataclass(frozen=True)
class ExampleLoader:
    data_source: DataSource
    tokenizer: Any
    stage: str
    max_tokens: int
    encode: Encoder | None = None
    is_legacy: bool = False  # a resumed run of an earlier release keeps its prompts and samples

    def load(self, spec: loading.Spec, splits: tuple[str, ...]) -> list[Prompt]:
        name = loading.get_dataset_label(spec)
        located_rows = read_supervised_rows(spec, splits, self.data_source, self.is_legacy)
        if located_rows[0][1].keys() >= SAMPLE_COLUMNS:
            candidates = self.build_sample_examples(name, located_rows)
            row_count = len(candidates)
        else:
            candidates, row_count = self.build_row_examples(name, located_rows), len(located_rows)
        return self.filter_examples(name, candidates, row_count, splits == loading.EVAL_SPLITS and not self.is_legacy)

    def filter_examples(self, name: str, candidates: list[Example], row_count: int, is_eval: bool) -> list[Prompt]:
        """Drop invalid and overlong examples. Truncating one would train the model to stop in the middle of a reply."""
        examples = []
        tie_count = 0
        for row, replies in candidates:
            sequences = tuple(tuple(reply.prompt.ids + reply.ids) for reply in replies)
            is_complete = replies and all(reply.prompt.ids and reply.ids for reply in replies)
            if not is_complete or max(map(len, sequences)) > self.max_tokens:
                continue
            if self.stage != "sft" and sequences[0] == sequences[1]:
                tie_count += 1
                continue
            fields = {key: row[key] for key in ("prompt", UNTEMPLATED_PROMPT, "document_id") if key in row}
            fields |= {"answer": hash(sequences), "replies": replies}  # duplicates have equal `answer`
            examples.append(Prompt(replies[0].prompt.ids, fields, name))
        reasons = f"lack a prompt or a reply, have the same reply twice, or are over {self.max_tokens:,} tokens"
        if not examples:
            raise InputError(f"{name}: all rows {reasons}. Check --prompt-column and --max-length.")
        summary = f"{name}: {row_count - len(examples):,} of {row_count:,} rows {reasons}"
        if is_eval and len(examples) + tie_count < row_count:  # a tie has the same score under every model
            raise InputError(f"{summary}. Dropping them would change --eval-dataset, so fix or remove those rows.")
        if len(examples) < row_count:
            log_message(f"note: {summary}, and were dropped")
        self.data_source.model_source.validate_token_ids(
            reply.prompt.ids + reply.ids for e in examples for reply in e.row["replies"]
        )
        return examples

    def build_sample_examples(self, name: str, located_rows: list[RowWithLocation]) -> list[Example]:
        """Examples from a run's samples.jsonl, with the logged token ids."""
        validate_sample_tokenizer(name, located_rows, self.tokenizer)
        rows = [row for _, row in located_rows]
        if not (self.encode or self.is_legacy):
            validate_sample_prompts(name, rows, self.tokenizer, self.data_source)

        def to_segments(row: Row) -> list[TokenizedReply]:
            if self.encode:  # as a reward, the model will read the text after the reasoning
                content = parse_completion(row["completion"], row.get("opens_thinking"))["content"] or ""
                return [self.encode(row, row["completion"] if self.is_legacy else content, self.tokenizer)]
            segments = split_sample(row, name)
            if self.stage != "sft" and len(segments) > 1:
                reason = f"an episode rewrote its history into {len(segments)} sequences, and DPO compares single ones"
                raise InputError(f"{name}: {reason}. Train on these samples with sft.")
            return segments

        selected = select_samples(name, rows, self.stage, self.is_legacy)
        return [(samples[0], [segment for row in samples for segment in to_segments(row)]) for samples in selected]

    def build_row_examples(self, name: str, located_rows: list[RowWithLocation]) -> list[Example]:
        source, tokenizer = self.data_source, self.tokenizer
        dataset = read_reply_rows(name, located_rows, source, self.stage, bool(tokenizer.chat_template), self.is_legacy)
        system_prompt = source.system_prompt
        if dataset.are_documents and not (self.encode and self.is_legacy):
            is_inherited = system_prompt == get_prompt_settings(source.model)["system_prompt"]
            if system_prompt and len(source.dataset) == 1 and not (is_inherited or self.is_legacy):
                raise InputError(f"{name} has whole texts, to which --system-prompt cannot apply. Remove the flag.")
            system_prompt = None
            tokenizer = copy.copy(tokenizer)
            tokenizer.chat_template = None
        located_rows = [item for item in dataset.located_rows if not self.is_overlong(item[1])]
        if located_rows and not self.encode:
            check_template(
                name, [row for _, row in located_rows], tokenizer, source.chat_template_kwargs, system_prompt
            )
        # A templated document ends in the template's end-of-turn marker, and a plain one in EOS.
        stop_tokens = load_stop_tokens(source.model, tokenizer, source.chat_template_kwargs)
        if dataset.are_documents:
            stop_tokens += load_stop_tokens(source.model, self.tokenizer, source.chat_template_kwargs)
        encoder = ReplyEncoder(
            Renderer(tokenizer, source.chat_template_kwargs), system_prompt, stop_tokens, self.max_tokens
        )
        examples = []
        for location, row in located_rows:
            is_document = dataset.are_documents and self.stage == "sft"
            try:
                segments = [encoder.encode_document(row["prompt"])] if is_document else self.encode_row(row, encoder)
            except InputError as error:
                raise InputError(f"{name}, {location}: {error}") from None
            if dataset.are_chats and self.stage == "sft":  # as in RL, the prompt is everything before the final reply
                row["prompt"] = row["prompt"] + row["replies"][0]
                while row["prompt"][-1]["role"] == "assistant":
                    row["prompt"].pop()
            examples.append((row, segments))
        return examples

    def is_overlong(self, row: Row) -> bool:
        """Whether a row has too many characters to fit, so that tokenizing it would only waste time and memory."""
        length = len(get_prompt_text(row["prompt"])) + max(len(get_prompt_text(reply)) for reply in row["replies"])
        return length > self.max_tokens * MAX_CHARACTERS_PER_TOKEN

    def encode_row(self, row: Row, encoder: ReplyEncoder) -> list[TokenizedReply]:
        if not all(row["replies"]):
            return []
        if self.encode:
            for reply in row["replies"]:
                messages = to_messages(row["prompt"], None) + ([] if isinstance(reply, str) else reply)
                validate_roles_and_weights(messages, encoder.renderer.template)
            return [self.encode(row, reply, encoder.tokenizer) for reply in row["replies"]]
        if self.stage == "sft":
            return encoder.encode_reply(row, row["replies"][0])
        return encoder.encode_pair(row, row["replies"])
