"""Extract a completion's final answer, according to the type of the ground truth, and compare the two."""

import ast
import re
import warnings
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import lru_cache, partial
from itertools import zip_longest
from typing import NamedTuple

from plainrl.data.columns import find_closing_brace
from plainrl.rewards import math_equality
from plainrl.rewards.math_equality import (
    MAX_ANSWER_CHARS,
    TEXT_COMMAND,
    is_equivalent,
    is_identical,
    normalize_answer,
    parse_plain_number,
    split_items,
    split_words,
)
from plainrl.rewards.math_text import (
    COPULAS,
    HEDGE_WORD,
    extract_claims,
    find_stating_sentence,
    get_first_sentence,
    get_words,
    is_quoted_number,
)
from plainrl.rewards.thinking import strip_reasoning

BOX = re.compile(r"\\(?:boxed|fbox)(?:\s*\{| +([^\s${]+))")  # "\boxed{", or all of "\boxed 7"
MARKER = re.compile(
    r"####(?= *[-$\\]*\.?\d| *\(?[A-J]\)? *$)(?! *\d+\. +\w)"  # "#### 5", but not a Markdown heading
    r"|####(?=[^\n#]{1,80}\s{0,9}\Z)"  # or anything short on the last line
    r"|<answer>|^A:|\b(?:answer|correct option|correct choice)s are\b:?"
    r"|\b(?:answer|(?:correct|right|best) (?:option|choice))\**(?: is\b\**:?| ?[:=])",  # "answer is", "Answer:"
    re.IGNORECASE | re.MULTILINE,
)
JSON_ANSWER = re.compile(r'"answer": *(?:"([^"\n]*)"|([-\w.]+))')  # "answer": "C" or "answer": 42
MARKER_PREFIX = re.compile(r"\b(?:the|my|our|final|correct)[\s*]*$", re.IGNORECASE)  # the words before "answer is"
# A label before the value inside a box: \textbf{(B)} or \text{Total cost: }
VALUE_LABEL = re.compile(r"^\\text(?:bf)?\{(?:\([A-E]\)|[A-Za-z ]+:) ?\}(?:\\? )*(?=[-\d\\])")
SENTENCE_END = re.compile(r"[.!](?:\s|$)|\n")
FULL_STOP = re.compile(r"[^A-Z][.!?](?:\s|$)|。")  # but not the period of an initial

SIGN = r"(?:(?<![\w)}-])-(?:\\?[$€£])?)?"  # the hyphen of 3-5 is not a sign
BRACE_GROUP = r"\{(?:[^{}]|\{[^{}]*\})*\}"  # {...}, with one level of braces inside
COMMAND = rf"\\(?:[dt]?frac|sqrt|pi)(?:{BRACE_GROUP})*"  # \frac{1}{2} or \sqrt{3} or \pi
# A complete number in prose, so that one component of it is not matched alone.
NUMBER = re.compile(
    r"(?<![a-z]\^)(?<![a-z]\^\{)"  # not the 2 of cm^2
    rf"{SIGN}(?:\d{{1,9}} (?=\d+/\d))?(?:{math_equality.DECIMAL}|{COMMAND})"  # -5, or the "2 3" of 2 3/4
    # \pi or /4 or :30 or x 10^8
    rf"(?:{COMMAND}|(?:[/^]|:(?!00)|{math_equality.TIMES_TEN})(?:-?{math_equality.DECIMAL}|{BRACE_GROUP}|\(-?\d+\)))*"
    r"(?:[a-z]\b(?!\^))?"  # 5x or 5k
    rf"(?:(?! dozen){math_equality.SCALE})*(?:\\?%)?"  # million or %, but a question often asks how many dozen
)
# $...$ or \(...\) or \[...\], but not the prices in "$5 and $6"
FORMULA = re.compile(r"\$\$?(?!\s*\d[\d,.]* [a-z]{2})([^$]+)\$\$?(?!\d)|\\[(\[]((?:(?!\\[(\[]).)+?)\\[)\]]", re.S)
PROSE = re.compile(r"(?<![\\a-zA-Z{])(?!sin|cos|tan|log|sqrt|pi\b)[a-zA-Z]{2,}")  # a word that is not mathematics

