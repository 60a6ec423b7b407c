"""Time everything besides a GRPO step that a user waits for, beside TRL where it has the feature.

python -m benchmarks.measure.operations --data DIRECTORY
"""

from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from benchmarks.measure.speed import format_table, run_in_fresh_process

type Cases = dict[str, tuple[Any, ...]]  # the arguments of a timing function, by a description of the input


def list_operations(data: Path) -> dict[str, tuple[str, Cases]]:
    """For each operation, its timing function and its inputs."""

    def list_verifier_cases(reward: str, file: str, column: str, large_count: int) -> tuple[str, Cases]:
        cases = {f"{count:,} of {file}": (reward, data / file, column, count) for count in (16, large_count)}
        return "data_operations:time_verifier", cases

    def list_supervised_cases(script: str, *long_sizes: int) -> tuple[str, Cases]:
        cases = {"8 short rows": (script, 1, 1), "8 long rows": (script, *long_sizes)}
        return "training_operations:time_supervised_step", cases

    loading_sizes = [(7_000, 7_000), (200_000, 200_000), (1_800_000, 18_000)]
    return {
        "flags": ("data_operations:time_flag", {"--help": ("--help",), "a mistyped flag": ("--stepz",)}),
        "start": ("data_operations:time_start", {"the default task": ()}),
        "load": (
            "data_operations:time_loading",
            {f"{total:,} rows, {distinct:,} distinct": (data, total, distinct) for total, distinct in loading_sizes},
        ),
        "math-numbers": list_verifier_cases("math", "gsm8k/labelled_solutions.jsonl", "completion", 2000),
        "math-latex": list_verifier_cases("math", "math500/test.jsonl", "solution", 500),
        "code": list_verifier_cases("code", "mbpp/mbpp.jsonl", "code", 500),
        "ifeval": list_verifier_cases("ifeval", "ifeval/input_data.jsonl", "prompt", 500),
        "format": list_verifier_cases("format", "math500/test.jsonl", "solution", 500),
        "evaluation": ("training_operations:time_evaluation", {"10 problems": (10,), "100 problems": (100,)}),
        "save": ("training_operations:time_save", {"a checkpoint": ()}),
        "ppo": ("training_operations:time_ppo_step", {"48 x 20 tokens": (6, 20), "16 x 128 tokens": (2, 128)}),
        "sft": list_supervised_cases("sft", 4, 2),
        "dpo": list_supervised_cases("dpo", 8, 4),
        "reward_model": list_supervised_cases("reward_model", 8, 4),
    }


def run_timing(function_name: str, arguments: tuple[Any, ...]) -> tuple[float, float | None]:
    return resolve_name(f"benchmarks.measure.{function_name}")(*arguments)


def main(data: Path, operations: tuple[str, ...] = ()) -> None:
    """Print a row for each operation and input. Each is timed once, in a fresh process.

    Args:
        data: a directory with the public datasets gsm8k, math500, mbpp and ifeval, under the names in this file
        operations: the operations to time; all if empty
    """
    available = list_operations(data)
    if unknown := set(operations) - set(available):
        raise SystemExit(f"error: no operation is named {unknown.pop()}. There are: {', '.join(available)}.")
    rows = []
    for name in operations or available:
        function_name, cases = available[name]
        for description, arguments in cases.items():
            ours, theirs = run_in_fresh_process(run_timing, function_name, arguments)
            trl_time = "" if theirs is None else f"{theirs:.3g}"
            rows.append({"Operation": name, "Input": description, "PlainRL, s": f"{ours:.3g}", "TRL, s": trl_time})
            print("\n".join(format_table(rows).splitlines()[-1 if rows[1:] else 0 :]), flush=True)


if __name__ == "__main__":
    import tyro

    tyro.cli(main)
