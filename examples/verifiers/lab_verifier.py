"""A generative verifier for the lab's chains. It sees no ground truth, so it must check the arithmetic itself.

docs/verifiers.md has the commands that train it, and train a policy against it.
"""

from typing import Any

from plainrl.rewards import GenerativeVerifier


def load_verifier(model: str | None) -> GenerativeVerifier:
    return GenerativeVerifier(model, "{prompt} ? {completion}", labels=("1", "0"))  # the lab's models have no words


def load_rows(source: str) -> list[dict[str, Any]]:
    return load_verifier(None).build_rows(source)