# The text between two candidates of one answer list: "5, 6" or "5 and 6" or "5 apples, or maybe 6".
CANDIDATE_SEPARATOR = re.compile(
    r"(?:[ ,;$*&]|\\[][() ,;\\]|\\q?quad|</answer>|\band\b)*"  # only punctuation, LaTeX's spaces and "and"
    rf"|[^\d=]{{0,20}}{HEDGE_WORD}[^\d=]{{0,20}}",  # or a few words that include a hedge word
    re.IGNORECASE,
)
# The "x =" or "x_1 =" before a value, but not the end of "2x =" or "2 + x =".
VARIABLE = re.compile(r"(?<![-+*/\w])(?<![-+*/] )([a-zA-Z])(?:_\{?\w\}?)? ?= ?$")

# A question may ask for a set, such as an equation's roots. ASKS_FOR_ORDER takes precedence.
ASKS_FOR_SET = re.compile(
    r"\b(?:roots|solutions|zeroe?s|x-intercepts|any order|eigenvalues|(?:what|which|possible|find the) values"
    r"|the set of|(?:find|determine|compute|enter|list|name|give|are) all"
    r"|solve(?: for| the (?:\w+ )?equation|:? [^a-z]))"
    r"|(?:\^\{?\d|\|)[^=]{0,40}= ?-?\d",  # an equation with a power or an absolute value
    re.IGNORECASE,
)
ASKS_FOR_ORDER = re.compile(
    r"\b(?:(?:sort|order|arrange|rank) (?:the|these|them|\d+)|respectively|in turn|and then the|(?:a|de)scending"
    r"|sorted|reversed?|(?:alphabet|chronolog)ically|in (?!any )(?:\w+ ){0,2}order(?! to)"
    r"|(?:(?:small|larg|great|low|high|old|young|earli|short|long)est|least) (?:first|to)|left to|top to|first to)\b",
    re.IGNORECASE,
)
# The values of multiple unknowns are ordered: "solve for x and y".
MULTIPLE_UNKNOWNS = re.compile(
    r"(?i:solve for|values of|find) \W{0,3}[a-zA-Z]\W{0,3}(?:,| and) \W{0,3}[a-zA-Z]\b|\bsystem\b"
)

OPTION_LABEL = r"(?:\([A-Ja-j]\)|[A-J][).:](?!\w))"  # (B) or B) or B: or B., which the option's text may follow
# A bare letter must be delimited: the A of "A total of 9" and the C of "C + 1" are not options.
BARE_OPTION = r"[A-J](?= *(?:$|[\r\n,;!/&])| +[A-J]\b| \(| - [A-Za-z]{2}| +(?:since|because|as|which|or|and|are)\b)"
# An option at the start of a statement, as in "Option: B".
LEADING_OPTION = re.compile(rf"(?i:(?:the )?(?:answer|option|choice)s?(?: is)?:? )?({OPTION_LABEL}|{BARE_OPTION})")
DECLARED_CORRECT = re.compile(
    r"\b[A-J](?=[)*]* is (?:correct|the (?:correct|right|answer))\b)"  # (B) is the correct one
    r"|\b(?:is|to) option \W{0,3}[A-J]\b"  # which is option (B)
)
MULTIPLE_OPTIONS = re.compile(r"(?:[A-J(), ;]|\b[a-j]\b|and)+")  # a ground truth with multiple options: AC or A, C
OPTION_LINE = re.compile(r"^[ \t]*\(?([A-J]) ?[).:] *(\S.*)", re.MULTILINE)  # a question's line "B. Paris"
# Additional options are adjacent to the first, follow a hedge word, or have their own labels.
ADJACENT_OPTIONS = re.compile(rf"(?:(?:[ ,;/&]|\n(?!\n)|and\b|[Oo]ption\b)+(?:{OPTION_LABEL}|{BARE_OPTION}))*")
HEDGED_OPTION = re.compile(
    rf"\b(?i:or|maybe|perhaps|possibly)\b[^.]{{0,20}}?(?<![\w'])(?:{OPTION_LABEL}|{BARE_OPTION})"
)
LABELLED_OPTION = re.compile(r"(?<!\S)(?:\(?[A-J][):]|[A-J]\.(?= \d)|(?<=\n)[A-J]\.|(?<=and )[A-J]\.)")
EXPLANATION_START = re.compile(r"\b(?:since|because|not)\b|\n\n")  # the text after it may name incorrect options
BOOLEAN_VALUES = {"yes": "true", "true": "true", "no": "false", "false": "false"}
BOOLEAN_WORD = re.compile(r"\b(yes|true|no|false)\b(?![ -](?!or\b|and\b)\w)")  # but not the "no" of "no one"
DAY_FIRST = re.compile(r"\b(\d\d?)[-/.](\d\d?)[-/.](\d{4})\b")

