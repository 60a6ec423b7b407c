"""Start, message, limit and kill child processes. No child outlives its parent."""

import ctypes
import faulthandler
import os
import pickle
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cache
from multiprocessing.spawn import import_main_path
from pathlib import Path
from typing import IO, Any, NamedTuple, NoReturn

from plainrl.errors import InputError

CAN_FORK = hasattr(os, "fork")  # Windows cannot, and has no process groups either
HAS_PARENT_DEATH_SIGNAL = sys.platform == "linux"
SINGLE_THREAD_ENV = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}  # each thread counts toward a memory limit
BOOTSTRAP = "import sys; sys.path[:] = sys.argv[1:]; from plainrl.processes import run_spawned; run_spawned()"
# A scheduler sends these to every process of a job. The parent then finishes its step, so its children must survive.
STOP_SIGNALS = [signal.SIGTERM] if sys.platform == "win32" else [signal.SIGTERM, signal.SIGUSR1]
SCRATCH_DIRECTORIES: list[Path] = []  # a child deletes these on exit, since a killed parent cannot


class Connection:
    """Send pickled objects to another process, and receive them from it."""

    def __init__(self, incoming: IO[bytes], outgoing: IO[bytes]) -> None:
        self.incoming = incoming
        self.outgoing = outgoing

    def send(self, message: object) -> None:
        with suppress(ConnectionError):  # the next `receive` reports that the other process has exited
            self.outgoing.write(pickle.dumps(message))
            self.outgoing.flush()

    def receive(self) -> Any:
        """Block until the next message. Raise it if it is an exception."""
        try:
            message = pickle.load(self.incoming)
        except EOFError, ConnectionError, pickle.UnpicklingError:
            raise ChildProcessError("its process crashed or was killed, perhaps for lack of memory") from None
        if isinstance(message, Exception):
            raise message
        return message

    def __iter__(self) -> Iterator[Any]:
        """Yield messages until the other process exits."""
        with suppress(ChildProcessError):
            while True:
                yield self.receive()


class ChildProcess(Connection):
    """The connection to a child. The child leads its own process group, so only the parent receives Ctrl-C."""

    def __init__(self, pid: int, incoming: IO[bytes], outgoing: IO[bytes]) -> None:
        super().__init__(incoming, outgoing)
        self.pid = pid

    def fileno(self) -> int:
        """The file descriptor that `multiprocessing.connection.wait` polls."""
        return self.incoming.fileno()

    def stop(self, kill_tree: bool = True) -> None:
        """Kill the child and its process group. `kill_tree` also finds other descendants, which takes milliseconds."""
        if self.incoming.closed:
            return
        for pid in [self.pid, *(kill_descendants(self.pid) if kill_tree else [])]:
            kill(pid)
            with suppress(ChildProcessError):  # a container's process 1 inherits the orphans, and must wait too
                while CAN_FORK:
                    os.waitpid(-pid, 0)
        for pipe in (self.incoming, self.outgoing):
            with suppress(ConnectionError):
                pipe.close()


def require_unix(feature: str) -> None:
    if not CAN_FORK:
        raise InputError(f"{feature} requires Linux or macOS; on Windows, run it under WSL")


def discard_signal(*_: object) -> None:
    """A handler that does nothing. Unlike SIG_IGN, it is not inherited by the programs that a process executes."""


def survive_stop_signals() -> None:
    for signal_number in STOP_SIGNALS:
        signal.signal(signal_number, discard_signal)
    restore_sigterm_in_forks(discard_signal)
    if CAN_FORK:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)


@cache
def restore_sigterm_in_forks(handler: Callable[..., None]) -> None:
    """Remove `handler` in each fork: a reward's process pool stops its workers with SIGTERM."""

    def restore_sigterm() -> None:
        if signal.getsignal(signal.SIGTERM) is handler:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
        if signal.getsignal(signal.SIGUSR1) is handler:
            signal.signal(signal.SIGUSR1, discard_signal)

    if CAN_FORK:
        os.register_at_fork(after_in_child=restore_sigterm)


@contextmanager
def block_stop_signals() -> Iterator[None]:
    """Block `STOP_SIGNALS` in this thread. A child that it starts inherits the mask."""
    previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS) if CAN_FORK else None
    try:
        yield
    finally:
        if previous_mask is not None:
            signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)


