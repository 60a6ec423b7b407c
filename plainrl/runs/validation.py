"""Validate flags, and fill in the defaults that depend on the task, the model or the machine."""

import math
import re
from collections.abc import Callable, Iterable, Mapping
from functools import cache
from pathlib import Path
from typing import Any, Literal, get_args, get_origin, get_type_hints

import numpy
import torch
from pydantic import TypeAdapter, ValidationError

from plainrl.data.containers import collect_rows
from plainrl.data.tasks import get_token_limit
from plainrl.errors import InputError
from plainrl.hardware.devices import get_default_micro_batch_tokens, has_bfloat16_gpu
from plainrl.models.vllm_engine import parse_vllm_kwargs, select_vllm
from plainrl.runs.config import Dataclass, Flags, format_flag, get_prompt_settings, read_config, read_parent_flags
from plainrl.runs.evaluation_flags import validate_evaluation_flags
from plainrl.runs.logs import to_json_value
from plainrl.runs.stored_flags import inherit_evaluation_flags, restore_flags

Bounds = Mapping[str, float]

MAX_UINT32 = 2**32 - 1

# The bounds of the flags that all scripts share. Each script declares those of its own.
MINIMUM = {
    **dict.fromkeys(["steps", "seed", "warmup_steps", "lora_rank", "eval_every", "eval_samples", "save_every"], 0),
    **dict.fromkeys(["kl_coef", "learning_rate", "weight_decay", "save_every_minutes"], 0),
    **dict.fromkeys(["prompts_per_step", "update_epochs", "num_minibatches", "eval_prompts"], 1),
    **dict.fromkeys(["max_prompt_tokens", "max_new_tokens", "eval_max_new_tokens", "micro_batch_tokens"], 1),
    **dict.fromkeys(["lora_alpha", "temperature", "eval_temperature", "eval_top_p", "loss_scale"], 1e-3),
    "epochs": 1e-6,
    "entropy_coef": -MAX_UINT32,
    "eval_top_k": 0,
    "log_samples": -1,
    "keep_checkpoints": -1,
    "max_grad_norm": 1e-6,
    "tensor_parallel_size": 1,
    "vllm_memory_fraction": 0.01,
}
MAXIMUM = {"vllm_memory_fraction": 1, "eval_top_p": 1}

# The flags that are read only during initialisation, to build the data, rewards, networks, optimiser and sampler.
INIT_ONLY_FLAGS = {"model", "teacher", "environment", "corpus", "reward", "reward_weights", "stop", "run_dir", "track"}
INIT_ONLY_FLAGS |= {"dataset", "dataset_weights", "eval_dataset", "eval_prompts", "max_prompt_tokens", "max_length"}
INIT_ONLY_FLAGS |= {"prompt_column", "answer_column", "prompt_template", "eval_prompt_template", "system_prompt"}
INIT_ONLY_FLAGS |= {
    "chat_template",
    "chat_template_kwargs",
    "expert_dataset",
    "expert_column",
    "hint_intro",
    "tool_timeout",
}
INIT_ONLY_FLAGS |= {"tools", "agent", "startup_timeout"}
INIT_ONLY_FLAGS |= {"learning_rate", "critic_learning_rate", "weight_decay", "lora_rank", "lora_alpha"}
INIT_ONLY_FLAGS |= {"sampler", "vllm_memory_fraction", "vllm_kwargs", "gradient_checkpointing", "compile"}

# From Python, these flags also accept rows or a function.
OBJECT_FLAG_TYPES: dict[str, Any] = dict(
    dataset=Iterable, eval_dataset=Iterable, expert_dataset=Iterable, reward=Callable
)
OBJECT_FLAG_TYPES |= dict(tools=Callable, agent=Callable, environment=Callable)
SECRET_PATTERN = re.compile(r"""\bhf_\w{30}|://[^/\s]+:[^/\s]+@|[?&]\w*(token|key|secret|signature)=""", re.IGNORECASE)

get_type_adapter = cache(TypeAdapter)


