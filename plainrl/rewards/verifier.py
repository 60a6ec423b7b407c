"""A generative verifier: a causal LM that is trained to judge completions, and is then a reward without a server."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import permutations, product
from statistics import fmean
from typing import TYPE_CHECKING, Any, Literal

from plainrl.data.columns import TEMPLATE_FIELD, format_cell
from plainrl.data.messages import TURN_MARKER, format_transcript, get_prompt_text
from plainrl.data.rows import Row
from plainrl.errors import InputError
from plainrl.rewards.reward import FAILED
from plainrl.rewards.thinking import get_replies_after_reasoning
from plainrl.rewards.validation import describe_row

if TYPE_CHECKING:
    from plainrl.data.chat_format import ChatFormat
    from plainrl.rewards.verifier_model import VerifierModel

POINTWISE_FIELDS = ("completion",)
PAIRWISE_FIELDS = ("completion_a", "completion_b")


@dataclass(eq=False)
class GenerativeVerifier:
    """One template renders the verifier's prompts, for training (`build_rows`) and for scoring (`__call__`).

    `template` has {completion}, or else {completion_a} and {completion_b}, and may have {prompt} and any column.
    `labels[0]` means that the completion is correct, or that A is better. `model` loads on first use.
    """

    model: str | None
    template: str
    labels: tuple[str, str] = ("yes", "no")
    sample_count: int = 0  # judgments to sample and average; 0 reads the labels' probabilities instead
    max_new_tokens: int = 512  # of a sampled judgment
    output: Literal["probability", "log_odds"] = "probability"  # of labels[0] against labels[1]
    chat_format: ChatFormat | None = None  # by default, the one that `model` was trained with

    is_binary = False

    def __post_init__(self) -> None:
        fields = {match["name"] for match in TEMPLATE_FIELD.finditer(self.template) if match["name"]}
        self.is_pairwise = "completion" not in fields
        self.completion_fields = PAIRWISE_FIELDS if self.is_pairwise else POINTWISE_FIELDS
        self.columns = sorted(fields - {"prompt", *self.completion_fields})
        if fields & {*POINTWISE_FIELDS, *PAIRWISE_FIELDS} != set(self.completion_fields):
            raise InputError("a verifier's template needs {completion}, or else {completion_a} and {completion_b}")
        if len({label.strip().lower() for label in self.labels} - {""}) != 2 or len(self.labels) != 2:
            raise InputError(f"a verifier needs two distinct labels, not {self.labels!r}")
        if self.sample_count < 0 or self.max_new_tokens < 1:
            raise InputError("a verifier needs a sample_count of at least 0, and max_new_tokens of at least 1")
        if self.output != "probability" and (self.output != "log_odds" or self.sample_count or self.is_pairwise):
            hint = "'log_odds' needs {completion} and a sample_count of 0"
            raise InputError(f"a verifier's output is 'probability' or 'log_odds', not {self.output!r}; {hint}")

    @cached_property
    def network(self) -> VerifierModel:
        from plainrl.rewards.verifier_model import VerifierModel

        if not self.model:
            raise InputError("the verifier has no model; pass the directory or hub id of a causal LM")
        return VerifierModel(self.model, self.labels, self.chat_format)

    # Prompts and labels

    def render_prompt(self, row: Row, *completions: str) -> str:
        """Substitute all fields at once, and remove turn markers, so that a completion cannot forge a judgment."""
        prompt = row["prompt"]
        values = {name: format_cell(row.get(name)) for name in self.columns}
        values["prompt"] = get_prompt_text(prompt) if len(prompt) == 1 else format_transcript(prompt)
        values |= dict(zip(self.completion_fields, completions, strict=True))
        values = {name: TURN_MARKER.sub(" ", text).strip() for name, text in values.items()}
        return TEMPLATE_FIELD.sub(lambda m: values.get(m["name"], m["escaped"] or m[0]), self.template).strip()

    def encode_prompt(self, row: Row, completion: str, opens_thinking: bool | None = None) -> list[int]:
        """The ids after which the verifier predicts one of `network.label_ids`."""
        [reply] = get_replies_after_reasoning([completion], [opens_thinking])
        return self.network.encode_for_label(self.render_prompt(row, self.network.remove_special_tokens(reply)))

    def parse_label(self, judgment: str) -> str | None:
        """The last label in `judgment`, in any case, that is not part of a longer word or number."""
        alternatives = "|".join(f"({re.escape(label.strip())})" for label in self.labels)
        matches = list(re.finditer(rf"(?<!\w)(?:{alternatives})(?!\w)", judgment, re.IGNORECASE))
        return self.labels[0 if matches[-1][1] else 1] if matches else None

    # Training

    def build_rows(self, source: str, get_label: Callable[[Row], bool] | None = None, **columns: Any) -> list[Row]:
        """Label-balanced rows for sft.py or grpo.py, from a run's samples.jsonl, preference pairs or labelled rows.

        `get_label(sample)` replaces a logged sample's first reward as its label. `columns` are added to each row.
        """
        from plainrl.rewards.verifier_data import build_verifier_rows

        return build_verifier_rows(self, source, get_label, columns)

    def score_judgments(
        self, completions: list[Any], answer: list[str], opens_thinking: list[bool | None]
    ) -> list[float]:
        """The reward for RL on `build_rows`: 1 if a judgment's last label is the row's `answer`, else 0."""
        replies = get_replies_after_reasoning(completions, opens_thinking)
        return [float(self.parse_label(reply) == label) for reply, label in zip(replies, answer)]

    # Scoring

    def validate_columns(self, rows: list[Row]) -> None:
        """Raise InputError if a row lacks a column of the template."""
        for name, row in product(self.columns, rows):
            if not format_cell(row.get(name)).strip():
                hint = "add that column, or change the template"
                raise InputError(f"the verifier's template has {{{name}}}, which {describe_row(row)} lacks; {hint}")

    def validate_rows(self, rows: list[Row], load_weights: bool = True) -> None:
        """Check the rows and the model before training. A script that trains the model loads the weights itself."""
        self.validate_columns(rows)
        self.network.validate(self.max_new_tokens if self.sample_count else None)
        if load_weights:
            _ = self.network.model

    def __call__(
        self, completions: list[Any], rows: list[Row], opens_thinking: list[bool | None], groups: list[int]
    ) -> list[Any]:
        return self.score_completions(rows, get_replies_after_reasoning(completions, opens_thinking), groups)

    def score_completions(self, rows: list[Row], replies: list[str], groups: Sequence[int] = ()) -> list[Any]:
        """Each reply's score, or FAILED if none of its sampled judgments has a label.

        A pairwise score is the mean probability of beating another reply of the group, in both orders.
        """
        replies = list(map(self.network.remove_special_tokens, replies))
        comparisons: list[tuple[int, ...]] = [(index,) for index in range(len(replies))]
        if self.is_pairwise:
            group_indices = defaultdict(list)
            for index in range(len(replies)):
                group_indices[groups[index] if groups else 0].append(index)
            comparisons = [pair for indices in group_indices.values() for pair in permutations(indices, 2)]
        prompts = [self.render_prompt(rows[indices[0]], *(replies[i] for i in indices)) for indices in comparisons]
        scores = self.score_prompts(list(dict.fromkeys(prompts)))
        values: dict[int, list[float]] = {index: [] for indices in comparisons for index in indices}
        for indices, prompt in zip(comparisons, prompts):
            if (score := scores[prompt]) is not None:
                for index, value in zip(indices, (score, 1 - score)):
                    values[index].append(value)
        means = {index: fmean(items) if items else FAILED for index, items in values.items()}
        return [means.get(index, 0.5) for index in range(len(replies))]  # a reply without an opponent ties

    def score_prompts(self, prompts: list[str]) -> dict[str, float | None]:
        if not self.sample_count:
            log_odds = self.network.compute_log_odds(prompts)
            to_output = float if self.output == "log_odds" else lambda value: 1 / (1 + math.exp(-value))
            return dict(zip(prompts, map(to_output, log_odds, strict=True)))
        scores: dict[str, float | None] = {}
        judgments = self.network.sample_judgments(prompts, self.sample_count, self.max_new_tokens)
        for prompt, texts in zip(prompts, judgments):
            votes = [label == self.labels[0] for label in map(self.parse_label, texts) if label]
            scores[prompt] = fmean(votes) if votes else None
        failure_count = sum(score is None for score in scores.values())
        if failure_count > max(1, len(prompts) / 10) or failure_count == len(prompts) > 0:
            raise InputError(
                f"the verifier {self.model} finished no judgment with {' or '.join(map(repr, self.labels))} for "
                f"{failure_count} of {len(prompts)} prompts; raise max_new_tokens, or train it on build_rows"
            )
        return scores
