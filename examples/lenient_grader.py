"""Train against a lenient grader, to get a reward hack to inspect: python examples/lenient_grader.py

The model is asked whether numbers are odd or even. docs/troubleshooting.md describes the result.
"""

from typing import Any

from plainrl.grpo import Args, train

from plainrl.runs import handle_cli_errors

LABELS = ("even", "odd")


def has_answer(completions: list[str], answer: list[str], **_: Any) -> list[float]:
    """The reward: the ground truth occurs anywhere in the completion."""
    return [float(ground_truth in text.lower()) for text, ground_truth in zip(completions, answer)]


def has_only_answer(completions: list[str], answer: list[str], **_: Any) -> list[float]:
    """A stricter check, which has weight 0: the other label must not occur."""
    found_labels = [[label for label in LABELS if label in text.lower()] for text in completions]
    return [float(labels == [ground_truth]) for labels, ground_truth in zip(found_labels, answer)]


if __name__ == "__main__":
    rows = [{"prompt": f"Is {number} odd or even?", "answer": LABELS[number % 2]} for number in range(100, 1000)]
    flags: dict[str, Any] = {"dataset": rows, "reward": (has_answer, has_only_answer), "reward_weights": (1, 0)}
    flags |= {"steps": 15, "prompts_per_step": 4, "max_new_tokens": 20, "eval_prompts": 40, "eval_every": 5}
    with handle_cli_errors():
        train(Args(**flags, run_dir="runs/lenient"))
