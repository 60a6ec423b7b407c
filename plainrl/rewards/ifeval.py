"""The `ifeval` reward: verify the 25 instruction types of IFEval (Zhou et al., arXiv 2311.07911)."""

import json
import operator
import re
from collections.abc import Callable
from functools import cache, partial
from typing import Any

from plainrl.data.rows import Row, try_parse_json, try_parse_literal
from plainrl.rewards.thinking import get_replies_after_reasoning
from plainrl.rewards.validation import validate_each_row

RELATIONS = {"less than": operator.lt, "at least": operator.ge}
FIXED_ANSWERS = ("My answer is yes.", "My answer is no.", "My answer is maybe.")
BULLET = re.compile(r"^[ \t]*(?:-|\*[^*])", re.MULTILINE)
HIGHLIGHTS = (re.compile(r"\*([^\n*]*)\*"), re.compile(r"\*\*([^\n*]*)\*\*"))
PLACEHOLDER = re.compile(r"\[[^][\n]*\]")
COMPOUND_WORD = re.compile(r"\w+(?:[-./]\w+)*")  # WELL-KNOWN and U.S.A. are one word each
# Periods that end no sentence: initials, an ellipsis, and "2. and". As in the benchmark, "e.g." ends a sentence.
NON_TERMINAL_PERIOD = re.compile(
    r"(?<![\w.])(?:U\.S|[ap]\.m|[A-Za-z]|Mrs?|Ms|Dr|Prof|St|Jr|Inc|vs)\.|\.{2,}|\d\.(?=\s+[a-z])"
)
# A sentence terminator that more text follows.
SENTENCE_BOUNDARY = re.compile(r"""[.!?](?=[\s"')\]}*:;])(?!["')\]}]*\s*\Z)""")


class IfevalReward:
    is_binary = True

    def validate_rows(self, rows: list[Row]) -> None:
        validate_each_row(rows, "instructions in IFEval's format", read_checks)

    def __call__(self, completions: list[Any], rows: list[Row], opens_thinking: list[bool | None]) -> list[Row]:
        replies = get_replies_after_reasoning(completions, opens_thinking)
        return list(map(score_reply, replies, rows, strict=True))


def score_reply(reply: str, row: Row) -> Row:
    """The fraction of the instructions that `reply` follows, and the benchmark's four accuracies.

    Loose accuracy also accepts the reply without its first line, its last line or its asterisks.
    """
    lines = reply.split("\n")
    trimmed_replies = [reply, *("\n".join(kept_lines).strip() for kept_lines in (lines[1:], lines[:-1], lines[1:-1]))]
    variants = set(filter(str.strip, trimmed_replies + [trimmed.replace("*", "") for trimmed in trimmed_replies]))
    checks = read_checks(row)
    strict = [bool(reply.strip()) and check(reply) for check in checks]
    loose = [is_followed or any(map(check, variants)) for check, is_followed in zip(checks, strict)]
    result = {"score": sum(strict) / len(strict), "prompt_strict": all(strict), "prompt_loose": all(loose)}
    return result | {"instruction_strict": strict, "instruction_loose": loose}


def reject_function_name_layout(row: Row) -> None:
    """That layout's checkers have other definitions than the benchmark's, so its names are not mapped to `CHECKS`."""
    match try_parse_json(row.get("answer")):
        case {"func_name": _}:
            raise ValueError(
                "the ground truth has a `func_name`, as in Tulu 3's RLVR-IFeval, and no built-in reward reads that "
                "layout; pass its checker as --reward file.py:function"
            )


def parse_instructions(row: Row) -> tuple[Any, Any]:
    """A row's instruction ids and the kwargs of each. Tulu's IF_multi_constraints has them in the ground truth."""
    match try_parse_literal(try_parse_json(row.get("answer"))):
        case [{"instruction_id": instruction_ids, "kwargs": kwargs}]:
            return instruction_ids, kwargs
    return try_parse_literal(row.get("instruction_id_list")), try_parse_literal(try_parse_json(row.get("kwargs")))


def read_checks(row: Row) -> list[Callable[[str], bool]]:
    """A predicate on the reply for each instruction. Raise ValueError if an instruction is invalid."""
    reject_function_name_layout(row)
    instruction_ids, kwargs_list = parse_instructions(row)
    if not (
        instruction_ids
        and isinstance(instruction_ids, list)
        and isinstance(kwargs_list, list)
        and len(instruction_ids) == len(kwargs_list)
    ):
        raise ValueError("instruction_id_list and kwargs must be non-empty lists of equal length")
    checks: list[Callable[[str], bool]] = []
    for instruction_id, raw_kwargs in zip(instruction_ids, kwargs_list):
        if str(instruction_id) not in CHECKS:
            raise ValueError(f"{instruction_id!r} is not one of IFEval's 25 instruction types")
        try:
            # A columnar format fills in the kwargs of all other instruction types as nulls.
            kwargs = {name: value for name, value in (try_parse_json(raw_kwargs) or {}).items() if value is not None}
            checks.append(partial(CHECKS[instruction_id], **kwargs))
            checks[-1]("")
            if not all(map(has_expected_type, kwargs, kwargs.values(), strict=True)):
                raise TypeError
        except TypeError, LookupError, AttributeError:
            raise ValueError(f"{instruction_id} cannot be checked with the kwargs {raw_kwargs}") from None
    return checks


def has_expected_type(name: str, value: object) -> bool:
    if name in ("keywords", "forbidden_words"):
        return isinstance(value, list) and all(isinstance(word, str) for word in value)
    return isinstance(value, int | float if re.search("num_|nth_|frequency", name) else str)


