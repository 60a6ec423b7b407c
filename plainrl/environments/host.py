"""Load a user's environment once, then fork for each episode, so that a crash or a hang ends only that episode."""

import ctypes
import gc
import inspect
import math
import os
import pickle
import random
import sys
import time
import traceback
from contextlib import suppress
from functools import partial
from importlib import import_module
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

from plainrl.environments.driver import EpisodeDriver, StepResult
from plainrl.environments.protocol import AdapterOptions, EpisodeFactory
from plainrl.environments.step_adapter import StepEpisode
from plainrl.environments.user_functions import import_user_file
from plainrl.errors import InputError
from plainrl.processes import ChildProcess, Connection, fork, kill, list_descendants

TICK_SECONDS = 0.1
MAX_SLOWDOWN = 200  # under any load, a call ends after this multiple of its timeout in wall-clock time


def serve_episodes(trainer: Connection, pickled_loader: bytes, paths: list[Path]) -> None:
    """Answer each of the trainer's calls with the episodes' results. The loader calls `load_episode_factory`."""
    import resource

    with suppress(ValueError):  # each episode keeps a socket open
        hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(36, 1, 0, 0, 0)  # PR_SET_CHILD_SUBREAPER: adopt a tool's orphans, to kill them later
    try:
        create_episode, has_reward = pickle.loads(pickled_loader)()
    except (Exception, SystemExit) as error:
        raise InputError(format_error(error, *paths)) from None
    trainer.send(has_reward)
    import_module("numpy.random")  # an episode that imported it after `seed_global_generators` would be unseeded
    gc.freeze()  # otherwise garbage collection in a fork would copy the shared memory pages
    episodes: dict[int, ChildProcess] = {}
    for method, arguments, timeout, timeout_flag in trainer:
        if method == "reset":
            try:
                episodes |= {i: fork(run_episode, create_episode, paths) for i in arguments}
            except OSError as error:
                raise InputError(f"forking an episode's process failed ({error}); lower --parallel-episodes") from None
        if method == "close":
            call_episodes(episodes, method, dict.fromkeys(episodes), timeout, timeout_flag)
            for episode in episodes.values():  # kill all before waiting, so that they exit in parallel
                kill(episode.pid)
            while episodes:
                episodes.popitem()[1].stop(kill_tree=False)
        trainer.send(call_episodes(episodes, method, arguments, timeout, timeout_flag))


def load_episode_factory(
    spec: str | type | None, options: AdapterOptions, keeps_history: bool
) -> tuple[EpisodeFactory, bool]:
    """Return the adapter for the flags, and whether its episodes have a reward. `spec` is --environment."""
    environment: Any = load_class(*split_file_spec(spec)) if isinstance(spec, str) else spec
    if hasattr(environment, "step"):
        if options.tools:
            raise TypeError("--tools cannot be combined with a class that has `step`; remove one of the two")
        if options.rewards:
            raise TypeError("a --reward that takes `environments` requires a class without `step`")
        return partial(StepEpisode, environment, keeps_history), True
    if not keeps_history:
        raise TypeError("a game for two players must be a class with `reset` and `step`")
    from plainrl.environments.adapters import load_adapter

    has_reward = bool(options.agent or options.rewards or hasattr(environment, "get_reward"))
    return load_adapter(options._replace(environment=environment)), has_reward


def split_file_spec(spec: str) -> tuple[Path, str]:
    """The absolute path and the name in FILE.py[:NAME]."""
    stem, separator, name = spec.rpartition(".py:")
    file, name = (f"{stem}.py", name) if separator else (spec, "")
    return Path(file).expanduser().resolve(), name


def load_class(path: Path, name: str) -> type:
    """The class called `name`, or else the file's only class with `step`, or else its only one with `reset`."""
    module = import_user_file(path)
    if inspect.isclass(named_class := getattr(module, name, None)):
        return named_class
    classes = {key: value for key, value in vars(module).items() if inspect.isclass(value)}
    names = [key for key, value in classes.items() if value.__module__ == module.__name__ and hasattr(value, "reset")]
    names = [key for key in names if hasattr(classes[key], "step")] or names
    if len(names) == 1 and not name:
        return classes[names[0]]
    raise LookupError(f"expected FILE.py:CLASS, a class with `reset` (found: {', '.join(names) or 'none'})")


def call_episodes(
    episodes: dict[int, ChildProcess], method: str, arguments: dict[int, Any], timeout: float, timeout_flag: str
) -> dict[int, StepResult]:
    """Call `method` on the episodes concurrently. Time spent waiting for a core does not count toward `timeout`."""
    for i, argument in arguments.items():
        episodes[i].send((method, argument))
    waiting = {episodes[i].fileno(): i for i in arguments}
    results = dict.fromkeys(arguments, StepResult(error=f"its {method} took longer than {timeout_flag}"))
    clock = CpuTimeClock()
    is_timed_out = False
    while waiting and not is_timed_out:
        is_timed_out = clock.get_seconds() > timeout + TICK_SECONDS  # results that have arrived are still read
        ready: list[Any] = wait(list(waiting), TICK_SECONDS)
        for i in map(waiting.pop, ready):
            try:
                results[i] = episodes[i].receive()
            except ChildProcessError as error:
                results[i] = StepResult(error=str(error))
    for i in [i for i in arguments if results[i].error]:
        episodes.pop(i).stop(kill_tree=False)
    return results


class CpuTimeClock:
    """Count wall-clock time while all tools sleep, and otherwise the mean CPU time per running process."""

    def __init__(self) -> None:
        self.seconds = 0.0
        self.cpu_seconds = math.inf  # the total of all tools at the last tick
        self.running_count = 0  # running processes at the last tick
        self.last_tick = time.monotonic()

    def get_seconds(self) -> float:
        if time.monotonic() - self.last_tick >= TICK_SECONDS:
            processes = list_descendants(os.getpid())
            cpu_seconds = sum(process.cpu_seconds for process in processes)
            running_count = sum(process.is_running for process in processes)
            elapsed = time.monotonic() - self.last_tick
            process_count = max(running_count, self.running_count)
            increment = (cpu_seconds - self.cpu_seconds) / process_count if process_count else elapsed
            self.seconds += max(min(increment, elapsed), elapsed / MAX_SLOWDOWN)
            self.cpu_seconds = cpu_seconds
            self.running_count = running_count
            self.last_tick += elapsed
        return self.seconds


def run_episode(host: Connection, create_episode: EpisodeFactory, paths: list[Path]) -> None:
    """The main function of an episode's process."""
    driver = EpisodeDriver(create_episode)
    try:
        for method, argument in host:
            if method == "reset":
                seed_global_generators(argument[0])
            result = getattr(driver, method)(argument)
            sys.stdout.flush()
            host.send(result)
    except (Exception, SystemExit) as error:
        raise InputError(format_error(error, *paths)) from None


def seed_global_generators(seed: int) -> None:
    """Seed the generators whose state every fork inherits. Importing torch takes seconds, so it is not imported."""
    random.seed(seed)
    sys.modules["numpy.random"].seed(seed)
    if torch := sys.modules.get("torch"):
        torch.manual_seed(seed)


def format_error(error: BaseException, *paths: Path | None) -> str:
    """One line, with the innermost location that is in one of the user's files, `paths`."""
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if Path(frame.filename) in paths]
    location = f" at {Path(frames[-1].filename).name}, line {frames[-1].lineno}" if frames else ""
    name = "" if isinstance(error, InputError) else f"{type(error).__name__}: "
    return " ".join(f"{name}{error}".split())[:300] + location
