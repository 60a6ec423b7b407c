"""A reward in TRL's convention: a shorter correct answer gets a higher reward.

--reward examples/short_answer_reward.py:short_and_right
"""

from plainrl.rewards import math_reward


def short_and_right(
    completions: list, extracted_answer: list[str], opens_thinking: list[bool] | None = None, **other_columns: list
) -> list[float]:
    scores = []
    for reply, ground_truth, thinking in zip(
        completions, extracted_answer, opens_thinking or [False] * len(completions)
    ):
        text = reply if isinstance(reply, str) else reply[0]["content"]  # text, or messages
        scores.append(math_reward.score(text, ground_truth, thinking=thinking) * max(0.5, 1 - len(text) / 2000))
    return scores
