"""MinD's reward (arXiv 2505.19788): a correct answer gets a lower reward if it took more than one attempt.

--reward examples/attempts_reward.py:first_attempt

SFT must have taught the model to write attempts, each a <think> block and then an answer. This is based on the
abstract: counting the tags and subtracting 0.3 are our choices.
"""

from plainrl.rewards import math_reward


def first_attempt(solution_str: str, extracted_answer: str, opens_thinking: bool = False) -> dict[str, float]:
    attempts = solution_str.count("</think>")
    is_correct = math_reward.score(solution_str, str(extracted_answer), thinking=opens_thinking)
    return {"score": is_correct * (0.7 if attempts > 1 else 1.0), "attempts": attempts}
