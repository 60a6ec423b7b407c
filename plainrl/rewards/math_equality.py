"""Compare an answer with the ground truth, whose type decides how: date, text, list, number or formula."""

import logging
import re
import unicodedata
import warnings
from collections.abc import Callable
from contextlib import suppress
from datetime import datetime
from fractions import Fraction
from functools import lru_cache, partial
from typing import Any

from plainrl.errors import InputError
from plainrl.processes import Worker

MAX_ANSWER_CHARS = 1000

# Currency, **bold**, LaTeX's spaces, \left and \right, \( and \), and the sign for degrees.
FORMATTING = re.compile(r"\\?[$€£]|^\*\*|\*\*\.?$|\\[!,;: ]|\\(?:left|right)\b|\\[()]|\^\{?\\circ\}?|°")
# \text{...} and similar commands, with one level of nested braces.
TEXT_COMMAND = re.compile(r"\\(?:text|textbf|textrm|mathbf|mathrm|mbox)\s*\{((?:[^{}]|\{[^{}]*\})*)\}")
NOTATION_REPLACEMENTS: dict[str, str | Callable[[re.Match[str]], str]] = {
    r"[⁻⁰¹²³⁴-⁹]+": lambda power: f"^{{{unicodedata.normalize('NFKC', power[0])}}}",
    r"(?<=\d)(?=[¼-¾⅐-⅞])": " ",  # 2½ is not 21/2
    r"[¼-¾⅐-⅞]": lambda fraction: unicodedata.normalize("NFKC", fraction[0]),
    # 1 000, with any kind of space
    r"(?<![\w.,])(?<!\d )\d{1,3}(?:[ \xa0\u2009\u202f]\d{3})+(?!/| ?\d)": lambda number: ",".join(number[0].split()),
    r"[\N{MINUS SIGN}\N{EN DASH}]|\bnegative (?=\d)": "-",
    r"\N{FRACTION SLASH}": "/",
    r"(?<=\d) and a half\b": " 1/2",
    r"π(?=[a-zA-Z])": r"\\pi ",
    r"π": r"\\pi",
    r"√(?:(\d+|[a-z])|\(([^()]*)\))": r"\\sqrt{\1\2}",  # √3 or √(x + 1)
    r"(?:°|\^\{?\\circ\}?) ?([CF])\b": r"\\text{ \1}",  # 25°C
}

# 1,000.5 (with LaTeX's commas too) or .5 or 1e3
DECIMAL = r"(?:(?:\d{1,3}(?:(?:,|\{,\}|,\\!|\\,)\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+)(?:[eE][-+]?\d+)?"
TIMES_TEN = r" ?(?:\\times|\\cdot|[x*\u00d7·]) ?10\^"  # the middle of 2.5 x 10^8
SCALES = {"dozen": 12, "hundred": 100, "thousand": 10**3, "million": 10**6, "billion": 10**9, "trillion": 10**12}
SCALE = rf" (?:{'|'.join(SCALES)})s?\b"
# x = -3/4 or 2 3/4 or 5 thousand or 50%
PLAIN_NUMBER = re.compile(
    rf"(?:[a-z] ?= ?)?(?P<sign>[-+]?) ?(?:(?P<integer>\d+) (?=\d+/))?(?P<digits>{DECIMAL})"
    rf"(?: ?/ ?(?P<denominator>0*[1-9]\d*))?(?P<scales>(?:{SCALE})*) ?(?P<percent>\\?%|percent)?"
)

