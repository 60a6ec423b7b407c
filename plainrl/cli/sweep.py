"""Run every command with every seed.

Repeat the command to resume: finished runs are skipped, and interrupted runs are resumed.

plainrl sweep --commands "grpo.py" "grpo.py --kl-coef 0.04" "my_copy.py" --seeds 3 --out runs/kl
plainrl sweep --lab --commands grpo dapo --grid learning-rate=1e-3,3e-3 --out runs/rates
"""

import os
import re
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO

import filelock
import tyro
from tqdm import tqdm

from plainrl.cli.lab import get_lab_flags, print_lab_flags
from plainrl.errors import InputError, escape_control_characters
from plainrl.experiments.commands import (
    LAB_PREFIX,
    PLAINRL_PREFIX,
    expand_commands,
    format_command,
    get_directory_name,
    record_commands,
    resolve_script,
)
from plainrl.experiments.text import redact_secrets
from plainrl.experiments.versions import Digests, Version, format_file_names, read_config, read_version
from plainrl.paths import ROOT
from plainrl.processes import STOP_SIGNALS
from plainrl.runs.digests import compute_digests

IS_CHECKOUT = (ROOT / "plainrl").is_dir()


def print_message(text: str) -> None:
    """Print above the progress bar. Commands and logs may contain control characters, so escape them."""
    tqdm.write(escape_control_characters(text))
    sys.stdout.flush()


