"""An OpenEnv server with text actions. Start it first, with `max_concurrent_envs` of at least --parallel-episodes.

openenv requires an older mcp than vLLM and `--tools URL` do, so it needs a separate virtual environment:

uv venv .venv-openenv && source .venv-openenv/bin/activate && uv pip install --editable . openenv
plainrl multi_turn --agent examples/agents/openenv_agent.py:run_agent
"""

from contextlib import suppress
from typing import Any

from openai import BadRequestError, OpenAI
from openenv.core.generic_client import GenericEnvClient

SERVER_URL = "http://127.0.0.1:8000"  # `from_env` would fetch and run a Hugging Face Space instead
OBSERVATION_FIELD = "prompt"
ACTION_FIELD = "message"


def run_agent(base_url: str, api_key: str, seed: int) -> float:
    client = OpenAI(base_url=base_url, api_key=api_key)
    messages: list[Any] = []
    total_reward = 0.0
    with GenericEnvClient(base_url=SERVER_URL).sync() as environment, suppress(BadRequestError):  # raised at a limit
        result = environment.reset(seed=seed)
        while not result.done:
            messages.append({"role": "user", "content": result.observation[OBSERVATION_FIELD]})
            message = client.chat.completions.create(model="policy", messages=messages).choices[0].message
            messages.append(message)
            result = environment.step({ACTION_FIELD: message.content})
            total_reward += result.reward or 0.0
    return total_reward
