"""Run generated code with resource limits, and without the network or the user's files and environment variables."""

import json
import os
import shutil
import signal
import subprocess
import sys
import sysconfig
import tempfile
import weakref
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any, NamedTuple

from plainrl.errors import InputError
from plainrl.processes import SINGLE_THREAD_ENV, ChildProcess, list_descendants, require_unix, start_command

UNCONFINED_ENV_VAR = "PLAINRL_UNCONFINED"
SYSTEM_PATHS = ["/usr/bin", "/usr/lib", "/usr/lib64", "/bin", "/lib", "/lib64", "/etc/ld.so.cache", "/etc/alternatives"]
SCRATCH_BYTES = 256 << 20
CPU_COUNT = 4  # what `os.cpu_count` reports, so that a default process pool is within `Limits.processes` on any machine
INSTALL_HINT = (
    "Generated code runs only inside bubblewrap, which needs Linux and its user namespaces: "
    f"`apt install bubblewrap`. In a disposable container, {UNCONFINED_ENV_VAR}=1 runs the code without it."
)


class Limits(NamedTuple):
    cpu_seconds: int = 10
    wall_seconds: float = 30
    memory_bytes: int = 1 << 30
    file_bytes: int = 1 << 20  # for each file, and for the output
    processes: int = 64  # total number started, including threads


class Result(NamedTuple):
    status: int  # the exit status, which is negative if the job was killed
    output: str
    value: Any  # the function's return value; None if it did not return


class Sandbox:
    """Call the functions of `worker.py`, and those that the source code `setup` defines in it.

    Each call runs in a forked process. Starting bubblewrap and running `setup` take much longer than a fork, so a
    worker is reused unless the previous call changed its state.
    """

    def __init__(self, setup: str = "", max_workers: int = 1024) -> None:
        require_unix("running generated code")
        self.worker_count = min(os.process_cpu_count() or 1, max_workers)
        self.setup = setup
        self.packages = [path for path in sys.path if Path(path).name in ("site-packages", "dist-packages")]
        self.unconfined_directory = tempfile.TemporaryDirectory() if os.environ.get(UNCONFINED_ENV_VAR) == "1" else None
        program = Path(__file__).with_name("worker.py").read_text(encoding="utf-8")
        self.command = [sys.executable, "-I", "-X", "utf8", "-X", f"cpu_count={CPU_COUNT}", "-c", program]
        if not self.unconfined_directory:
            self.command = build_bubblewrap_command(self.packages) + self.command
        self.idle_workers: list[ChildProcess] = []
        weakref.finalize(self, stop_workers, self.idle_workers)
        self.call("run_script", "")  # raise now if the sandbox cannot start

    def call(self, function: str, *arguments: object, stdin: str = "", limits: Limits = Limits()) -> Result:  # noqa: B008
        """Report a failure after `function` has started in the Result. Raise InputError for an earlier failure."""
        result = self.run_job(function, arguments, stdin, limits)
        # A scheduler signals every process of a run, which then finishes its step. That must not change a reward.
        was_signalled = -result.status in (signal.SIGTERM, signal.SIGUSR1)
        return self.run_job(function, arguments, stdin, limits) if was_signalled else result

    def run_job(self, function: str, arguments: tuple[object, ...], stdin: str, limits: Limits) -> Result:
        try:
            child = self.idle_workers.pop()
        except IndexError:
            child = start_command(self.command, SINGLE_THREAD_ENV, errors=subprocess.STDOUT)
            scratch_directory = (
                tempfile.mkdtemp(dir=self.unconfined_directory.name) if self.unconfined_directory else "/scratch"
            )
            child.send((scratch_directory, self.packages, self.setup))
        child.send({"function": function, "arguments": arguments, "input": stdin, **limits._asdict()})
        startup_output, start_marker, reply = read_reply(child, limits).partition(b"\0")
        result, is_reusable = Result(-9, "", None), False
        with suppress(ValueError, RecursionError):  # JSON, since unpickling the reply could execute code
            status, output, value, is_reusable = json.loads(reply)
            result = Result(status, output, json.loads(value or "null"))
        if is_reusable:
            self.idle_workers.append(child)
        else:
            child.stop()
        if not start_marker:
            reason = startup_output.decode(errors="replace").strip().rpartition("\n")[2] or "its process exited"
            raise InputError(
                f"the sandbox cannot start ({reason}). {'' if self.unconfined_directory else INSTALL_HINT}"
            )
        return result

    def map(self, function: Callable[..., Any], *columns: Iterable[Any]) -> list[Any]:
        """Apply `function`, which calls this sandbox, in `worker_count` threads."""
        with ThreadPoolExecutor(self.worker_count) as pool:
            return list(pool.map(function, *columns))


def run_python(source: str, limits: Limits = Limits(file_bytes=1 << 16), sandbox: Sandbox | None = None) -> str:  # noqa: B008
    """The stdout and stderr of `source`. The default is a new sandbox, so any process may call this."""
    result = (sandbox or Sandbox()).call("run_script", source, True, limits=limits)
    return result.output + ("\nThe program passed a limit, and was stopped." if result.status < 0 else "")


def read_reply(child: ChildProcess, limits: Limits) -> bytearray:
    """Read the worker's reply. Return early if its processes together exceed `limits.memory_bytes`."""
    received = bytearray()
    while not (received.endswith(b"]\n") and b"\0" in received):
        if wait([child.fileno()], 0.2):
            if not (chunk := os.read(child.fileno(), 1 << 20)):
                break
            received += chunk
        elif sum(process.memory_bytes for process in list_descendants(child.pid)) > limits.memory_bytes:
            break
    return received


def stop_workers(children: list[ChildProcess]) -> None:
    for child in children:
        child.stop()


def build_bubblewrap_command(packages: list[str]) -> list[str]:
    """Mount only system programs and libraries, the Python installation, and two empty writable directories."""
    if not (program := shutil.which("bwrap")):
        raise InputError(f"bubblewrap is not installed. {INSTALL_HINT}")
    command = [program, "--unshare-all", "--as-pid-1", "--cap-drop", "ALL", "--dev", "/dev"]
    supports_size = b"--size" in subprocess.run([program, "--help"], capture_output=True).stdout  # not in old versions
    for directory in ("/scratch", "/dev/shm"):  # multiprocessing creates its semaphores in the second
        command += [*(["--size", str(SCRATCH_BYTES)] if supports_size else []), "--tmpfs", directory]
    python = os.path.realpath(sys.executable)
    for link in {sys.executable, "/proc/self/exe"} - {python}:  # Python locates its libraries through these paths
        command += ["--symlink", python, link]
    # A virtual environment's root may be the user's project or home directory, so mount only Python's own paths.
    python_paths = [
        python,
        f"{sys.prefix}/pyvenv.cfg",
        f"{sys.base_prefix}/lib",
        sysconfig.get_path("stdlib"),
        *packages,
    ]
    for path in [*SYSTEM_PATHS, *python_paths]:
        command += ["--ro-bind-try", path, path]
    return [*command, "--remount-ro", "/dev", "--remount-ro", "/"]