def validate_args(args: Dataclass, minimum: Bounds, maximum: Bounds | None = None) -> None:
    """Raise `InputError` for a flag of the wrong type or out of bounds, and fill in the computed defaults."""
    flags = vars(args)
    restored_flags = restore_flags(args)
    for name, annotation in get_type_hints(type(args), localns={"Literal": Literal}).items():
        flags[name] = validate_type(name, flags[name], annotation)
    inherit_evaluation_flags(args, restored_flags)
    fill_defaults(flags, restored_flags)
    minimum = {**MINIMUM, **minimum}
    maximum = {**MAXIMUM, "num_minibatches": flags["prompts_per_step"] * flags.get("group_size", 1), **(maximum or {})}
    if flags["steps"] == 0:  # with no steps, there is only the evaluation
        minimum["eval_every"] = 1
    for name, value in flags.items():
        low = minimum.get(name, -math.inf)
        high = maximum.get(name, MAX_UINT32)
        if value is not None and name in minimum | maximum and not low <= value <= high:
            bound = f"at most {high}" if value > high else f"at least {low}"
            raise InputError(f"{format_flag(name)} is {value}; make it {bound}.")
    if flags.get("keep_checkpoints") == 0:
        raise InputError("--keep-checkpoints is 0; make it at least 1, or -1 for all. --save-every 0 writes none.")
    if "" in flags.get("stop", ()):
        raise InputError("--stop has an empty string, which would end every completion immediately; remove it")
    parse_vllm_kwargs(flags.get("vllm_kwargs", "{}"))
    validate_evaluation_flags(flags)


def validate_type(name: str, value: Any, annotation: Any) -> Any:
    """Apply the command line's type rules to a value from Python. A single item is converted to a 1-tuple."""
    if get_origin(annotation) is tuple:
        is_single_item = not isinstance(value, tuple | list) or (value and isinstance(value[0], dict))
        return tuple(
            validate_type(name, item, get_args(annotation)[0]) for item in ([value] if is_single_item else value)
        )
    if isinstance(value, OBJECT_FLAG_TYPES.get(name, ())) and not isinstance(value, str):
        return collect_rows(value) if name.endswith("dataset") else value
    if isinstance(value, Path | numpy.generic):
        value = to_json_value(value)
    if isinstance(value, str) and SECRET_PATTERN.search(value):
        raise InputError(f"{format_flag(name)} contains a secret, which the run would store. Export it instead.")
    try:
        validated = get_type_adapter(annotation).validate_python(value, strict=True)
    except ValidationError as error:
        raise InputError(f"{name} is {value!r:.80}. {error.errors()[0]['msg']}.") from None
    return value if isinstance(value, int) and isinstance(validated, int) else validated  # keeps a subclass of int


def fill_defaults(flags: Flags, restored_flags: set[str]) -> None:
    flags["micro_batch_tokens"] = flags["micro_batch_tokens"] or get_default_micro_batch_tokens()
    if flags.get("max_new_tokens") == 0:
        flags["max_new_tokens"] = get_token_limit(flags["dataset"] + flags["eval_dataset"])
    parent_settings = get_prompt_settings(flags["model"])
    for spec in flags["dataset"] if "max_length" in flags else ():  # a run's samples are trained with its settings
        if isinstance(spec, str) and spec.endswith("samples.jsonl") and Path(spec).with_name("metrics.jsonl").exists():
            stored = read_config(Path(spec).parent).get("args", {})
            parent_settings = {name: stored.get(name, value) for name, value in parent_settings.items()}
    for name, unset in [("system_prompt", None), ("chat_template_kwargs", "")]:
        if name in flags and flags[name] == unset and name not in restored_flags:
            flags[name] = parent_settings[name]
    if read_parent_flags(flags["model"]).get("lora_rank") and flags["precision"] in ("bfloat16", "float16"):
        reason = f"{flags['precision']} would round away the LoRA update that was merged into {flags['model']}"
        raise InputError(f"{reason}. Use --precision float32.")


def resolve_sampler(args: Any) -> str:
    """The sampler that --sampler selects. Call it before the networks are built, since it validates the flags."""
    temperatures = {"--temperature": args.temperature, "--eval-temperature": args.eval_temperature}
    if select_vllm(args.sampler, args.precision, args.tensor_parallel_size, temperatures):
        return "vllm"
    if args.sampler != "cuda-graph":
        return "torch"
    if torch.cuda.is_available() and not (has_bfloat16_gpu() and args.precision != "float32"):
        raise InputError("--sampler cuda-graph needs an Ampere or later GPU, in 16 bits. Use --sampler torch or vllm.")
    return "cuda-graph"