Candidate = tuple[int, int, str]  # start, end, content
Extractor = Callable[[str], str | None]  # returns the answer in a text


class GroundTruth(NamedTuple):
    text: str
    any_order: bool  # whether it is a list whose items may come in any order
    letters: set[str]  # the correct options of a multiple-choice question


def score(
    completion: str, ground_truth: str, strict: bool = False, thinking: bool = False, question: str = ""
) -> float:
    """Return 1 or 0. `question` provides the multiple-choice options, and whether the order of a list matters."""
    reply = normalize_reply(completion, thinking)
    if re.search("(?i)dd[-/.]mm", question):  # the default date order is month first
        reply, ground_truth = (DAY_FIRST.sub(r"\3-\2-\1", text) for text in (reply, ground_truth))
    return float(
        any(is_correct(reply, accepted, strict, question) for accepted in parse_ground_truths(ground_truth, question))
    )


def is_correct(reply: str, ground_truth: GroundTruth, strict: bool, question: str) -> bool:
    is_label = ground_truth.letters and (not question or are_options_listed(ground_truth.letters, question))
    fold_case: Callable[[str], str] = str.lower if is_label else str  # an option's label has no case, unlike a symbol

    def is_match(answer: str) -> bool:
        return is_equivalent(fold_case(answer), fold_case(ground_truth.text), ground_truth.any_order)

    if not strict and len(reply) <= MAX_ANSWER_CHARS and is_identical(fold_case(reply), fold_case(ground_truth.text)):
        return True
    if ground_truth.letters and (
        selected := extract_final_options(reply, strict, allow_multiple=len(ground_truth.letters) > 1)
    ):
        return set(selected.split(", ")) == ground_truth.letters
    if ground_truth.letters and (options := dict(OPTION_LINE.findall(question))):
        # Match an option by its text. Do not fall back to the last number, or a reply that repeats all options would
        # select the last one.
        answer = append_unit(find_answer(reply, strict, str, extract_marked_answer, str) or "", reply)
        if {letter for letter, text in options.items() if is_equivalent(answer, text)} == ground_truth.letters:
            return True
    if normalize_answer(ground_truth.text) in BOOLEAN_VALUES and (
        boolean := find_answer(reply, strict, extract_boolean, extract_boolean, extract_boolean)
    ):
        return boolean == BOOLEAN_VALUES[normalize_answer(ground_truth.text)]
    if math_equality.is_text(ground_truth.text):
        find_sentence = partial(
            find_stating_sentence, question=question, ground_truth=ground_truth.text, is_match=is_match
        )
        statement = find_answer(reply, strict, str, get_first_sentence, find_sentence) or ""
        return any(map(is_match, extract_claims(statement, question)))
    extractors = partial(extract_marked_answer, question=question), partial(extract_last_value, question=question)
    return is_match(VALUE_LABEL.sub("", append_unit(find_answer(reply, strict, str, *extractors) or "", reply)))


