"""Detect the prompt and answer columns of a dataset, and add `prompt` and `answer` to each row.

Each decision is based on an entire column. An ambiguous column raises `InputError`.
"""

import json
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from decimal import Decimal
from itertools import chain, takewhile
from string import ascii_uppercase as LETTERS
from typing import Any, NoReturn

from plainrl.data.messages import (
    decode_tool_calls,
    get_last_question,
    get_prompt_text,
    prepend_history,
    split_prompt,
    to_messages,
    unescape_newlines,
)
from plainrl.data.rows import (
    ORIGINAL_COLUMNS,
    UNTEMPLATED_PROMPT,
    Row,
    RowWithLocation,
    drop_nulls,
    normalize_column_name,
    try_parse_json,
    try_parse_literal,
)
from plainrl.errors import InputError, log_message

# Groups of column names by priority: the first group with a match is used.
PROMPT_NAMES = [["prompt"], ["question.stem"], ["question", "problem", "query"], ["instruction"], ["input", "text"]]
PROMPT_NAMES += [["messages", "conversations", "conversation"]]
PROMPT_NAMES += [["question_stem", "question_content", "ctx", "goal", "sentence"]]
REPLY_COLUMN = "closing_reply"  # the column that receives the final assistant message of a conversation
# Columns with a list of accepted answers.
MULTI_ANSWER_NAMES = ["answer.aliases", "answers.text", "answers", "golden_answers", "possible_answers"]
SOLUTION_NAMES = ["solution", "output", REPLY_COLUMN]  # worked solutions that end with the answer
ANSWER_NAMES = [["reward_model.ground_truth"], ["answer.aliases"], ["answer"], ["answers.text"], MULTI_ANSWER_NAMES[2:]]
ANSWER_NAMES += [["ground_truth", "final_answer", "expected_answer", "gold", "target", "label"], ["solution", "output"]]
OPTION_ANSWER_NAMES = ["answerkey", "answer_key", "answer_index", "cop"]  # only for a dataset with options
OPTION_ANSWER_NAMES += ["correct", "correct_option", "correct_answer", "correct_answer_num"]
GENERIC_NAMES = {"input", "text", "target", "label"}  # often used for other data, so they override no other name

# The columns that are concatenated with the question: before it, after it, and as its options.
SYSTEM_NAMES = ["system", "system_prompt"]
PREFIX_NAMES = ["instruction", "background", "context", "article", "passage", "paragraph", "story", "narrative", "body"]
PREFIX_NAMES += ["premise", "premises"]
SUFFIX_NAMES = ["input", "hypothesis", "starter_code"]
OPTION_NAMES = ["choices", "options", "endings", "answer_choices", "question.choices"]
# A column for each option: option_a, choice1, sol2, mc_answer3, opa, answerB, or C alone.
SINGLE_OPTION_NAME = re.compile(r"(?i:(option|choice|ending|sol|mc_answer)[_ ]?[a-j\d]|(op|answer_?)[a-j])|[A-J]")
# A question may need these columns, but they may also leak its answer or not be text, so the user must decide.
AMBIGUOUS_COLUMNS = {
    "text", "image", "figure", "chart", "document", "excerpt", "dialogue", "transcript", "review", "schema", "fact",
    "scenario", "setup", "description", "evidence", "constraint", "problem_statement", "sentence", "question",
    "problem", "query", "candidate", "incorrect_answer", "mc1_target", "mc2_target", "abstract", "claim", "clue",
    "diagram", "graph", "grid", "rule", "snippet", "pre_text", "post_text",
}  # fmt: skip

