"""Where episodes run: built-in ones in the trainer's process, and others in forks of the process in `host.py`."""

import os
import pickle
import re
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

from plainrl.environments import host
from plainrl.environments.driver import EpisodeDriver, StepResult
from plainrl.environments.protocol import AdapterOptions, EpisodeFactory
from plainrl.errors import InputError
from plainrl.processes import require_unix, spawn

# The environment variables that a program needs. Any other may hold a secret, which a tool could leak to the model.
INHERITED_ENV_VAR_PATTERN = re.compile(
    r"PATH|HOME|USER|SHELL|TERM|TMPDIR|TZ|LANG|LC_(ALL|CTYPE)|(DY)?LD_LIBRARY_PATH|VIRTUAL_ENV|CONDA_PREFIX"
    r"|PYTHON(PATH|HOME|HASHSEED|UTF8|DONTWRITEBYTECODE)|(OMP|MKL|OPENBLAS)_NUM_THREADS|PLAINRL_UNCONFINED"
)


class InProcessBackend:
    """Run episodes in this process."""

    def __init__(self, create_episode: EpisodeFactory, map_function: Callable[..., Any]) -> None:
        self.create_episode = create_episode
        self.map_function = map_function
        self.drivers: dict[int, EpisodeDriver] = {}

    def call(self, method: str, arguments: dict[int, Any]) -> dict[int, StepResult]:
        if method == "reset":
            self.drivers = {i: EpisodeDriver(self.create_episode) for i in arguments}
        results = self.map_function(lambda i: getattr(self.drivers[i], method)(arguments[i]), arguments)
        return dict(zip(arguments, results))


class SubprocessBackend:
    """Run each episode in its own process. `label` names the flag and its value in errors."""

    def __init__(
        self,
        spec: str | type | None,
        options: AdapterOptions,
        keeps_history: bool,
        label: str,
        variable_names: tuple[str, ...],
        startup_timeout: float | None,  # for an episode's first request; None for `options.tool_timeout`
    ) -> None:
        import cloudpickle  # pickles a notebook's functions and classes by value

        require_unix(label)
        self.label = label
        self.timeout = options.tool_timeout
        self.startup_timeout = startup_timeout
        try:
            loader = cloudpickle.dumps(partial(host.load_episode_factory, spec, options, keeps_history))
        except (pickle.PicklingError, TypeError) as error:
            hint = "Create that object inside the function or class, and not in a global variable"
            raise InputError(f"{label} cannot be sent to the episodes' processes: {error}. {hint}.") from None
        specs = [value for value in (spec, options.agent, *options.tools) if isinstance(value, str)]
        paths = [host.split_file_spec(value)[0] for value in specs if ".py" in value]
        self.host = spawn(host.serve_episodes, loader, paths, variables=select_environment_variables(variable_names))
        weakref.finalize(self, self.host.stop)
        self.has_reward: bool = self.receive()

    def call(self, method: str, arguments: dict[int, Any]) -> dict[int, StepResult]:
        if method == "reset" and self.startup_timeout:
            self.host.send((method, arguments, self.startup_timeout, "--startup-timeout"))
        else:
            self.host.send((method, arguments, self.timeout, "--tool-timeout"))
        return self.receive()

    def receive(self) -> Any:
        try:
            return self.host.receive()
        except ChildProcessError as error:
            raise InputError(f"{self.label} failed to start: {error}") from None


def select_environment_variables(names: tuple[str, ...]) -> dict[str, str]:
    if unset := [name.partition("=")[0] for name in names if name not in os.environ]:
        raise InputError(f"--environment-variables takes only names, and {unset[0]} is not set. Export it first.")
    return {
        name: value for name, value in os.environ.items() if name in names or INHERITED_ENV_VAR_PATTERN.fullmatch(name)
    }