def are_options_listed(letters: Iterable[str], question: str) -> bool:
    return all(re.search(rf"(?i)\b{letter} ?[).:]", question) for letter in letters)


def extract_answer(completion: str, strict: bool = False, thinking: bool = False) -> str | None:
    """The last box, else the text after the last marker, else the last number or formula.

    `strict` requires a box, #### or <answer>. `thinking` means that the prompt opened <think>.
    """
    return find_answer(normalize_reply(completion, thinking), strict, str, extract_marked_answer, extract_last_value)


@lru_cache(maxsize=10_000)  # an evaluation votes once overall and once for each dataset, and samples repeat
def extract_vote(text: str, thinking: bool = False) -> object:
    """A hashable form of the final answer that is equal for equal answers, or "" if there is none."""
    reply = normalize_reply(text, thinking)
    statement = find_answer(reply, False, str, get_first_sentence, lambda _: None) or ""
    is_name = len(statement.split()) <= 3 and math_equality.is_text(statement)  # Apollo 11 must not count as 11
    answer = extract_final_options(reply, False, False) or (
        " ".join(split_words(statement)) if is_name else extract_answer(reply)
    )
    answer = normalize_answer(extract_boolean(answer or reply) or answer or "")
    return tuple(parse_plain_number(math_equality.split_unit(answer)[0])) or answer.replace(" ", "")


def find_majority(texts: list[str], thinking: bool = False) -> int | None:
    """The index of the first text with the most frequent final answer, or None if no text has an answer."""
    votes = [extract_vote(text, thinking) for text in texts]
    counts = Counter(filter(None, votes))
    return votes.index(counts.most_common(1)[0][0]) if counts else None


@lru_cache(maxsize=10_000)
def parse_ground_truths(ground_truth: str, question: str = "") -> list[GroundTruth]:
    """The accepted answers. Values, ["2", "5"], form one answer; names, ["Ada", "Lovelace"], are also aliases."""
    parts = [ground_truth]
    if re.match(r"""\[\s*["']""", ground_truth):
        with suppress(SyntaxError, ValueError), warnings.catch_warnings(action="ignore"):  # such as for "\pi"
            parts = [str(part).strip() for part in ast.literal_eval(ground_truth)]
    elif re.fullmatch(r"\[[^][]*\]", ground_truth) and len(split_items(ground_truth[1:-1])) > 2:
        parts = [ground_truth[1:-1]]  # a list; with two items, it would be an interval
    # Reduce a worked solution to its final answer.
    parts = [
        math_equality.normalize_notation(find_answer(part, False, str, extract_marked_answer, str) or part)
        for part in parts
    ]
    joined = ", ".join(parts)
    # A JSON object needs a custom reward.
    if re.match(r'\{"[^"]*": ', ground_truth) or not any(map(normalize_answer, parts)):
        return []

    is_list = len(split_items(joined)) > 1
    asks_for_order = ASKS_FOR_ORDER.search(question)
    asks_for_set = is_list and ASKS_FOR_SET.search(question) and not MULTIPLE_UNKNOWNS.search(question)
    # The items are separate strings, formulas or equations, as in x=1, y=2.
    has_independent_items = len(parts) > 1 or re.search(r"\$.*\$.*\$.*\$|[=<>]|\\[lg]eq?\b|\bor\b", ground_truth)
    has_duplicates = len(set(split_items(joined))) < len(split_items(joined))
    is_ordered = asks_for_order or has_duplicates
    any_order = is_list and not is_ordered and bool(asks_for_set or has_independent_items)
    letters = re.findall("[A-Z]", re.sub(r"\band\b", "", normalize_answer(joined)).upper())
    are_listed = are_options_listed(letters, question)
    are_options = len(letters) == len(set(letters)) > 1 and (are_listed or len(parts) == len(letters))
    is_variable = question and not are_listed and joined.islower()  # g, which must not match G
    if (re.fullmatch("[a-j]", normalize_answer(joined)) and not is_variable) or (
        are_options and not is_ordered and MULTIPLE_OPTIONS.fullmatch(joined)
    ):
        return [GroundTruth(joined, True, set(letters))]
    are_names = len(parts) > 1 and any(len(part) > 2 and math_equality.is_text(part) for part in parts)
    aliases = parts if are_names and not asks_for_order and not asks_for_set else []
    return [GroundTruth(joined, any_order, set()), *(GroundTruth(alias, False, set()) for alias in aliases)]