# Each spelling of a unit or its prefix, in the singular, and its symbol.
UNIT_SYMBOLS = {"kilo": "k", "centi": "c", "milli": "m", "meter": "m", "metre": "m", "gram": "g", "liter": "l"}
UNIT_SYMBOLS |= {"litre": "l", "second": "s", "sec": "s", "minute": "min", "hour": "h", "hr": "h", "mph": "mi/h"}
UNIT_SYMBOLS |= {"mile": "mi", "feet": "ft", "foot": "ft", "inche": "in", "inch": "in", "pound": "lb", "per": "/"}
UNIT_SYMBOLS |= {"newton": "n", "joule": "j", "watt": "w", "volt": "v"}
# Symbols that are always units, even directly after a number: cm or m^2 or km/h.
KNOWN_UNIT = re.compile(r"(?:[kcm]?[mgls]|min|h|mi|ft|lb|day|week|month|year|dollar|cent)(?:\^\d|/\w+)*")
# After a number, these words change its meaning, so they cannot be dropped as a unit.
NON_UNIT_WORD = re.compile(
    r"\b(?:or|and|not|maybe|perhaps|than|squared|cubed|factorial|halves|thirds|(?:four|fif|ten|hundred|thousand)ths)\b"
)
POWER = r"\^\{?-?\d\}?"  # ^2 or ^{-1}
UNIT = rf"\(?(?P<word>[a-z]+)(?:[a-z ./()]|{POWER}|\\cdot)*+"  # red jars or (jars) or m s^{-1}
# An amount, which ends in a digit, a brace or a scale word, and then its unit: 3 million dollars.
QUANTITY = re.compile(rf"(?P<amount>.*?[\d}}%](?:{SCALE}| percent)*+)(?P<space> ?)(?P<unit>{UNIT})")

# The separator of list items. It excludes the comma of 1,000 and LaTeX's spaces \, and \;
SEPARATOR = re.compile(r"(?:(?:(?<!\\)[,;](?!\\!|\d{3}(?!\d))|\\q?quad|\\text\{ *(?:and|or) *\}|\b(?:and|or)\b) *)+")
# Two or more letters that are no function name, or one character above the Greek Unicode block, such as Chinese.
WORD = re.compile(r"\b(?!(?:sqrt|sin|cos|tan|log|ln|exp|pi|oo|inf)\b)[^\W\d_][^\W_]+|(?![\0-\u03ff])\w")
OPERATOR = re.compile(r"[\\^=<>]|\w ?[+*/] ?\w| - |^(?:[p-tv-z]{2}|ab|mn)$")  # or a product such as xy
# Strings that must not be evaluated: 3-1, 1.2.3, the list 2 5 9, and the name 10 Downing Street.
LITERAL_CODE = re.compile(r"\d+(?:-\d+)+|\d+(?:[/.:]\d+){2,}|-?[\d.]+(?: -?[\d.]+)+|\d+(?: [A-Z][a-z]+){2,}")
MERIDIEM = re.compile(r"(?<![a-z])[ap]\.?m\b\.?", re.IGNORECASE)
PUNCTUATION = re.compile(r"""[\s.,;:!?"'`\u2018-\u201f()\[\]{}*_。]+|-(?!\d)""")
LETTER_RUN = re.compile(r"\\?[^\W\d_]+")  # a word, a symbol or a LaTeX command
DATETIME = re.compile(r"\d:\d\d|\d[-/.]\d+[-/.]\d|\b(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)")


def is_equivalent(answer: str, ground_truth: str, any_order: bool = False) -> bool:
    if len(answer) > MAX_ANSWER_CHARS or not normalize_answer(answer):
        return False
    if is_identical(answer, ground_truth):
        return True
    if parse_datetime(ground_truth):
        if (
            parse_datetime(answer) != parse_datetime(ground_truth)
            and len(MERIDIEM.findall(f"{answer} {ground_truth}")) == 1
        ):
            # Like a unit, p.m. is optional.
            answer, ground_truth = MERIDIEM.sub("", answer), MERIDIEM.sub("", ground_truth)
        return bool(parse_datetime(ground_truth)) and parse_datetime(answer) == parse_datetime(ground_truth)
    if is_text(ground_truth):
        return not has_other_symbols(answer, ground_truth, any_order) and (
            sorted(split_words(answer)) == sorted(split_words(ground_truth))
            if any_order
            else split_words(answer) == split_words(ground_truth)
        )
    expected_items = split_items(ground_truth)
    if len(expected_items) == 1 or any_order:  # math-verify parses a list as a set
        return is_equal_value(answer, ground_truth)
    answer_items = split_items(answer) if len(split_items(answer)) > 1 else split_items(answer.strip("$ ")[1:-1])
    return len(answer_items) == len(expected_items) and all(
        map(is_equivalent, answer_items, expected_items, strict=True)
    )


