"""The built-in environments, which are imported on first use. They run in the trainer's process."""

from collections.abc import Callable
from pkgutil import resolve_name
from typing import Any, NamedTuple

from plainrl.data.rows import Row
from plainrl.errors import InputError

type Step = tuple[str, float, bool, bool, dict[str, Any]]  # observation, reward, terminated, truncated, info

MAX_OUTPUT_CHARACTERS = 2000  # the maximum length of a tool's output; about 500 tokens
# A game is a class with `reset` and `step`, like a user's environment.
GAMES = {
    "calculator": "plainrl.environments.calculator:Calculator",
    "guessing-game": "plainrl.environments.guessing_game:GuessingGame",
    "doors": "plainrl.environments.doors:Doors",
    "nim": "plainrl.environments.nim:Nim",
}
# A game's rules include its number of turns, so reaching it is not a truncation.
GAME_TURN_COUNTS = {"calculator": 3, "guessing-game": 3, "doors": 12}
# A tool is such a class too, with a loader for the resource that its episodes share.
TOOLS = {
    "python": "plainrl.environments.python_tool:load_environment",
    "search": "plainrl.environments.search:load_environment",
}
NAMES = [*GAMES, *TOOLS]


class ToolOptions(NamedTuple):
    rows: list[Row]  # the rows of --dataset
    timeout: float  # in seconds
    corpus: str | None


def load_built_in(name: str, options: ToolOptions) -> tuple[Callable[[], Any], Callable[..., Any]]:
    """Return a factory of per-episode environments, and the `map` function that runs the episodes' calls."""
    if (name in TOOLS) != bool(options.rows):
        raise InputError(f"--environment {name} {'needs a' if name in TOOLS else 'takes no'} --dataset.")
    return resolve_name(TOOLS[name])(options) if name in TOOLS else (resolve_name(GAMES[name]), map)
