"""A tokenized prompt with its row of the dataset."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass

from plainrl.data.messages import append_to_question, get_last_question, get_prompt_text
from plainrl.data.rows import Row


@dataclass(slots=True)
class Prompt:
    ids: list[int]  # the input of both the sampler and the trainer
    row: Row  # `prompt`, `answer` and every other column
    source: str  # the short name of its dataset
    verify: Callable[[str, Row], float] | None = None  # a built-in task's verifier, of a completion and the row
    opens_thinking: bool | None = None  # whether it ends inside a reasoning block; None if it was never rendered

    @property
    def text(self) -> str:
        """The contents of its messages, without the chat template."""
        return get_prompt_text(self.row["prompt"])

    @property
    def question(self) -> str:
        """The content of the last user message."""
        return get_last_question(self.row["prompt"])["content"]

    @property
    def fingerprint(self) -> bytes:
        """A hash of `text` that ignores case and whitespace. Sorting by it is a shuffle that no seed changes."""
        return hashlib.blake2b(" ".join(self.text.lower().split()).encode(), digest_size=12).digest()

    @property
    def problem_key(self) -> tuple[bytes, str]:
        """Equal for duplicates of one problem. Equal prompts with different answers are different problems."""
        return self.fingerprint, str(self.row.get("answer"))

    def build_hinted_row(self, hint: str) -> Row:
        """A copy of `row` with `hint` appended to the last user message."""
        return self.row | {"prompt": append_to_question(self.row["prompt"], hint)}
