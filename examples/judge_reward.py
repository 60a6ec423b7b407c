"""A custom judge: the built-in one with the rubric below, and without access to the ground truth.

    JUDGE_URL=http://localhost:8000/v1 JUDGE_MODEL=Qwen/Qwen2.5-7B-Instruct \\
        python grpo.py --dataset prompts.jsonl --reward examples/judge_reward.py:judge

A row's `rubric` column replaces RUBRIC. JUDGE_API_KEY, if set, is sent as the bearer token.
"""

from plainrl.rewards.judge import Judge

RUBRIC = "The response is correct, answers what was asked, and is no longer than it needs to be."
JUDGE = Judge()


def judge(completions: list, rows: list[dict], opens_thinking: list[bool | None], groups: list[int]) -> list:
    """A completion that could not be graded gets FAILED. A server error stops the run."""
    rows = [{"prompt": row["prompt"], "rubric": row.get("rubric") or RUBRIC} for row in rows]
    return JUDGE(completions, rows, opens_thinking, groups)