def is_identical(answer: str, ground_truth: str) -> bool:
    """Whether the two differ only in formatting. Case matters, since it does in a formula."""
    return strip_formatting(answer).replace(", ", ",") == strip_formatting(ground_truth).replace(", ", ",")


def has_other_symbols(answer: str, ground_truth: str, any_order: bool) -> bool:
    """Whether case distinguishes two texts: in a genotype such as AaBb, or if no word is longer than Co or MW."""
    expected_words, words = (LETTER_RUN.findall(strip_formatting(text)) for text in (ground_truth, answer))
    # A lowercase word, such as "up", may start a sentence.
    are_symbols = all(len(word) <= 2 and word.lower() != "no" for word in expected_words) and not ground_truth.islower()
    symbols = {word for word in map(str.lower, expected_words) if are_symbols or word[::2] == word[1::2]}
    expected, actual = ([word for word in side if word.lower() in symbols] for side in (expected_words, words))
    return sorted(actual) != sorted(expected) if any_order else actual != expected


def has_case_variant(answer: str, ground_truth: str, is_symbol: Callable[[str], bool]) -> bool:
    """Whether `answer` has a symbol of `ground_truth` only in another case, as mW for MW."""
    expected, actual = (set(LETTER_RUN.findall(strip_formatting(text))) for text in (ground_truth, answer))
    variants = {symbol.lower(): symbol for symbol in actual - expected}
    pairs = [(symbol, variants[symbol.lower()]) for symbol in expected - actual if symbol.lower() in variants]
    return any(any(map(is_symbol, pair)) for pair in pairs)


def is_unit_symbol(word: str) -> bool:
    """Whether the case of `word` selects a unit or a prefix, as in Mg, mS or MPa. That of mL, Kg or PM does not."""
    is_ambiguous = word.lower() not in ("l", "ml", "am", "pm", "in", "ft", "hr") and word[0].lower() not in "kc"
    return is_ambiguous and (len(word) <= 2 or (len(word) == 3 and not word[1:].islower() and not word.isupper()))


def normalize_notation(text: str) -> str:
    """Convert Unicode and other notations to one LaTeX form, so that 4π is not parsed as the number 4."""
    for pattern, replacement in NOTATION_REPLACEMENTS.items():
        text = re.sub(pattern, replacement, text)
    return text


@lru_cache(maxsize=1000)
def strip_formatting(answer: str) -> str:
    """Remove currency, bold, spacing, degrees, and the brackets or quotes around a letter."""
    answer = TEXT_COMMAND.sub(r" \1", FORMATTING.sub("", normalize_notation(answer)))
    answer = " ".join(answer.split()).rstrip(".")
    return re.sub(r"""^[("']([a-zA-Z])[)"']$""", r"\1", answer)


def normalize_answer(answer: str) -> str:
    return strip_formatting(answer).lower()


def split_items(text: str) -> list[str]:
    """The items of a list. A separator inside brackets belongs to its item."""
    parts, start = [], 0
    for separator in SEPARATOR.finditer(text[:MAX_ANSWER_CHARS]):
        part = text[start : separator.start()]
        if sum(map(part.count, "([{")) == sum(map(part.count, ")]}")):
            parts.append(part)
            start = separator.end()
    return [part.strip(" $") for part in [*parts, text[start:]] if part.strip(" $")] or [text]


@lru_cache(maxsize=1000)
def is_text(ground_truth: str) -> bool:
    """Whether to compare as text: `ground_truth` has words other than units, or is a date, a time or a code."""
    if (
        parse_datetime(ground_truth)
        or LITERAL_CODE.fullmatch(normalize_answer(ground_truth))
        or LITERAL_CODE.fullmatch(ground_truth)
    ):
        return True
    amounts = [split_unit(item)[0] for item in split_items(ground_truth)]
    return any(WORD.search(a) and not parse_plain_number(a) for a in amounts) and not OPERATOR.search(
        TEXT_COMMAND.sub(r"\1", ground_truth)
    )


def split_words(text: str) -> list[str]:
    """The words of `text`, without case, punctuation, a leading article or the "and" of a list."""
    text = PUNCTUATION.sub(" ", unicodedata.normalize("NFKC", normalize_answer(text)))
    return re.sub(r"^(?:the|an?) | and | & ", " ", text.strip().casefold()).split()