# A template field is a column name in braces. LaTeX braces, as in \boxed{answer}, and doubled braces are literal.
TEMPLATE_FIELD = re.compile(r"\\[A-Za-z]+(?:\{[^{}]*\})+|\{(?P<escaped>\{[^{}]*\})\}|\{(?P<name>\w[\w .-]*)\}")
NOTATIONS = ("label", "text", "from0", "from1", "decimal-comma", "verbatim")  # as in --answer-column answer:from1
NUMBER = re.compile(r"([^\d()\[\]{}]*)(\d(?:[-\d.,\s]*\d)?)([^\d()\[\]{}]*)")  # a sign, the digits, and a unit
DECIMAL_COMMA_NUMBER = re.compile(r"(\d+|\d{1,3}([.\s]\d{3})+)(,\d+)?")  # 1.234,5
DECIMAL_POINT_NUMBER = re.compile(r"(\d+|[1-9]\d{0,2}([,\s]\d{3})+)(\.\d+)?")  # 1,234.5
NON_LIST_PATTERN = re.compile(r"\d[.\s]\d|,0\d|[€%]")  # a list is never written as 1.234,5 or 2,05 or 2,5 %


@dataclass(frozen=True)
class ReadOptions:
    """The flags that control how rows become prompts and answers."""

    prompt_column: str | None = None
    answer_column: str | None = None
    template: str | None = None
    keep_reply: bool = False  # a final assistant message is a prefix for the model to continue
    needs_prompt: bool = True  # False for a file of completions to score
    is_v1: bool = False  # a resumed run of format 1 keeps its original prompts and answers
    is_legacy: bool = False  # a resumed run without `reader_version` keeps trimmed and unformatted table cells

    def parse_answer_flag(self) -> tuple[str, str]:
        """Return the column and the notation in --answer-column. Either may be empty."""
        column, colon, notation = (self.answer_column or "").rpartition(":")
        return (column, notation) if colon and notation in NOTATIONS else (self.answer_column or "", "")

    def get_known_columns(self) -> set[str]:
        flag_columns = [
            self.prompt_column or "",
            self.parse_answer_flag()[0],
            *get_template_fields(self.template or ""),
        ]
        return {normalize_column_name(name) for group in (*PROMPT_NAMES, *ANSWER_NAMES, flag_columns) for name in group}


def get_template_fields(template: str) -> list[str]:
    return [match["name"] for match in TEMPLATE_FIELD.finditer(unescape_newlines(template)) if match["name"]]


def get_column_names(rows: Sequence[Row]) -> list[str]:
    """Every column, followed by every field of a dict column as `column.field`."""
    nested = (f"{name}.{field}" for row in rows for name in row if type(row[name]) is dict for field in row[name])
    return list(dict.fromkeys(name for row in rows for name in row) | dict.fromkeys(nested))


def get_cell(row: Row, column: str) -> Any:
    parent, _, field = column.partition(".")
    return row[parent].get(field) if field and isinstance(row.get(parent), dict) else row.get(column)


def format_cell(value: Any) -> str:
    if isinstance(value, list) and all(isinstance(item, str) for item in value):
        return "\n".join(value)
    if isinstance(value, list | dict):
        return json.dumps(value, ensure_ascii=False, default=str)
    return "" if value is None else str(value)


@dataclass
class Options:
    """The options of a multiple-choice question."""

    listing: str  # the options, formatted for the prompt
    texts: list[str]  # empty if the options are a single string
    labels: list[str]  # the dataset's label for each option

    def has_texts_in(self, prompt: str) -> bool:
        return all(text in prompt for text in self.texts or [self.listing])

    def has_letters_in(self, prompt: str) -> bool:
        """Whether `prompt` contains `listing`, or each option after its letter in another format."""
        patterns = [rf"(?i)\b{letter}\W+{re.escape(text)}" for letter, text in zip(LETTERS, self.texts)]
        return self.has_texts_in(prompt) and (self.listing in prompt or all(re.search(p, prompt) for p in patterns))

    def resolve_letters(self, ground_truth: str) -> dict[str, str]:
        """Map each notation that matches `ground_truth` to the option's letter, or to a JSON list of several."""
        parsed = try_parse_literal(ground_truth)
        texts = [str(item).strip().upper() for item in (parsed if isinstance(parsed, list) else [ground_truth])]
        symbols = re.findall(r"[^\W\d]|-?[\d.]*\d", re.sub(r"\.0\b|\bAND\b", "", " ".join(texts)))  # (B), AC or 2.0
        numbers = [str(number) for number in range(len(self.texts) + 1)]
        notations = {
            "label": (symbols, self.labels),
            "from0": (symbols, numbers[:-1]),
            "from1": (symbols, numbers[1:]),
            "text": (texts, [text.upper() for text in self.texts]),
        }
        letters_by_notation = {}
        for notation, (items, keys) in notations.items():
            if items and len(set(items) & set(keys)) == len(items):
                letters = [LETTERS[keys.index(item)] for item in items]
                letters_by_notation[notation] = json.dumps(letters) if len(letters) > 1 else letters[0]
        return letters_by_notation


