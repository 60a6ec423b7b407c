"""OpenAI's Agents SDK, with the tools and the questions of `inventory_task.py`.

pip install openai-agents
plainrl multi_turn --agent examples/agents/openai_agents.py:run_agent --model MODEL --dataset runs/inventory/train.jsonl
"""

from typing import Any

from agents import Agent, ModelBehaviorError, OpenAIChatCompletionsModel, Runner, function_tool, set_tracing_disabled
from openai import AsyncOpenAI

from examples.inventory_tools import calculate, run_sql

set_tracing_disabled(True)  # by default, the SDK uploads each run's trace to OpenAI
TOOLS: list[Any] = [function_tool(run_sql), function_tool(calculate)]


async def run_agent(base_url: str, api_key: str, row: dict[str, Any]) -> float:
    client = AsyncOpenAI(base_url=base_url, api_key=api_key)
    model = OpenAIChatCompletionsModel("policy", client)  # the default model class uses the Responses API
    try:
        result = await Runner.run(Agent(name="clerk", model=model, tools=TOOLS), row["question"], max_turns=100)
    except ModelBehaviorError:  # the model called a tool that does not exist
        return 0.0
    return float(result.final_output.strip() == row["answer"])
