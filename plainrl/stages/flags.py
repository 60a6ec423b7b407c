"""The flags of a command as a mapping, so that the shared flags and a stage's own can be merged and compared."""

import shlex
from typing import Any

from plainrl.errors import InputError
from plainrl.runs.config import format_flag

type FlagArguments = dict[str, list[str]]  # a field's name -> its flag and values, as in {"steps": ["--steps", "5"]}


def group_flags(arguments: list[str], location: str) -> FlagArguments:
    """Group `arguments` by flag. As in a script's parser, the last occurrence of a flag takes precedence."""
    flags: FlagArguments = {}
    name = None
    for argument in arguments:
        if argument.startswith("--"):
            name = argument[2:].partition("=")[0].replace("-", "_").removeprefix("no_")
            flags[name] = [argument]
        elif name is None:
            raise InputError(f"{location}: expected a flag such as --steps, but got {argument[:40]!r}")
        else:
            flags[name].append(argument)
    return flags


def split_command_line(text: str, location: str) -> list[str]:
    """Split like a shell, in which a backslash at the end of a line continues that line."""
    try:
        return shlex.split(text.replace("\\\n", " "))
    except ValueError as error:
        raise InputError(f"{location} cannot be parsed ({error}). Check its quotes.") from None


def create_flag(name: str, value: Any) -> FlagArguments:
    return {name: [format_flag(name), str(value)]}


def flatten_flags(flags: FlagArguments) -> list[str]:
    return [argument for arguments in flags.values() for argument in arguments]