def parse_options(cells: list[Any]) -> Options | None:
    """Parse one cell that contains all options, or one cell for each option."""
    match try_parse_literal(cells[0]) if len(cells) == 1 else [value for value in cells if value not in (None, "")]:
        case str(listing) if listing:
            labels = list(takewhile(lambda letter: re.search(rf"(?i)\b{letter}\s*[).:]", listing), LETTERS))
            return Options(listing, [], labels)
        case {"label": list(labels), "text": list(texts)}:
            pairs = list(zip(labels, texts))
        case dict(options):
            pairs = [(label, options[label]) for label in sorted(options, key=str) if options[label] is not None]
        case list(options) if all(isinstance(option, dict) and {"label", "text"} <= set(option) for option in options):
            pairs = [(option["label"], option["text"]) for option in options]
        case list(options) if len(options) <= 26 and all(isinstance(option, str | int | float) for option in options):
            pairs = list(zip(LETTERS, options))
        case _:
            return None
    if not 1 < len(pairs) <= 26 or any(len(str(label)) != 1 for label, _ in pairs):
        return None
    labels = [str(label).upper() for label, _ in pairs]
    texts = [str(text).strip() for _, text in pairs]
    letter_matches = [re.match(rf"(?is)\(?{letter}\s*[).:]\s*(.*)", text) for letter, text in zip(LETTERS, texts)]
    if all(letter_matches):  # already lettered, as in "A)21" or "(b) red"
        return Options("\n".join(texts), [match[1] for match in letter_matches if match], labels)
    return Options("\n".join(f"{letter}. {text}" for letter, text in zip(LETTERS, texts)), texts, labels)


def find_closing_brace(text: str, start: int) -> int | None:
    """Return the index after the brace that closes the group which is open at `start`."""
    depth = 1
    for token in re.compile(r"\\.|[{}]").finditer(text, start):
        depth += {"{": 1, "}": -1}.get(token[0], 0)
        if depth == 0:
            return token.end()
    return None


def extract_answer(value: Any, is_solution: bool = False) -> str | None:
    """Return the ground truth as text: 72 for `#### 72`, and a solution's last box unless it follows another."""
    if value is None or value != value:  # the second is NaN
        return None
    if isinstance(value, float):
        return format(Decimal(repr(value)), "f")  # 0.00001, since a verifier parses the e of 1e-05 as Euler's number
    text = json.dumps(value, ensure_ascii=False, default=str) if isinstance(value, bool | list | dict) else str(value)
    marker_match = re.search(r"(?:^|\s)####(?!#)([^\n]+)$", text.strip()[-200:]) if isinstance(value, str) else None
    text = marker_match[1] if marker_match else text
    before, box, rest = text.rpartition("\\boxed{")
    follows_box = box and re.search(r"\\boxed\{.*\}[$,\s]*(and|or)?[$\s]*$", before[-100:])  # $\boxed{2}$ and $
    if is_solution and box and not follows_box and (end := find_closing_brace(rest, 0)):
        text = rest[: end - 1]
    return text.strip() or None


def extract_accepted_answers(row: Row, column: str) -> str | None:
    """Return the first of a list of answers. If there are several, store all in `row["accepted_answers"]`."""
    items = parsed if isinstance(parsed := try_parse_literal(get_cell(row, column)), list) else [get_cell(row, column)]
    texts = (extract_answer(item.get("text") if isinstance(item, dict) else item) for item in items)
    accepted = list(dict.fromkeys(filter(None, texts)))
    if len(accepted) > 1:
        row["accepted_answers"] = accepted
    return accepted[0] if accepted else None


