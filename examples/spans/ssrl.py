"""The reward of SSRL (arXiv 2508.10874): 0.9 * exact match + 0.1 * format. papers/ssrl.diff has the command."""

import re
import string
from typing import Any

BLOCK = r"<{0}>(?!\s*<)[^<]+</{0}>\s*"  # its content is not blank, and has no tag
THINK, SEARCH, INFORMATION, ANSWER = map(BLOCK.format, ("think", "search", "information", "answer"))
FORMAT = re.compile(f"{THINK}(?:{THINK}|{SEARCH}{INFORMATION})*{ANSWER}")


def normalize_answer(text: str) -> list[str]:
    words = text.lower().translate(str.maketrans("", "", string.punctuation)).split()
    return [word for word in words if word not in ("a", "an", "the")]


def self_search(solution_str: str, extracted_answer: str, extra_info: dict[str, Any]) -> float:
    answers = re.findall(r"<answer>([^<]*)</answer>", solution_str)
    accepted_answers = map(normalize_answer, extra_info.get("accepted_answers") or [extracted_answer])
    is_match = bool(answers) and normalize_answer(answers[-1]) in accepted_answers
    return 0.9 * is_match + 0.1 * bool(FORMAT.fullmatch(solution_str.strip()))