@block_stop_signals()
def start_command(command: list[str], variables: Mapping[str, str] | None, errors: int | None = None) -> ChildProcess:
    """Run a command, with its stdin and stdout as the connection. It starts with `STOP_SIGNALS` blocked."""
    pipe = subprocess.PIPE
    process = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=errors, env=variables, start_new_session=True)
    process.returncode = 0  # `ChildProcess.stop` waits for it, so Popen must not
    assert process.stdin and process.stdout
    return ChildProcess(process.pid, process.stdout, process.stdin)


def spawn(
    target: Callable[..., object], *arguments: object, variables: Mapping[str, str] | None = None
) -> ChildProcess:
    """Run `target(parent, *arguments)` in a new interpreter, which imports only what unpickling them needs."""
    payload = pickle.dumps((target, arguments))  # first, so that a failure leaves no child
    child = start_command([sys.executable, "-P", "-c", BOOTSTRAP, *sys.path], variables)
    main_module = sys.modules["__mp_main__"] = sys.modules["__main__"]  # the child names it __mp_main__
    needs_main_module = any(getattr(part, "__module__", "") == "__main__" for part in (target, *arguments))
    child.send((main_module.__file__ if needs_main_module else None, payload))
    return child


def run_spawned() -> NoReturn:
    survive_stop_signals()
    parent = Connection(open(os.dup(0), "rb"), open(os.dup(1), "wb"))  # noqa: SIM115
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)  # redirect stdout to stderr, so that prints do not corrupt the messages
    # Importing pyarrow, as pandas and datasets do, would start an allocator thread, and this process may fork.
    os.environ.setdefault("JE_ARROW_MALLOC_CONF", "background_thread:false")
    exit_on_parent_death_signal()
    with suppress(BaseException), report_errors(parent):
        main_path, payload = parent.receive()
        if main_path:
            import_main_path(main_path)
        target, arguments = pickle.loads(payload)
        target(parent, *arguments)
    exit_process()


@block_stop_signals()
def fork(target: Callable[..., object], *arguments: object) -> ChildProcess:
    """Run `target(parent, *arguments)` in a fork. Call it only from a single-threaded child of `spawn`."""
    sys.stdout.flush()  # otherwise the fork would print the buffer again
    parent_socket, child_socket = socket.socketpair()
    with parent_socket, child_socket:
        if pid := os.fork():
            with suppress(OSError):
                os.setpgid(pid, pid)  # the fork may not have run yet
            return ChildProcess(pid, parent_socket.makefile("rb"), parent_socket.makefile("wb"))
        try:
            os.setpgid(0, 0)
            survive_stop_signals()
            signal.signal(signal.SIGHUP, signal.SIG_DFL)
            parent_socket.close()
            parent = Connection(child_socket.makefile("rb"), child_socket.makefile("wb"))
            with report_errors(parent):
                target(parent, *arguments)
        finally:
            os._exit(0)


@contextmanager
def report_errors(parent: Connection) -> Iterator[None]:
    """Send the block's exception to the parent, whose `receive` raises it as ChildProcessError."""
    try:
        yield
    except InputError as error:
        parent.send(ChildProcessError(str(error)))
    except Exception as error:
        traceback.print_exc()
        parent.send(ChildProcessError(f"it raised {type(error).__name__}: {error}"))


def exit_on_parent_death_signal() -> None:
    """Exit when the parent dies. Where `os.fork` exists this starts no thread, so the process can fork safely."""
    if not CAN_FORK:
        return exit_with_parent()
    parent_pid = os.getppid()
    # Linux also sends the signal when only the parent's spawning thread exits.
    signal.signal(signal.SIGHUP, lambda *_: os.getppid() == parent_pid or exit_process())
    if HAS_PARENT_DEATH_SIGNAL:
        ctypes.CDLL(None).prctl(1, signal.SIGHUP, 0, 0, 0)  # PR_SET_PDEATHSIG
    else:
        start_watcher_process(parent_pid)


def start_watcher_process(parent_pid: int) -> None:
    """Emulate PR_SET_PDEATHSIG: fork a process that sends SIGHUP to this one when `parent_pid` exits."""
    watched_pid = os.getpid()
    if os.fork():
        return
    try:
        survive_stop_signals()
        import psutil

        os.closerange(0, 256)  # an inherited pipe would keep its reader from seeing EOF
        watched = psutil.Process(watched_pid)
        while os.getppid() == watched_pid and watched.ppid() == parent_pid:
            time.sleep(0.1)
        watched.send_signal(signal.SIGHUP)
    finally:
        os._exit(0)


