"""The `search` environment."""

import re
import unicodedata
from collections.abc import Callable
from functools import partial
from itertools import filterfalse
from typing import Any

from plainrl.data.files import read_rows_with_locations
from plainrl.data.messages import append_to_question
from plainrl.data.rows import Row
from plainrl.environments.built_in import MAX_OUTPUT_CHARACTERS, Step, ToolOptions
from plainrl.errors import InputError
from plainrl.rewards.math_equality import normalize_notation
from plainrl.rewards.math_reward import has_ground_truth
from plainrl.rewards.validation import require_in_rows

# The scripts in which spaces do not delimit words: Thai to Myanmar, Khmer, kana, Han and Hangul.
UNSPACED_RUN = re.compile(
    r"([\u0e00-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af\U00020000-\U0003ffff]+)"
)
# Punctuation that changes an answer: inside a number, as in 3.5 or 1/2; before one, as in -5; and in C# or B-.
SIGNIFICANT_PUNCTUATION = re.compile(r"((?<=\d)[-./:](?=\d)|(?<![\w.])(?:-\.?|\.)(?=\d)|(?<=\w)[-#](?!\w))")


class Corpus:
    """A BM25 index of passages. The first line of each passage is its title."""

    def __init__(self, path: str) -> None:
        import bm25s

        self.passages: list[str] = []
        for location, row in read_rows_with_locations(path, {"contents"}):
            if not isinstance(row.get("contents"), str) or not split_words(row["contents"]):
                raise InputError(f"{path}, {location}: a passage needs `contents`, with its title as line 1")
            self.passages.append(row["contents"])
        self.index = bm25s.BM25(k1=0.9, b=0.4, method="lucene")
        self.index.index(list(map(split_words, self.passages)), show_progress=False)

    def search(self, query: str) -> str:
        """Return the three highest-scoring passages that share a word with `query`."""
        count = min(3, len(self.passages))
        [indices], [scores] = self.index.retrieve([split_words(query)], k=count, show_progress=False)
        results = [self.passages[index].partition("\n") for index, score in zip(indices, scores) if score > 0]
        lines = [f"Doc {rank}(Title: {title}) {text}" for rank, (title, _, text) in enumerate(results, 1)]
        return "\n".join(lines)[:MAX_OUTPUT_CHARACTERS]


def split_words(text: str) -> list[str]:
    """The index terms: words or, in a script without spaces, each character and each pair of adjacent ones."""
    parts = UNSPACED_RUN.split(unicodedata.normalize("NFKC", text).lower())
    ngrams = [run[i : i + size] for run in parts[1::2] for size in (1, 2) for i in range(len(run) - size + 1)]
    return re.findall(r"\w+", " ".join(parts[::2])) + ngrams


class Search:
    """Search-R1 (arXiv 2503.09516). A turn's first pair of tags is its action, and an exact match has reward 1."""

    INSTRUCTION = "\n\nTo look something up, write <search>a query</search>. To finish, write <answer>yours</answer>."

    def __init__(self, corpus: Corpus) -> None:
        self.corpus = corpus
        self.call_count = 0

    def reset(self, seed: int, row: Row) -> tuple[list[Row], dict[str, Any]]:
        answers = row.get("accepted_answers") or [row["answer"]]
        self.ground_truths = [normalize_answer(str(answer)) for answer in answers]
        return append_to_question(row["prompt"], self.INSTRUCTION), {}

    def step(self, action: str) -> Step:
        match = re.search(r"<(search|answer)>(.*?)</\1>", action, re.DOTALL)
        if not match:
            return self.INSTRUCTION.strip(), 0.0, False, False, {}
        if match[1] == "answer":
            return "", float(normalize_answer(match[2]) in self.ground_truths), True, False, {}
        self.call_count += 1
        results = self.corpus.search(match[2])
        return f"<information>{results}</information>", 0.0, False, False, {"tool_calls": self.call_count}


def normalize_answer(answer: str) -> list[str]:
    """Return the lowercase words without punctuation or articles, unless that would leave none, as for `A`."""
    text = unicodedata.normalize("NFKC", normalize_notation(answer)).casefold()
    text = "".join(character for character in text if unicodedata.category(character) != "Sc")  # currency signs
    text = re.sub(r"(?<=\d),(?=\d{3}(?!\d))", "", text)  # 1,000 is 1000
    parts = SIGNIFICANT_PUNCTUATION.split(re.sub(r"(?<=\d),(?=\d)", " ", text))  # but 3,5 is not 35
    parts[::2] = ["".join(filterfalse(is_punctuation, part)) for part in parts[::2]]
    words = "".join(parts).split()
    return [word for word in words if word not in ("a", "an", "the")] or words or answer.split()


def is_punctuation(character: str) -> bool:
    return unicodedata.category(character).startswith("P") or character in "`\N{MODIFIER LETTER APOSTROPHE}"


def load_environment(options: ToolOptions) -> tuple[Callable[[], Search], Callable[..., Any]]:
    try:
        require_in_rows(options.rows, "an answer", has_ground_truth, "name its column with --answer-column")
    except ValueError as error:
        raise InputError(f"--environment search {error}") from None
    return partial(Search, Corpus(str(options.corpus))), map