def parse_datetime(text: str) -> list[str]:
    """A date or time, or [] for other text. Parse with two default dates, so an omitted field matches no value."""
    text = normalize_answer(text).strip("*")
    if DATETIME.search(text) and re.search(r"\d", text):
        from dateutil.parser import parse

        with suppress(ValueError, ArithmeticError):
            defaults = [datetime(2000, 1, 1), datetime(2004, 3, 2)]
            return [parse(text, default=default).isoformat() for default in defaults]
    return []


def is_equal_value(answer: str, ground_truth: str) -> bool:
    amount, unit = split_unit(answer)
    expected_amount, expected_unit = split_unit(ground_truth)
    if expected_unit.startswith("(") and not KNOWN_UNIT.fullmatch(normalize_unit(expected_unit)):
        expected_unit = ""  # the parentheses of "12 (jars)" hold a label, not a unit
    if unit and expected_unit and normalize_unit(unit) != normalize_unit(expected_unit):
        return False
    if unit and expected_unit and has_case_variant(answer, ground_truth, is_unit_symbol):
        return False
    if NON_UNIT_WORD.search(unit) and not expected_unit:
        return False
    values, expected_values = parse_plain_number(amount), parse_plain_number(expected_amount)
    if values and expected_values:
        pairs = [(values[0], expected_values[0]), (values[-1], expected_values[-1])]
        # The tolerance accepts 0.333333 for 1/3, but not 0.0000001 for 0.
        return any(abs(a - b) <= min(Fraction(1, 10**6), abs(b) / 10**5) for a, b in pairs)
    # math-verify equates E with e, and ignores the case of a symbol's name, as in \Delta.
    if not unit and has_case_variant(answer, ground_truth, lambda word: len(word) == 1 or word.startswith("\\")):
        return False
    return any(is_equal_formula(a, b) for a in get_latex_variants(answer) for b in get_latex_variants(ground_truth))


def split_unit(answer: str) -> tuple[str, str]:
    """The normalized amount and its trailing unit, as in `12 \\text{ cm}`, `12 jars` or `12 (jars)`."""
    text = normalize_answer(re.sub(r"~|\\,(?!\d)", " ", answer))
    if len(text) <= MAX_ANSWER_CHARS and (parts := QUANTITY.fullmatch(text)):
        # The letters of 5x and 2 sin x are not units, nor are the constants e and i in upright type.
        word = parts["word"]
        is_upright = word not in ("e", "i") and re.search(rf"\\(?:text|mathrm|mbox)\W*{word}\b", answer.lower())
        is_word = parts["space"] and len(word) > 2 and WORD.match(word)
        if is_upright or is_word or KNOWN_UNIT.fullmatch(normalize_unit(parts["unit"])):
            return parts["amount"], parts["unit"]
    return text, ""


def normalize_unit(unit: str) -> str:
    """Map `square centimeters` and `cm^{2}` to the same symbol. Units are never converted."""
    unit = re.sub(r"(?<=[a-z]{2})s\b|[.(){}]|\\cdot", "", unit)
    unit = re.sub(r"\b(?:square|sq) (\w+)", r"\1^2", unit)
    unit = re.sub(r"\bcubic (\w+)", r"\1^3", unit)
    unit = re.sub("|".join(UNIT_SYMBOLS), lambda word: UNIT_SYMBOLS[word[0]], unit)
    return re.sub(r"(\w+) ?\^-(\d)", r"/\1^\2", unit).replace("^1", "").replace(" ", "")


def parse_plain_number(answer: str) -> list[Fraction]:
    """The value of a plain number, or [] for anything else. A percentage has two: 50% is 50 and 0.5."""
    if len(answer) > MAX_ANSWER_CHARS:
        return []
    answer = re.sub(r" ?\\[dt]?frac\{(\d+)\}\{(\d+)\}", r" \1/\2", answer).strip()
    answer = re.sub(rf"{TIMES_TEN}(?:[{{(] ?([-+]?\d+) ?[)}}]|([-+]?\d+))", r"e\1\2", answer)
    number = PLAIN_NUMBER.fullmatch(answer)
    if not number or re.search(r"e[-+]?\d{4}", answer):  # 1e999999999 would exhaust the memory
        return []
    value = Fraction(re.sub(r"[{,}\\!]", "", number["digits"])) / int(number["denominator"] or 1)
    value += int(number["integer"] or 0)
    for scale in number["scales"].split():
        value *= SCALES[scale.removesuffix("s")]
    if number["sign"] == "-":
        value = -value
    return [value, value / 100] if number["percent"] else [value]


