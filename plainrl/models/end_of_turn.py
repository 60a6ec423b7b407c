"""A base model's end-of-turn token, which is not its EOS token and may be untrained."""

from pathlib import Path
from typing import Any

import torch
from transformers import GenerationConfig

from plainrl.data.chat_format import ChatFormat
from plainrl.distributed import gather_full_tensor
from plainrl.errors import InputError

MIN_ROW_DISTANCE = 0.02  # between two rows of the output head, relative to the mean norm of its rows


def add_end_of_turn_to_generation_config(directory: Path, tokenizer: Any) -> None:
    """Add the token at which training's completions end to `eos_token_id`, so that `generate` and vLLM stop there."""
    token_id = ChatFormat(tokenizer).end_of_turn_id
    if token_id is None or not (directory / "generation_config.json").exists():  # a reward model has none
        return
    config = GenerationConfig.from_pretrained(directory)
    eos_ids = config.eos_token_id if isinstance(config.eos_token_id, list) else [config.eos_token_id]
    if token_id not in eos_ids:
        config.eos_token_id = [i for i in [*eos_ids, token_id] if i is not None]
        config.save_pretrained(directory)


@torch.no_grad()
def validate_frozen_head(model: Any, tokenizer: Any) -> None:
    """Raise `InputError` if the output head cannot distinguish the end-of-turn token from another token."""
    head, token_id = model.get_output_embeddings(), ChatFormat(tokenizer).end_of_turn_id
    if head is None or token_id is None:
        return
    weight = gather_full_tensor(head.weight)
    chunks = weight.split(4096)
    distances = torch.cat([(chunk.float() - weight[token_id].float()).norm(dim=1) for chunk in chunks])
    mean_norm = torch.cat([chunk.float().norm(dim=1) for chunk in chunks]).mean()
    if duplicate_count := int((distances <= MIN_ROW_DISTANCE * mean_norm).sum()) - 1:
        raise InputError(
            f"LoRA cannot train the end-of-turn token {tokenizer.decode([token_id])}: its row of the frozen output "
            f"head is untrained, and matches {duplicate_count} other row(s). Remove --lora-rank, use an instruct "
            "model, or pass a --chat-template that ends a turn with the EOS token (none, for plain text)."
        )
