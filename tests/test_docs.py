"""Check the manual's links, commands, recipes and quoted code."""

import ast
import copy
import functools
import importlib.util
import re
import shlex
from types import SimpleNamespace
from unittest.mock import patch

import pytest
from accelerate.commands.launch import launch_command_parser

import grpo
import parsers
import plainrl.cli
import toy
from examples import one_batch
from plainrl.catalogue import load_catalogue

README = toy.ROOT / "README.md"
CHANGELOG = toy.ROOT / "CHANGELOG.md"
PAGES = [README, toy.ROOT / "CONTRIBUTING.md", *sorted(toy.ROOT.glob("docs/*.md"))]
PLACEHOLDER = re.compile(r"[A-Z_]+|\[.*|\.\.\.|…")
FLAG = re.compile(r"(?<![\w-])--[a-z][\w-]*")
parametrize_pages = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
pytestmark = pytest.mark.filterwarnings("ignore:.*found in sys.modules")  # programs that other tests have imported


def extract_code_blocks(page, *languages):
    matches = re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(), re.M | re.S)
    return [text for language, text in matches if language in languages]


def read_prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.M | re.S)


def extract_anchors(page):
    return {
        re.sub(r"[^\w -]", "", title).lower().replace(" ", "-")
        for title in re.findall(r"^#+ (.*)", read_prose(page), re.M)
    }


def extract_code_spans(page):
    return re.findall(r"`([^`]+)`", read_prose(page))


def extract_commands(page):
    """The shell lines and inline code spans that run a program of this repository."""
    lines = "\n".join(extract_code_blocks(page, "sh", "bash", "console")).replace("\\\n", " ").splitlines()
    lines = [line.removeprefix("$ ").split(" | ")[0] for line in lines] + extract_code_spans(page)
    lines = [re.sub(r"^(\w+=\S+ |taskset -c \S+ |\.venv/bin/)+", "", line) for line in lines]
    return [
        line for line in lines if re.match(r"(python|plainrl|accelerate launch|make) (?![A-Z]|-c |-m (pip|venv))", line)
    ]


@functools.cache
def parse_command(command):
    """Return the arguments that the command's own parser produces."""
    argv = shlex.split(command, comments=True)
    if argv[0] == "make":
        assert re.search(rf"^{argv[1]}:", (toy.ROOT / "Makefile").read_text(), re.M), command
        return [parse_command(f"python grpo.py {argument[5:]}") for argument in argv if argument.startswith("ARGS=")]
    if argv[0] == "accelerate":
        return parse_launch(argv[2:])
    module, arguments = parsers.split_command(argv)
    subcommand = arguments[:1] if module == "plainrl" else []
    assert set(subcommand) <= {*plainrl.paths.NAMES, *plainrl.cli.SUBCOMMANDS, "--help"}, command
    if arguments == subcommand and module not in parsers.SCRIPTS.values():  # a program name without arguments
        assert module in parsers.MODULES_WITH_GRPO_FLAGS or importlib.util.find_spec(module), command
        return None
    if "--help" in arguments or any(map(PLACEHOLDER.fullmatch, arguments)):  # in a synopsis, only flags can be checked
        flags = {flag for argument in arguments if " " not in argument for flag in FLAG.findall(argument)} - {"--help"}
        assert not flags or flags <= set(parsers.get_flag_help(module, *subcommand)), command
        return None
    # An agent's default limits depend on its model, which may be remote or the output of an earlier command.
    with patch("utils.episodes.get_model_source", return_value=SimpleNamespace(context_length=8192)):
        parsed = parsers.parse_arguments(module, arguments)
    for sweep_command in parsed.get("commands", ()) if isinstance(parsed, dict) else ():
        parse_command(sweep_command if re.match("python|plainrl", sweep_command) else f"python {sweep_command}")
    return parsed


def parse_launch(arguments):
    if not any(argument.endswith(".py") or argument in ("-m", "--module") for argument in arguments):
        arguments = [*arguments, "grpo.py"]
    launch = launch_command_parser().parse_args(arguments)
    assert (toy.ROOT / launch.config_file).exists()
    program = ["python", "-m"] if launch.module else ["python"]
    return parse_command(shlex.join([*program, launch.training_script, *launch.training_script_args]))


@functools.cache
def get_known_flags():
    """The flags of every program in the project, and of `accelerate launch`."""
    flags = set(FLAG.findall(launch_command_parser().format_usage()))
    for directory in ("benchmarks", "examples", "plainrl", "tools", "utils"):
        for path in (toy.ROOT / directory).rglob("*.py"):
            if parsers.has_parser(path) and '__name__ == "__main__"' in path.read_text():
                module = ".".join(path.relative_to(toy.ROOT).with_suffix("").parts)
                flags |= set(parsers.get_flag_help(module))
    for tool in plainrl.cli.SUBCOMMANDS:
        flags |= set(parsers.get_flag_help("plainrl", tool))
    return flags.union(*map(parsers.get_flag_help, parsers.SCRIPTS.values()))


def find_unknown_flags(span):
    """The flags in `span` that no program here accepts. A span that starts with another program's name is exempt."""
    program = span.split()[0] if span.strip() else ""
    if re.fullmatch(r"[a-z][\w-]*", program) and program not in parsers.SCRIPTS:
        return []
    return [flag for flag in FLAG.findall(span) if flag not in get_known_flags()]


