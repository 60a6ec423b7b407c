"""Resolve `--precision auto` from the hardware, and from the runs that produced the models."""

from typing import Any

import torch

from plainrl.hardware.devices import has_bfloat16_cpu
from plainrl.models.loading import ModelSource, load_config
from plainrl.runs.config import Config, Flags, read_parent_config
from plainrl.runs.digests import MODEL_FLAGS
from plainrl.runs.migration import get_stored_precision


def resolve_auto_precision(flags: Flags, resumed_config: Config) -> Any:
    """Resolve `--precision auto` for a run. Return "auto" if the result depends only on the device."""
    if resumed_config:
        return get_stored_precision(resumed_config)
    precisions = set(map(get_required_precision, get_parent_runs(flags)))
    if "float32" in precisions:
        return "float32"
    if not has_bfloat16_cpu() or torch.cuda.is_available():
        return "auto"
    if not read_parent_config(flags["model"]):
        model_config = load_config(ModelSource(flags["model"], flags["trust_remote_code"]))
        precisions.add(str(model_config.dtype).removeprefix("torch."))
    return "bfloat16" if precisions == {"bfloat16"} else "float32"


def get_parent_runs(flags: Flags) -> list[Config]:
    """The runs that saved any of the models that the flags name."""
    values = [flags.get(flag) for flag in MODEL_FLAGS]
    names = [name for value in values for name in (value if isinstance(value, tuple) else [value])]
    return [run for name in names if isinstance(name, str) and (run := read_parent_config(name))]


def get_required_precision(run: Config) -> str:
    """The precision that a run's model needs. Rounding would drop float32 updates and merged LoRA updates."""
    return "float32" if run["args"].get("lora_rank") else get_stored_precision(run)
