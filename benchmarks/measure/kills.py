"""Kill tiny runs at seeded points, resume them, and compare each with an uninterrupted run.

A kill point is a count of file operations in the run directory, so many kills occur during saves. Half of the kills
have an additional short delay, so they interrupt a write, sampling or an update.

    python -m benchmarks.measure.kills
"""

import importlib
import json
import multiprocessing
import os
import random
import signal
import socket
import sys
import tempfile
import threading
from collections import Counter
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

import tokenizers
import torch
import transformers
import tyro
from tqdm import tqdm

PROCESS_CONTEXT = multiprocessing.get_context("forkserver")  # real processes, with torch imported only once
PROCESS_CONTEXT.set_forkserver_preload(
    ["grpo", "ppo", "peft", "torch._dynamo", "transformers.models.llama.modeling_llama"]
)

CASES: dict[str, tuple[str, int, dict[str, Any]]] = {  # the script, its number of processes, and its flags
    "GRPO": ("grpo", 1, {"save_every": 2}),
    "PPO with LoRA": ("ppo", 1, {"save_every": 1, "lora_rank": 2}),
    "GRPO on two processes": ("grpo", 2, {"save_every": 1}),
}
REWARD_SOURCE = """
import random

def noisy(completions, **_):
    return [("a" in text) + random.random() for text in completions]
"""
MAX_OPERATION_COUNT = 250  # covers the first few saves of a process
MAX_DELAY_SECONDS = 0.05

KillPoint = tuple[int, float]  # a count of file operations, and the delay after them in seconds


def create_task(directory: Path) -> dict[str, Any]:
    """Use every kind of state: a reference model, minibatches, a warm-up, evaluation and a random reward."""
    vocabulary = ["<unk>", "</s>", *"abcdefgh"]
    shape = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
    config = transformers.AutoConfig.for_model("llama", vocab_size=len(vocabulary), eos_token_id=1, **shape)
    torch.manual_seed(0)
    transformers.logging.disable_progress_bar()
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(directory / "start")
    backend = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({token: i for i, token in enumerate(vocabulary)}, "<unk>")
    )
    backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>").save_pretrained(
        directory / "start"
    )

    (directory / "prompts.json").write_text(json.dumps([{"prompt": f"{x} {y}"} for x in "abcde" for y in "efgh"]))
    (directory / "reward.py").write_text(REWARD_SOURCE)
    task: dict[str, Any] = {"model": str(directory / "start"), "dataset": (str(directory / "prompts.json"),)}
    task |= {"reward": (f"{directory / 'reward.py'}:noisy",), "sampler": "torch", "max_new_tokens": 6}
    task |= {"steps": 5, "prompts_per_step": 4, "group_size": 4, "num_minibatches": 2, "warmup_steps": 3}
    task |= {"learning_rate": 0.01, "weight_decay": 0.1, "kl_coef": 0.1, "eval_every": 2, "eval_samples": 2}
    return task | {"log_samples": -1, "keep_models": True, "resume": True}


def schedule_kill(kill_point: KillPoint, directory: str) -> None:
    remaining_operations, delay = kill_point

    def kill_process() -> None:
        os.kill(os.getpid(), signal.SIGKILL)

    def count_operation(event: str, arguments: tuple[Any, ...]) -> None:
        nonlocal remaining_operations
        if event.startswith(("open", "os.", "shutil.")) and arguments and str(arguments[0]).startswith(directory):
            remaining_operations -= 1
            if remaining_operations == 0 and delay:
                threading.Timer(delay, kill_process).start()
            elif remaining_operations == 0:
                kill_process()

    sys.addaudithook(count_operation)


def train_rank(script: str, flags: dict[str, Any], environment: dict[str, str], kill_point: KillPoint | None) -> None:
    """Run one rank. Its stderr is appended to a log file next to the run directory."""
    os.environ.update(environment)
    torch.set_num_threads(1)
    tqdm.set_lock(threading.RLock())  # tqdm's default lock is a semaphore, which each kill would leak
    with open(f"{flags['run_dir']}.log", "a") as log:
        os.dup2(log.fileno(), 2)
    if kill_point:
        schedule_kill(kill_point, flags["run_dir"])
    module = importlib.import_module(script)
    module.train(module.Args(**flags))
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()


