"""The `plainrl` command, which runs a script or a subcommand by name. No script imports this package."""

import os
import re
import runpy
import sys
from importlib.util import find_spec
from pathlib import Path
from pkgutil import resolve_name

from plainrl.cli.lab import get_lab_flags, print_lab_flags
from plainrl.cli.listing import format_titles, print_all_scripts, read_title
from plainrl.errors import report_input_errors
from plainrl.paths import CORE, NAMES, ROOT, find_script, find_script_root, format_suggestion
from plainrl.runs.stored_flags import drop_inherited_flags

SUBCOMMANDS = {
    "lab": "lab NAME [flags]      runs a script, or your copy of one, on a tiny model in seconds",
    "diff": "diff NAME             shows what a script, or your copy of one, changes in its parent",
    "copy": "copy NAME DIRECTORY   writes an editable copy of a script and its utils/",
    "resume": "resume RUN            continues a run from its checkpoint",
    "fork": "fork RUN NEW_RUN      continues a run's checkpoint with other flags or an edited script",
    "show": "show RUN              prints a run's completions and their rewards",
    "view": "view RUN...           writes a web page with the curves and completions of runs",
    "chat": "chat RUN              chats with a run's model",
    "eval": "eval MODEL            evaluates a model or a run",
    "analyze": "analyze BASE TRAINED  compares a trained model with its base model",
    "data": "data FILE             prints a dataset's rows as training receives them",
    "score": "score FILE            scores a file of completions with a reward",
    "sweep": "sweep --commands ...  runs several commands over several seeds",
    "stages": "stages FILE.toml      runs training stages in sequence, and measures their transfer",
    "plot": "plot DIRECTORY        plots the curves of runs, and compares their scores",
    "list": "list                  lists every algorithm, supervised script and paper",
    "papers": "papers [WORD]         searches the implemented methods",
}


def resolve_example_path(argument: str) -> str:
    """Resolve a path in examples/ to PlainRL's own file, unless the working directory contains that path."""
    example = re.fullmatch(r"(?P<flag>--[\w-]+=)?(?P<path>examples/[^:@]+)(?P<rest>.*)", argument)
    if not example or os.path.exists(example["path"]) or not os.path.exists(ROOT / example["path"]):
        return argument
    return f"{example['flag'] or ''}{ROOT / example['path']}{example['rest']}"


def run_script(script: Path, arguments: list[str]) -> None:
    """Run `script` as __main__. `utils` must not be imported earlier, since a user's copy has its own utils/."""
    sys.path[:0] = [str(find_script_root(script)), str(script.resolve().parent)]
    sys.argv = [str(script), *arguments]
    runpy.run_path(str(script), run_name="__main__")


def run_in_lab(arguments: list[str]) -> None:
    """Run a script with the lab's flags followed by the user's. The last occurrence of a flag takes precedence."""
    usage = "`plainrl lab NAME [flags]`, where NAME is an algorithm, such as grpo, or the path of your copy"
    if arguments[:1] in (["-h"], ["--help"]):
        print(f"Usage: {usage}.\nThe lab only adds flags, which it prints. Your flags override them.")
        return
    if not arguments or arguments[0].startswith("-"):
        sys.exit(f"error: NAME is missing. Use {usage}.")
    name, *user_flags = arguments
    script = find_script(name)
    if not script.is_file():
        sys.exit(f"error: unknown algorithm or file {name!r}.{format_suggestion(name, NAMES)} Use {usage}.")
    flags = drop_inherited_flags(get_lab_flags(script), user_flags)
    if flags:  # a resume uses the stored flags
        print_lab_flags(flags)
    run_script(script, flags + user_flags)


def run_subcommand(name: str, arguments: list[str]) -> None:
    if name == "plot" and not (find_spec("matplotlib") and find_spec("scipy")):
        sys.exit("error: plotting requires matplotlib and scipy. Run `pip install matplotlib scipy`.")
    sys.path.insert(0, str(ROOT))

    with report_input_errors():
        resolve_name(f"plainrl.cli.{name}:main")(arguments)


def print_commands() -> None:
    print("Commands:")
    for line in SUBCOMMANDS.values():
        print(f"  plainrl {line}")
    print("\nAlgorithms, which run with `plainrl NAME [flags]` or `plainrl NAME --help`:")
    print(format_titles({script.stem: read_title(script) for script in CORE}))
    print(f"\n`plainrl list` shows these and {len(NAMES) - len(CORE)} more.")


def main(argv: list[str] | None = None) -> None:
    command_line = sys.argv[1:] if argv is None else argv
    name, *arguments = map(resolve_example_path, command_line or ["--help"])
    try:
        if name in ("-h", "--help"):
            print_commands()
        elif name == "lab":
            run_in_lab(arguments)
        elif name == "list":
            print_all_scripts()
        elif name in SUBCOMMANDS:
            run_subcommand(name, arguments)
        elif name in NAMES:
            run_script(find_script(name), arguments)
        else:
            suggestion = format_suggestion(name, [*NAMES, *SUBCOMMANDS])
            sys.exit(f"error: unknown command {name!r}.{suggestion} Run `plainrl` or `plainrl list`.")
        sys.stdout.flush()
    except BrokenPipeError:  # the reader, such as `head`, closed the pipe
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
