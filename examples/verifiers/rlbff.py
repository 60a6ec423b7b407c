"""RLBFF (arXiv 2509.21319): a verifier says whether a response meets its row's `principle`.

The reward is log p(yes) - log p(no), as in the authors' model card. The template is ours. `feedback.jsonl` has the
columns prompt, completion, principle and label, and `prompts.jsonl` has prompt and principle.

    plainrl sft --dataset examples/verifiers/rlbff.py:load_rows:feedback.jsonl --run-dir runs/verifier
    plainrl grpo --dataset prompts.jsonl --reward examples/verifiers/rlbff.py:load_verifier:runs/verifier/model

The paper trains the verifier by RL, to reason before its label; this one has no reasoning. In the lab, the principles
are the rewards `right` and `brief` of a logged run, and the policy's dataset is `load_lab_prompts`.
"""

from typing import Any

from plainrl.data.tasks import chains
from plainrl.rewards import GenerativeVerifier

TEMPLATE = """Prompt: {prompt}

Response: {completion}

Principle: {principle}

Does the response satisfy the principle? Reply with yes or no."""
LAB_PRINCIPLES = {"right": "21", "brief": "22"}  # the token that names each reward of examples/lab/working_rewards.py


def load_verifier(model: str | None) -> GenerativeVerifier:
    return GenerativeVerifier(model, TEMPLATE, output="log_odds")


def load_rows(source: str) -> list[dict[str, Any]]:
    return load_verifier(None).build_rows(source)


def load_lab_verifier(model: str | None) -> GenerativeVerifier:
    return GenerativeVerifier(model, "{prompt} ? {completion} ? {principle}", labels=("1", "0"), output="log_odds")


def load_lab_rows(source: str) -> list[dict[str, Any]]:
    def build_rows(name: str, token: str) -> list[dict[str, Any]]:
        return load_lab_verifier(None).build_rows(source, lambda sample: sample["parts"][name] > 0, principle=token)

    return [row for name, token in LAB_PRINCIPLES.items() for row in build_rows(name, token)]


def load_lab_prompts() -> list[dict[str, Any]]:
    rows = chains.load_rows("chains", chains.LEVELS["-easy"])
    return [row | {"principle": token} for row in rows for token in LAB_PRINCIPLES.values()]
