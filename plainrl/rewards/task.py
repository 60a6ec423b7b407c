"""The `task` reward: the verifier of a built-in task, or of a reasoning-gym task."""

from typing import Any

from plainrl.data.rows import Row
from plainrl.rewards.thinking import get_replies_after_reasoning
from plainrl.rewards.validation import require_in_rows


class TaskReward:
    is_binary = True

    def __init__(self) -> None:
        self.gym_rewards: dict[str, Any] = {}  # by the repr of a row's `gym_task`

    def validate_rows(self, rows: list[Row]) -> None:
        require_in_rows(rows, "a built-in task's verifier", has_verifier, "use task@SOURCE")
        if gym_rows := [row for row in rows if "gym_task" in row]:
            from plainrl.rewards.gym import GymReward

            self.gym_rewards |= dict.fromkeys((repr(row["gym_task"]) for row in gym_rows), GymReward(gym_rows))

    def __call__(self, completions: list[Any], rows: list[Row], opens_thinking: list[bool | None]) -> list[float]:
        replies = get_replies_after_reasoning(completions, opens_thinking)
        map_function = next(iter(self.gym_rewards.values())).sandbox.map if self.gym_rewards else map
        return list(map_function(self.score_reply, replies, rows))

    def score_reply(self, reply: str, row: Row) -> float:
        verify = row.get("task_verifier") or self.gym_rewards[repr(row["gym_task"])].score
        return verify(reply, row)


def has_verifier(row: Row) -> bool:
    return callable(row.get("task_verifier")) or "gym_task" in row