@dataclass
class Job:
    """One command with one seed. Its output is appended to a log file next to its run directory."""

    arguments: list[str]
    seed: int
    output_directory: Path
    process: subprocess.Popen[bytes] = field(init=False)
    lock: IO[bytes] = field(init=False)

    def __str__(self) -> str:
        return f"{format_command(self.arguments)} (seed {self.seed})"

    @property
    def run_directory(self) -> Path:
        return self.output_directory / get_directory_name(self.arguments) / f"seed-{self.seed}"

    @property
    def log_path(self) -> Path:
        return self.run_directory.with_suffix(".log")

    @property
    def is_finished(self) -> bool:
        return (self.run_directory / "finished").exists()

    def read_version(self) -> Version:
        return read_version(self.run_directory, resolve_script(self.arguments).name)

    def start(self, environment: dict[str, str]) -> bool:
        """Start the run, or return False if another process holds its lock.

        The run inherits the lock file as stdin, so the lock is held even if the sweep's process is killed.
        """
        self.run_directory.parent.mkdir(parents=True, exist_ok=True)
        self.lock = self.run_directory.with_suffix(".lock").open("a+b")
        with suppress(OSError):  # some file systems do not support locks
            if not filelock.lock_descriptor(self.lock.fileno(), blocking=False):
                self.lock.close()
                return False
        self.run_directory.with_suffix(".failed").unlink(missing_ok=True)
        environment = os.environ | environment
        if IS_CHECKOUT and self.arguments[:2] == PLAINRL_PREFIX:  # make plainrl importable in any working directory
            environment["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), environment.get("PYTHONPATH")]))
        sweep_flags = ["--seed", str(self.seed), "--run-dir", str(self.run_directory), "--resume"]
        command = [sys.executable, *self.arguments, *sweep_flags]
        with self.log_path.open("a") as log:
            self.process = subprocess.Popen(command, stdin=self.lock, stdout=log, stderr=log, env=environment)
        return True

    def finish(self, keep_weights: bool) -> str | None:
        """Mark the run as finished or failed. Return the reason for a failure, or None."""
        with self.lock:
            if reason := self.get_failure_reason():
                self.run_directory.with_suffix(".failed").write_text(f"{self}: {reason}\n", encoding="utf-8")
                return reason
            (self.run_directory / "finished").touch()
            if not keep_weights:
                self.delete_weights()
        return None

    def get_failure_reason(self) -> str | None:
        status = self.process.returncode
        if not status and (self.run_directory / "metrics.jsonl").exists():
            return None
        reason = f"exit status {status}" if status else "it wrote no metrics"
        lines = self.read_log_lines()
        return f"{reason}: {lines[-1].strip('│ ')[:300]}" if lines else reason

    def read_log_lines(self) -> list[str]:
        lines = redact_secrets(self.log_path.read_text("utf-8", errors="replace").splitlines())
        return [line for line in lines if re.search(r"\w", line)]

    def read_warnings(self) -> list[str]:
        """The warnings in the log, without the duplicates that resuming produces."""
        return list(dict.fromkeys(re.findall("WARNING:.*", "\n".join(self.read_log_lines()))))

    def delete_weights(self) -> None:
        """Delete the checkpoint, and also the models unless --keep-models wrote a model-N/ or adapter-N/."""
        keeps_models = any(re.fullmatch(r"(model|adapter)-\d+", path.name) for path in self.run_directory.iterdir())
        for name in ["checkpoint"] if keeps_models else ["checkpoint", "model", "adapter", "best"]:
            if (self.run_directory / name).exists():
                shutil.rmtree(self.run_directory / name)

    def format_progress(self) -> str:
        metrics = self.run_directory / "metrics.jsonl"
        text = metrics.read_text(errors="replace") if metrics.exists() else ""
        steps = re.findall(r'^\{"step": (\d+)', text, re.MULTILINE)
        state = f"step {steps[-1]}" if steps else "starting"
        return f"{resolve_script(self.arguments).stem} (seed {self.seed}): {state}"


# Detecting edited files ===============================================================================================


def compute_current_digests(job: Job) -> Digests:
    """The digests of the files that `job` would use if it started now."""
    return compute_digests(read_config(job.run_directory).get("args", {}), resolve_script(job.arguments))


def warn_about_edited_files(jobs: list[Job]) -> None:
    """Warn about each finished or checkpointed run whose files have changed since it ran."""
    current_digests: dict[Path, Digests] = {}  # by command directory
    for job in jobs:
        if not job.is_finished and not any(job.run_directory.glob("checkpoint/*.pt")):
            continue  # the run will restart from step 0
        if job.run_directory.parent not in current_digests:
            current_digests[job.run_directory.parent] = compute_current_digests(job)
        version = job.read_version()
        changes = version.list_changes(max(version.digests_by_step), current_digests[job.run_directory.parent])
        # Only the run's own process has the functions that it replaced. The file that defines them has a digest.
        if names := [name for name in changes if not name.endswith(" (replaced)")]:
            subject = "its script was" if names == [resolve_script(job.arguments).name] else "its files were"
            hint = f"Delete {job.run_directory} to rerun it."
            print_message(f"WARNING: {job} was started before {subject} edited: {format_file_names(names)}. {hint}")


def warn_about_mixed_versions(jobs: list[Job]) -> None:
    """Warn if the finished seeds of a command used different files, as after an edit during the sweep."""
    first_jobs: dict[Path, Job] = {}  # by command directory
    for job in jobs:
        if not job.is_finished:
            continue
        first = first_jobs.setdefault(job.run_directory.parent, job)
        if names := first.read_version().list_differences(job.read_version()):
            reason = f"{format_file_names(names)} changed between seed {first.seed} and {job}"
            print_message(f"WARNING: {reason}. They are plotted separately.")


# Workers ==============================================================================================================


def get_visible_gpus() -> list[str]:
    import torch

    visible_devices = os.environ.get("CUDA_VISIBLE_DEVICES")
    device_count = torch.cuda.device_count()
    return visible_devices.split(",")[:device_count] if visible_devices else list(map(str, range(device_count)))


def build_worker_environments(workers: int, gpus: list[str]) -> list[dict[str, str]]:
    """For each worker, the environment variables that assign it one GPU and its fraction of the CPU cores."""
    worker_count = workers or len(gpus) or 1
    if worker_count > len(gpus) > 0:
        hint = f"Use --workers {len(gpus)}, or --sampler torch in each command."
        print_message(
            f"WARNING: {worker_count} workers share {len(gpus)} GPU(s), which fails vLLM's memory checks. {hint}"
        )
    thread_count = os.environ.get("OMP_NUM_THREADS") or str(max(1, (os.cpu_count() or 1) // worker_count))
    thread_variables = {"OMP_NUM_THREADS": thread_count} if worker_count > 1 else {}
    return [
        thread_variables | ({"CUDA_VISIBLE_DEVICES": gpus[i % len(gpus)]} if gpus else {}) for i in range(worker_count)
    ]


def run_jobs(jobs: list[Job], worker_environments: list[dict[str, str]], keep_weights: bool) -> list[str]:
    """Run `jobs`, one per worker at a time. Return a message for each job that did not finish."""
    pending = list(jobs)
    running: dict[int, Job] = {}  # by worker index
    failures = []
    last_status = ""
    try:
        with tqdm(total=len(jobs), unit="run") as bar:
            while pending or running:
                for worker, job in list(running.items()):
                    if job.process.poll() is not None:
                        del running[worker]
                        if reason := job.finish(keep_weights):
                            failures.append(f"{job}: {reason} (see {job.log_path})")
                        message = f"FAILED {failures[-1]}" if reason else f"finished {job}"
                        print_message("\n  ".join([message, *job.read_warnings()]))
                        bar.update()
                idle = [worker for worker in range(len(worker_environments)) if worker not in running]
                for worker in idle[: len(pending)]:
                    job = pending.pop(0)
                    if job.is_finished:  # a concurrent sweep finished it
                        bar.update()
                    elif job.start(worker_environments[worker]):
                        running[worker] = job
                    else:
                        failures.append(f"{job}: another process is running it")
                        bar.update()
                status = ", ".join(job.format_progress() for job in running.values())
                if status != last_status:
                    bar.set_postfix_str(escape_control_characters(status))
                    last_status = status
                time.sleep(0.05)
    finally:
        for job in running.values():  # each run saves at the end of its step, so all are signalled before any wait
            job.process.terminate()
        for job in running.values():
            job.process.wait()
            job.lock.close()
    return failures


def run_sweep(
    commands: tuple[str, ...],
    out: Path,
    seeds: int = 3,
    workers: int = 0,
    keep_weights: bool = True,
    lab: bool = False,
    grid: tuple[str, ...] = (),
) -> None:
    """Run every command with every seed. Repeat the command to resume, or to add commands or seeds.

    Args:
        commands: each in quotes: an algorithm's name, or the arguments of `python`. The first is the baseline.
        out: the output directory for the runs
        seeds: the number of seeds, which start at 1
        workers: the number of concurrent runs; 0 means one per GPU, or one if there is no GPU
        keep_weights: keep each finished run's models and checkpoint; disable to save disk space
        lab: run every command in the lab, as `plainrl lab` does
        grid: each as NAME=VALUE,VALUE. Every command runs with every combination of these flags' values.
    """
    if not commands or seeds < 1 or workers < 0:
        raise InputError(
            "a sweep requires at least 1 command, --seeds of at least 1 and --workers of at least 0, "
            f"but got {len(commands)}, {seeds} and {workers}."
        )
    expanded_commands = expand_commands(commands, grid, lab)
    for flags in dict.fromkeys(
        tuple(get_lab_flags(resolve_script(arguments)))
        for arguments in expanded_commands
        if arguments[:3] == LAB_PREFIX
    ):
        print_lab_flags(list(flags))
    record_commands(out, expanded_commands)

    jobs = [Job(arguments, seed, out) for seed in range(1, seeds + 1) for arguments in expanded_commands]
    warn_about_edited_files(jobs)
    unfinished = [job for job in jobs if not job.is_finished]
    print_message(f"{len(jobs)} runs, of which {len(jobs) - len(unfinished)} had finished.")
    failures = []
    if unfinished:
        failures = run_jobs(unfinished, build_worker_environments(workers, get_visible_gpus()), keep_weights)
    warn_about_mixed_versions(jobs)

    print_message(f"To see the results: python -m plainrl plot {out}")
    if failures:
        raise InputError("\n  ".join([f"{len(failures)} of {len(jobs)} runs did not finish:", *failures]))


def main(argv: list[str]) -> None:
    for signal_number in STOP_SIGNALS:
        signal.signal(signal_number, signal.default_int_handler)
    # tyro would parse a command that starts with "-m " as a flag.
    arguments = [f"python {argument}" if argument.startswith("-m ") else argument for argument in argv]
    try:
        tyro.cli(run_sweep, args=arguments, prog="plainrl sweep")
    except KeyboardInterrupt:
        sys.exit("Stopped. Repeat the command to resume.")
    except OSError as error:
        raise InputError(f"{error}. Check --out, and the disk's free space.") from None
