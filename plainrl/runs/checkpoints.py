"""Write and read checkpoints. They contain only data, and loading one never executes code."""

import io
import pickle
import re
import shutil
import zipfile
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from accelerate import PartialState
from torch import Tensor, nn

from plainrl.distributed import is_sharded, run_on_main_process, shard_like
from plainrl.errors import InputError
from plainrl.models.weights import gather_to_main_process
from plainrl.runs.digests import compute_digest
from plainrl.runs.logs import recover_interrupted_write, sync_in_background, write_atomically

DEQUE_KEY = "deque, with its maxlen"


Checkpointable = torch.optim.Optimizer | nn.Module | list[Tensor]


class Checkpoint:
    """checkpoint/state.pt. It contains the tensors or, under FSDP, refers to a directory of shards.

    With --keep-checkpoints, the earlier ones are checkpoint/state-N.pt.
    """

    def __init__(self, run_directory: Path) -> None:
        self.path = run_directory / "checkpoint" / "state.pt"
        self.entries: list[tuple[Tensor, torch.optim.Optimizer | None]] = []
        self.step: int | None = None  # of state.pt, once it has been read or written

    def register_state(self, component: Checkpointable) -> None:
        """Include `component` in the checkpoint. Stored runs depend on the order, so register new ones last."""
        if isinstance(component, torch.optim.Optimizer):
            self.entries += [(p, component) for group in component.param_groups for p in group["params"]]
        else:
            tensors = component.parameters() if isinstance(component, nn.Module) else component
            self.entries += [(p, None) for p in tensors]

    def write(self, state: dict[str, Any], keep_count: int = 1) -> None:
        """Save `state` and the registered tensors, and keep `keep_count` checkpoints, or all if it is -1.

        Every rank must call this.
        """
        state = encode_deques(state)
        run_on_main_process(lambda: validate_state(state))
        tensors = [{"weight": p.detach()} | (optimizer.state[p] if optimizer else {}) for p, optimizer in self.entries]
        shards = self.path.with_name(f"shards-{state['step']}")
        if is_sharded():
            with convert_shard_errors(f"saving {shards}", "Free some disk space, then --resume."):
                dcp.save(flatten_tensors(tensors), checkpoint_id=shards)
            state["shards"] = run_on_main_process(
                lambda: {f"{shards.name}/{file.name}": compute_digest(file) for file in shards.iterdir()}
            )
            tensors = [{name: torch.empty(t.shape, device="meta") for name, t in entry.items()} for entry in tensors]
        elif PartialState().is_main_process:
            tensors = [{name: gather_to_main_process(tensor) for name, tensor in entry.items()} for entry in tensors]
        if PartialState().is_main_process:
            if keep_count != 1 and self.step is not None and self.path.exists():
                link_or_copy_file(self.path, self.path.with_name(f"state-{self.step}.pt"))
            with (
                write_atomically(self.path) as temporary_path,
                temporary_path.open("wb") as file,
                sync_in_background(file),
            ):
                torch.save(state | {"parameters": tensors}, file)
            self.delete_old_files(state["step"], keep_count)
        self.step = state["step"]

    def delete_old_files(self, step: int, keep_count: int) -> None:
        """Keep the checkpoint of `step`, and the latest `keep_count - 1` before it."""
        numbered_files = list_numbered_checkpoints(self.path.parent)
        earlier_steps = sorted((earlier for earlier in numbered_files if earlier < step), reverse=True)
        kept_steps = earlier_steps if keep_count == -1 else earlier_steps[: keep_count - 1]
        for old_step in numbered_files.keys() - kept_steps:
            numbered_files[old_step].unlink()
        for shards in self.path.parent.glob("shards-*"):
            if shards.name not in [f"shards-{kept_step}" for kept_step in [*kept_steps, step]]:
                shutil.rmtree(shards)

    def read(self, path: Path | None = None) -> dict[str, Any]:
        """Restore the weights and Adam's moments with the current sharding, and return the remaining state.

        `path` selects another run's checkpoint.
        """
        path = path or self.path
        run_on_main_process(lambda: verify_checkpoint(path))
        state = torch.load(path, weights_only=True, mmap=True)
        self.step = state["step"] if path == self.path else None
        saved = state.pop("parameters")
        if [p.shape for p, _ in self.entries] != [tensors["weight"].shape for tensors in saved]:
            if path != self.path:
                raise InputError(f"{path} does not match this script's networks. Fork with one that trains the same.")
            raise InputError("checkpoint/state.pt does not match the model's shapes. Restore the run's initial model.")
        targets = []
        for (p, optimizer), tensors in zip(self.entries, saved):
            moments = {name: torch.zeros_like(p) for name in tensors if name != "weight"}
            if "step" in moments:
                moments["step"] = torch.zeros((), device=p.device)
            if optimizer:
                optimizer.state[p] = moments
            targets.append({"weight": p.detach()} | moments)
        if state.pop("shards", None):
            shards = path.with_name(f"shards-{state['step']}")
            with convert_shard_errors(f"reading {shards}", "Check the disk, then --resume."):
                dcp.load(flatten_tensors(targets), storage_reader=ShardReader(shards))
        else:
            sources = flatten_tensors(saved)
            for name, target in flatten_tensors(targets).items():
                target.copy_(shard_like(target, sources[name]))
        return decode_deques(deepcopy(state))  # a copy, or its tensors would keep the file open


