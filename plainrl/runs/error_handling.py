"""Clean up after a run, and report errors that the user can fix as one line."""

import os
import random
import re
import sys
import traceback
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import NoReturn

import numpy as np
import torch

from plainrl.errors import InputError, escape_control_characters, report_input_errors
from plainrl.runs.signals import REQUEUE_EXIT_STATUS, STOP_SIGNAL_HANDLER

CLEANUP_STACK = ExitStack()  # its callbacks run when `train` returns or raises

# vLLM raises generic exception types, so its errors are matched by message.
ERROR_HINTS = {
    "max_num_seqs.*exceeds": """Lower it with --vllm-kwargs '{"max_num_seqs": 64}', or raise --vllm-memory-fraction.""",
    "No available memory for the cache|larger than the available KV cache": "Raise --vllm-memory-fraction.",
    "Free memory on device|GPU driver error 2: out of memory": "Lower --vllm-memory-fraction.",
    "does not support LoRA": """Add --precision float32 --vllm-kwargs '{"enable_lora": false}', to merge it.""",
    "must be divisible by tensor parallel size": "Choose another --tensor-parallel-size.",
    "CUDA (error: )?out of memory": "Lower --micro-batch-tokens or --vllm-memory-fraction, "
    "or add --gradient-checkpointing or --lora-rank 32.",
}


@contextmanager
def training_context() -> Iterator[None]:
    """Wrap `train`: restore the caller's random states, and convert known errors to `InputError` with a hint."""
    local_devices = [int(os.environ.get("LOCAL_RANK", 0))] if torch.cuda.is_available() else []
    CLEANUP_STACK.callback(random.setstate, random.getstate())
    CLEANUP_STACK.callback(np.random.set_state, np.random.get_state())
    try:
        with CLEANUP_STACK, torch.random.fork_rng(local_devices):
            yield
    except AttributeError as error:
        if error.name == "ref_logprobs":
            raise InputError("batch.ref_logprobs is read, but no reference is loaded. Set --kl-coef.") from None
        if error.name == "entropy" and type(error.obj).__name__ == "Batch":
            raise InputError("batch.entropy is read, but was not computed. Make needs_entropy return True.") from None
        raise
    except Exception as error:
        reason = " ".join(str(error).split())
        if type(error).__name__ == "VLLMValidationError":  # not a ValueError
            raise InputError(f"vLLM rejected a request: {reason[:200]}") from None
        if not isinstance(error, RuntimeError | ValueError):
            raise
        for pattern, hint in ERROR_HINTS.items():
            if re.search(pattern, reason, re.IGNORECASE):
                raise InputError(f"{reason.partition('. ')[0][:200]}. {hint}") from None
        raise


@contextmanager
def handle_cli_errors() -> Iterator[None]:
    """Wrap a script's entry point, and print expected errors as one line. Other exceptions keep their traceback."""
    STOP_SIGNAL_HANDLER.install()
    try:
        try:
            with report_input_errors():
                yield
        except KeyboardInterrupt:
            print("Stopped. --resume continues from the last checkpoint.", file=sys.stderr)
            sys.exit(REQUEUE_EXIT_STATUS if STOP_SIGNAL_HANDLER.is_stop_requested else 1)
        except OSError as error:
            hint = "Check that path and the disk's free space; --resume keeps what was saved."
            sys.exit(escape_control_characters(f"error: {error}. {hint}"))
    except BaseException as error:
        if "vllm" in sys.modules or torch.distributed.is_initialized():
            exit_immediately(error)
        raise
    if "vllm" in sys.modules:
        exit_immediately(SystemExit(0))
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()


def exit_immediately(error: BaseException) -> NoReturn:
    """Exit without atexit handlers: vLLM's can crash, and a process group's can block on a dead rank."""
    exit_status = 1
    if not isinstance(error, SystemExit):
        traceback.print_exception(error)
    elif isinstance(error.code, str):
        print(error.code, file=sys.stderr)
    else:
        exit_status = error.code or 0
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(exit_status)
