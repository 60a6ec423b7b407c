"""Magistral's reward (arXiv 2506.10910): 0.1 for the format, and 0.9 more if the answer is also correct.

The format is one <think> block, and then a boxed answer. The paper's language consistency reward is omitted.
"""

from plainrl.rewards import math_reward


def magistral(solution_str: str, extracted_answer: str, opens_thinking: bool = False) -> float:
    text = "<think>" * opens_thinking + solution_str.lstrip()
    has_one_think_block = text.startswith("<think>") and text.count("<think>") == text.count("</think>") == 1
    answer = math_reward.extract_boxed_answer(text.partition("</think>")[2])
    if not has_one_think_block or answer is None:
        return 0.0
    return 1.0 if math_reward.score(text, str(extracted_answer), strict=True) else 0.1