@pytest.mark.parametrize("page", [*PAGES, CHANGELOG], ids=lambda page: page.name)
def test_links_resolve(page):
    for target in re.findall(r"\]\(([^)\s]+)\)", read_prose(page)):
        path, _, anchor = target.partition("#")
        if not path.startswith("https://"):
            file = page.parent / path if path else page
            assert file.exists() and (not anchor or anchor in extract_anchors(file)), target


def test_readme_links_every_page():
    names = [page.relative_to(toy.ROOT).as_posix() for page in [*PAGES[1:], CHANGELOG]]
    assert [name for name in names if f"({name}" not in README.read_text()] == []


@parametrize_pages
def test_page_commands_parse_and_paths_exist(page):
    for command in extract_commands(page):
        parse_command(command)
    paths = re.findall(
        r"(?<![\w/.])(?:examples|benchmarks|variants|supervised|plainrl|utils|tests|tools)/[\w/.]*\w", page.read_text()
    )
    assert [path for path in paths if not (toy.ROOT / path).exists()] == []


@pytest.mark.parametrize("module", parsers.SCRIPTS.values())
def test_docstring_commands_parse(module):
    script = importlib.import_module(module)
    matches = re.findall(r"^ +(python .*)", script.__doc__, re.M)
    assert matches and all(isinstance(parse_command(command), script.Args) for command in matches)


@pytest.mark.parametrize(
    "command",
    [
        "python grpo.py --stepz 1",
        "python grpo.py --model DIRECTORY --stepz 1",
        'plainrl sweep --out x --commands "ppo.py --baseline"',
        "plainrl sweeep",
        "plainrl lab grpo --gamma 1",
        "plainrl show RUN [--steps N]",
        "plainrl data rows.jsonl --reward math",
        "python -m benchmarks.measure.gpu_report --steps 1",
        "python -m benchmarks.measure.techniques --steps 1",
        "accelerate launch --config_file examples/accelerate/ddp.yaml grpo.py --gamma 1",
        'make run ARGS="--stepz 1"',
    ],
)
def test_parse_command_rejects_invalid_command(command):
    with pytest.raises((SystemExit, AssertionError)):
        parse_command(command)


@pytest.mark.parametrize("page", [*PAGES, CHANGELOG], ids=lambda page: page.name)
def test_prose_flags_exist(page):
    assert [flag for span in extract_code_spans(page) for flag in find_unknown_flags(span)] == []


def test_find_unknown_flags_reports_identifiers_that_are_not_flags():
    assert find_unknown_flags("--advantages 1 --no-share-prefix --all-columns --no-steps") == [
        "--advantages",
        "--no-steps",
    ]


@parametrize_pages
def test_python_blocks_compile(page):
    for block in extract_code_blocks(page, "python"):
        compile(block, page.name, "exec", ast.PyCF_ONLY_AST)


def test_guided_reading_matches_source():
    files = [toy.ROOT / "grpo.py", toy.ROOT / "examples" / "minimal_grpo.py"]
    source = [line.strip() for path in files for line in path.read_text().splitlines()]
    quoted = "".join(extract_code_blocks(toy.ROOT / "docs" / "reading.md", "python")).splitlines()
    assert quoted and [line for line in quoted if line not in source] == []


def test_one_batch_matches_train_gradient_norm(task, tmp_path, capsys):
    one_batch.main(grpo.Args(**task))
    [row] = toy.read_log(toy.train(grpo, task, tmp_path, steps=1))
    assert f"the gradient's norm {row['grad_norm']:.3f}." in capsys.readouterr().out


RECIPES = {
    m.name: m.command for m in load_catalogue(toy.ROOT).methods if m.command.startswith("python ") and not m.file
}


def test_recipes_include_the_known_ones():
    names = ["Dr. GRPO", "Lite PPO", "One-example RLVR", "BroRL", "RLCR", "Magistral"]
    assert set(names) <= set(RECIPES)


@pytest.mark.parametrize("name", RECIPES)
def test_recipe_trains_tiny_model(name, tmp_path, monkeypatch):
    """The model's vocabulary consists of the answers and tags that the recipes' rewards match."""
    monkeypatch.chdir(toy.ROOT)
    tags = ["<answer>15</answer>", "<confidence>0.9</confidence>", "<confidence>0.2</confidence>"]
    tags = ["<think>a</think>", "\\boxed{15}", "\\boxed{9}"] if name == "Magistral" else tags
    monkeypatch.setattr(toy, "WORDS", toy.WORDS[:4] + tags + ["15"])
    args = copy.copy(parse_command(RECIPES[name]))
    script = importlib.import_module(type(args).__module__)
    args.model, args.run_dir = toy.make_model(tmp_path / "model"), str(tmp_path / "run")
    args.steps, args.max_new_tokens, args.eval_prompts, args.learning_rate = 3, 3, 2, 1e-2
    args.log_samples = 1
    if args.dataset == grpo.Args.dataset:
        args.dataset = ("examples/one_example.jsonl",)
        args.reward = tuple("math" if reward == "task" else reward for reward in args.reward)
    rows = toy.read_log(script.train(args))
    assert rows[-1]["step"] == 3 and any(row.get("grad_norm", 0) > 0 for row in rows)
    assert len(toy.read_log(tmp_path / "run", "samples")) == 3 * args.group_size
