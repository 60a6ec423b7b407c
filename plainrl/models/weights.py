"""Gather a model's weights from shards and adapters, and write them in the hub's format."""

import copy
import shutil
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from accelerate import PartialState
from safetensors.torch import save_file
from torch import Tensor
from transformers.utils import cached_file

from plainrl.distributed import gather_full_tensor
from plainrl.models.end_of_turn import add_end_of_turn_to_generation_config

MODULES_TO_SAVE_INFIX = ".modules_to_save.default"  # peft's copy of a fully trained layer, such as a reward head
PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json")

Writer = Callable[[Path], Any]


def gather_to_main_process(tensor: Tensor) -> Tensor:
    """Gather `tensor` to the main process's CPU. Every rank must call this, and the others get a meta tensor."""
    tensor = gather_full_tensor(tensor).detach().to("cpu" if PartialState().is_main_process else "meta")
    return tensor.float() if tensor.is_floating_point() else tensor


def iterate_merged_weights(model: Any) -> Iterator[tuple[str, Tensor]]:
    """Yield each weight under its base-model name: gathered from shards, with any adapter merged into a copy."""
    adapters = {
        f"{name}.{getattr(layer, 'parameter_name', 'weight')}".replace(".base_layer", ""): layer
        for name, layer in model.named_modules()
        if hasattr(layer, "get_delta_weight")
    }
    for wrapped_name, weight in model.state_dict().items():
        name = wrapped_name.replace(".base_layer", "").replace(MODULES_TO_SAVE_INFIX, "")
        if name in adapters:
            yield (
                name,
                gather_full_tensor(weight) + gather_full_tensor(adapters[name].get_delta_weight("default")).detach(),
            )
        elif ".lora_" not in name and ".original_module" not in name:
            yield name, gather_full_tensor(weight)


def create_model_writer(model: Any, tokenizer: Any) -> Writer:
    """Gather the weights in float32. The saved config specifies float32 too, or loading would round updates away."""
    weights = {
        name: gather_to_main_process(weight)
        for name, weight in iterate_merged_weights(model)
        if name not in model.all_tied_weights_keys
    }

    def write(directory: Path) -> None:
        model.save_pretrained(directory, state_dict=dict(weights))
        type(model.config).from_pretrained(directory, dtype="float32").save_pretrained(directory)
        tokenizer.save_pretrained(directory)
        add_end_of_turn_to_generation_config(directory, tokenizer)
        # vLLM loads a model with a vision encoder only if its directory has the processor's files.
        for name in PROCESSOR_FILES if model.config.sub_configs or Path(model.name_or_path).is_dir() else ():
            with suppress(OSError):  # a model has only some of them
                shutil.copyfile(str(cached_file(model.name_or_path, name)), directory / name)

    return write


def create_adapter_writer(model: Any) -> Writer:
    """Gather the LoRA weights on every rank, for writing in peft's format. Disabled adapters are written as zeros."""
    import peft

    weights = {}
    for name, weight in model.named_parameters():
        if ".lora_" in name:
            is_enabled = model.get_submodule(name.partition(".lora_")[0]).scaling["default"] != 0
            weights[name] = gather_full_tensor(weight).detach().cpu() * is_enabled
        elif MODULES_TO_SAVE_INFIX in name:
            weights[name] = gather_full_tensor(weight).detach().cpu()

    def write(directory: Path) -> None:
        tensors = peft.get_peft_model_state_dict(model, dict(weights), save_embedding_layers=False)
        auto_mapping = {"base_model_class": type(model).__name__, "parent_library": type(model).__module__}
        config = copy.copy(model.peft_config["default"])
        config.inference_mode = True
        config.save_pretrained(directory, auto_mapping_dict=None if config.task_type else auto_mapping)
        prefixed = {f"base_model.model.{name}": tensor.contiguous() for name, tensor in tensors.items()}
        save_file(prefixed, directory / "adapter_model.safetensors", metadata={"format": "pt"})

    return write
