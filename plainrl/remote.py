"""An object in a child process, whose methods the parent calls."""

import os
import pickle
import re
import sys
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from tqdm import tqdm

from plainrl import processes
from plainrl.errors import InputError
from plainrl.runs.error_handling import CLEANUP_STACK

__all__ = ["RemoteObject"]

# The environment variables of a distributed launcher, which the child must not inherit.
LAUNCHER_ENV_VAR_PATTERN = re.compile(r"RANK$|WORLD_SIZE$|^(PMI|MASTER|TORCHELASTIC|ACCELERATE|FSDP)_")


class RemoteObject:
    """Construct `object_class(*arguments)` in a child process at the first call. The child exits with the run.

    If this process is killed, the child deletes `scratch_directory`.
    """

    def __init__(
        self,
        object_class: type,
        arguments: tuple[Any, ...],
        variables: dict[str, str],
        thread_count: int,
        scratch_directory: Path,
    ) -> None:
        self.name = object_class.__name__.lower()
        inherited = {name: value for name, value in os.environ.items() if not LAUNCHER_ENV_VAR_PATTERN.search(name)}
        try:
            self.child = processes.spawn(
                serve, object_class, arguments, thread_count, scratch_directory, variables=inherited | variables
            )
        except (pickle.PicklingError, AttributeError, TypeError) as error:
            hint = "Give rewards as FILE.py:FUNCTION."
            raise InputError(f"the flags cannot be pickled for the {self.name}'s process ({error}). {hint}") from None
        self.executor = ThreadPoolExecutor(1)  # one thread waits for the child, so the calls stay in order
        CLEANUP_STACK.callback(self.child.stop)
        # Let queued calls fail. Cancelling them would not wake the threads that wait for them.
        CLEANUP_STACK.callback(self.executor.shutdown, wait=False)

    @staticmethod
    def create_scratch_directory() -> Path:
        """A temporary directory for exchanging files, which is deleted when the run ends."""
        return Path(CLEANUP_STACK.enter_context(TemporaryDirectory(prefix="plainrl-", ignore_cleanup_errors=True)))

    def call(self, method: str, *arguments: object) -> Any:
        self.child.send((method, arguments))
        try:
            return self.child.receive()
        except ChildProcessError as error:
            raise InputError(f"the {self.name} failed: {error}") from None

    def submit(self, method: str, *arguments: object) -> Future[Any]:
        """Like `call`, but return a future without blocking."""
        return self.executor.submit(self.call, method, *arguments)


def serve(
    parent: processes.Connection,
    object_class: type,
    arguments: tuple[Any, ...],
    thread_count: int,
    scratch_directory: Path,
) -> None:
    """Answer the parent's calls. An exception in one is reported, and later calls are still answered."""
    processes.SCRATCH_DIRECTORIES.append(scratch_directory)
    processes.exit_with_parent()
    torch.set_num_threads(thread_count)
    tqdm.set_lock(threading.RLock())  # the default lock is shared between processes, and a kill would leave it held
    instance = None
    for method, method_arguments in parent:
        with processes.report_errors(parent):
            instance = instance or object_class(*arguments)
            result = getattr(instance, method)(*method_arguments)
            sys.stdout.flush()
            parent.send(result)
    processes.exit_process()
