"""The contamination probe: a model that has memorised a question can continue it from a prefix."""

import re
from collections.abc import Sequence
from statistics import fmean

from plainrl.runs.logs import Record


def split_question(question: str, fraction: float) -> tuple[str, list[str]] | None:
    """The first `fraction` of the words, with their original spacing, and the other words. None for a single word."""
    words = list(re.finditer(r"\S+", question))
    if len(words) < 2:
        return None
    count = min(max(1, round(fraction * len(words))), len(words) - 1)
    return question[: words[count - 1].end()], [word[0] for word in words[count:]]


def compute_rouge_l(reference: Sequence[str], candidate: Sequence[str]) -> float:
    """The F1 score of the longest common subsequence of two lists of words."""
    lengths = [0] * (len(candidate) + 1)  # for the words of `reference` so far, and each prefix of `candidate`
    for reference_word in reference:
        previous = list(lengths)
        for index, word in enumerate(candidate):
            is_match = word == reference_word
            lengths[index + 1] = previous[index] + 1 if is_match else max(previous[index + 1], lengths[index])
    return 2 * lengths[-1] / (len(reference) + len(candidate))


def has_answer(text: str, answer: str) -> bool:
    """Whether `answer` occurs in `text`, and is not part of a longer word or number."""
    return bool(re.search(rf"(?<![\w-])(?<!\d[.,]){re.escape(answer)}(?!\w|[.,]\d)", text))


def score_continuation(remainder: list[str], continuation: str, answer: str | None) -> Record:
    """Compare as many words as `remainder` has. The answer counts only after them, since a question may contain it."""
    words = continuation.split()
    compared, following = words[: len(remainder)], " ".join(words[len(remainder) :])
    return {
        "exact_match": float(compared == remainder),
        "rouge_l": compute_rouge_l(remainder, compared),
        "answer_match": float(has_answer(following, " ".join(answer.split()))) if answer else None,
    }


def average_scores(scores: list[Record]) -> Record:
    """The mean of each score over the questions that have it."""
    columns = {
        name: [s[name] for s in scores if s[name] is not None] for name in ("exact_match", "rouge_l", "answer_match")
    }
    return {name: fmean(values) if values else None for name, values in columns.items()}
