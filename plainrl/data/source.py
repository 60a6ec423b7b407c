"""The datasets of a run, and the options for reading them."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from plainrl.data.prompt import Prompt
from plainrl.data.rows import Row
from plainrl.models.loading import ModelSource


@dataclass(frozen=True)
class DataSource:
    """The fields are the flags of the same names. Each method imports its loader, so unused ones never load."""

    model: str
    trust_remote_code: bool = False
    dataset: tuple[Any, ...] = ()
    eval_dataset: tuple[Any, ...] = ()
    prompt_column: str | None = None
    answer_column: str | None = None
    prompt_template: str | None = None
    system_prompt: str | None = None
    chat_template_kwargs: str = "{}"
    max_prompt_tokens: float = math.inf
    eval_prompts: int | None = None
    eval_every: int = 0
    steps: int = 1
    eval_prompt_template: str | None = None

    @property
    def model_source(self) -> ModelSource:
        return ModelSource(self.model, self.trust_remote_code)

    @property
    def prompt_limit(self) -> float:
        """The maximum length of a prompt, which must leave at least one token for the completion."""
        return min(self.max_prompt_tokens, self.model_source.context_length - 1)

    def load_split(
        self, tokenizer: Any, record: Row | None = None, keep_shared: bool = False, show_example: bool = True
    ) -> tuple[list[list[Prompt]], list[Prompt]]:
        """The training prompts of each dataset, and the evaluation prompts. `record` stores the split for a resume."""
        from plainrl.data.split import load_split

        return load_split(self, tokenizer, record, keep_shared, show_example=show_example)

    def load_examples(
        self, tokenizer: Any, record: Row, stage: str, max_length: int, encode: Callable[..., Any] | None = None
    ) -> tuple[list[list[Prompt]], list[Prompt]]:
        """Like `load_split`, for the supervised script `stage`. Each row has its tokenized `replies`."""
        from plainrl.data.supervised import load_examples

        return load_examples(self, tokenizer, record, stage, max_length, encode)

    def load_demonstrations(
        self, tokenizer: Any, specs: Sequence[Any], column: str | None, held_out: list[Prompt]
    ) -> list[tuple[Prompt, list[int]]]:
        """Each prompt of `specs`, or else of `dataset`, that is not held out, with the ids of its demonstration."""
        from plainrl.data.demonstrations import load_demonstrations

        max_tokens = self.model_source.context_length
        return load_demonstrations(specs or self.dataset, column, self, tokenizer, held_out, max_tokens)

    def match_demonstrations(
        self,
        tokenizer: Any,
        specs: Sequence[Any],
        column: str | None,
        held_out: list[Prompt],
        prompts: Iterable[Prompt],
    ) -> dict[tuple[int, ...], list[list[int]]]:
        """The demonstrations of `prompts`, by the prompt's token ids."""
        from plainrl.data.demonstrations import match_demonstrations

        loaded = self.load_demonstrations(tokenizer, specs, column, held_out)
        return match_demonstrations(prompts, loaded, specs or self.dataset, column, tokenizer)
