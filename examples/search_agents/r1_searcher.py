"""R1-Searcher (arXiv 2503.05592): first reward searching at all, and then only the answer. See r1_searcher.toml.

The rewards are those of the authors' code. Our choices: the tags and the BM25 index of `--environment search`, an exact
match in the first stage, and that an episode is malformed unless each turn is one action and the last is an answer.
"""

import os
import re
from collections import Counter
from typing import Any

from plainrl.environments.built_in import Step
from plainrl.environments.search import Corpus, Search, normalize_answer

CORPUS = Corpus(os.environ["CORPUS"])
ACTION = re.compile(r"[^<]*<(search|answer)>([^<]+)</\1>\s*")  # optional reasoning, and one pair of tags


def compute_f1(words: list[str], expected_words: list[str]) -> float:
    return 2 * (Counter(words) & Counter(expected_words)).total() / max(len(words) + len(expected_words), 1)


class AnswerStage(Search):
    """The second stage: the answer's F1, less 2 if the episode is malformed."""

    def __init__(self) -> None:
        super().__init__(CORPUS)
        self.has_invalid_turn = False
        self.total_reward = 0.0

    def compute_reward(self, is_correct: bool, f1: float, is_malformed: bool) -> float:
        return f1 - 2 * is_malformed

    def step(self, action: str) -> Step:
        """The rewards sum to that of an episode that ends here, so reaching --max-turns avoids no penalty."""
        observation, exact_match, is_answered, _, _ = super().step(action)
        self.has_invalid_turn |= not ACTION.fullmatch(action)
        answer = re.findall(r"<answer>(.*?)</answer>", action, re.DOTALL)[0] if is_answered else ""
        f1 = max(compute_f1(normalize_answer(answer), expected) for expected in self.ground_truths)
        previous_total = self.total_reward
        self.total_reward = self.compute_reward(bool(exact_match), f1, self.has_invalid_turn or not is_answered)
        info: dict[str, Any] = {"exact_match": exact_match, "tool_calls": self.call_count}
        return observation, self.total_reward - previous_total, is_answered, False, info


class RetrievalStage(AnswerStage):
    """The first stage: 1 or -1 for the answer, 0.5 for a search and 0.5 for the format."""

    def compute_reward(self, is_correct: bool, f1: float, is_malformed: bool) -> float:
        return (1 if is_correct else -1) + 0.5 * (self.call_count > 0) + 0.5 * (not is_malformed)
