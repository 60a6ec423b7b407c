"""A GEM environment, as a class with `reset` and `step`, which keeps each turn's reward for --credit rebn.

gem-llm pins an older reasoning-gym and declares Python 3.12, which pip enforces and uv ignores:

uv venv .venv-with-gem && source .venv-with-gem/bin/activate && uv pip install --editable . gem-llm
plainrl multi_turn --environment examples/agents/gem_environment.py:game:Sudoku-v0-easy --max-turns 100

GEM's datasets select a row by the seed, so their evaluation is not held out.
"""

import os
from typing import Any

import gem


def format_observation(observation: str, info: dict[str, Any]) -> str | list[dict[str, str]]:
    """GEM returns the board in `info`, and flags a tool's output there."""
    text = "\n".join(part.strip("\n") for part in (info.get("prefix"), observation, info.get("suffix")) if part)
    return [{"role": "tool", "content": text}] if info.get("use_tool") else text


def __getattr__(environment_id: str) -> type:
    """Return a class for the id after `gem_environment.py:`. Python calls this for names that the module lacks."""
    if ":" not in environment_id:
        raise AttributeError(environment_id)
    # It is created once, since it may load data. A grader pool would not survive the fork of each episode.
    game = gem.make(environment_id, use_mp=False)
    if type(game).__name__ in ("CodeEnv", "ReasoningGymEnv") and os.environ.get("PLAINRL_UNCONFINED") != "1":
        raise PermissionError(
            f"{environment_id} runs the model's text as code, outside the sandbox. "
            "Use --dataset with --reward code or task, or PLAINRL_UNCONFINED=1 in a disposable container"
        )

    class GemEnvironment:
        def reset(self, seed: int) -> tuple[Any, ...]:
            observation, info = game.reset(seed=seed)
            return format_observation(observation, info), info

        def step(self, action: str) -> tuple[Any, ...]:
            observation, reward, terminated, truncated, info = game.step(action)
            return format_observation(observation, info), reward, terminated, truncated, info

    return GemEnvironment
