"""Parse a sweep's commands into arguments of `python`, and record them in sweep.json."""

import hashlib
import importlib.util
import itertools
import json
import os
import re
import shlex
from pathlib import Path

from plainrl.errors import InputError
from plainrl.experiments.text import redact_secrets
from plainrl.paths import NAMES, find_script
from plainrl.runs.migration import rename_v1_sweep_directories

PLAINRL_PREFIX = ["-m", "plainrl"]
LAB_PREFIX = [*PLAINRL_PREFIX, "lab"]
RESERVED_FLAGS = ("--seed", "--run-dir", "--resume", "--no-resume")


def split_arguments(text: str) -> list[str]:
    try:
        return shlex.split(text)
    except ValueError as error:
        first_argument = text.split()[0]  # the rest may contain a secret
        raise InputError(
            f"cannot parse the text that starts with {first_argument!r} ({error}). Check its quotes."
        ) from None


def format_command(arguments: list[str]) -> str:
    """The command as one string with its secrets redacted, for storage and display."""
    return shlex.join(redact_secrets(arguments))


def parse_command(command: str) -> list[str]:
    """The arguments of `python` for a command that starts with `python`, a file, `-m`, `plainrl` or an algorithm."""
    arguments = split_arguments(command)
    if arguments and re.fullmatch(r"python[\d.]*", arguments[0]):
        arguments = arguments[1:]
    if arguments[:1] == ["plainrl"]:
        arguments = ["-m", *arguments]
    elif arguments and arguments[0] in NAMES:
        arguments = [*PLAINRL_PREFIX, *arguments]
    if not arguments or not resolve_script(arguments).is_file():
        hint = "Start each command with one; a module needs -m."
        raise InputError(
            f"{get_script_argument(arguments).partition('=')[0]!r} is not an algorithm, file or module. {hint}"
        )
    for argument in arguments:
        flag = argument.partition("=")[0]
        if flag.replace("_", "-") in RESERVED_FLAGS:
            raise InputError(
                f"the sweep sets {flag} itself. Remove it from the command of {get_script_argument(arguments)}."
            )
    return arguments


def get_script_argument(arguments: list[str]) -> str:
    """The algorithm, file or module that a command names."""
    prefix = next(prefix for prefix in (LAB_PREFIX, PLAINRL_PREFIX, ["-m"], []) if arguments[: len(prefix)] == prefix)
    return arguments[len(prefix)] if len(arguments) > len(prefix) else ""


def resolve_script(arguments: list[str]) -> Path:
    """The file that `python ARGUMENTS` runs."""
    name = get_script_argument(arguments)
    if arguments[:3] == LAB_PREFIX:
        return find_script(name)
    if arguments[:2] == PLAINRL_PREFIX:
        return find_script(name) if name in NAMES else Path()
    if arguments[0] != "-m" or not name:
        return Path(name)
    local_path = Path(name.replace(".", "/") + ".py")
    spec = None if local_path.exists() or "." in name else importlib.util.find_spec(name)
    return Path(spec.origin) if spec and spec.origin else local_path


def to_lab_command(arguments: list[str]) -> list[str]:
    if arguments[:3] == LAB_PREFIX:
        return arguments
    if arguments[:2] == PLAINRL_PREFIX:
        return [*LAB_PREFIX, *arguments[2:]]
    flags = arguments[2:] if arguments[0] == "-m" else arguments[1:]
    return [*LAB_PREFIX, str(resolve_script(arguments)), *flags]


def expand_grid(grid: tuple[str, ...]) -> list[list[str]]:
    """("clip=0.1,0.2", "steps=5") -> [["--clip", "0.1", "--steps", "5"], ["--clip", "0.2", "--steps", "5"]]"""
    axes: dict[str, list[list[str]]] = {}
    for axis in grid:
        name, _, text = axis.partition("=")
        name = name.strip().lstrip("-").replace("_", "-")
        values = [value.strip() for value in text.split(",")]
        if not re.fullmatch(r"[\w-]+", name) or not all(values):
            raise InputError(f"cannot parse --grid {axis!r}. Use NAME=VALUE,VALUE, as in learning-rate=1e-3,3e-3.")
        if name in axes:
            raise InputError(f"--grid names {name} twice. List its values once, separated by commas.")
        axes[name] = [build_flag_arguments(name, value) for value in values]
    return [list(itertools.chain(*point)) for point in itertools.product(*axes.values())]


def build_flag_arguments(name: str, value: str) -> list[str]:
    boolean_flags = {"true": [f"--{name}"], "false": [f"--no-{name}"]}
    return boolean_flags.get(value.lower()) or [f"--{name}", *split_arguments(value)]


def expand_commands(commands: tuple[str, ...], grid: tuple[str, ...], lab: bool) -> list[list[str]]:
    """The Cartesian product of `commands` and `grid`, without duplicates."""
    distinct = {}
    for command, point in itertools.product(commands, expand_grid(grid)):
        arguments = parse_command(f"{command} {shlex.join(point)}".strip())
        arguments = to_lab_command(arguments) if lab else arguments
        distinct[shlex.join(arguments)] = arguments
    return list(distinct.values())


def get_directory_name(arguments: list[str], redact: bool = True) -> str:
    visible_arguments = redact_secrets(arguments) if redact else arguments
    readable = re.sub(r"[^A-Za-z0-9.]+", "_", " ".join(visible_arguments).removeprefix("-m ").replace(".py", "")).strip(
        "_."
    )
    return f"{readable[:60]}_{hashlib.sha256(shlex.join(arguments).encode()).hexdigest()[:6]}"


def read_commands(path: Path) -> dict[str, str]:
    """Read sweep.json, which maps each directory name to its command, in insertion order."""
    try:
        commands = json.loads(path.read_bytes())
        return {directory: format_command(shlex.split(command.strip())) for directory, command in commands.items()}
    except ValueError, AttributeError:
        hint = "Delete it and repeat the sweep's command; the runs are preserved."
        raise InputError(f"{path} is corrupt. {hint}") from None


def record_commands(output_directory: Path, commands: list[list[str]]) -> None:
    """Add `commands` to sweep.json in `output_directory`."""
    path = output_directory / "sweep.json"
    recorded = read_commands(path) if path.exists() else {}
    new_names = {get_directory_name(arguments, redact=False): get_directory_name(arguments) for arguments in commands}
    recorded = rename_v1_sweep_directories(output_directory, new_names, recorded)
    recorded |= {get_directory_name(arguments): format_command(arguments) for arguments in commands}
    output_directory.mkdir(parents=True, exist_ok=True)
    temporary_path = output_directory / f"sweep.{os.getpid()}.tmp"
    temporary_path.write_text(json.dumps(recorded, indent=2) + "\n")
    temporary_path.replace(path)