def has_ground_truth(row: dict[str, object]) -> bool:
    return row.get("answer") is not None and bool(parse_ground_truths(str(row["answer"])))


def is_prose(ground_truth: str) -> bool:
    """Whether `ground_truth` consists of full sentences, which no answer will match verbatim."""
    texts = [answer.text for answer in parse_ground_truths(ground_truth)]
    return any(FULL_STOP.search(text) and len(math_equality.WORD.findall(text)) > 10 for text in texts)


def normalize_reply(completion: str, thinking: bool) -> str:
    """The text after the reasoning block, in the notation that the extractors expect."""
    text = math_equality.normalize_notation(strip_reasoning(completion, thinking) or "")
    text = JSON_ANSWER.sub(r"Answer: \1\2\n", text)
    return re.sub(r"\\boxed\{\s*\}", "", text)  # an echo of the instruction


def find_answer(
    reply: str, strict: bool, extract_boxed: Extractor, extract_marked: Extractor, extract_unmarked: Extractor
) -> str | None:
    """Search in the same order for every answer type: the last box, after the last marker, then the unmarked text."""
    if BOX.search(reply):
        return extract_boxed(extract_boxed_answer(reply) or "") or None
    marked = extract_after_markers(reply, strict, extract_marked)
    return marked if marked or strict else extract_unmarked(reply)


def extract_boxed_answer(text: str) -> str | None:
    boxes: list[Candidate] = []
    position = 0
    while box := BOX.search(text, position):
        end = box.end() if box[1] else find_closing_brace(text, box.end())
        if end is None:
            return None
        boxes.append((box.start(), end, box[1] or text[box.end() : end - 1]))
        position = end
    return select_candidate(text.replace("\n", " "), boxes, -1)


def extract_after_markers(text: str, strict: bool, extract: Extractor) -> str | None:
    """Apply `extract` to the text after the last marker, and after the previous marker to detect a hedge."""
    markers = [marker for marker in MARKER.finditer(text) if not strict or marker[0] in ("####", "<answer>")]
    marked: list[Candidate] = []
    for marker, following in zip_longest(markers[-2:], markers[-2:][1:]):
        rest = text[marker.end() : following.start() if following else None][:MAX_ANSWER_CHARS]
        answer = extract(rest)
        if not answer and not following:
            return None
        is_prefix_only = following and answer and MARKER_PREFIX.search(answer) and not re.search(HEDGE_WORD, rest)
        if answer and not is_prefix_only:  # such as the first marker of "Answer: The answer is 7"
            marked.append((marker.start(), marker.end() + rest.find(answer) + len(answer), answer))
    return select_candidate(text.replace("\n", " "), marked, -1)


