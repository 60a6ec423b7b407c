"""Run a program in processes from a fork server that has imported the libraries. Imports dominate a tiny run's time.

A test of start-up itself, of signals or of a launcher needs a fresh interpreter, as from `toy.run_python_process`.
"""

import importlib.util
import multiprocessing
import os
import pickle
import runpy
import socket
import sys
import tempfile
from multiprocessing.connection import wait
from pathlib import Path

import dill

from plainrl import processes

ROOT = Path(__file__).parents[1]
LIBRARIES = ["peft", "torch._dynamo", "transformers.models.llama.modeling_llama"]
PROCESSES = multiprocessing.get_context("forkserver")
PROCESSES.set_forkserver_preload(LIBRARIES)


def find_free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def build_torchrun_environment(rank, world_size, port):
    group = dict(WORLD_SIZE=world_size, LOCAL_WORLD_SIZE=world_size, MASTER_ADDR="127.0.0.1", MASTER_PORT=port)
    return {name: str(value) for name, value in dict(group, RANK=rank, LOCAL_RANK=rank).items()}


def run_child_process(arguments, environment, log):
    with open(log, "a") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    os.environ.update(environment)
    os.chdir(ROOT)
    sys.argv = arguments
    runpy.run_path(arguments[0], run_name="__main__")


CHILD_PATCHES = []  # functions that each child of `spawn_from_fork_server` calls first


def spawn_from_fork_server(target, *arguments, variables):
    """Replace `processes.spawn`, whose new interpreter would spend seconds importing torch."""
    payload = pickle.dumps((target, arguments))
    module_paths = {value.__module__: sys.modules[value.__module__].__file__ for value in (target, arguments[0])}
    patches = dill.dumps(CHILD_PATCHES, recurse=True)
    parent_socket, child_socket = socket.socketpair()
    with parent_socket, child_socket:
        process = PROCESSES.Process(
            target=run_spawn_target, args=(child_socket, variables, module_paths, patches, payload)
        )
        process.start()
        return processes.ChildProcess(process.pid, parent_socket.makefile("rb"), parent_socket.makefile("wb"))


def run_spawn_target(connection, variables, module_paths, patches, payload):
    os.setsid()
    os.environ.update(variables)
    tempfile.tempdir = None
    for name, file in module_paths.items():  # a test's edited script is not on sys.path
        if name not in sys.modules:
            spec = importlib.util.spec_from_file_location(name, file)
            sys.modules[name] = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(sys.modules[name])
    for apply_patch in dill.loads(patches):
        apply_patch()
    target, arguments = pickle.loads(payload)
    target(processes.Connection(connection.makefile("rb"), connection.makefile("wb")), *arguments)


def run_python_file(*arguments, processes=1, succeeds=True, **environment):
    """Run `python FILE ...` on every rank and return the output. If one rank fails or times out, kill all ranks."""
    port, ranks = find_free_port(), []
    with tempfile.NamedTemporaryFile("r") as log:
        for rank in range(processes):
            rank_environment = build_torchrun_environment(rank, processes, port) if processes > 1 else {}
            child_arguments = (list(map(str, arguments)), os.environ | environment | rank_environment, log.name)
            ranks.append(PROCESSES.Process(target=run_child_process, args=child_arguments))
            ranks[-1].start()
        try:
            while running := [rank.sentinel for rank in ranks if rank.exitcode is None]:
                if any(rank.exitcode for rank in ranks):
                    break
                assert wait(running, timeout=600), log.read()[-6000:]
        finally:
            for rank in ranks:
                rank.kill()
                rank.join()
        output = log.read()
    assert all(rank.exitcode == 0 for rank in ranks) == succeeds, output[-6000:]
    return output
