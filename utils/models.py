"""Inspect a model's structure: its layers, its output head and its LoRA targets."""

import copy
from typing import Any

import torch
import transformers
from torch import nn

from plainrl.models import ModelSource


def get_model_source(args: Any) -> ModelSource:
    return ModelSource(args.model, args.trust_remote_code)


def is_decoder_layer(module: nn.Module) -> bool:
    return isinstance(module, transformers.GradientCheckpointingLayer)


@torch.no_grad()
def has_linear_lm_head(model: Any) -> bool:
    """Whether the logits are the head's output, without scaling or soft-capping.

    The check runs a copy of the model without its decoder layers, since a layer may need a GPU.
    """
    memo = {id(parameter): parameter for parameter in model.parameters()}  # deepcopy shares these, and copies no weight
    for module in model.modules():
        if isinstance(module, nn.ModuleList) and any(map(is_decoder_layer, module)):
            memo[id(module)] = nn.ModuleList()
    probe = copy.deepcopy(model, memo)
    ids = torch.arange(4, device=model.device)[None]
    logits = probe.get_output_embeddings()(probe.base_model(ids, use_cache=False)[0])
    return torch.equal(logits.float(), probe(ids, use_cache=False).logits.float())


def get_lora_targets(model: Any, include_experts: bool) -> dict[str, Any]:
    """`peft.LoraConfig` arguments that adapt every linear layer except the head, and optionally stacked experts."""
    modules = dict(model.named_modules())
    experts = [name for name, weight in model.named_parameters() if weight.dim() == 3 and "expert" in name]
    # Llama 4's router subclasses nn.Linear, but returns several tensors.
    routers = [name for name, m in modules.items() if isinstance(m, nn.Linear) and type(m).__name__.endswith("Router")]
    # peft rejects an adapter on a Mamba layer's output projection in these families.
    is_mamba = model.config.model_type in ("falcon_h1", "falcon_mamba", "mamba", "mamba2", "nemotron_h")
    return {
        "target_modules": "all-linear",
        "target_parameters": experts if experts and include_experts else None,
        "exclude_modules": (routers + ["out_proj"] * is_mamba) or None,
        "fan_in_fan_out": any(isinstance(module, transformers.Conv1D) for module in modules.values()),  # as in GPT-2
    }
