"""RAST (arXiv 2506.15710): add what RL changed in a small model's logits to those of a larger base model.

The three models must have the same vocabulary.

    python examples/rast_decoding.py HuggingFaceTB/SmolLM2-360M-Instruct HuggingFaceTB/SmolLM2-135M-Instruct \
        runs/mine/model "What is 17 + 25?"
"""

import sys
from collections.abc import Sequence
from typing import Any

import torch
import tyro
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache

from plainrl.errors import escape_control_characters


def combine_logits(large_base: Tensor, small_base: Tensor, small_trained: Tensor, strength: float) -> Tensor:
    return large_base + strength * (small_trained - small_base)


@torch.inference_mode()
def decode_greedily(
    models: Sequence[Any], prompt_ids: list[int], strength: float, max_new_tokens: int, stop_id: int
) -> list[int]:
    """`models` are the large base model, the small base model and the small trained model."""
    caches = [DynamicCache(config=model.config) for model in models]  # each forward pass extends its cache
    input_ids = torch.tensor([prompt_ids])
    completion_ids: list[int] = []
    while len(completion_ids) < max_new_tokens and stop_id not in completion_ids[-1:]:
        outputs = [model(input_ids, cache=cache, logits_to_keep=1) for model, cache in zip(models, caches)]
        large_base, small_base, small_trained = (output.logits[:, -1] for output in outputs)
        input_ids = combine_logits(large_base, small_base, small_trained, strength).argmax(1, keepdim=True)
        completion_ids.append(int(input_ids))
    return completion_ids


def main(
    large_base: str,
    small_base: str,
    small_trained: str,
    prompt: str,
    /,
    strength: float = 1.0,
    max_new_tokens: int = 128,
) -> None:
    """Print the large model's answer to `prompt`, with the small model's shift times `strength`."""
    names = (large_base, small_base, small_trained)
    tokenizers: list[Any] = [AutoTokenizer.from_pretrained(name) for name in names]
    tokenizer = tokenizers[-1]
    if any(other.get_vocab() != tokenizer.get_vocab() for other in tokenizers):
        sys.exit("error: the three models must have the same vocabulary. Use models of one family.")
    models = [AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32) for name in names]
    ids = tokenizer.encode(prompt)
    if tokenizer.chat_template:
        messages = [{"role": "user", "content": prompt}]
        ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    completion_ids = decode_greedily(models, ids, strength, max_new_tokens, tokenizer.eos_token_id)
    print(escape_control_characters(tokenizer.decode(completion_ids, skip_special_tokens=True)))


if __name__ == "__main__":
    tyro.cli(main)