def verify_checkpoint(path: Path) -> None:
    """Verify the archive's checksums, which `torch.load` ignores, and the digests of the shards."""
    try:
        with zipfile.ZipFile(path) as archive:
            is_intact = archive.testzip() is None
        shards = torch.load(path, weights_only=True, mmap=True).get("shards", {})
        is_intact &= all(compute_digest(path.parent / name) == sha for name, sha in shards.items())
    except PermissionError:
        raise
    except Exception:  # a corrupt file can raise any exception type
        is_intact = False
    if not is_intact:
        hint = f"Restore it from a copy, or start a new run with --model {path.parents[1] / 'model'}."
        raise InputError(f"{path} is damaged. {hint}")


def list_numbered_checkpoints(checkpoint_directory: Path) -> dict[int, Path]:
    matches = {file: re.fullmatch(r"state-([0-9]+)\.pt", file.name) for file in checkpoint_directory.glob("state-*.pt")}
    return {int(match[1]): file for file, match in matches.items() if match}


def find_checkpoint(run_directory: Path, step: int | None) -> Path:
    """The path of the run's checkpoint at `step`, or of its latest if `step` is None."""
    latest = Checkpoint(run_directory).path
    if not latest.exists():
        hint = f", or start a new run with --model {run_directory / 'model'}" * (run_directory / "model").exists()
        raise InputError(f"{run_directory} has no checkpoint. Fork a run that has saved one{hint}.")
    if step is None:
        return latest
    paths = list_numbered_checkpoints(latest.parent)
    if step not in paths:
        verify_checkpoint(latest)
        paths[torch.load(latest, weights_only=True, mmap=True)["step"]] = latest
    if step not in paths:
        reason = f"{run_directory} has no checkpoint at step {step}, only at {', '.join(map(str, sorted(paths)))}"
        raise InputError(f"{reason}. Choose another --step; a run keeps more with --keep-checkpoints.")
    return paths[step]


def link_or_copy_file(source: Path, destination: Path) -> None:
    """A hard link costs no time or space. It is safe since a checkpoint is replaced, and never modified."""
    recover_interrupted_write(destination)
    with write_atomically(destination) as temporary_path:
        try:
            temporary_path.hardlink_to(source)
        except OSError:  # the file system has no hard links
            shutil.copyfile(source, temporary_path)


@contextmanager
def convert_shard_errors(action: str, hint: str) -> Iterator[None]:
    """Unwrap a `CheckpointException`, in which torch collects every rank's exception, including an interrupt."""
    try:
        yield
    except dcp.CheckpointException as exception:
        errors = [error for error, _ in exception.failures.values()]
        for error in errors:
            # torch's archive writer raises a RuntimeError while it handles the original exception.
            if isinstance(error.__context__, KeyboardInterrupt) or isinstance(error, KeyboardInterrupt):
                raise KeyboardInterrupt from None
        reason = " ".join(str(errors[0].__context__ or errors[0]).split())
        raise InputError(f"{action} failed ({reason}). {hint}") from None


class ShardReader(dcp.FileSystemReader):
    """Read the shards' metadata with a restricted unpickler. torch's own would execute arbitrary code."""

    def read_metadata(self, *_: Any, **__: Any) -> Any:
        with Path(self.path, ".metadata").open("rb") as file:
            return MetadataUnpickler(file).load()


class MetadataUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        resolved = super().find_class(module, name) if module.split(".")[0] in ("torch", "pathlib") else None
        is_metadata_class = (
            isinstance(resolved, type) and resolved.__module__ == "torch.distributed.checkpoint.metadata"
        )
        if (
            is_metadata_class
            or isinstance(resolved, torch.dtype)
            or name in ("Size", "_get_layout", "_StorageInfo", "PosixPath")
        ):
            return resolved
        raise InputError(f"the checkpoint's shards refer to {module}.{name}, which is not plain data.")


def flatten_tensors(tensors: list[dict[str, Tensor]]) -> dict[str, Tensor]:
    return {f"{i}.{name}": tensor for i, entry in enumerate(tensors) for name, tensor in entry.items()}


def validate_state(state: dict[str, Any]) -> None:
    """Raise `InputError` at save time for any value that a resume could not load."""
    for key, value in state.items():
        if key in ("parameters", "shards"):
            raise InputError(f"run.state[{key!r}] is reserved for the checkpoint's weights. Choose another key.")
        try:
            buffer = io.BytesIO()
            torch.save(value, buffer)
            torch.load(io.BytesIO(buffer.getvalue()), weights_only=True)
        except Exception:  # an object may fail to pickle in any way
            hint = "Use only tensors, numbers, strings, and lists, tuples, sets, dicts or deques of those."
            raise InputError(f"run.state[{key!r}] cannot be restored from a checkpoint. {hint}") from None


def encode_deques(value: Any) -> Any:
    """Replace each deque with a dict, since `torch.load(weights_only=True)` rejects deques."""
    if type(value) is deque:
        return {DEQUE_KEY: (encode_deques(list(value)), value.maxlen)}
    if type(value) is dict:
        return {key: encode_deques(item) for key, item in value.items()}
    return type(value)(map(encode_deques, value)) if type(value) in (list, tuple) else value


def decode_deques(value: Any) -> Any:
    if type(value) is dict and DEQUE_KEY in value:
        return deque(*decode_deques(value[DEQUE_KEY]))
    if type(value) is dict:
        return {key: decode_deques(item) for key, item in value.items()}
    return type(value)(map(decode_deques, value)) if type(value) in (list, tuple) else value