def launch_run(case: str, task: dict[str, Any], directory: Path, kill_point: KillPoint | None = None) -> bool:
    """Start or resume a run, and return whether it was killed. As with a launcher, all ranks are killed together."""
    script, world_size, flags = CASES[case]
    with socket.create_server(("127.0.0.1", 0)) as listener:
        address = {
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": str(listener.getsockname()[1]),
            "GLOO_SOCKET_IFNAME": "lo",
        }
    processes = []
    for rank in range(world_size):
        environment = {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
        if world_size > 1:
            environment |= address | {"RANK": str(rank), "LOCAL_RANK": str(rank), "WORLD_SIZE": str(world_size)}
        arguments = (script, task | flags | {"run_dir": str(directory)}, environment, None if rank else kill_point)
        processes.append(PROCESS_CONTEXT.Process(target=train_rank, args=arguments))
        processes[-1].start()
    wait([processes[0].sentinel], timeout=300)
    exit_code = processes[0].exitcode
    for process in processes:
        process.kill()
        process.join()
    if exit_code != 0 and not (kill_point and exit_code == -signal.SIGKILL):
        raise RuntimeError(f"{case} ended with status {exit_code}:\n{Path(f'{directory}.log').read_text()[-3000:]}")
    return exit_code != 0


def read_run_files(directory: Path) -> dict[str, Any]:
    """Each file's content, without timings, the sizes of logs that contain timings, and the run directory's path."""
    files: dict[str, Any] = {
        str(path.relative_to(directory)): path.read_bytes() for path in directory.rglob("*") if path.is_file()
    }
    files["config.json"] = files["config.json"].replace(bytes(directory), b"")
    rows = map(json.loads, files["metrics.jsonl"].splitlines())
    files["metrics.jsonl"] = [
        {key: row[key] for key in row if not key.startswith(("time/", "system/"))} for row in rows
    ]
    state = torch.load(directory / "checkpoint" / "state.pt") | {"log_sizes": None}
    tensors = [tensor.numpy().tobytes() for parameter in state.pop("parameters") for tensor in parameter.values()]
    return files | {"checkpoint/state.pt": (state, tensors)}


def is_model_intact(model: Path, reference_run: Path) -> bool:
    """Whether `model` equals a model that `reference_run` saved. The model card is ignored: it is written later."""
    saves = [model, *reference_run.glob(f"{model.name}-*")]
    files = [set(save.iterdir()) - {save / "README.md"} for save in saves]
    actual, *expected = [{file.name: file.read_bytes() for file in paths} for paths in files]
    return actual in expected


def measure_kills(case: str, kills: int, seed: int, root: Path) -> Counter[str]:
    """Start a new run whenever one finishes, until the number of kills reaches `kills`."""
    rng = random.Random(f"{case} {seed}")
    task = create_task(root)
    reference_run = root / "reference"
    launch_run(case, task, reference_run)
    counts: Counter[str] = Counter()
    while counts["kills"] < kills:
        directory = root / f"interrupted-{counts['runs']}"
        while True:
            kill_point = rng.randint(1, MAX_OPERATION_COUNT), rng.choice([0, rng.uniform(0, MAX_DELAY_SECONDS)])
            if not launch_run(case, task, directory, kill_point if counts["kills"] < kills else None):
                break
            counts["kills"] += 1
            counts["inside a save"] += any(path.stem not in ("config", "metrics") for path in directory.rglob("*.tmp"))
            models = [directory / name for name in ("model", "adapter") if (directory / name).exists()]
            counts["broken models"] += not all(is_model_intact(model, reference_run) for model in models)
        counts["runs"] += 1
        counts["equal to the unbroken run"] += read_run_files(directory) == read_run_files(reference_run)
    return counts


def main(kills: int = 100, seed: int = 0) -> None:
    """Print a table, and fail if any run differs.

    Args:
        kills: the total number of kills, divided among the cases
        seed: the seed for the kill points
    """
    columns = ["kills", "inside a save", "broken models", "runs", "equal to the unbroken run"]
    print(f"| Case | {' | '.join(map(str.capitalize, columns))} |\n|---{'|---' * len(columns)}|")
    total: Counter[str] = Counter()
    for index, case in enumerate(CASES):
        with tempfile.TemporaryDirectory() as root:
            counts = measure_kills(case, len(range(index, kills, len(CASES))), seed, Path(root))
        print(f"| {case} | {' | '.join(str(counts[name]) for name in columns)} |", flush=True)
        total += counts
    if total["broken models"] or total["equal to the unbroken run"] < total["runs"]:
        sys.exit("error: a kill changed a run, or left an incomplete model.")


if __name__ == "__main__":
    tyro.cli(main)
