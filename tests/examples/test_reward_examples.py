"""The rewards in examples/, called as a run calls them."""

from pathlib import Path

import pytest

from plainrl.data import Prompt
from utils.rewards import Rewards

EXAMPLES = Path(__file__).resolve().parents[2] / "examples"


def compute_rewards(name, completions, **columns):
    prompts = [Prompt([], {"prompt": "2 + 2?", "answer": "4"} | columns, "sums")] * len(completions)
    scores = Rewards([str(EXAMPLES / name)], [], prompts)(prompts, completions, [[]] * len(prompts))
    return [score.total if score.parts else None for score in scores]


@pytest.mark.parametrize("prompt", ["2 + 2?", [{"role": "user", "content": "2 + 2?"}]])
def test_short_and_right_scales_correct_answers_by_length(prompt):
    completions = ["4".rjust(200), "4".rjust(5000), "5"]
    assert compute_rewards("short_answer_reward.py:short_and_right", completions, prompt=prompt) == [0.9, 0.5, 0]


def test_calibration_subtracts_brier_score_and_penalises_invalid_format():
    cases = {(4, 1): 1, (4, 0.8): 0.96, (4, 0): 0, (5, 0): 0, (5, 0.8): -0.64, (4, 80): -1, (4, "nan"): -1}
    completions = [f"<answer>{answer}</answer> Checked.\n<confidence>{q}</confidence>" for answer, q in cases]
    assert compute_rewards("calibration_reward.py:calibration", completions + ["4"]) == pytest.approx(
        [*cases.values(), -1]
    )
