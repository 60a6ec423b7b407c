"""Write the model directories of a `RunDirectory`, with their step records and model cards."""

import json
import math
from pathlib import Path
from typing import Any

from plainrl.models.weights import Writer, create_adapter_writer, create_model_writer
from plainrl.runs import logs
from plainrl.runs.model_card import build_model_card


def read_best_record(run: Any) -> logs.Record:
    return logs.read_model_record(run.directory / "best") or {"score": -math.inf}


def save_model(run: Any, names: list[str], record: logs.Record) -> None:
    write_model = create_model_writer(run.model, run.tokenizer)

    def write(directory: Path) -> None:
        write_model(directory)
        (directory / "step.json").write_text(json.dumps(record))

    save_directories(run, names, write)


def save_directories(run: Any, names: list[str], write: Writer) -> None:
    for name in names if run.is_main_process else []:
        with logs.write_atomically(run.directory / name) as temporary_path:
            write(temporary_path)


def write_model_cards(run: Any) -> None:
    defaults, fork = run.get_default_flags(), run.config.get("fork")
    evaluations = [row for row in logs.read_metrics(run.directory) if any(name.startswith("eval/") for name in row)]
    for record in run.directory.glob("*/step.json"):
        step = json.loads(record.read_bytes())["step"]
        previous_evaluations = [row for row in evaluations if row["step"] <= step]
        card = build_model_card(run.script, run.command_flags, defaults, step, previous_evaluations, fork)
        record.with_name("README.md").write_text(card, encoding="utf-8")


def save_models(run: Any, step: int) -> None:
    suffixes = ["", f"-{step}"] if run.args.keep_models else [""]
    save_model(run, [f"model{suffix}" for suffix in suffixes], {"step": step})
    if run.args.lora_rank:
        save_directories(run, [f"adapter{suffix}" for suffix in suffixes], create_adapter_writer(run.model))
