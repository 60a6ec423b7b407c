"""The README.md of a saved model."""

import json
import os
import re
import shlex
from pathlib import Path

from plainrl.errors import escape_control_characters
from plainrl.papers import get_temporary_directory
from plainrl.paths import ALGORITHMS, PAPERS, ROOT
from plainrl.runs.config import Flags, format_flag
from plainrl.runs.digests import HUB_ID
from plainrl.runs.judge_settings import JUDGE_ENV_VARS, format_judge_env_vars
from plainrl.runs.logs import Record

EMBEDDED_PATH = re.compile(r"""(?<![\w:/<.])/[^\s"':@,]+""")  # an absolute path inside a value, as in JSON


def get_command(script: Path) -> list[str]:
    """`plainrl NAME` for one of PlainRL's scripts, or `python FILE` for a user's."""
    is_paper = script.stem in PAPERS and script.is_relative_to(get_temporary_directory().name)
    is_built_in = is_paper or script.resolve() == ALGORITHMS.get(script.stem)
    return ["plainrl", script.stem] if is_built_in else ["python", script.name]


def redact_paths(value: str) -> str:
    """Reduce each absolute path in `value` to its last component, or to examples/... for one of PlainRL's files."""

    def shorten_path(text: str) -> str:
        path = Path(text)
        if path.is_relative_to(ROOT / "examples"):
            return path.relative_to(ROOT).as_posix()
        return path.name if os.path.exists(path.parent) and path.parent != Path(path.anchor) else text

    prefixes = [value[: end.start()] for end in re.finditer(r"[:@]|\Z", value)]
    if paths := [prefix for prefix in prefixes if os.path.isabs(prefix) and os.path.exists(prefix)]:
        return shorten_path(paths[-1]) + value.removeprefix(paths[-1])  # this path may contain spaces
    return EMBEDDED_PATH.sub(lambda match: shorten_path(match[0]), value)


def describe_forks(fork: Record | None) -> list[str]:
    """One paragraph for each fork in the run's ancestry, since its command alone does not reproduce it."""
    if not fork:
        return []
    changes = {format_flag(name): change["old"] for name, change in fork["flags"].items()}
    lines = [f"\nThe steps up to {fork['step']} are those of a parent run" + (", which had:\n" if changes else ".")]
    lines += [f"    {flag} {redact_paths(json.dumps(value))}" for flag, value in changes.items()]
    return lines + describe_forks(fork.get("parent_fork"))


def build_model_card(
    script: Path, flags: Flags, defaults: Flags, step: int, evaluations: list[Record], fork: Record | None = None
) -> str:
    """Build the README.md of a model directory. User input is indented, so that Markdown renders it literally."""
    arguments = get_command(script)
    for name, value in flags.items():
        if value != defaults.get(name) and name not in ("run_dir", "resume", *JUDGE_ENV_VARS):
            arguments.append(format_flag(f"no_{name}" if value is False else name))
            arguments += [] if isinstance(value, bool) else map(str, value if isinstance(value, list) else [value])
    env_vars = [f"{name}={shlex.quote(redact_paths(value))}" for name, value in format_judge_env_vars(flags).items()]
    command = " ".join([*env_vars, shlex.join(map(redact_paths, arguments))])
    is_hub_id = HUB_ID.fullmatch(flags["model"]) and not Path(flags["model"]).exists()
    lines = ["---", "library_name: transformers", "tags: [plainrl]"]
    lines += [f"base_model: {flags['model']}", "---"] if is_hub_id else ["---"]
    lines += [f"\n# A model trained with PlainRL\n\nThis is step {step} of a run that started from this model:\n"]
    lines += [f"    {redact_paths(flags['model'])}", "\nIts command was:\n", "    " + command.replace("\n", "\n    ")]
    lines += describe_forks(fork)
    lines += ["\nIts held-out scores, at the start and most recently, were:\n"] if evaluations else []
    for row in evaluations[:1] + evaluations[1:][-1:]:
        scores = {name: value for name, value in row.items() if name.startswith("eval/") and name.count("/") == 1}
        lines.append(f"    step {row['step']}: {json.dumps(scores)}")
    return escape_control_characters("\n".join(lines)) + "\n"
