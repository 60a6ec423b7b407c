"""Sanitise user text for output: redact secrets, and escape it for Markdown and spreadsheets."""

import html
import re

from plainrl.errors import escape_control_characters

REDACTED = "hidden"
SECRET_NAME = r"[\w-]*(?:token|key|secret|password|credentials?|authorization)"
SECRET_FLAG = re.compile(rf"--{SECRET_NAME}", re.IGNORECASE)
# In each pattern, the secret is what follows the first group.
SECRETS_IN_TEXT = [
    rf"(^--{SECRET_NAME}=).+",
    rf"""(["']{SECRET_NAME}["']\s*:\s*["'])[^"']+""",  # in JSON
    r"(\w://)[^/@\s]+(?=@)",  # a URL's user and password
    r"""(\w://[^?\s]+\?)[^\s"']+""",  # a URL's query
]


def redact_secrets(arguments: list[str]) -> list[str]:
    """Replace passwords, tokens and keys in a command's arguments with REDACTED."""
    redacted = []
    for previous, argument in zip(["", *arguments], arguments):
        if SECRET_FLAG.fullmatch(previous) and not argument.startswith("--"):
            argument = REDACTED
        for pattern in SECRETS_IN_TEXT:
            argument = re.sub(pattern, rf"\1{REDACTED}", argument, flags=re.IGNORECASE)
        redacted.append(argument)
    return redacted


def collapse_whitespace(text: str) -> str:
    return escape_control_characters(" ".join(text.split()))


def escape_markdown(text: str) -> str:
    """Escape Markdown and HTML. An underscore between alphanumeric characters is not markup, so it is kept."""
    escaped = re.sub(r"[\\`*\[\]|~$]|(?<![A-Za-z0-9])_|_(?![A-Za-z0-9])", r"\\\g<0>", collapse_whitespace(text))
    return html.escape(escaped, quote=False)


def escape_spreadsheet_cell(text: str) -> str:
    """Prefix an apostrophe if a spreadsheet would evaluate `text` as a formula."""
    text = collapse_whitespace(text)
    return f"'{text}" if text.startswith(("=", "+", "-", "@")) else text