def count_occurrences(substring: str, text: str) -> int:
    return text.lower().count(substring.strip().lower())


def has_word(word: str, text: str) -> bool:
    return bool(re.search(rf"\b{re.escape(word)}\b", text, re.IGNORECASE))


def split_sections(text: str, separator: str) -> list[str]:
    """The non-empty sections of `text`, or [] if a section between two separators is empty."""
    sections = [section.strip() for section in text.split(separator)]
    return list(filter(None, sections)) if all(sections[1:-1]) else []


def has_paragraph_first_word(text: str, num_paragraphs: int, nth_paragraph: int, first_word: str) -> bool:
    paragraphs = [part.strip() for part in text.split("\n\n")]
    paragraph = dict(enumerate(paragraphs, 1)).get(nth_paragraph, "")
    actual_word = re.split(r"""[\s.,?!'"]""", paragraph.lstrip("'\""))[0]
    return actual_word.lower() == first_word.lower() and sum(map(bool, paragraphs)) == num_paragraphs


def is_json(text: str) -> bool:
    try:
        json.loads(re.sub(r"(?i)\A```(?:json)?|```\Z", "", text.strip()))
    except ValueError, RecursionError:
        return False
    return True


def is_in_language(text: str, language: str) -> bool:
    """As in the benchmark, a text without letters matches every language."""
    from langdetect import LangDetectException

    if language not in get_detector_factory().get_lang_list():
        raise LookupError(language)
    detector = get_detector_factory().create()
    detector.append(text)
    try:
        return detector.detect() == language
    except LangDetectException:
        return True


@cache
def get_detector_factory() -> Any:
    from langdetect import PROFILES_DIRECTORY, DetectorFactory

    factory = DetectorFactory()
    factory.load_profile(PROFILES_DIRECTORY)
    factory.set_seed(0)  # detection samples n-grams at random, so a borderline result would otherwise vary
    return factory


# A predicate for each instruction id. The parameters after `text` are the instruction's `kwargs`.
CHECKS: dict[str, Callable[..., bool]] = {
    "keywords:existence": lambda text, keywords: all(count_occurrences(word, text) for word in keywords),
    "keywords:forbidden_words": lambda text, forbidden_words: not any(has_word(w, text) for w in forbidden_words),
    "keywords:frequency": lambda text, keyword, relation, frequency: RELATIONS[relation](
        count_occurrences(keyword, text), frequency
    ),
    "keywords:letter_frequency": lambda text, letter, let_relation, let_frequency: RELATIONS[let_relation](
        count_occurrences(letter, text), let_frequency
    ),
    "language:response_language": is_in_language,
    "length_constraints:number_words": lambda text, relation, num_words: RELATIONS[relation](
        len(re.findall(r"\w+", text)), num_words
    ),
    "length_constraints:number_sentences": lambda text, relation, num_sentences: RELATIONS[relation](
        1 + len(SENTENCE_BOUNDARY.findall(NON_TERMINAL_PERIOD.sub("_", text))), num_sentences
    ),
    "length_constraints:number_paragraphs": lambda text, num_paragraphs: (
        len(split_sections(text, "***")) == num_paragraphs
    ),
    "length_constraints:nth_paragraph_first_word": has_paragraph_first_word,
    "detectable_content:number_placeholders": lambda text, num_placeholders: (
        len(PLACEHOLDER.findall(text)) >= num_placeholders
    ),
    "detectable_content:postscript": lambda text, postscript_marker: bool(
        count_occurrences(postscript_marker.replace(". ", "."), text.replace(". ", "."))
    ),
    "detectable_format:constrained_response": lambda text: any(answer in text for answer in FIXED_ANSWERS),
    "detectable_format:json_format": is_json,
    "detectable_format:multiple_sections": lambda text, section_spliter, num_sections: (
        len(re.findall(re.escape(section_spliter.strip()) + r"\s?\d", text)) >= num_sections
    ),
    "detectable_format:number_bullet_lists": lambda text, num_bullets: len(BULLET.findall(text)) == num_bullets,
    "detectable_format:number_highlighted_sections": lambda text, num_highlights: (
        sum(bool(content.strip()) for pattern in HIGHLIGHTS for content in pattern.findall(text)) >= num_highlights
    ),
    "detectable_format:title": lambda text: any(
        line.partition("<<")[2].rpartition(">>")[0].strip("<> ") for line in text.split("\n")
    ),
    "combination:repeat_prompt": lambda text, prompt_to_repeat: (
        text.strip().lower().startswith(prompt_to_repeat.strip().lower())
    ),
    "combination:two_responses": lambda text: (
        len(split_sections(text, "******")) == len(set(split_sections(text, "******"))) == 2
    ),
    "startend:end_checker": lambda text, end_phrase: (
        text.strip().strip('"').lower().endswith(end_phrase.strip().lower())
    ),
    "startend:quotation": lambda text: bool(re.fullmatch(r'".*"', text.strip(), re.DOTALL)),
    "change_case:capital_word_frequency": lambda text, capital_relation, capital_frequency: RELATIONS[capital_relation](
        sum(map(str.isupper, COMPOUND_WORD.findall(text))), capital_frequency
    ),
    "change_case:english_capital": lambda text: text.isupper() and is_in_language(text, "en"),
    "change_case:english_lowercase": lambda text: text.islower() and is_in_language(text, "en"),
    "punctuation:no_comma": lambda text: "," not in text,
}
