"""UR2 (arXiv 2508.06165): offer search only on hard prompts, and summarise the passages. See ur2.toml.

This is based on the abstract. The authors' code also selects the search instruction by a prompt's difficulty. Our
choices: hard means a pass rate under 0.5 without search, the reward is an exact match, and there is one RL stage.
"""

import os
from typing import Any

from plainrl.chat_client import ChatClient
from plainrl.data.rows import Row
from plainrl.environments.built_in import Step
from plainrl.environments.search import Corpus, Search
from plainrl.stages import load_pass_rates

CORPUS = Corpus(os.environ["CORPUS"])
SUMMARIZER = ChatClient() if "CHAT_URL" in os.environ else None  # without one, the policy reads the passages
HARD_THRESHOLD = 0.5


def mark_hard_prompts(run_directory: str) -> list[Row]:
    return [
        {"prompt": result.prompt, "answer": result.answer, "can_search": result.pass_rate < HARD_THRESHOLD}
        for result in load_pass_rates(run_directory)
    ]


class SelectiveSearch(Search):
    def __init__(self) -> None:
        super().__init__(CORPUS)

    def reset(self, seed: int, row: Row) -> tuple[list[Row], dict[str, Any]]:
        self.can_search = row.get("can_search", True)  # evaluation rows have no such column
        if not self.can_search:
            self.INSTRUCTION = "\n\nTo finish, write <answer>yours</answer>."
        return super().reset(seed, row)

    def step(self, action: str) -> Step:
        result = super().step(action if self.can_search else action.replace("<search>", ""))
        if not (SUMMARIZER and result[0].startswith("<information>")):
            return result
        request = f"Summarise what these passages say about the query, in one sentence.\n\n{action}\n{result[0]}"
        summary, _ = SUMMARIZER.generate_reply([{"role": "user", "content": request}])
        return f"<information>{summary}</information>", *result[1:]
