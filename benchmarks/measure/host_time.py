"""Measure a step's host overhead: the Python time that remains when the sampler and the networks are stubs.

python -m benchmarks.measure.host_time
"""

import importlib
import json
import resource
import tempfile
from pathlib import Path
from statistics import median
from typing import Any
from unittest.mock import patch

from benchmarks.measure.speed import run_in_fresh_process
from benchmarks.measure.workloads import NO_OUTPUT_FLAGS, train_without_saving

VOCABULARY_SIZE = 49_152  # of the default model's tokenizer
GROUP_SIZE = 16


def create_task(directory: Path) -> dict[str, Any]:
    """Create a model that is loaded but never run, a real byte-level tokenizer, and prompts of 128 tokens."""
    import transformers

    import grpo

    transformers.logging.disable_progress_bar()
    tokenizer = grpo.load_tokenizer(grpo.Args())
    tokenizer.save_pretrained(directory)
    shape = dict(hidden_size=896, num_hidden_layers=1, intermediate_size=8, num_attention_heads=1, head_dim=8)
    shape |= dict(vocab_size=len(tokenizer), tie_word_embeddings=True, max_position_embeddings=2**20)
    config = transformers.AutoConfig.for_model("llama", **shape)
    transformers.set_seed(0)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(directory)
    rows = [{"prompt": f"Question {i}:" + " word" * 95} for i in range(1000)]
    (directory / "prompts.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return dict(model=str(directory), dataset=(str(directory / "prompts.jsonl"),), reward=("format",))


def measure_step(script_name: str, task: dict[str, Any], completion_count: int, length: int) -> dict[str, float]:
    import torch

    from utils.completions import Score
    from utils.packing import TokenOutputs

    script = importlib.import_module(script_name)
    generator = torch.Generator().manual_seed(0)
    token_ids = torch.randint(20, VOCABULARY_SIZE, (completion_count, length), generator=generator).tolist()
    outputs = [(ids, [-1.0] * length) for ids in token_ids]

    def forward(network: Any, inputs: Any, logit_indices: Any, targets: Any) -> TokenOutputs:
        """The gradient depends on each target and its input token, so an incorrect packing changes `grad_norm`."""
        weight = list(network.parameters())[-1].flatten()[0]  # small, so the optimiser step is negligible
        slopes = inputs["input_ids"].flatten()[logit_indices] ^ targets
        return TokenOutputs((weight - weight.detach()) * slopes - 1)

    def score(rewards: Any, prompts: Any, completions: Any, completion_ids: Any, groups: Any) -> list[Score]:
        return [Score(float(ids[0] % 2), 0.0, {}) for ids in completion_ids]

    sizes = dict(prompts_per_step=completion_count // GROUP_SIZE, group_size=GROUP_SIZE, max_new_tokens=length)
    with (
        patch.object(script.TorchSampler, "generate", return_value=outputs),
        patch.object(script.Policy, "forward", forward),
        patch.object(getattr(script, "Critic", script.Policy), "forward", forward),
        patch.object(script.Rewards, "__call__", score),
    ):
        rows, _ = train_without_saving(
            script_name, task | sizes | NO_OUTPUT_FLAGS | dict(steps=3, micro_batch_tokens=16_384)
        )
    return {
        "seconds": median(row["time/step"] for row in rows),
        "grad_norm": rows[0]["grad_norm"],
        "memory": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6,
    }


def main(
    scripts: tuple[str, ...] = ("grpo", "ppo"),
    sizes: tuple[str, ...] = ("256x2048",),
) -> None:
    """Print a row for each script and size. Each is the median of three steps, in a fresh process.

    Args:
        scripts: the scripts' module names
        sizes: rollout sizes, each as COMPLETIONSxTOKENS
    """
    print("| Script | Rollout | Step, s | Microseconds per token | Peak, GB | Gradient norm |")
    print("|---" * 6 + "|")
    with tempfile.TemporaryDirectory() as directory:
        task = run_in_fresh_process(create_task, Path(directory))
        for script_name in scripts:
            for size in sizes:
                completion_count, length = map(int, size.split("x"))
                result = run_in_fresh_process(measure_step, script_name, task, completion_count, length)
                microseconds = result["seconds"] / (completion_count * length) * 1e6
                cells = f"{result['seconds']:.2f} | {microseconds:.2f} | {result['memory']:.2f}"
                print(f"| {script_name} | {size} | {cells} | {result['grad_norm']:.5g} |", flush=True)


if __name__ == "__main__":
    import tyro

    tyro.cli(main)
