"""Score answers with reasoning-gym's verifiers. They run in the sandbox, since some evaluate the answer as Python."""

from plainrl.data.rows import Row
from plainrl.sandbox import Limits, Sandbox

LIMITS = Limits(cpu_seconds=2)
MAX_WORKERS = 4  # each worker takes seconds to import reasoning-gym, and uses 100 MB

# Scoring one answer during setup triggers a verifier's lazy imports, which each forked job would otherwise repeat.
SETUP_SOURCE = """
import reasoning_gym

tasks = {{}}
for task in {tasks!r}:
    dataset = tasks[repr(task)] = reasoning_gym.create_dataset(task["name"], **task["config"])
    with suppress(Exception):
        dataset.score_answer(str(dataset[0]["answer"]), dataset[0])

def score_answer(task, answer, entry):
    with suppress(BaseException):  # some verifiers raise on a malformed answer
        return float(tasks[task].score_answer(answer, entry))
    return 0.0
"""


class GymReward:
    def __init__(self, rows: list[Row]) -> None:
        tasks = {repr(row["gym_task"]): row["gym_task"] for row in rows}
        self.sandbox = Sandbox(SETUP_SOURCE.format(tasks=list(tasks.values())), MAX_WORKERS)

    def score(self, reply: str, row: Row) -> float:
        """Verify the content of the last <answer> block."""
        _, start_tag, rest = reply.rpartition("<answer>")
        answer, end_tag, _ = rest.partition("</answer>")
        if not (start_tag and end_tag):
            return 0.0
        result = self.sandbox.call("score_answer", repr(row["gym_task"]), answer.strip(), row["entry"], limits=LIMITS)
        return result.value if isinstance(result.value, float) and 0 <= result.value <= 1 else 0.0
