"""The speed benchmarks' workloads: arguments for grpo.py, and a random model with a real architecture."""

import importlib
import json
import random
import string
import tempfile
import zlib
from pathlib import Path
from typing import Any
from unittest.mock import patch

Rows = list[dict[str, Any]]

HASH_REWARD = (f"{__file__}:compute_hash_reward",)
LONG_INSTRUCTION = "Read the question twice, and check every sum before you answer. " * 77  # 1,000 tokens
NO_OUTPUT_FLAGS = dict(eval_every=0, save_every=0, log_samples=0)
WORKLOADS: dict[str, dict[str, Any]] = {
    "default": dict(steps=5),
    "kl": dict(steps=2, kl_coef=0.04),
    "gsm8k": dict(steps=2, prompts_per_step=2, max_new_tokens=128, reward=HASH_REWARD, dataset=("openai/gsm8k:main",)),
    "gsm8k-whole": dict(
        steps=1, prompts_per_step=2, max_new_tokens=512, reward=HASH_REWARD, dataset=("openai/gsm8k:main",)
    ),
    "long-prompt": dict(
        steps=1,
        prompts_per_step=1,
        reward=HASH_REWARD,
        system_prompt=LONG_INSTRUCTION,
        micro_batch_tokens=1280,
    ),
    "base": dict(steps=1, prompts_per_step=2, reward=HASH_REWARD),
    "10x-prompts": dict(steps=1, prompts_per_step=20, reward=HASH_REWARD),
    "10x-length": dict(steps=1, prompts_per_step=2, reward=HASH_REWARD, max_new_tokens=200),
    # These are for a GPU. A workload with `prompt_tokens` runs the random model, on random prompts of that length.
    "gpu-short": dict(steps=4, prompts_per_step=16, max_new_tokens=128, prompt_tokens=128),
    "gpu-long": dict(steps=3, prompts_per_step=8, max_new_tokens=1024, prompt_tokens=128),
    "gpu-long-prompt": dict(steps=4, prompts_per_step=16, max_new_tokens=64, prompt_tokens=1000),
}
QWEN_05B = dict(
    vocab_size=151_936,
    hidden_size=896,
    intermediate_size=4864,
    num_hidden_layers=24,
    num_attention_heads=14,
    num_key_value_heads=2,
    tie_word_embeddings=True,
)


def compute_hash_reward(completion_ids: list[list[int]], **_: Any) -> list[float]:
    """A pseudo-random reward that differs within every group, so that no completion is skipped."""
    return [zlib.crc32(repr(ids).encode()) / 2**32 for ids in completion_ids]


def create_random_model(directory: Path, shape: dict[str, int] = QWEN_05B) -> str:
    """A Qwen2 with random weights. It almost never samples EOS, so completions reach max_new_tokens."""
    import tokenizers
    import torch
    import transformers

    if not (directory / "tokenizer.json").exists():
        config = transformers.AutoConfig.for_model("qwen2", eos_token_id=0, bos_token_id=None, **shape)
        with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
            model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        model.save_pretrained(directory)
        vocabulary = {"<|endoftext|>": 0} | {chr(i): i for i in range(33, 127)}  # one token for each character
        vocabulary |= {f"w{i}": i for i in range(1, config.vocab_size) if not 33 <= i < 127}
        backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
        tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<|endoftext|>")
        tokenizer.chat_template = "{% for message in messages %}{{ message.content }}{% endfor %}"
        tokenizer.save_pretrained(directory)
    return str(directory)


def create_random_task(prompt_tokens: int, scratch_directory: Path, shape: dict[str, int] = QWEN_05B) -> dict[str, Any]:
    """Arguments for the random model, on prompts of random letters."""
    rng = random.Random(0)
    prompts = ["".join(rng.choices(string.ascii_lowercase, k=prompt_tokens)) for _ in range(256)]
    prompts_file = scratch_directory / f"prompts-{prompt_tokens}.jsonl"
    prompts_file.write_text("".join(json.dumps({"prompt": prompt}) + "\n" for prompt in prompts))
    return dict(
        model=create_random_model(scratch_directory / "model", shape),
        dataset=(str(prompts_file),),
        reward=HASH_REWARD,
        micro_batch_tokens=16_384,
        learning_rate=1e-6,
    )


def read_log(run: Path, name: str = "metrics") -> Rows:
    return [json.loads(line) for line in (run / f"{name}.jsonl").read_text().splitlines()]


def train_without_saving(name: str, arguments: dict[str, Any]) -> tuple[Rows, Rows]:
    """Train with a script in this process, without saving weights. Return the run's metrics and its samples."""
    script = importlib.import_module(name)
    with (
        tempfile.TemporaryDirectory() as directory,
        patch.object(script.RunDirectory, "needs_save", return_value=False),
    ):
        run = script.train(script.Args(**arguments, run_dir=directory))
        return read_log(run), read_log(run, "samples")


def build_arguments(name: str, scratch_directory: Path) -> dict[str, Any]:
    arguments = WORKLOADS[name] | NO_OUTPUT_FLAGS
    if prompt_tokens := arguments.pop("prompt_tokens", 0):
        arguments |= create_random_task(prompt_tokens, scratch_directory)
    return arguments
