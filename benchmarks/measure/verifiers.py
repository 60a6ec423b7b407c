"""Measure the `math` and `code` rewards on public datasets. Each file is optional:

python -m benchmarks.measure.verifiers --gsm8k labelled_solutions.jsonl --math500 test.jsonl --mbpp mbpp.jsonl
"""

import argparse

from plainrl.data.files import read_rows_with_locations
from plainrl.data.rows import Row
from plainrl.rewards import math_reward
from plainrl.rewards.code_reward import CodeReward


def print_report(title: str, results: list[bool], names: list[object]) -> None:
    """Print the number of true results, and the names of the rows in the minority."""
    majority = sum(results) > len(results) / 2
    exceptions = [name for name, result in zip(names, results) if result != majority]
    print(f"{title}: {sum(results):,} of {len(results):,}" + (f"; exceptions: {exceptions}" if exceptions else ""))


def measure_gsm8k(rows: list[Row]) -> None:
    matches_label = [math_reward.score(row["completion"], row["answer"]) == row["is_correct"] for row in rows]
    print_report("GSM8K labels agreed with", matches_label, [f"line {i + 1}" for i in range(len(rows))])


def measure_math500(rows: list[Row]) -> None:
    accepted = [math_reward.score(row["solution"], row["answer"]) == 1 for row in rows]
    print_report("MATH-500 solutions accepted", accepted, [row["unique_id"] for row in rows])
    ground_truths = [row["answer"] for row in rows]
    other_answers = [
        next(other for other in ground_truths[i:] + ground_truths if other != ground_truth)
        for i, ground_truth in enumerate(ground_truths)
    ]
    wrongly_accepted = [math_reward.score(row["solution"], other) == 1 for row, other in zip(rows, other_answers)]
    print_report("... against the next different answer", wrongly_accepted, list(zip(ground_truths, other_answers)))


def measure_mbpp(rows: list[Row]) -> None:
    code = CodeReward()
    for title, programs in [("MBPP solutions", [row["code"] for row in rows]), ("... empty ones", [""] * len(rows))]:
        scores = code.sandbox.map(code.score, programs, rows)
        print_report(f"{title} passed", list(map(bool, scores)), [row["task_id"] for row in rows])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gsm8k", help="columns: completion, answer, is_correct")
    parser.add_argument("--math500", help="columns: solution, answer, unique_id")
    parser.add_argument("--mbpp", help="columns: code, test_list, test_setup_code, task_id")
    args = parser.parse_args()
    for measure, path in [(measure_gsm8k, args.gsm8k), (measure_math500, args.math500), (measure_mbpp, args.mbpp)]:
        if path:
            measure([row for _, row in read_rows_with_locations(path, {"completion", "answer"})])


if __name__ == "__main__":
    main()
