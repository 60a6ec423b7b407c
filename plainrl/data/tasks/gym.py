"""The tasks of the reasoning-gym package."""

import io
import warnings
from contextlib import redirect_stdout

from plainrl.data.rows import Row, try_parse_json
from plainrl.data.tasks import GYM_PREFIX
from plainrl.errors import InputError

GYM_INSTRUCTION = "Put your final answer alone between <answer> and </answer>."


def load_gym_rows(spec: str) -> list[Row]:
    """Load `reasoning-gym:NAME` with optional settings, as in `reasoning-gym:chain_sum:size=500:max_terms=3`."""
    name, *settings = spec.removeprefix(GYM_PREFIX).split(":")
    config = {"size": 1000, "seed": 0}
    for key, _, text in (setting.partition("=") for setting in settings):
        config[key] = try_parse_json(text.lower() if text in ("True", "False") else text)
    with warnings.catch_warnings(action="ignore"), redirect_stdout(io.StringIO()):  # some tasks print to stdout
        try:
            from reasoning_gym.factory import DATASETS, create_dataset
        except ImportError:
            raise InputError(f"{spec} needs a package that is not installed: pip install reasoning-gym") from None
        if name not in DATASETS:
            raise InputError(f"reasoning-gym has no task {name!r}; it has {', '.join(sorted(DATASETS))}")
        try:
            if not (entries := list(create_dataset(name, **config))):
                raise ValueError("size must be positive")
        except (AssertionError, TypeError, ValueError) as error:
            raise InputError(f"{spec}: {error}; its settings are {', '.join(vars(DATASETS[name][1]()))}") from None
    task = {"name": name, "config": config}  # the reward recreates the task's verifier from this
    rows = []
    for entry in entries:
        prompt = f"{entry['question'].rstrip()}\n\n{GYM_INSTRUCTION}"
        answer = None if entry["answer"] is None else str(entry["answer"])
        rows.append({"prompt": prompt, "answer": answer, "entry": entry, "gym_task": task})
    return rows
