"""The sandbox's worker. It runs each job in a forked process, and kills every process that the job started.

`Sandbox` passes this file's source with -c, since the project is not mounted. Import only the standard library.
"""

import ast
import ctypes
import json
import linecache
import multiprocessing
import os
import pickle
import resource
import select
import shutil
import signal
import sys
import tempfile
import threading
import time
import traceback
from contextlib import suppress
from functools import partial
from types import CodeType, ModuleType, TracebackType
from typing import IO, Any

IS_CONFINED = os.getpid() == 1  # in bubblewrap this is PID 1 of a new namespace, and sees only its own descendants
PROGRAM_FILENAME = "<program>"  # this file's own is <string>


def run_script(source: str, show_errors: bool = False) -> None:
    if show_errors:
        os.dup2(1, 2)
        sys.stdout = sys.stderr
        sys.excepthook = print_program_traceback
        linecache.cache[PROGRAM_FILENAME] = (len(source), None, source.splitlines(keepends=True), PROGRAM_FILENAME)
    script = sys.modules["__main__"] = ModuleType("__main__")
    exec(compile(source, PROGRAM_FILENAME, "exec"), vars(script))


def print_program_traceback(kind: type[BaseException], error: BaseException, frames: TracebackType | None) -> None:
    """Omit this file's frames, which precede the program's."""
    while frames and frames.tb_frame.f_code.co_filename != PROGRAM_FILENAME:
        frames = frames.tb_next
    traceback.print_exception(kind, error, frames)


def run_tests(sources: list[str], tests: list[str]) -> bool:
    compiled = list(map(compile_test, tests))
    original_exec = exec  # saved before the program can replace the builtin
    solution = sys.modules["solution"] = ModuleType("solution")
    try:
        for source in sources:
            original_exec(source, vars(solution))
        vars(solution).update(__reject_always_equal__=reject_always_equal, __name__="__main__")
        for test in compiled:
            original_exec(test, vars(solution))
    except Exception:
        return False
    return True


def diagnose_tests(sources: list[str], setup: list[str], tests: list[str]) -> dict[str, Any]:
    """Run every test. Return the pass count, and the first error other than a test's failed assertion.

    `line` is the innermost line of the last of `sources` in that error's traceback, counted from 1, or else None.
    """
    report: dict[str, Any] = {"pass_count": 0, "error": None, "line": None, "is_syntax_error": False}
    try:
        program = compile(sources[-1], PROGRAM_FILENAME, "exec")
    except (SyntaxError, ValueError) as error:
        return report | {"error": type(error).__name__, "line": getattr(error, "lineno", None), "is_syntax_error": True}
    compiled_setup, compiled_tests = list(map(compile_test, setup)), list(map(compile_test, tests))
    original_exec = exec  # saved before the program can replace the builtin
    solution = sys.modules["solution"] = ModuleType("solution")

    def run_code(code: str | CodeType) -> bool:
        try:
            original_exec(code, vars(solution))
        except BaseException as error:
            frames = traceback.walk_tb(error.__traceback__)
            lines = [line for frame, line in frames if frame.f_code.co_filename == PROGRAM_FILENAME]
            if not report["error"] and (lines or not isinstance(error, AssertionError)):
                report.update(error=type(error).__name__, line=lines[-1] if lines else None)
            return False
        return True

    if all(map(run_code, sources[:-1])) and run_code(program):
        vars(solution).update(__reject_always_equal__=reject_always_equal, __name__="__main__")
        if all(map(run_code, compiled_setup)):
            report["pass_count"] = sum(map(run_code, compiled_tests))
    return report


def reject_always_equal(value: Any) -> Any:
    """Raise for an object that compares equal to everything, since it would pass any `assert f(x) == y`."""
    if (value == object()) is True:
        raise AssertionError
    return value


def compile_test(source: str) -> CodeType:
    def wrap_operand(operand: ast.expr) -> ast.expr:
        return ast.Call(ast.Name("__reject_always_equal__", ast.Load()), [operand], [])

    tree = ast.parse(source)
    for node in ast.walk(tree):
        if isinstance(node, ast.Compare):
            node.left = wrap_operand(node.left)
            node.comparators = list(map(wrap_operand, node.comparators))
    return compile(ast.fix_missing_locations(tree), "<test>", "exec")