class ColumnMapping:
    """The columns from which a dataset's prompts and answers are built. The name of a missing column is ""."""

    def __init__(self, spec: str, located_rows: list[RowWithLocation], read_options: ReadOptions) -> None:
        self.spec = spec
        self.locations = [location for location, _ in located_rows]
        self.rows = [row for _, row in located_rows]
        self.read_options = read_options
        self.names = {name: normalize_column_name(name) for name in get_column_names(self.rows) if name}
        self.template = unescape_newlines(read_options.template or "{prompt}")
        if not (fields := get_template_fields(self.template)):
            raise InputError("--prompt-template has no column in braces, as in '{question}'")
        self.fields = {field: self.resolve_column(field, "--prompt-template") for field in fields if field != "prompt"}

        self.question_column = (
            self.find_column("prompt", read_options.prompt_column, PROMPT_NAMES) if "prompt" in fields else ""
        )
        if "prompt" in fields and read_options.needs_prompt and not self.question_column:
            self.raise_input_error(
                "there is no prompt column that contains text", "--prompt-column or --prompt-template"
            )
        self.is_complete_prompt = normalize_column_name(self.question_column) in ("prompt", "")
        self.is_mbpp = "test_list" in self.names and ("code" in self.names or self.question_column == "text")
        self.system_columns = [] if read_options.is_v1 else self.get_context_columns(SYSTEM_NAMES)
        prefix_names = PREFIX_NAMES if read_options.is_v1 else [*SYSTEM_NAMES, *PREFIX_NAMES, "table"]
        self.prefix_columns = [] if self.is_complete_prompt else self.get_context_columns(prefix_names)
        self.suffix_columns = [] if self.is_complete_prompt else self.get_context_columns(SUFFIX_NAMES)
        history_columns = [] if read_options.is_legacy else self.get_context_columns(["history"])
        self.history_column = history_columns[0] if history_columns and read_options.needs_prompt else ""

        # With an integer `label`, `answers` holds the options; otherwise it holds the ground truths.
        has_label = all(isinstance(row.get("label"), int) for row in self.rows)
        list_columns = self.get_matching_columns([*OPTION_NAMES, "answers"] if has_label else OPTION_NAMES)[:1]
        single_columns = sorted(
            set(filter(SINGLE_OPTION_NAME.fullmatch, self.names)) - {self.question_column, read_options.answer_column}
        )
        are_operands = len(single_columns) == 2 and len(single_columns[0]) == 1  # A and B alone
        self.option_columns = list_columns or (single_columns if len(single_columns) > 1 and not are_operands else [])

    def raise_input_error(self, reason: str, flag: str) -> NoReturn:
        columns = ", ".join(map(repr, list(self.names)[:30]))
        raise InputError(f"{self.spec}: {reason}; its columns are {columns}; choose with {flag}")

    def resolve_column(self, name: str, flag: str) -> str:
        """Return the column that matches `name`, the value of `flag`, case-insensitively."""
        matches = [column for column in (name, *self.names) if self.names.get(column) == normalize_column_name(name)]
        return matches[0] if matches else self.raise_input_error(f"there is no column {name!r}", flag)

    def get_matching_columns(self, candidates: Sequence[str]) -> list[str]:
        """The columns with a name in `candidates`, except empty columns and duplicates of an earlier one."""
        names = [name for name, normalized_name in self.names.items() if normalized_name in candidates]

        def iterate_texts(name: str) -> Iterator[str]:
            return (format_cell(get_cell(row, name)).strip() for row in self.rows)

        distinct_names: list[str] = []
        for name in filter(lambda name: any(iterate_texts(name)), names):
            if all(
                any(map(str.__ne__, iterate_texts(name), iterate_texts(other), strict=True)) for other in distinct_names
            ):
                distinct_names.append(name)
        return distinct_names

    def get_context_columns(self, candidates: list[str]) -> list[str]:
        used_columns = {self.question_column, self.read_options.parse_answer_flag()[0], *self.fields.values()}
        names = [
            name
            for candidate in candidates
            for name in self.get_matching_columns([candidate])
            if name not in used_columns
        ]
        return [name for name in names if not any(isinstance(row.get(name), dict) for row in self.rows)]

    def find_column(
        self, kind: str, flag_value: str | None, groups: list[list[str]], excluded_columns: Sequence[str] = ()
    ) -> str:
        """Return the column for `kind`, which is "prompt" or "answer"."""
        if flag_value:
            return self.resolve_column(flag_value, f"--{kind}-column")
        group_matches = [
            [name for name in self.get_matching_columns(group) if name not in excluded_columns] for group in groups
        ]
        matches, *later_matches = [group for group in group_matches if group] or [[""]]
        if normalize_column_name(matches[0]) in GENERIC_NAMES and not self.read_options.is_v1:
            matches += [
                name
                for name in chain(*later_matches)
                if self.extract_ground_truths(name) != self.extract_ground_truths(matches[0])
            ]
        if len(matches) > 1:
            self.raise_input_error(f"the {kind} could be {' or '.join(map(repr, matches))}", f"--{kind}-column")
        return matches[0]

    def extract_ground_truths(self, column: str) -> list[str | None]:
        if normalize_column_name(column) in MULTI_ANSWER_NAMES and not self.read_options.is_v1:
            return [extract_accepted_answers(row, column) for row in self.rows]
        return [
            extract_answer(get_cell(row, column), is_solution=normalize_column_name(column) in SOLUTION_NAMES)
            for row in self.rows
        ]

    def build_prompt(self, row: Row, options: Options | None) -> str | list[Row]:
        if not self.question_column:
            return split_prompt(self.fill_template(row, "", options))[0] if self.fields else ""
        prompt, reply = split_prompt(get_cell(row, self.question_column), self.read_options.keep_reply)
        if isinstance(prompt, str):
            return self.fill_template(row, self.join_columns(row, prompt), options)
        if reply:
            row[REPLY_COLUMN] = reply
            self.names[REPLY_COLUMN] = REPLY_COLUMN
        messages = drop_nulls(prompt) if self.read_options.is_v1 else decode_tool_calls(prompt)
        conversation = get_prompt_text(messages)
        message = get_last_question(messages)
        message["content"] = self.fill_template(row, message["content"], options, conversation)
        system = format_cell(row.get(self.system_columns[0])) if self.system_columns else ""
        return to_messages(messages, None if system in conversation else system)

    def add_history(self, row: Row, prompt: str | list[Row]) -> str | list[Row]:
        """Prepend the earlier turns of Alpaca's `history`. With --prompt-template, a text in that column is omitted."""
        history = try_parse_literal(try_parse_json(row.get(self.history_column))) if self.history_column else None
        if history and not isinstance(history, list) and not self.read_options.template:
            name = self.history_column
            hint = f"add it with --prompt-template '{{{name}}}\\n\\n{{prompt}}', or omit it with '{{prompt}}'"
            raise ValueError(f"omits the column {name!r}; {hint}")
        return prepend_history(prompt, history) if isinstance(history, list) else prompt

    def join_columns(self, row: Row, question: str) -> str:
        if self.prefix_columns or self.suffix_columns:
            prefixes = [format_cell(row.get(name)).strip() for name in self.prefix_columns]
            suffixes = [format_cell(row.get(name)).strip() for name in self.suffix_columns]
            parts = [text for text in prefixes if text not in question] + [question.strip(), *suffixes]
            question = "\n\n".join(filter(None, dict.fromkeys(parts)))
        match row.get("test_list"):  # MBPP's prompts omit the name of the tested function, so append one test
            case [first, _, *_] if self.is_mbpp and str(first) not in question:
                question += f"\nYour code should pass tests such as:\n{first}"
        return question

    def fill_template(self, row: Row, question: str, options: Options | None, conversation: str = "") -> str:
        """Substitute all fields at once, so braces in the row's own text are never parsed as fields."""
        if options and set(self.fields.values()).isdisjoint(self.option_columns):
            # A complete prompt may list the options in another format, which a second list would contradict.
            has_options_in = options.has_texts_in if conversation or self.is_complete_prompt else options.has_letters_in
            if not has_options_in(conversation or question):
                question = f"{question.rstrip()}\n\n{options.listing}"
        values = {"prompt": question}
        for field, column in self.fields.items():
            values[field] = (
                options.listing if options and [column] == self.option_columns else format_cell(get_cell(row, column))
            )
        if not self.read_options.template:
            return question
        row[UNTEMPLATED_PROMPT] = "\n\n".join(filter(None, values.values()))
        return TEMPLATE_FIELD.sub(lambda match: values.get(match["name"], match["escaped"] or match[0]), self.template)

    def find_answer_column(self) -> str:
        answer_groups = [
            group for group in ANSWER_NAMES if not (self.read_options.is_v1 and group[0] in MULTI_ANSWER_NAMES)
        ]
        groups = [*answer_groups, OPTION_ANSWER_NAMES if self.option_columns else [], [REPLY_COLUMN]]
        column = self.find_column("answer", self.read_options.parse_answer_flag()[0], groups, self.option_columns)
        if column and column in (self.question_column, *self.fields.values()):
            self.raise_input_error(
                f"{column!r} cannot be both prompt and answer", "--answer-column or --prompt-template"
            )
        return column

    def convert_to_letters(
        self, ground_truths: list[str | None], column: str, lettered_options: dict[int, Options], notation: str
    ) -> None:
        """Replace each ground truth with its option's letter, using the notation that matches the entire column."""
        letters_by_row = {
            i: options.resolve_letters(ground_truth)
            for i, options in lettered_options.items()
            if (ground_truth := ground_truths[i]) and options.labels
        }
        counts = Counter(chain(*letters_by_row.values()))
        if counts["label"] == len(letters_by_row):  # labels such as 1, 2, 3 determine the index base
            del counts["from0"], counts["from1"]
        best_notation = notation or max(counts, key=counts.__getitem__, default="label")
        consistent_notations = [] if notation else [name for name in counts if counts[name] == len(letters_by_row)]
        for index, letters in letters_by_row.items():
            if not self.read_options.is_v1 and (
                best_notation not in letters or len({letters[name] for name in consistent_notations}) > 1
            ):
                reason = "is ambiguous, as is the entire column" if consistent_notations else "matches no option"
                choices = ", or ".join(f"{column}:{name} for {letters[name]}" for name in consistent_notations)
                hint = f"add --answer-column {choices or f'{column}:verbatim to keep every answer unchanged'}"
                raise InputError(f"{self.spec}, {self.locations[index]}: {ground_truths[index]!r:.40} {reason}; {hint}")
            ground_truths[index] = letters.get(best_notation, ground_truths[index])

    def normalize_decimal_commas(self, ground_truths: list[str | None], column: str, notation: str) -> None:
        """Rewrite 2,5 as 2.5 in a column that has decimal commas, and neither decimal points nor lists."""
        numbers = {
            index: match
            for index, ground_truth in enumerate(ground_truths)
            if (match := NUMBER.fullmatch(ground_truth or ""))
        }
        comma_numbers = {index: match for index, match in numbers.items() if DECIMAL_COMMA_NUMBER.fullmatch(match[2])}
        if not notation:
            evidence = [match[0] for match in comma_numbers.values() if not DECIMAL_POINT_NUMBER.fullmatch(match[2])]
            other_numbers = [match[2] for index, match in numbers.items() if index not in comma_numbers]
            if not evidence or any("," in other or DECIMAL_POINT_NUMBER.fullmatch(other) for other in other_numbers):
                return
            if not any("," in text and NON_LIST_PATTERN.search(text) for text in evidence):
                choices = f"--answer-column {column}:decimal-comma or {column}:verbatim"
                raise InputError(f"{self.spec}: {evidence[0]!r} suggests a column of decimal commas; add {choices}")
        for index, match in comma_numbers.items():
            ground_truths[index] = match[1] + re.sub(r"[.\s]", "", match[2]).replace(",", ".") + match[3]
            self.rows[index]["decimal_comma"] = True

    def validate_unused_columns(self, used_columns: list[str]) -> None:
        """Raise `InputError` if most prompts omit a column whose name suggests that it is part of the question."""
        ignored_names = list(chain(*PROMPT_NAMES)) if self.read_options.prompt_column else []
        for name, normalized_name in self.names.items():
            stem = normalized_name.rstrip("_0123456789").removesuffix("s")  # `facts` and `fact_2` are `fact`
            is_context = normalized_name in SYSTEM_NAMES + SUFFIX_NAMES + OPTION_NAMES
            is_context |= stem.rpartition("_")[2] in [*PREFIX_NAMES, "table"]
            is_unused = normalized_name not in ignored_names and name not in used_columns
            if is_unused and (is_context or stem in AMBIGUOUS_COLUMNS):
                pairs = [(format_cell(row[name]), get_prompt_text(row["prompt"])) for row in self.rows if row.get(name)]
                # A cell may also be a longer form of the prompt, as Alpaca's `text` is.
                is_included = [
                    text.strip() in prompt or prompt.strip().partition("\n")[0] in text for text, prompt in pairs
                ]
                if sum(is_included) < len(is_included) / 2:
                    hint = f"add it with --prompt-template '{{{name}}}\\n\\n{{prompt}}', or omit it with '{{prompt}}'"
                    raise InputError(f"{self.spec}: the prompts omit the column {name!r}; {hint}")


