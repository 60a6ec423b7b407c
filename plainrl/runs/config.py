"""Read and write config.json, which records a run's flags, files and library versions."""

import hashlib
import json
import os
import re
from dataclasses import MISSING, fields
from numbers import Real
from pathlib import Path
from typing import Any, ClassVar, Protocol

from plainrl.errors import InputError
from plainrl.runs.logs import to_json_value, write_atomically

FORMAT_VERSION = 2
TRAINED_PROMPTS_FILE = "trained.txt"  # the fingerprint of each prompt that the run's model was trained on

RESTORE_HINT = "Restore the file, or start a new run."

# The flags that may differ when a run is resumed.
RESUME_MUTABLE_FLAGS = {"steps", "epochs", "resume", "run_dir", "exp_name"}
RESUME_MUTABLE_FLAGS |= {"save_every", "save_every_minutes", "keep_checkpoints", "keep_models"}
RESUME_MUTABLE_FLAGS |= {"log_samples", "eval_samples"}
RESUME_MUTABLE_FLAGS |= {"sampler", "vllm_memory_fraction", "vllm_kwargs", "tensor_parallel_size", "trust_remote_code"}
RESUME_MUTABLE_FLAGS |= {"precision", "loss_scale", "micro_batch_tokens", "share_prefix", "gradient_checkpointing"}
RESUME_MUTABLE_FLAGS |= {"compile", "track", "wandb_project_name", "wandb_entity", "tool_timeout", "parallel_episodes"}
RESUME_MUTABLE_FLAGS |= {"generators", "generator_device", "generator_threads", "trainer_threads"}
RESUME_MUTABLE_FLAGS |= {"environment_variables", "startup_timeout"}
# The names of the flags whose values may be paths to read.
PATH_FLAG_PATTERN = re.compile(
    r"(model|teacher|dataset|reward|preference|environment|corpus|chat_template|tools|agent|file|path)$"
)

Config = dict[str, Any]
Flags = dict[str, Any]


class Dataclass(Protocol):
    __dataclass_fields__: ClassVar[dict[str, Any]]


def format_flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def get_object_name(value: Any) -> str:
    return getattr(value, "__name__", type(value).__name__)


def list_object_flags(flags: Flags) -> list[str]:
    """The flags that contain rows or functions from Python, which config.json cannot restore."""
    tuples = {name: value for name, value in flags.items() if isinstance(value, tuple)}
    tuples |= {name: (value,) for name, value in flags.items() if callable(value)}
    return [name for name, items in tuples.items() if not all(isinstance(item, str | Real) for item in items)]


def to_json_flags(flags: Flags) -> Flags:
    """Convert flags to their JSON form. Rows and functions that were passed from Python are replaced with names."""

    def get_item_name(item: Any) -> Any:
        if callable(item):
            return get_object_name(item)
        if isinstance(item, str | Real):
            return item
        return "rows-" + hashlib.sha256(json.dumps(list(item), default=str).encode()).hexdigest()[:16]

    item_names = {name: list(map(get_item_name, value)) for name, value in flags.items() if isinstance(value, tuple)}
    callable_names = {name: get_object_name(value) for name, value in flags.items() if callable(value)}
    return json.loads(json.dumps(flags | item_names | callable_names, default=to_json_value))


def get_default_flags(args: Dataclass) -> Flags:
    return {flag.name: flag.default for flag in fields(args) if flag.default is not MISSING}


def read_config(run_directory: Path) -> Config:
    """The run's config, or an empty dict if the directory has no config.json."""
    path = run_directory / "config.json"
    if not path.exists():
        return {}
    try:
        config = json.loads(path.read_bytes())
        if config["format_version"] > FORMAT_VERSION:
            raise InputError(
                f"{run_directory} has format version {config['format_version']}. Upgrade PlainRL to open it."
            )
        if config["script"] and config["args"]["steps"] >= 0 and config["args"]["save_every"] >= 0:
            return config
    except ValueError, KeyError, TypeError:
        pass
    raise InputError(f"{path} is damaged, or is not a run config. Restore it from a copy, or choose another --run-dir.")


def write_config(run_directory: Path, config: Config) -> None:
    with write_atomically(run_directory / "config.json") as temporary_path:
        temporary_path.write_text(json.dumps(config, indent=2))


def write_trained_fingerprints(run_directory: Path, fingerprints: list[str], step: int) -> None:
    """Write trained.txt. A resume keeps its entries, since the model was trained on rows that were later removed."""
    previous = (
        (run_directory / TRAINED_PROMPTS_FILE).read_text().split()
        if step and (run_directory / TRAINED_PROMPTS_FILE).exists()
        else []
    )
    with write_atomically(run_directory / TRAINED_PROMPTS_FILE) as temporary_path:
        temporary_path.write_text("\n".join(sorted({*previous, *fingerprints})))


def read_parent_config(model: str) -> Config:
    """The config of the run that saved `model`, or an empty dict if it is not in a run directory."""
    run_directory = Path(model).resolve().parent
    return read_config(run_directory) if os.path.isdir(model) and (run_directory / "metrics.jsonl").exists() else {}


def get_fork_parent(run_directory: Path, config: Config) -> Path | None:
    """The directory of the run that this one was forked from, which may no longer exist. None if it is no fork."""
    return (run_directory.resolve() / config["fork"]["parent"]).resolve() if "fork" in config else None


def read_parent_flags(model: str) -> Flags:
    return read_parent_config(model).get("args", {})


def list_project_roots(run_directory: Path, config: Config) -> list[Path]:
    """The run's working directory as its current location implies, since a project may move, and as it was recorded."""
    stored_parts = Path(config["args"].get("run_dir") or f"runs/{run_directory.resolve().name}").parts
    parts = run_directory.resolve().parts
    has_suffix = 0 < len(stored_parts) < len(parts) and parts[-len(stored_parts) :] == stored_parts
    roots = [Path(*parts[: -len(stored_parts)])] if has_suffix else []
    return roots + ([Path(config["working_directory"])] if "working_directory" in config else [])


def find_working_directory(run_directory: Path, config: Config) -> Path:
    """The directory in which most of the relative paths in the run's flags exist, or the current one if none does."""
    flags = [value for name, value in config["args"].items() if PATH_FLAG_PATTERN.search(name)]
    values = [item for value in flags for item in (value if isinstance(value, list) else [value])]
    paths = {re.split("[:@]", value)[0] for value in values if isinstance(value, str) and not os.path.isabs(value)}

    def count_existing_paths(root: Path) -> int:
        return sum(os.path.exists(root / path) for path in paths - {""})

    root = max([*list_project_roots(run_directory, config), Path.cwd()], key=count_existing_paths)
    return root if count_existing_paths(root) else Path.cwd()


def resolve_stored_path(value: str, run_directory: Path, config: Config) -> str:
    """Resolve the relative path in a stored flag, such as reward.py:function, against the run's working directory."""
    roots = list_project_roots(run_directory, config)
    path = re.split("[:@]", value)[0]
    is_path = "/" in path or "." in path or value == config["args"]["model"]  # otherwise it is a built-in reward
    root = next((root for root in roots if is_path and os.path.exists(root / path)), Path.cwd())
    return value if root == Path.cwd() else os.path.join(root, value)


def get_prompt_settings(model: str) -> Flags:
    """The system prompt and chat template arguments that `model` was trained with, or else the defaults."""
    flags = {"system_prompt": None, "chat_template_kwargs": "{}"}
    return flags | {name: value for name, value in read_parent_flags(model).items() if name in flags}