def run_job(job: dict[str, Any], files: list[IO[bytes]], token: bytes) -> None:
    """Run in the forked process. `token` proves that the function returned, which exit status 0 does not."""
    stdin, output, result_file = (file.fileno() for file in files)
    os.setsid()
    signal.pthread_sigmask(signal.SIG_SETMASK, [])  # the worker blocks a scheduler's signals, but a program must not
    for target_descriptor, descriptor in enumerate([stdin, output, os.open(os.devnull, os.O_WRONLY)]):
        os.dup2(descriptor, target_descriptor)
    sys.stdin = open(0, closefd=False)  # noqa: SIM115
    for limit, value in [
        (resource.RLIMIT_CPU, job["cpu_seconds"]),
        (resource.RLIMIT_AS, job["memory_bytes"]),
        (resource.RLIMIT_FSIZE, job["file_bytes"]),  # the output goes to a file, so this limits it too
        (resource.RLIMIT_CORE, 0),
    ]:
        with suppress(ValueError):  # macOS does not support RLIMIT_AS
            resource.setrlimit(limit, (value, value))
    if (value := globals()[job["function"]](*job["arguments"])) is not None:
        if sys.__stdout__ and not sys.__stdout__.closed:
            sys.__stdout__.flush()  # raises if buffered output exceeds file_bytes
        os.write(result_file, token + json.dumps(value).encode())
        os._exit(0)
    sys.exit()


def supervise_job(pid: int, job: dict[str, Any]) -> int:
    """Wait until the job exits, it exceeds a limit, or the trainer exits. Return the job's exit status."""
    start_time = time.monotonic()
    max_pid = pid + job["processes"]
    while not (wait_result := os.waitpid(pid, os.WNOHANG))[0]:
        elapsed = time.monotonic() - start_time
        if IS_CONFINED and elapsed > 0.01:
            # RLIMIT_NPROC exempts root. PIDs here are sequential, so a new thread's id counts the processes started.
            probe = threading.Thread()
            probe.start()
            probe.join()  # the next job forks this process
            max_pid += 1
            if (probe.native_id or 0) > max_pid:
                break
        if elapsed > job["wall_seconds"] or select.select([0], [], [], min(0.0002 + elapsed / 20, 0.02))[0]:
            break
    with suppress(OSError):
        os.kill(-1 if IS_CONFINED else -pid, signal.SIGKILL)
    with suppress(ChildProcessError):
        while True:
            os.wait()
    return os.waitstatus_to_exitcode(wait_result[1]) if wait_result[0] else -signal.SIGKILL


def snapshot_state() -> list[object]:
    """The state that could leak between jobs: the directories, and this process's rlimits and CPU scheduling."""
    state = [os.listdir(), os.stat(".").st_ctime_ns, os.getpriority(os.PRIO_PROCESS, 0)]
    if IS_CONFINED:
        state += [os.listdir("/dev/shm"), os.stat("/dev/shm").st_ctime_ns]
        state += [os.sched_getaffinity(0), os.sched_getscheduler(0), *map(resource.getrlimit, range(16))]
    return state


def serve_job(job: dict[str, Any]) -> None:
    """Write a NUL byte when the job starts, and a line of JSON when it has finished."""
    with tempfile.TemporaryFile() as stdin, tempfile.TemporaryFile() as output, tempfile.TemporaryFile() as result_file:
        stdin.write(job["input"].encode(errors="replace"))
        stdin.seek(0)
        initial_state = snapshot_state()
        token = os.urandom(16)
        print(end="\0", flush=True)
        if not (pid := os.fork()):
            run_job(job, [stdin, output, result_file], token)
        status = supervise_job(pid, job)
        output.seek(0)
        result_file.seek(0)
        output_text = output.read().decode(errors="replace")
        value = b"".join(result_file.read().split(token)[1:2]).decode(errors="replace")
        print(json.dumps([status, output_text, value, snapshot_state() == initial_state]), flush=True)


def main() -> None:
    if IS_CONFINED:
        ctypes.CDLL(None).prctl(4, 0, 0, 0, 0)  # PR_SET_DUMPABLE: no job may read or write this process's memory
    scratch_directory, packages, setup = pickle.load(sys.stdin.buffer)
    os.chdir(scratch_directory)
    tempfile.tempdir = scratch_directory
    sys.path += packages
    # A program has no file, so only a fork can find its functions. The program may still set a start method itself.
    multiprocessing.set_start_method("fork")
    vars(multiprocessing)["set_start_method"] = partial(multiprocessing.set_start_method, force=True)
    exec(setup, globals())
    for cache in os.listdir():  # created by the libraries that `setup` imported
        shutil.rmtree(cache)
    while True:  # until the trainer exits and pickle.load raises
        serve_job(pickle.load(sys.stdin.buffer))


if __name__ == "__main__":
    main()
