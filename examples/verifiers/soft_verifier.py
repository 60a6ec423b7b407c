"""A soft verifier (arXiv 2503.23829) compares a response with the ground truth. The reward is p(yes) against p(no).

Train it on a run's samples, which `--log-samples -1` keeps, and then train a policy against it:

    plainrl sft --dataset examples/verifiers/soft_verifier.py:load_rows:runs/first/samples.jsonl --run-dir runs/verifier
    plainrl grpo --reward examples/verifiers/soft_verifier.py:load_verifier:runs/verifier/model

The labels are those of the logged run's first reward, which in the paper is a larger model's judgment. This follows
the abstract: the template, and the normalisation over the two labels, are our choices. In the lab, use `load_lab_rows`
and `load_lab_verifier`.
"""

from typing import Any

from plainrl.rewards import GenerativeVerifier

TEMPLATE = """Question: {prompt}

Response: {completion}

Reference answer: {answer}

Does the response's final answer agree with the reference answer? Reply with yes or no."""


def load_verifier(model: str | None) -> GenerativeVerifier:
    return GenerativeVerifier(model, TEMPLATE)


def load_rows(source: str) -> list[dict[str, Any]]:
    return load_verifier(None).build_rows(source)


def load_lab_verifier(model: str | None) -> GenerativeVerifier:
    return GenerativeVerifier(model, "{completion} ? {answer}", labels=("1", "0"))  # the lab's models have no words


def load_lab_rows(source: str) -> list[dict[str, Any]]:
    return load_lab_verifier(None).build_rows(source)
