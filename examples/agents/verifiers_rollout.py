"""Run one verifiers task from stdin, and print its reward. `verifiers_agent.py` starts this for each episode."""

import asyncio
import os
import sys

import verifiers.v1 as vf


class Question(vf.TaskData):
    answer: str


class QuestionTask(vf.Task[Question]):
    @vf.reward
    async def score_answer(self, trace: vf.Trace) -> float:
        return float(self.data.answer in trace.last_reply.replace(".", " ").split())


async def run_task(task: QuestionTask) -> float:
    config = vf.AgentConfig(
        model="policy",
        harness={"id": "null"},  # a chat loop that executes no code; its first run installs its packages with uv
        client=vf.EvalClientConfig(base_url=os.environ["POLICY_URL"], api_key_var="POLICY_API_KEY"),
        runtime=vf.SubprocessConfig(),  # the default is a hosted sandbox, behind a public tunnel
    )
    trace = await vf.Agent(config).run(task)
    if not trace.ok:
        sys.exit(f"The rollout failed: {trace.errors}")
    return trace.reward


if __name__ == "__main__":
    print(asyncio.run(run_task(QuestionTask(Question.model_validate_json(sys.stdin.read())))))
