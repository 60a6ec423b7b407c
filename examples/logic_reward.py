"""Logic-RL's reward (arXiv 2502.14768), for Knights and Knaves puzzles, with the values of the authors' code.

The format has 1 or -1. The answer adds 2 if correct, -1.5 if wrong, and -2 if it is incomplete or malformed.
The ground truth is text such as `Zoey is a knave, and Ethan is a knight`. The format is that of `--reward format`.
"""

import re

from plainrl.rewards.thinking import is_well_formatted

ROLE_STATEMENT = re.compile(r"(\w+)\s+is\s+a\s+(knight|knave)\b")


def knights_and_knaves(solution_str: str, extracted_answer: str, opens_thinking: bool | None = None) -> float:
    if not (expected := dict(ROLE_STATEMENT.findall(str(extracted_answer).lower()))):
        raise ValueError(f"the ground truth {extracted_answer!r} has no statement such as 'Zoey is a knave'")
    if not is_well_formatted(solution_str, opens_thinking):
        return -1 - 2
    answer = solution_str.rpartition("<answer>")[2].lower()
    roles = dict(ROLE_STATEMENT.findall(answer))
    if roles.keys() != expected.keys() or len(re.findall("knight|knave", answer)) != len(expected):
        return 1 - 2
    return 1 + (2 if roles == expected else -1.5)