def get_latex_variants(formula: str) -> list[str]:
    """Rewrite `formula` as LaTeX that math-verify parses correctly. 2e-1 has two variants: 0.2, and 2e minus 1."""

    def unwrap_text(text: re.Match[str]) -> str:
        """math-verify drops trailing text as a unit, which would hide the 30 of `2 \\text{ h } 30 \\text{ min}`."""
        remainder = re.sub(POWER, "", text.string[text.start() :])
        return text[1] if text[1] in ("e", "i") or re.search(r"\d", remainder) else text[0]

    amount, unit = split_unit(formula)
    if unit.startswith("(") and parse_plain_number(amount):
        formula = amount
    for word, scale in SCALES.items():
        formula = re.sub(rf"\\text\{{ *{word}s?\b[^{{}}\d]*\}}| {word}s?\b", rf" \\times {scale}", formula)
    # Rewrite a mixed number, such as 2 3/4.
    formula = re.sub(r"(?<![\d.^_])(\d+) (\d+)/(\d+)", r"\1\\frac{\2}{\3}", TEXT_COMMAND.sub(unwrap_text, formula))
    scientific = re.sub(r"(?<=\d)[eE]\+?(-?)0*(\d+)", r" \\times 10^{\1\2}", formula)
    return list(dict.fromkeys([scientific, formula]))


@lru_cache(maxsize=10_000)
def is_equal_formula(answer: str, ground_truth: str) -> bool:
    try:
        return WORKER.call(answer, ground_truth)
    except TimeoutError:
        return False
    except OSError as error:
        raise InputError(f"the math reward cannot compare formulas: {error}") from error


def load_math_verify() -> Callable[[str, str], bool]:
    """Return the comparison function. It runs in a child process, since no Python timer can interrupt 9^9^9."""
    logging.disable()
    warnings.simplefilter("ignore")
    from latex2sympy2_extended.latex2sympy2 import ConversionConfig
    from math_verify import LatexExtractionConfig, grader, parse, parser, verify
    from sympy import UnevaluatedExpr

    def is_numerically_equal(expected: Any, answer: Any, *precision: int) -> bool:
        """Add a relative tolerance, since math-verify rounds and so treats all tiny values as equal."""
        if not is_equal_when_rounded(expected, answer, *precision):
            return False
        # A matrix's entries were already compared by this function, and a percentage has two values.
        if expected.is_Matrix or expected.has(UnevaluatedExpr) or answer.has(UnevaluatedExpr):
            return True
        expected, answer = expected.doit().evalf(30), answer.doit().evalf(30)
        if not (expected.is_number and answer.is_number):
            return False  # math-verify then simplifies their difference, which is exact
        return expected == answer or bool(abs(expected - answer) <= abs(expected) / 10**5)

    def parse_formula(formula: str) -> list[object]:
        config = LatexExtractionConfig(boxed_match_priority=0)
        return parse(f"\\boxed{{{formula}}}", [config], "no_fallback", "first_match", parsing_timeout=None)

    # `parse` has no parameter for the conversion's options.
    parser.latex2sympy = partial(parser.latex2sympy, conversion_config=ConversionConfig(lowercase_symbols=False))
    is_equal_when_rounded, grader.sympy_numeric_eq = grader.sympy_numeric_eq, is_numerically_equal
    verify(parse_formula(r"\frac{x}{2}"), parse_formula(r"\sqrt{2}"), timeout_seconds=None)  # warm up the parser
    return lambda answer, ground_truth: bool(
        verify(parse_formula(ground_truth), parse_formula(answer), timeout_seconds=None)
    )


WORKER = Worker(load_math_verify, cpu_seconds=1.5, memory_bytes=2 << 30)