def exit_with_parent() -> None:
    """Exit when the parent dies, even during a call into compiled code. This starts a thread, so do not fork later."""

    def watch_parent(parent_pid: int) -> None:
        while os.getppid() == parent_pid:
            time.sleep(0.1)
        exit_process()

    threading.Thread(target=watch_parent, args=(os.getppid(),), daemon=True).start()


def exit_process() -> NoReturn:
    """Delete the scratch directories, then kill this process and its descendants."""
    with suppress(AttributeError, ValueError):  # Windows has no SIGHUP, and only the main thread can set a handler
        signal.signal(signal.SIGHUP, signal.SIG_IGN)  # its handler would re-enter this function
    with suppress(OSError, ValueError):
        sys.stdout.flush()
    for directory in SCRATCH_DIRECTORIES:
        shutil.rmtree(directory, ignore_errors=True)
    kill_descendants(os.getpid())
    kill(os.getpid())
    os._exit(0)


class ProcessUsage(NamedTuple):
    pid: int
    is_running: bool  # running or runnable
    cpu_seconds: float  # includes the children that have exited
    memory_bytes: int


def list_descendants(pid: int) -> list[ProcessUsage]:
    import psutil  # most children never need it

    usages = []
    with suppress(psutil.Error):
        for process in psutil.Process(pid).children(recursive=True):
            with suppress(psutil.Error), process.oneshot():
                is_running = process.status() == psutil.STATUS_RUNNING
                usages.append(
                    ProcessUsage(process.pid, is_running, sum(process.cpu_times()[:4]), process.memory_info().rss)
                )
    return usages


def kill_descendants(pid: int) -> list[int]:
    pids = [process.pid for process in list_descendants(pid)]
    for descendant in pids:
        kill(descendant)
    return pids


def kill(pid: int) -> None:
    """Kill a process, and the process group that it leads, if any."""
    for target in [-pid, pid]:
        with suppress(OSError):
            os.kill(target, 9)  # SIGKILL, which has no name on Windows


class Worker:
    """Call a function in a child process. Raise TimeoutError if it exceeds `cpu_seconds` or `memory_bytes`.

    `setup` returns that function. It runs once, in the child, at the first call. The limit is on CPU time, so
    results do not depend on the machine's load. Any other failure raises ChildProcessError.
    """

    def __init__(self, setup: Callable[[], Callable[..., Any]], cpu_seconds: float, memory_bytes: int) -> None:
        self.settings = (setup, cpu_seconds, memory_bytes)
        self.idle_children: dict[int, ChildProcess] = {}  # by the parent's pid, since forks must not share a child

    def call(self, *arguments: object) -> Any:
        if not (child := self.idle_children.pop(os.getpid(), None)):
            child = spawn(serve_calls, *self.settings, variables=os.environ | SINGLE_THREAD_ENV)
            child.receive()
        child.send(arguments)
        try:
            is_finished, result = child.receive()
        except ChildProcessError:
            child.stop()
            if CAN_FORK:
                raise
            raise TimeoutError from None
        self.idle_children[os.getpid()] = child
        if not is_finished:
            raise TimeoutError
        return result


def serve_calls(
    parent: Connection, setup: Callable[[], Callable[..., Any]], cpu_seconds: float, memory_bytes: int
) -> None:
    """Run the calls in a fork, so that replacing it after a timeout does not repeat `setup`."""
    function = setup()
    parent.send("ready")  # a call sent before this would remain in the read buffer of every fork
    if not CAN_FORK:
        for arguments in parent:
            faulthandler.dump_traceback_later(5 * cpu_seconds, exit=True)
            parent.send((True, function(*arguments)))
            faulthandler.cancel_dump_traceback_later()
        return
    import resource

    while os.fork():
        if -os.waitstatus_to_exitcode(os.wait()[1]) not in (signal.SIGPROF, signal.SIGSEGV, signal.SIGABRT):
            return
        parent.send((False, None))
    survive_stop_signals()
    signal.signal(signal.SIGHUP, signal.SIG_DFL)
    with suppress(ValueError):  # macOS does not support RLIMIT_AS
        resource.setrlimit(resource.RLIMIT_AS, (memory_bytes, memory_bytes))
    for arguments in parent:
        signal.setitimer(signal.ITIMER_PROF, cpu_seconds)  # its signal kills, even inside compiled code
        try:
            response = (True, function(*arguments))
        except MemoryError:
            response = (False, None)
        signal.setitimer(signal.ITIMER_PROF, 0)
        parent.send(response)