def extract_marked_answer(text: str, question: str = "") -> str | None:
    """Parse the text after a marker: a formula, a number at the start or end of a sentence, or a few words."""
    text, end_tag, _ = text.lstrip(" \t\r\n:*").partition("</answer>")
    if end_tag:
        text = text.replace("\n", " ")
    if FORMULA.match(text):
        return select_candidate(text, find_formulas(text), 0)
    sentence = SENTENCE_END.split(text)[0].strip()
    bare = sentence.strip("$€£*")
    leading_match = NUMBER.match(bare)
    is_alone = leading_match and leading_match[0] == bare.partition(" (")[0]  # "18" or "18 (9 x 2)"
    precedes_words = leading_match and PROSE.search(bare) and "=" not in bare  # "18 dollars for 9 eggs"
    if is_alone or precedes_words:
        return select_candidate(text, find_numbers(text), 0)
    if not PROSE.search(sentence):
        return sentence
    if len(sentence.split()) > 3 and find_numbers(text[len(sentence) :]):  # the marker starts a chain of thought
        return None
    return extract_last_value(sentence, question) or sentence


def append_unit(answer: str, reply: str) -> str:
    """Append to a plain number the unit that follows it in `reply`, so that 12 m does not match 12 cm."""
    if not parse_plain_number(answer):
        return answer
    following = reply.rpartition(answer)[2][:MAX_ANSWER_CHARS]
    unit = re.match(rf"[$}}]? ((?:square |cubic )?[a-zA-Z]+(?:{math_equality.POWER}|/\w+| per \w+)*)", following)
    if unit and math_equality.KNOWN_UNIT.fullmatch(math_equality.normalize_unit(unit[1].lower())):
        return f"{answer} {unit[1]}"
    return answer


def find_numbers(text: str) -> list[Candidate]:
    """Every number that is not negated, unlike the 6 in "5, not 6"."""
    candidates = [(number.start(), number.end(), number[0]) for number in NUMBER.finditer(text)]
    return [number for number in candidates if not text.endswith(("not ", "not $"), 0, number[0])]


def find_formulas(text: str) -> list[Candidate]:
    return [(formula.start(), formula.end(), formula[1] or formula[2]) for formula in FORMULA.finditer(text)]


def extract_last_value(text: str, question: str = "") -> str | None:
    """The last number or formula. A formula's result is a single candidate, so the 1 of $\\pi + 1$ is not one."""
    results: list[Candidate] = []
    remaining = list(text)
    for start, end, formula in find_formulas(text):
        last_side = re.split(r"(?<![<>])(?<! !)=|\\approx", formula)[-1]  # do not split at <= or !=
        result = (formula if re.search(HEDGE_WORD, formula) else last_side).strip(" \n.,")
        is_mathematics = (
            NUMBER.search(result) and not PROSE.search(TEXT_COMMAND.sub("", result)) and "&=" not in formula
        )
        if is_mathematics and not parse_plain_number(math_equality.split_unit(result)[0]):
            start = text.rindex(result, start, end)
            results.append((start, end, result))
            remaining[start:end] = "_" * (end - start)
    candidates = sorted(results + find_numbers("".join(remaining)))
    while question and len(candidates) > 1 and is_repeated_given(text, candidates[-2], candidates[-1], question):
        candidates.pop()
    return select_candidate(text, candidates, -1)


def is_repeated_given(text: str, previous: Candidate, last: Candidate, question: str) -> bool:
    """Whether `last` only repeats the question after the result `previous`, as in "He earns $240 in 4 weeks"."""
    between = text[previous[1] : last[0]]
    words = get_words(between)
    if "=" in between or SENTENCE_END.search(between) or is_same_answer_list(text, previous, last):
        return False
    if not words or COPULAS.intersection(words) - {"by"} or any(mark in between for mark in ",;:。"):
        return False  # `last` is an operand, or is in another clause
    is_previous_bold = between.count("**") == 1 and not text.startswith("**", last[1])
    return is_quoted_number(last[2], text[last[1] : last[1] + 100], question, is_unit_required=not is_previous_bold)


