"""The reasoning-pattern reward (arXiv 2505.22653), which rewards reasoning phrases and never checks the answer.

--reward task examples/pattern_reward.py:reasoning_patterns --reward-weights 0 1

Each phrase that occurs adds 1/20, up to a total of 1, and the fraction of repeated 20-grams is subtracted. The phrases
are our choice. The authors also give 0 to a text without a final answer. Use coin_flip_reward.py as a control.
"""

import re
from collections import Counter

PHRASES = [
    *["to begin", "first", "second", "next", "then", "after that", "finally", "step by step", "we need", "the goal"],
    *["because", "since", "therefore", "thus", "hence", "it follows", "which means", "this gives", "so we", "implies"],
    *[
        "wait",
        "hmm",
        "however",
        "instead",
        "alternatively",
        "another way",
        "a mistake",
        "try",
        "again",
        "on reflection",
    ],
    *["check", "verify", "confirm", "notice", "recall", "suppose", "assume", "for example", "in other words", "indeed"],
]


def reasoning_patterns(solution_str: str) -> float:
    text = solution_str.lower()
    phrase_count = sum(bool(re.search(rf"\b{phrase}\b", text)) for phrase in PHRASES)
    words = text.split()
    ngram_counts = Counter(tuple(words[start : start + 20]) for start in range(len(words) - 19))
    repeated_fraction = sum(count > 1 for count in ngram_counts.values()) / max(1, ngram_counts.total())
    return max(0.0, min(1.0, phrase_count / 20) - repeated_fraction)
