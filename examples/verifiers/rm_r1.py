"""RM-R1 (arXiv 2505.02387): RL trains a reward model to write a rubric or its own solution before it chooses A or B.

    plainrl grpo --dataset examples/verifiers/rm_r1.py:load_rows:pairs.jsonl --group-size 7 --kl-coef 0.001 \\
        --reward examples/verifiers/rm_r1.py:score_verdict --run-dir runs/judge
    plainrl grpo --reward examples/verifiers/rm_r1.py:load_verifier:runs/judge/model

The reward is that of the authors' code. The template is ours, and their SFT on a teacher's judgments is omitted.
"""

from typing import Any

from plainrl.rewards import GenerativeVerifier

LABELS = ("<answer>[[A]]</answer>", "<answer>[[B]]</answer>")
TEMPLATE = """Question: {prompt}\n\nResponse A: {completion_a}\n\nResponse B: {completion_b}\n
If the question needs reasoning, solve it yourself first. Otherwise, write a rubric. Then compare the responses, and end
with <answer>[[A]]</answer> or <answer>[[B]]</answer>."""


def load_verifier(model: str | None) -> GenerativeVerifier:
    return GenerativeVerifier(model, TEMPLATE, LABELS, sample_count=1)


def load_rows(source: str) -> list[dict[str, Any]]:
    return load_verifier(None).build_rows(source)


def score_verdict(solution_str: str, ground_truth: str) -> float:
    return 1 if [label for label in LABELS if label in solution_str[-80:]] == [ground_truth] else -1
