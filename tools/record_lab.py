"""Record a digest of the metrics, samples and weights of a short lab run of every script and paper.

A refactoring must reproduce the record bit for bit. Rounding depends on the CPU, so record and compare on one machine.

python -m tools.record_lab runs/before.json              # before the refactoring
python -m tools.record_lab runs/before.json --compare    # after each step of it
"""

import argparse
import hashlib
import importlib
import json
import os
import sys
import tempfile
from contextlib import redirect_stderr
from io import StringIO
from pathlib import Path
from typing import Any

import tyro

from plainrl.cli.lab import get_lab_flags
from plainrl.paths import NAMES, find_script

COMMON_FLAGS = "--steps 3 --eval-every 3 --eval-prompts 12 --prompts-per-step 12"
# With these flags, a paper's own code runs within three steps.
EXTRA_FLAGS = {
    "gated_rewards": "--environment guessing-game",
    "nlpo": "--least-tokens 1 --copy-every 2",
    "serl": "--examples 4 --request= --vote-factor 1",
    "spear": "--replay-rise-steps 2",
    "spiral": "--environment nim",
}
# Further runs of grpo.py, for the code paths that its defaults do not use.
GRPO_FLAGS = {
    "kl-entropy": "--kl-coef 0.05 --entropy-coef 0.01 --num-minibatches 2 --eval-samples 4 --eval-top-p 0.9",
    "lora": "--lora-rank 4 --kl-coef 0.05 --gradient-checkpointing --micro-batch-tokens 128",
    "bfloat16": "--precision bfloat16",
    "float16": "--precision float16 --temperature 0.8",
    "unoptimised": "--no-share-prefix --reward math format",
}


def record_run(name: str, flags: str) -> dict[str, Any]:
    """Train in this process. Return the metrics without timings, and digests of the samples and the weights."""
    path = find_script(name)
    script = importlib.import_module(f"plainrl.{name}")
    with tempfile.TemporaryDirectory() as directory, redirect_stderr(StringIO()):
        arguments = [*get_lab_flags(path), *COMMON_FLAGS.split(), *flags.split(), "--run-dir", directory]
        arguments += ["--log-samples", "-1"] if script.Args.log_samples else []
        run_directory = script.train(tyro.cli(script.Args, args=arguments))
        rows = map(json.loads, (run_directory / "metrics.jsonl").read_text().splitlines())
        metrics = [{key: row[key] for key in row if not key.startswith(("time/", "system/"))} for row in rows]
        files = {"samples": "samples.jsonl", "weights": "model/model.safetensors"}
        digests = {key: hashlib.sha256((run_directory / file).read_bytes()).hexdigest() for key, file in files.items()}
    return {"metrics": metrics, **digests}


def list_differences(expected: dict[str, Any], actual: dict[str, Any]) -> list[str]:
    """The recorded values that `actual` does not reproduce. A metric that is new in `actual` is no difference."""
    differences = [key for key in ("samples", "weights") if expected[key] != actual[key]]
    for expected_row, row in zip(expected["metrics"], actual["metrics"], strict=True):
        differences += [f"{key} at step {row['step']}" for key in expected_row if expected_row[key] != row.get(key)]
    return differences


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("record", type=Path, help="a JSON file")
    parser.add_argument("--compare", action="store_true", help="compare with the record instead of writing it")
    parser.add_argument("--only", nargs="+", metavar="NAME", help="scripts or papers; all by default")
    args = parser.parse_args()
    os.environ |= {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
    runs = {name: (name, EXTRA_FLAGS.get(name, "")) for name in NAMES}
    runs |= {f"grpo:{label}": ("grpo", flags) for label, flags in GRPO_FLAGS.items()}
    records = json.loads(args.record.read_bytes()) if args.record.exists() else {}
    failures = []
    for label, (name, flags) in runs.items():
        if args.only and name not in args.only:
            continue
        record = record_run(name, flags)
        if not args.compare:
            records[label] = record
            args.record.write_text(json.dumps(records))
        elif differences := list_differences(records[label], record):
            failures.append(label)
            print(f"{label} differs in {', '.join(differences[:5])}", flush=True)
    sys.exit(f"error: {len(failures)} runs differ from {args.record}" if failures else 0)


if __name__ == "__main__":
    main()