def normalize_rows(spec: str, located_rows: list[RowWithLocation], read_options: ReadOptions) -> list[Row]:
    """Add `prompt` and `answer` to the rows, in place. `get_original_columns` returns the unchanged values."""
    original_rows = [row.copy() for _, row in located_rows]
    mapping = ColumnMapping(spec, located_rows, read_options)
    prompts = []
    lettered_options: dict[int, Options] = {}  # row index -> options that its prompt lists with letters
    unlettered_options: dict[int, Options] = {}  # row index -> options that it lists without letters
    for index, (location, row) in enumerate(located_rows):
        options = (
            parse_options([get_cell(row, name) for name in mapping.option_columns]) if mapping.option_columns else None
        )
        try:
            prompts.append(mapping.add_history(row, mapping.build_prompt(row, options)))
        except ValueError as error:
            raise InputError(
                f"{spec}, {location}: the prompt ({mapping.question_column or mapping.template!r}) {error}"
            ) from None
        if options:
            is_lettered = options.has_letters_in(get_prompt_text(prompts[-1]))
            (lettered_options if is_lettered else unlettered_options)[index] = options

    column = mapping.find_answer_column()
    notation = read_options.parse_answer_flag()[1]
    ground_truths: list[str | None] = mapping.extract_ground_truths(column) if column else [None] * len(prompts)
    if notation not in ("verbatim", "decimal-comma"):
        mapping.convert_to_letters(ground_truths, column, lettered_options, notation)
    if notation in ("", "decimal-comma") and not read_options.is_v1:
        mapping.normalize_decimal_commas(ground_truths, column, notation)
    empty_locations = [location for location, value in zip(mapping.locations, ground_truths) if value is None]
    if column and empty_locations:
        summary = f"is empty in {len(empty_locations):,} row(s), first at {empty_locations[0]}"
        log_message(f"note: {spec}: column {column!r} {summary}")

    for row, original_row, prompt, ground_truth in zip(mapping.rows, original_rows, prompts, ground_truths):
        row[ORIGINAL_COLUMNS] = original_row
        if row.get("answer") not in (None, ground_truth):
            row.setdefault("raw_answer", row["answer"])
        row.update(prompt=prompt, answer=ground_truth)
    if read_options.needs_prompt and not (read_options.template or read_options.is_v1):
        # Options without letters are sufficient only if the ground truth is the text of an option.
        has_options = (lettered_options or unlettered_options) and all(
            ground_truths[i] in (None, *unlettered_options[i].texts) for i in unlettered_options
        )
        mapping.validate_unused_columns(
            [mapping.question_column, column, *(mapping.option_columns if has_options else [])]
        )
    return mapping.rows
