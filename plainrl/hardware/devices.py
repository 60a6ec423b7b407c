"""Adapt a run to its hardware: library settings, the compute dtype and the micro-batch size."""

import logging
import os

import torch
import transformers
from accelerate import PartialState
from accelerate.utils import disable_fsdp_ram_efficient_loading, parse_flag_from_env

from plainrl.errors import InputError


def prepare_libraries() -> None:
    """Override library defaults that are incorrect or unsafe here. Call this before creating the Accelerator."""
    is_fsdp1 = parse_flag_from_env("ACCELERATE_USE_FSDP") and os.environ.get("FSDP_VERSION") != "2"
    if is_fsdp1 or any(map(parse_flag_from_env, ["ACCELERATE_USE_DEEPSPEED", "FSDP_OFFLOAD_PARAMS"])):
        raise InputError("FSDP1, DeepSpeed and offloading are not supported. Use examples/accelerate/fsdp2.yaml.")
    disable_fsdp_ram_efficient_loading()  # it would zero a reward model's weights on every rank except 0
    torch.backends.cuda.enable_cudnn_sdp(False)  # with a mask, cuDNN's attention can give NaN gradients
    transformers.logging.set_tqdm_hook(lambda bar, args, options: bar(*args, **options | {"disable": True}))
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "WARNING")
    os.environ.setdefault("VLLM_MAX_STOP_STRINGS", "1024")  # vLLM's default is 4
    logging.getLogger("vllm.model_executor.models.utils").addFilter(filter_vllm_warning)


def filter_vllm_warning(record: logging.LogRecord) -> bool:
    """vLLM warns at each weight update that it casts the trainer's float32 weights, which is expected."""
    return "with dtype torch.float32 into parameter" not in record.getMessage()


def describe_devices() -> str:
    mps_note = " (a Mac's GPU is not used)" if torch.backends.mps.is_available() else ""
    return f"{PartialState().num_processes} x {PartialState().device.type}{mps_note}"


def get_default_micro_batch_tokens() -> int:
    """1,024 on a CPU; on a GPU, 1,024 per 10 GB of memory."""
    memory = torch.cuda.get_device_properties().total_memory if torch.cuda.is_available() else 0
    return 1024 * max(1, memory // 10**10)


# Precision ========================================================================================


def get_compute_dtype(precision: str) -> torch.dtype:
    """The dtype for a value of --precision. `RunDirectory` may have resolved "auto" already."""
    if precision != "auto":
        return getattr(torch, precision)
    return torch.bfloat16 if has_bfloat16_gpu() else torch.float32


def has_bfloat16_gpu() -> bool:
    """Whether the GPU supports bfloat16 natively. Older GPUs, such as the T4, only emulate it."""
    return torch.cuda.is_available() and torch.cuda.is_bf16_supported(including_emulation=False)


def has_bfloat16_cpu() -> bool:
    """Whether the CPU has bfloat16 instructions. Without them, torch emulates bfloat16."""
    return any(torch.cpu.get_capabilities().get(name) for name in ("avx512_bf16", "amx_bf16"))


def has_flash_attention() -> bool:
    """On a GPU, flash attention needs native bfloat16 support, and autocast to bfloat16 or float16."""
    return not torch.cuda.is_available() or (has_bfloat16_gpu() and torch.is_autocast_enabled("cuda"))
