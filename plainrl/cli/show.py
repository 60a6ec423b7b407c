"""Print the completions of one step of a run, by group, in order of descending reward."""

import argparse
import json
import math
import sys
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from plainrl.errors import InputError, escape_control_characters, log_message
from plainrl.runs.logs import EVAL_SAMPLES, SAMPLES, Record, iterate_log_lines


def format_prompt(prompt: Any) -> str:
    if isinstance(prompt, str):
        return prompt
    return "\n".join(f"{message.get('role')}: {message.get('content')}" for message in prompt)


def print_text(text: str) -> None:
    """Print `text`, escaping control characters and characters that the encoding of stdout lacks."""
    encoding = sys.stdout.encoding or "utf-8"
    print(escape_control_characters(text).encode(encoding, "backslashreplace").decode(encoding))


def indent_text(text: str, prefix: str) -> str:
    return prefix + text.replace("\n", "\n" + prefix)


def format_number(value: float | None) -> str:
    return "none" if value is None else f"{value:.4g}"


def get_sort_key(row: Record) -> float:
    """Order rows by descending reward, with unscored rows last."""
    return math.inf if row["reward"] is None else -row["reward"]


def format_group(group: list[Record]) -> Iterator[str]:
    """Yield the output lines of a group. Rows of format 1 may lack `answer`, `source`, `parts` and `truncated`."""
    first = group[0]
    source = f" ({first['source']})" if "source" in first else ""
    yield f"\n=== Step {first['step']}, group {first['group']}{source}"
    yield indent_text(format_prompt(first["prompt"]), "  > ")
    if first.get("answer") is not None:
        yield f"answer: {first['answer']}"
    for row in sorted(group, key=get_sort_key):
        fields = [f"reward {format_number(row['reward'])}"]
        fields += [f"advantage {format_number(row['advantage'])}"] if "advantage" in row else []
        fields += [
            f"{name} {format_number(value)}" for name, value in (row.get("parts", {}) | row.get("extras", {})).items()
        ]
        fields += [key for key in ("greedy", "truncated") if row.get(key)]
        yield "--- " + ", ".join(fields)
        yield from (
            format_turns(row["turns"]) if "turns" in row else [indent_text(row["completion"] or "(empty)", "    ")]
        )
        yield from (indent_text(format_prompt([message]), "    > ") for message in row.get("final_messages", []))
        yield from [indent_text(f"error: {row['error']}", "    ")] if "error" in row else []


def format_turns(turns: list[Record]) -> Iterator[str]:
    """Yield the output lines of an episode. Turn 1 responds to the prompt; evaluation turns have no advantage."""
    for turn_number, turn in enumerate(turns, 1):
        if turn_number > 1:
            yield indent_text(format_prompt(turn.get("messages") or turn["observation"]), "    > ")
        advantage = "" if turn["advantage"] is None else f", advantage {format_number(turn['advantage'])}"
        yield f"    turn {turn_number}: reward {format_number(turn['reward'])}{advantage}"
        yield indent_text(turn["action"] or "(empty)", "      ")


def format_step(path: Path, step: int | None) -> str:
    steps = {logged_step for logged_step, _ in iterate_log_lines(path)}
    if not steps:
        raise InputError(
            f"there are no samples in {path}. Pass the directory of a run with --log-samples other than 0."
        )
    step = max(steps) if step is None else step
    if step not in steps:
        nearest = min(steps, key=lambda other: abs(other - step))
        raise InputError(f"{path} has no step {step}. It has {min(steps)} to {max(steps)}; the nearest is {nearest}.")
    groups = defaultdict(list)
    try:
        for row in (json.loads(line) for logged_step, line in iterate_log_lines(path) if logged_step == step):
            groups[row["group"]].append(row)
        return "\n".join(text for group in groups.values() for text in format_group(group)).lstrip()
    except ValueError, KeyError, TypeError:
        raise InputError(f"{path} is corrupt at step {step}. Choose another --step.") from None


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="plainrl show", description=__doc__)
    parser.add_argument("run", type=Path, help="a run directory")
    parser.add_argument("--step", type=int, help="the last step by default")
    parser.add_argument("--eval", action="store_true", help="show the step's evaluation instead")
    args = parser.parse_args(argv)
    path = args.run / (EVAL_SAMPLES if args.eval else SAMPLES)
    has_no_training_samples = args.step == 0 or not any(iterate_log_lines(path))
    if not args.eval and has_no_training_samples and (args.run / EVAL_SAMPLES).exists():
        log_message("note: there are no training samples for this step, so the evaluation samples are shown.")
        path = args.run / EVAL_SAMPLES
    print_text(format_step(path, args.step))