def select_candidate(text: str, candidates: list[Candidate], index: int) -> str | None:
    """The first (0) or last (-1) candidate, joined with those listed beside it, so a hedge matches no single value."""
    ordered = candidates if index == 0 else candidates[::-1]
    selected = ordered[:1]
    for candidate in ordered[1:]:
        if not is_same_answer_list(text, *sorted([selected[-1], candidate])):
            break
        selected.append(candidate)
    contents = [content.strip() for _, _, content in sorted(selected)]
    return ", ".join(contents if len(set(contents)) > 1 else contents[:1]) or None


def is_same_answer_list(text: str, left: Candidate, right: Candidate) -> bool:
    start, end, _ = left
    between = TEXT_COMMAND.sub(r" \1 ", text[end : right[0]])
    first = VARIABLE.search(text, max(0, start - 10), start)
    second = VARIABLE.search(between)
    if second and (BOX.match(text, start) or (first and first[1] == second[1])):  # x = 2 or x = 5
        between = between[: second.start()]
    return bool(CANDIDATE_SEPARATOR.fullmatch(between))


def extract_final_options(reply: str, strict: bool, allow_multiple: bool) -> str | None:
    """The options that `reply` selects, as in "A, C". If the last box has none, search the text from that box on."""
    if allow_multiple:
        reply = re.sub(r"\b[A-J]{2,10}\b", lambda letters: ", ".join(letters[0]), reply)
        reply = re.sub(r"""\\[{}]|[]["'、]""", " ", reply)  # they may be written as a list or a set
    if BOX.search(reply) and not extract_options(extract_boxed_answer(reply) or ""):
        reply = re.split(r"\\(?=boxed|fbox)", reply)[-1]
    return find_answer(reply, strict, extract_options, extract_options, extract_unmarked_options)


def extract_options(statement: str) -> str | None:
    """The leading option letter, and any listed with it. A hedge appends "?", which matches no ground truth."""
    text = strip_markup(statement)
    leading_match = LEADING_OPTION.match(text)
    if not leading_match:
        return None
    rest = text[leading_match.end() :]
    starts_option_text = len(leading_match[1]) > 1 and re.match(r" +[A-J] and ", rest)  # (D) A and B
    adjacent = None if starts_option_text else ADJACENT_OPTIONS.match(rest)
    labels = [
        leading_match[1],
        adjacent[0] if adjacent else "",
        *LABELLED_OPTION.findall(EXPLANATION_START.split(rest)[0]),
    ]
    letters = dict.fromkeys(re.findall(r"\b[A-J]\b", " ".join(labels).upper()))
    return ", ".join([*letters, "?"] if HEDGED_OPTION.search(rest.partition("\n\n")[0]) else letters)


def extract_unmarked_options(reply: str) -> str | None:
    """With no box or marker, an option must be alone on the last line, be declared correct, or start the reply."""
    lines = reply.strip().split("\n")
    is_alone = [bool(re.fullmatch(r"\W*[A-J]\W*", line)) for line in ["", *lines][-2:]]
    if is_alone == [False, True]:
        return extract_options(lines[-1])
    if declarations := DECLARED_CORRECT.findall(reply):
        return ", ".join(phrase[-1] for phrase in declarations)
    enumerates_options = any(map(extract_options, lines[1:]))
    return None if enumerates_options else extract_options(reply)


def extract_boolean(statement: str) -> str | None:
    """The leading yes or no, as "true" or "false". If the statement has both values, list both."""
    claim = EXPLANATION_START.split(strip_markup(statement).lower())[0]
    if not BOOLEAN_WORD.match(claim):
        return None
    return ", ".join(dict.fromkeys(BOOLEAN_VALUES[word] for word in BOOLEAN_WORD.findall(claim)))


def strip_markup(statement: str) -> str:
    """Remove LaTeX and Markdown markup, leading whitespace and colons, and everything from </answer> on."""
    text = re.sub(r"\\q?quad|\\ |~", " ", TEXT_COMMAND.sub(r" \1", statement[:MAX_ANSWER_CHARS]))
    return math_equality.FORMATTING.sub("", text.replace("**", "")).partition("</answer>")[0].lstrip(" \t\r\n:")
