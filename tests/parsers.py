"""Parse a command line with the program's own parser, and abort the program before it runs."""

import argparse
import functools
import importlib
import inspect
import io
import os
import re
import runpy
import sys
from contextlib import redirect_stdout, suppress
from pathlib import Path
from unittest.mock import patch

import tyro

import plainrl.cli
from plainrl.cli.lab import get_lab_flags

ROOT = Path(__file__).parents[1]
SCRIPTS = {
    name: ".".join(path.relative_to(ROOT).with_suffix("").parts) for name, path in plainrl.paths.ALGORITHMS.items()
}
MODULES_WITH_GRPO_FLAGS = ("benchmarks.measure.trl_grpo",)  # it takes grpo.py's flags, but imports TRL


class ArgumentsParsed(BaseException):
    """Holds the parsed arguments. As a BaseException, it bypasses the program's `except Exception` handlers."""


def has_parser(path):
    return bool(re.search(r"tyro\.cli\(|\.parse_(known_)?args\(", path.read_text(encoding="utf-8")))


def run_until_parsed(module, arguments):
    original_cli = tyro.cli
    original_parse_args = argparse.ArgumentParser.parse_args
    original_parse_known_args = argparse.ArgumentParser.parse_known_args

    def intercept_cli(target, **options):
        if inspect.isfunction(target):
            target = functools.wraps(target)(lambda *_, **kwargs: kwargs)
        raise ArgumentsParsed(original_cli(target, **options))

    def parse_args(parser, *args):
        with patch("argparse.ArgumentParser.parse_known_args", original_parse_known_args):
            raise ArgumentsParsed(vars(original_parse_args(parser, *args)))

    def parse_known_args(parser, *args):
        namespace, script_flags = original_parse_known_args(parser, *args)
        if not parser.prog.startswith("plainrl "):
            return namespace, script_flags
        original_cli(importlib.import_module("grpo").Args, args=script_flags)  # the command passes them to a script
        raise ArgumentsParsed(vars(namespace))

    with (
        patch("tyro.cli", intercept_cli),
        patch("argparse.ArgumentParser.parse_args", parse_args),
        patch("argparse.ArgumentParser.parse_known_args", parse_known_args),
        patch("signal.signal"),
        patch("sys.argv", [module, *arguments]),
        patch("sys.path", list(sys.path)),
        patch.dict(os.environ),
    ):
        try:
            runpy.run_module(module, run_name="__main__", alter_sys=True)
        except ArgumentsParsed as parsed:
            return parsed.args[0]


def split_command(argv):
    """The module that `python ...` or `plainrl ...` runs, and its arguments."""
    if argv[0] == "plainrl":
        argv = ["python", "-m", *argv]
    if argv[1].startswith("idea/"):  # the reader's copy of grpo.py
        return "grpo", argv[2:]
    if argv[1] != "-m":
        return argv[1].removesuffix(".py").replace("/", "."), argv[2:]
    module, *arguments = argv[2:]
    if module == "plainrl" and arguments and arguments[0] in plainrl.paths.ALGORITHMS:
        return SCRIPTS[arguments[0]], arguments[1:]
    if module == "plainrl" and arguments[:1] == ["lab"] and arguments[1:] not in ([], ["--help"]):
        name = arguments[1]
        if name.isupper() or name.endswith(".py"):  # a placeholder, or a file that the reader copied from grpo.py
            name = Path(name).stem if Path(name).stem in SCRIPTS else "grpo"
        return SCRIPTS[name], get_lab_flags(plainrl.paths.ALGORITHMS[name]) + arguments[2:]
    return module, arguments


def parse_arguments(module, arguments):
    """Return a script's `Args`, or a dict for another program. Invalid `arguments` raise SystemExit."""
    module = "grpo" if module in MODULES_WITH_GRPO_FLAGS else module
    if module in SCRIPTS.values():
        return tyro.cli(importlib.import_module(module).Args, args=arguments)
    path = ROOT / module.replace(".", "/")
    path = path / "__main__.py" if path.is_dir() else path.with_suffix(".py")
    if module == "plainrl" or has_parser(path):
        return run_until_parsed(module, arguments)
    assert not arguments, f"{module} takes no arguments"
    return None


@functools.cache
def get_flag_help(module, *subcommand):
    """Each flag in the program's `--help`, with its type and help but not its default."""
    with redirect_stdout(io.StringIO()) as output, patch.dict(os.environ, COLUMNS="1000"), suppress(SystemExit):
        parse_arguments(module, [*subcommand, "--help"])
    help_by_flag = {}
    for entry in re.split(r"\n[│ ] (?=-)", output.getvalue())[1:]:
        text = " ".join(re.sub(r"[│─╭╮╰╯]", " ", entry).split())
        names = re.split(r"  |\n", entry)[0]
        for flag in re.findall(r"--[\w-]+", names):
            help_by_flag[flag] = text.split(" (default:")[0]
    return help_by_flag
