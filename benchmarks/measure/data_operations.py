"""The timed operations that need no weights: the command line, loading data, and the verifiers."""

import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import grpo
from plainrl.data.files import read_rows_with_locations
from plainrl.data.rows import Row
from utils.dataset import compute_max_model_length, load_prompts
from utils.rewards import Rewards
from utils.tokenization import load_tokenizer

type Seconds = tuple[float, float | None]  # PlainRL's time, and TRL's if it has the feature

START_TRL = """
import datasets, tempfile, trl
config = trl.GRPOConfig(tempfile.mkdtemp(), use_cpu=True, report_to="none")
rows = datasets.Dataset.from_list([{{"prompt": "?"}}])
trl.GRPOTrainer({model!r}, lambda completions, **_: [0.0] * len(completions), config, rows)
"""


def measure_seconds(action: Callable[[], object]) -> float:
    start_time = time.perf_counter()
    action()
    return time.perf_counter() - start_time


def time_command(program: str, *arguments: str, should_fail: bool = False) -> float:
    """The faster of two runs, since the first may compile bytecode. `program` is in this environment's bin/."""

    def run_command() -> None:
        result = subprocess.run([Path(sys.executable).with_name(program), *arguments], capture_output=True, text=True)
        if bool(result.returncode) != should_fail:
            raise RuntimeError(f"{program} exited with status {result.returncode}: {result.stderr[-200:]}")

    return min(measure_seconds(run_command) for _ in range(2))


def time_flag(flag: str) -> Seconds:
    should_fail = flag != "--help"
    ours, theirs = (time_command(program, "grpo", flag, should_fail=should_fail) for program in ("plainrl", "trl"))
    return ours, theirs


def time_start() -> Seconds:
    """A process that imports, loads the model and exits without a step."""
    with tempfile.TemporaryDirectory() as directory:
        flags = ["--steps", "0", "--eval-prompts", "1", "--max-new-tokens", "1", "--run-dir", directory, "--resume"]
        ours = time_command("plainrl", "grpo", *flags)
    return ours, time_command("python", "-c", START_TRL.format(model=grpo.Args.model))


def read_rows(path: Path) -> list[Row]:
    return [row for _, row in read_rows_with_locations(str(path), {"prompt", "answer"})]


def write_rows(rows: Any, directory: str) -> str:
    path = Path(directory, "rows.jsonl")
    with path.open("w") as file:
        file.writelines(json.dumps(row) + "\n" for row in rows)
    return str(path)


def time_loading(data_directory: Path, row_count: int, distinct_count: int) -> Seconds:
    """All work on the data before step 1. TRL only converts the file, and tokenizes each batch when it needs it."""
    import datasets

    problems = islice(cycle(read_rows(data_directory / "gsm8k" / "train.jsonl")), distinct_count)
    distinct_rows = [{"question": f"{i}. {row['question']}", "answer": str(i)} for i, row in enumerate(problems)]
    with tempfile.TemporaryDirectory() as directory:
        path = write_rows(islice(cycle(distinct_rows), row_count), directory)
        args = grpo.Args(dataset=(path,))
        tokenizer = load_tokenizer(args)

        def load_data() -> None:
            train_prompts, eval_prompts = load_prompts(args, tokenizer)
            all_prompts = [*train_prompts, *eval_prompts]
            Rewards(args.reward, args.reward_weights, all_prompts)
            compute_max_model_length(all_prompts, args)
            train_prompts.take(0, 1)

        theirs = measure_seconds(lambda: datasets.load_dataset("json", data_files=path, cache_dir=directory))
        return measure_seconds(load_data), theirs


def time_verifier(reward: str, path: Path, completion_column: str, count: int) -> Seconds:
    """Score the first `count` rows of a file, after loading the reward. The completion is one of their columns."""
    rows = list(islice(cycle(read_rows(path)), count))
    rows = [row | {"number": f"Problem {i}", "reply_text": row[completion_column]} for i, row in enumerate(rows)]
    args = grpo.Args(dataset=(rows,), prompt_column="number", eval_every=0)  # type: ignore[arg-type]
    prompts = list(load_prompts(args, load_tokenizer(args))[0])
    texts = [prompt.row["reply_text"] for prompt in prompts]
    texts = [f"```python\n{text}\n```" for text in texts] if reward == "code" else texts
    rewards = Rewards([reward], [], prompts)
    ours = measure_seconds(lambda: rewards(prompts, texts, [[0]] * len(texts)))
    if reward != "math":
        return ours, None
    from trl.rewards import accuracy_reward

    completions = [[{"role": "assistant", "content": text}] for text in texts]
    return ours, measure_seconds(lambda: accuracy_reward(completions, [f"${p.row['answer']}$" for p in prompts]))
