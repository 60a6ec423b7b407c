"""Recognise the same problem in two datasets, even if a template or a fixed instruction surrounds it in either."""

import operator
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from functools import cached_property
from itertools import chain, pairwise, takewhile

from plainrl.data.prompt import Prompt
from plainrl.data.rows import UNTEMPLATED_PROMPT

MIN_SUBSTRING_LENGTH = 40  # a shorter prompt, such as 2 + 3, is often a substring of a different problem
MIN_CORE_LENGTH = 8  # a shorter core, such as the 7 of `Is 7 odd?` and `Is 7 prime?`, is an operand


def compute_fingerprint(text: str) -> bytes:
    return Prompt([], {"prompt": text}, "").fingerprint


def normalize_text(text: str) -> str:
    return " ".join(text.lower().split())


def find_common_prefix(texts: Collection[str]) -> str:
    first, last = min(texts), max(texts)
    return first[: sum(takewhile(bool, map(operator.eq, first, last, strict=False)))]


def find_affix_lengths(texts: Collection[str]) -> set[tuple[int, int]]:
    """The lengths of the prefix and suffix that all `texts` share, once in whole words and once in whole lines."""
    if len(texts) < 2:
        return set()
    prefix, suffix = find_common_prefix(texts), find_common_prefix([text[::-1] for text in texts])
    # A greedy match that ends at the last boundary. `suffix` is reversed, so the same pattern applies to it.
    patterns = [re.compile(r"(?s)(.*[^A-Za-z0-9])?"), re.compile(r"(?s)(.*\n)?")]
    lengths = {(len(pattern.findall(prefix)[0]), len(pattern.findall(suffix)[0])) for pattern in patterns}
    return lengths - {(0, 0)}


def get_full_texts(prompt: Prompt) -> Iterator[str]:
    """The prompt's text, and the same without --prompt-template and without a system message."""
    yield prompt.text
    if untemplated := prompt.row.get(UNTEMPLATED_PROMPT):
        yield untemplated
    match prompt.row["prompt"]:
        case [{"role": "system"}, {"role": "user", "content": str(question)}] if len(question) >= MIN_SUBSTRING_LENGTH:
            yield question


class ProblemIndex:
    """The keys that identify the problems of one dataset.

    A core is a prompt without the prefix and suffix that its whole dataset shares. Two prompts are the same problem if
    a full text of one equals a full text or a core of the other, or if their cores and their answers are equal.
    """

    def __init__(self, prompts: Sequence[Prompt]) -> None:
        self.prompts = prompts

    @cached_property
    def entry_indices(self) -> list[int]:
        """For each prompt, the index of its first exact duplicate, so that repeated rows are hashed once."""
        first_indices: dict[tuple[str, str], int] = {}
        keys = ((prompt.text, str(prompt.row.get("answer"))) for prompt in self.prompts)
        return [first_indices.setdefault(key, index) for index, key in enumerate(keys)]

    @cached_property
    def full_texts(self) -> dict[int, list[str]]:
        return {index: list(get_full_texts(self.prompts[index])) for index in dict.fromkeys(self.entry_indices)}

    @cached_property
    def keys(self) -> dict[int, tuple[list[bytes], list[bytes], list[bytes]]]:
        """The fingerprints of each entry's full texts, of its cores, and of its cores with its answer."""
        affix_lengths = find_affix_lengths({texts[0] for texts in self.full_texts.values()})
        keys = {}
        for index, texts in self.full_texts.items():
            cores = [texts[0][start : max(len(texts[0]) - end, 0)] for start, end in affix_lengths]
            keys_by_core = {core: compute_fingerprint(core) for core in map(str.strip, cores) if core}
            answer = self.prompts[index].row.get("answer")
            answered_keys = [
                compute_fingerprint(f"{key.hex()} {answer}")
                for core, key in keys_by_core.items()
                if answer is not None and len(core) >= MIN_CORE_LENGTH
            ]
            keys[index] = list(map(compute_fingerprint, texts)), list(keys_by_core.values()), answered_keys
        return keys

    @cached_property
    def fingerprints(self) -> list[bytes]:
        """`Prompt.fingerprint` of each prompt."""
        return [self.keys[index][0][0] for index in self.entry_indices]

    def get_stored_keys(self, indices: Collection[int] | None = None) -> set[bytes]:
        """The keys to store for the prompts at `indices`. A core's is reversed, so that it matches only a full text."""
        stored_keys: set[bytes] = set()
        for index in self.keys if indices is None else {self.entry_indices[index] for index in indices}:
            full_keys, core_keys, answered_keys = self.keys[index]
            stored_keys.update(full_keys, answered_keys, [key[::-1] for key in core_keys])
        return stored_keys

    def match_stored_keys(self, stored_keys: set[bytes]) -> set[bytes]:
        """The fingerprints of the prompts whose problems have `stored_keys`."""
        return {
            full_keys[0]
            for full_keys, core_keys, answered_keys in (self.keys.values() if stored_keys else ())
            if not stored_keys.isdisjoint(chain(full_keys, core_keys, answered_keys, (k[::-1] for k in full_keys)))
        }

    def match_substrings(self, texts: Collection[str]) -> set[bytes]:
        """The fingerprints of the prompts that contain a long text of `texts`, outside the lines that all share."""
        # Each text is indexed by its rarest pair of words. The outer words may be joined to an instruction's quotes.
        pairs_by_text = {
            text: list(pairwise(text.split()[1:-1]))
            for text in map(normalize_text, texts)
            if len(text) >= MIN_SUBSTRING_LENGTH
        }
        pair_counts = Counter(chain.from_iterable(pairs_by_text.values()))
        texts_by_pair = defaultdict(list)
        for text, pairs in pairs_by_text.items():
            if pairs:
                texts_by_pair[min(pairs, key=pair_counts.__getitem__)].append(text)
        if not texts_by_pair:
            return set()
        own_texts = {full_texts[0] for full_texts in self.full_texts.values()}
        start = find_common_prefix(own_texts).rfind("\n") + 1 if len(own_texts) > 1 else 0  # few-shot examples
        matches = set()
        for index, full_texts in self.full_texts.items():
            words = full_texts[0][start:].lower().split()
            if pairs_found := texts_by_pair.keys() & pairwise(words):
                own_text = " ".join(words)
                if any(contains_words(own_text, text) for pair in pairs_found for text in texts_by_pair[pair]):
                    matches.add(self.keys[index][0][0])
        return matches

    def match_problems(self, other: ProblemIndex, indices: Collection[int] | None = None) -> set[bytes]:
        """The fingerprints of the prompts that have a problem of `other`, or of its prompts at `indices`."""
        entries = other.full_texts if indices is None else {other.entry_indices[index] for index in indices}
        texts = [text for index in entries for text in other.full_texts[index]]
        return self.match_stored_keys(other.get_stored_keys(indices)) | self.match_substrings(texts)


def contains_words(text: str, substring: str) -> bool:
    """Whether `substring` occurs in `text` without splitting a word or a number."""
    before, match, after = text.partition(substring)
    boundaries = (before[-1:] + substring[0], substring[-1] + after[:1])
    return bool(match) and not any(len(pair) == 2 and pair.isalnum() for pair in boundaries)


def find_overlap(prompts: Sequence[Prompt], datasets: Sequence[Sequence[Prompt]]) -> list[bool]:
    """For each of `prompts`, whether its problem is in one of `datasets`."""
    index = ProblemIndex(prompts)
    matches = set().union(*(index.match_problems(ProblemIndex(dataset)) for dataset in datasets))
    return [fingerprint in matches for fingerprint in index.fingerprints]
