"""Create RLEP's replay buffer: the distinct correct completions that a run logged with --log-samples -1.

python -m examples.collect_successes runs/first successes.jsonl
python -m variants.hints --method replay --expert-dataset successes.jsonl
"""

import json
import sys
from pathlib import Path

import tyro

from plainrl.runs.logs import SAMPLES, iterate_log_lines


def main(run: Path, out: Path, /) -> None:
    """Write the distinct correct completions that a run logged."""
    successes: dict[str, None] = {}  # an ordered set
    for _, line in iterate_log_lines(run / SAMPLES):
        row = json.loads(line)
        first_reward = next(iter(row.get("parts", {}).values()), row["reward"]) or 0
        if first_reward >= 1 and not row.get("truncated"):
            successes[json.dumps({"prompt": row["prompt"], "completion": row["completion"]})] = None
    if not successes:
        sys.exit(f"error: {run / SAMPLES} has no correct completion. Use a run that was trained with --log-samples -1.")
    if out.exists():
        sys.exit(f"error: {out} exists. Choose another file.")
    out.write_text("".join(f"{line}\n" for line in successes), encoding="utf-8")
    print(f"Wrote {len(successes):,} answers to {out}")


if __name__ == "__main__":
    tyro.cli(main)
