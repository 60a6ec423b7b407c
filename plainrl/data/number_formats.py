"""Display a number or a date in a spreadsheet's number format (ECMA-376, 18.8.31), with US separators.

An unsupported format raises `ValueError`.
"""

import re
from datetime import date, datetime, time, timedelta
from decimal import ROUND_HALF_UP, Decimal, localcontext
from fractions import Fraction

TOKEN = re.compile(r'(?i)"[^"]*"|[\\_*].|\[[^\]]*\]|general|am/pm|y+|m+|d+|h+|s+|.')
# The spreadsheet displays these in the locale of the computer, so the file does not determine their text.
SYSTEM_DATE_FORMAT = re.compile(r"mm-dd-yy|m/d/yy h:mm|\[\$-(F[48]00|x-sys\w+)\].*")
PLACEHOLDERS = re.compile(r"[#0?](?:[#0?,. /\d]|[Ee][+-])*(?<! )|\.[#0?]+")
DECIMAL_PATTERN = re.compile(r"([#?,]*[0,]*?)(?:\.(0*)([#?]*))?(,*)(?:[Ee]\+(0+))?")
FRACTION_PATTERN = re.compile(r"([#0] +)?[#?0]+/(?:([#?]+)|([1-9]\d*))")
DATE_DIRECTIVES = {"yy": "%y", "yyyy": "%Y", "mmm": "%b", "mmmm": "%B", "ddd": "%a", "dddd": "%A", "am/pm": "%p"}


def round_to_displayed_digits(value: float) -> Decimal:
    return Decimal(f"{value:.15g}")


def split_sections(number_format: str) -> list[list[str]]:
    """The tokens of the sections for positive numbers, negative numbers and zero."""
    sections: list[list[str]] = [[]]
    for token in TOKEN.findall(number_format):
        if token == ";":
            sections.append([])
        else:
            sections[-1].append(token)
    return [section for section in sections[:3] if "@" not in section] or [["General"]]


def format_literal(token: str) -> str:
    if currency := re.fullmatch(r"\[\$([^-]*)(-.*)?\]", token):
        return currency[1]
    if re.fullmatch(r"[_*].|\[[A-Za-z]{3,}\d*\]", token):  # padding or a colour
        return ""
    if token[0] in '"\\':
        return token[1:].removesuffix('"') if token[0] == '"' else token[1:]
    if token[0] in "[#0" or (token.isascii() and token.isalpha()):
        raise ValueError(token)
    return token.replace("?", "")


def format_fraction(number: Decimal, pattern: re.Match[str]) -> str:
    has_integer_part, denominator_placeholders, fixed_denominator = pattern.groups()
    if fixed_denominator:
        denominator = int(fixed_denominator)
        numerator = int((number * denominator).to_integral_value())
    else:
        fraction = Fraction(number).limit_denominator(10 ** len(denominator_placeholders) - 1)
        numerator, denominator = fraction.as_integer_ratio()
    if not has_integer_part:
        return f"{numerator}/{denominator}"
    integer_part, numerator = divmod(numerator, denominator)
    return f"{integer_part or ''} {numerator}/{denominator}".lstrip() if numerator else str(integer_part)


def format_digits(number: Decimal, placeholders: str) -> str:
    """Format a non-negative `number` by `placeholders`, such as #,##0.00."""
    if fraction_match := FRACTION_PATTERN.fullmatch(placeholders):
        return format_fraction(number, fraction_match)
    if not (match := DECIMAL_PATTERN.fullmatch(placeholders)):
        raise ValueError(placeholders)
    integer_pattern, required, optional, scaling_commas, exponent_pattern = match.groups("")
    number = number.scaleb(-3 * len(scaling_commas))
    precision, exponent = len(required + optional), ""
    if exponent_pattern:
        if integer_pattern != "0":
            raise ValueError(placeholders)
        text, _, power = f"{number or 0.0:.{precision}E}".partition("E")
        exponent = f"E{int(power):+0{len(exponent_pattern) + 1}d}"
    else:
        text = f"{number:{',' if ',' in integer_pattern else ''}.{precision}f}"
    integer_part, _, decimals = text.partition(".")
    integer_part = integer_part.lstrip("0").zfill(integer_pattern.count("0"))
    decimals = decimals.rstrip("0").ljust(len(required), "0")
    return integer_part + ("." + decimals if decimals else "") + exponent or "0"


def format_number(value: float, number_format: str) -> str:
    number = round_to_displayed_digits(value)
    if number_format == "General":
        return f"{number:f}"
    sections = split_sections(number_format)
    index = 1 if number < 0 and len(sections) > 1 else 2 if number == 0 and len(sections) > 2 else 0
    tokens = sections[index]
    magnitude = abs(number).scaleb(2 * tokens.count("%"))
    # One character for each token, so that a match's indices are token indices.
    outline = "".join(token if len(token) == 1 else "#" if token.lower() == "general" else "_" for token in tokens)
    match = PLACEHOLDERS.search(outline)
    if not match or not match[0].strip("?"):  # only text, such as the dash of an accounting format
        return "".join(map(format_literal, tokens)).strip()
    with localcontext(rounding=ROUND_HALF_UP):
        is_general = tokens[match.start()].lower() == "general"
        digits = f"{magnitude:f}" if is_general else format_digits(magnitude, match[0])
    prefix, suffix = ("".join(map(format_literal, part)) for part in (tokens[: match.start()], tokens[match.end() :]))
    sign = "-" if number < 0 and index == 0 and digits.strip("0.,") else ""
    return sign + (prefix + digits + suffix).strip()


def format_date(value: date | time | timedelta, number_format: str) -> str:
    if SYSTEM_DATE_FORMAT.fullmatch(number_format):
        return str(value).removesuffix(" 00:00:00")
    if isinstance(value, timedelta):
        elapsed_seconds, moment = round(value.total_seconds()), datetime.min + value
    else:
        elapsed_seconds = 0
        moment = datetime.combine(date.min, value) if isinstance(value, time) else datetime(*value.timetuple()[:6])
    tokens = split_sections(number_format)[0]
    codes = [token.lower() for token in tokens]
    hour = (moment.hour - 1) % 12 + 1 if "am/pm" in codes else moment.hour
    fields = {"d": moment.day, "h": hour, "m": moment.month, "s": moment.second}
    parts = []
    for index, code in enumerate(codes):
        if code in DATE_DIRECTIVES:
            parts.append(moment.strftime(DATE_DIRECTIVES[code]))
        elif elapsed := re.fullmatch(r"\[([hms])\1?\]", code):
            parts.append(str(elapsed_seconds // {"h": 3600, "m": 60, "s": 1}[elapsed[1]]).zfill(len(code) - 2))
        elif code[0] in fields and len(code) <= 2:
            # `m` means minutes after hours or before seconds.
            is_minute = code[0] == "m" and (
                re.search(r"h\W*$", "".join(codes[:index])) or re.match(r"\W*s", "".join(codes[index + 1 :]))
            )
            parts.append(str(moment.minute if is_minute else fields[code[0]]).zfill(len(code)))
        else:
            parts.append(format_literal(tokens[index]))
    return "".join(parts).strip()
