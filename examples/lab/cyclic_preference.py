"""A preference with a cycle, for `plainrl nash_mp`: no answer is best, and the equilibrium mixes three residues."""

import re
from typing import Any


def get_residue(text: str) -> int | None:
    numbers = re.findall(r"[0-9]+", text)
    return sum(map(int, numbers[-1])) % 3 if numbers else None  # a number and its digit sum are equal modulo 3


def compare_residues(completions: list[str], opponent: list[str], **_: Any) -> list[float]:
    """A last number beats the residue below it, modulo 3, as in rock-paper-scissors. Any number beats none."""

    def compare(own: int | None, other: int | None) -> float:
        if own == other:
            return 0.5
        return float(other is None or (own is not None and (own - other) % 3 == 1))

    return [compare(get_residue(own), get_residue(other)) for own, other in zip(completions, opponent)]
