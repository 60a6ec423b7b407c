"""Start a vLLM engine in the trainer's process."""

import json
import re
import sys
from importlib.util import find_spec
from typing import Any

import torch
from accelerate import PartialState

from plainrl.distributed import is_sharded
from plainrl.errors import InputError, log_message
from plainrl.hardware.devices import has_bfloat16_gpu
from plainrl.models.loading import ModelSource

INSTALL_VLLM = 'pip install "vllm>=0.36,<0.37"'
MAX_VLLM_PYTHON = (3, 14)
SECRET_OPTION = re.compile(r'"\w*(token|key|secret|password)"\s*:')


def select_vllm(sampler: str, precision: str, tensor_parallel_size: int, temperatures: dict[str, float | None]) -> bool:
    """Whether --sampler selects vLLM. Raises `InputError` for settings that the selected sampler does not support."""
    is_installed = find_spec("vllm") is not None
    hint = f"Run `{INSTALL_VLLM}`"
    if sys.version_info[:2] > MAX_VLLM_PYTHON:
        hint = "It needs Python {}.{}, so install PlainRL there".format(*MAX_VLLM_PYTHON)
    if sampler in ("torch", "cuda-graph") or (sampler == "auto" and not (is_installed and torch.cuda.is_available())):
        if is_sharded() or tensor_parallel_size > 1:
            raise InputError("the torch sampler can't generate from sharded weights. Use --sampler vllm, or DDP.")
        if sampler == "auto" and torch.cuda.is_available():
            log_message(f"note: vLLM is not installed, so the slower torch sampler generates. {hint}.")
        return False
    if not is_installed:
        raise InputError(f"vLLM is not installed. {hint}, or use --sampler torch.")
    if PartialState().num_processes % tensor_parallel_size:
        raise InputError(f"--tensor-parallel-size must divide the processes, here {PartialState().num_processes}.")
    for flag, temperature in temperatures.items():
        if temperature is not None and not 0.01 <= temperature <= 2:
            raise InputError(f"vLLM needs a {flag} from 0.01 to 2, not {temperature}. Or use --sampler torch.")
    if precision == "bfloat16" and torch.cuda.is_available() and not has_bfloat16_gpu():
        raise InputError("vLLM does not support bfloat16 on this GPU. Use --precision float16.")
    if torch.cuda.is_available():
        from vllm.utils.torch_utils import current_stream

        # The engine moves this thread to a new CUDA stream. DDP must be built on it, or each backward pass waits.
        current_stream()
    return True


def create_vllm_engine(
    source: ModelSource, max_length: int, defaults: dict[str, Any], vllm_kwargs: str
) -> tuple[Any, dict[str, Any]]:
    """Return the engine and its options. The JSON object `vllm_kwargs` overrides `defaults`."""
    import vllm

    overrides = parse_vllm_kwargs(vllm_kwargs)
    # max_model_len is part of the key of vLLM's compile cache, so similar lengths are rounded to one value.
    max_model_len = int(min(2 ** (max_length - 1).bit_length(), source.context_length))
    options = {"max_model_len": max_model_len, "trust_remote_code": source.trust_remote_code} | defaults | overrides
    options["hf_overrides"] = defaults.get("hf_overrides", {}) | (overrides.get("hf_overrides") or {})
    thread_count = torch.get_num_threads()
    engine = vllm.LLM(source.name, **options)
    torch.set_num_threads(thread_count)  # on a GPU, vLLM sets it to 1 for the entire process
    return engine, options


def parse_vllm_kwargs(vllm_kwargs: str) -> dict[str, Any]:
    try:
        options = {**json.loads(vllm_kwargs)}
    except ValueError, TypeError:
        raise InputError("""--vllm-kwargs must be a JSON object, such as '{"enforce_eager": true}'""") from None
    if SECRET_OPTION.search(json.dumps(options).lower()):
        raise InputError("--vllm-kwargs contains a secret, which the run would store. Export HF_TOKEN instead.")
    if any(name.endswith("_parallel_size") for name in options):
        raise InputError("--vllm-kwargs can't set a *_parallel_size option. Use --tensor-parallel-size.")
    return options
