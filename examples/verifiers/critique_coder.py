"""Critique-Coder (arXiv 2509.22824): one prompt in five asks whether a solution is correct, and rewards the verdict.

    plainrl grpo --dataset mbpp.jsonl examples/verifiers/critique_coder.py:load_rows:runs/first/samples.jsonl \\
        --dataset-weights 4 1 --reward code@mbpp examples/verifiers/critique_coder.py:score_critiques

As in the authors' code, the last label counts, and a missing one scores 0. The template is ours, and the solutions
are a logged run's. In the lab, use `load_lab_rows` and `score_lab_critiques`.
"""

from functools import partial
from typing import Any

from plainrl.rewards import GenerativeVerifier

TEMPLATE = """Question: {prompt}

Solution: {completion}

Critique the solution. Then end with \\conclusion{T} if it is correct, or else with \\conclusion{F}."""
CRITIC = GenerativeVerifier(None, TEMPLATE, labels=(r"\conclusion{T}", r"\conclusion{F}"))
LAB_CRITIC = GenerativeVerifier(None, "{prompt} ? {completion}", labels=("1", "0"))


def score_verdicts(
    critic: GenerativeVerifier, completions: list[Any], rows: list[dict[str, Any]], opens_thinking: list[bool | None]
) -> list[float | None]:
    """None for the rows of the other datasets, since only a critique row has its label as `completion`."""
    scores = critic.score_judgments(completions, [row.get("completion", "") for row in rows], opens_thinking)
    return [score if row.get("completion") in critic.labels else None for score, row in zip(scores, rows)]


load_rows, score_critiques = CRITIC.build_rows, partial(score_verdicts, CRITIC)
load_lab_rows, score_lab_critiques = LAB_CRITIC.build_rows, partial(score_verdicts, LAB_CRITIC)
