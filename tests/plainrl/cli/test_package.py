"""The `plainrl` command, and the built wheel, installed in a separate environment and run in an empty directory."""

import ast
import graphlib
import importlib.util
import json
import os
import re
import shlex
import subprocess
import sys
import sysconfig
import tomllib
import zipfile
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

import plainrl.cli
import toy
from forks import find_free_port
from plainrl.cli import copy as copy_command
from plainrl.paths import ALGORITHMS, NAMES


@pytest.fixture
def command(tmp_path, monkeypatch, capfd):
    """A function that runs `plainrl ...` in this process, in an empty directory, and returns its stdout."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr("signal.signal", lambda *_: None)

    def run(line):
        plainrl.cli.main(shlex.split(line))
        return capfd.readouterr().out

    return run


def test_cli_lists_commands_without_arguments(command):
    listing = command("")
    names = re.findall(r"^  (?:plainrl )?(\w+) ", listing, re.MULTILINE)
    assert names == [*plainrl.cli.SUBCOMMANDS, "grpo", "ppo", "dapo", "rloo", "reinforce_pp"]


def test_list_shows_every_script_and_paper(command):
    assert sorted(re.findall(r"^  (\w+)  ", command("list"), re.MULTILINE)) == sorted(NAMES)


@pytest.mark.parametrize(
    "line, message",
    [
        ("grop", "Did you mean grpo"),
        ("copy grop idea", "Did you mean grpo"),
        ("diff rlooo", "Did you mean rloo"),
        ("show nowhere", "no samples"),
        ("data nothing.csv", "nothing.csv"),
        ("score nothing.jsonl", "nothing.jsonl"),
        ("sweep --commands nope --out out", "not an algorithm"),
        ("plot nowhere", "not a directory"),
    ],
)
def test_cli_reports_invalid_input_in_one_line(line, message, command):
    with pytest.raises(SystemExit, match=rf"^error: .*{message}.*$"):
        command(line)


def test_data_and_score_accept_column_and_reward_flags(command):
    rows = [{"ask": "1 + 1?", "target": "2", "completion": f"The answer is {n}", "level": n} for n in (2, 3)]
    Path("rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    file = "rows.jsonl --prompt-column ask --answer-column target"
    rows = map(json.loads, command(f"data {file} --all-columns").splitlines())
    assert [(row["prompt"], row["answer"], row["level"]) for row in rows] == [("1 + 1?", "2", 2), ("1 + 1?", "2", 3)]
    assert command(f"score {file} --reward math --reward-weights 0.5").split() == ["0.5", "0.0"]


def test_example_path_prefers_working_directory(command):
    assert len(command("data examples/questions.csv").splitlines()) == 10
    Path("examples").mkdir()
    Path("examples/questions.csv").write_text("question,answer\nMine?,1\n")
    assert "Mine?" in command("data examples/questions.csv")
    reward = "examples/coin_flip_reward.py:coin_flip"
    assert plainrl.cli.resolve_example_path(f"--reward={reward}") == f"--reward={toy.ROOT}/{reward}"


def test_diff_compares_script_or_copy_with_parent(command):
    assert command("diff prorl").startswith("--- dapo\n+++ prorl\n")
    command("copy rloo idea/mine.py")
    assert command("diff idea/mine.py") == "idea/mine.py is the same as rloo.\n"
    with open("idea/mine.py", "a") as file:
        file.write("# mine \x1b[2J\n")
    changes = [line for line in command("diff idea/mine.py").splitlines() if line[0] in "+-"]
    assert changes == ["--- rloo", "+++ idea/mine.py", r"+# mine \x1b[2J"]
    assert command("diff idea/mine.py --against ppo").startswith("--- ppo\n")


def test_copy_overwrites_no_file(command):
    for name in ("grpo", "gspo"):
        command(f"copy {name} idea")
    assert {path.name for path in Path("idea").iterdir()} == {"grpo.py", "gspo.py", "utils"}
    for file, name in (("idea/grpo.py", "grpo"), ("idea/utils/completions.py", "ppo")):
        Path(file).write_text("mine")
        with pytest.raises(SystemExit, match=f"{file} exists"):
            command(f"copy {name} idea")
        assert Path(file).read_text() == "mine" and not Path("idea/ppo.py").exists()
    with pytest.raises(SystemExit, match="Choose another directory"):
        command("copy ppo idea/grpo.py/inside")


def test_copy_includes_only_imported_modules(command):
    def list_copied_modules(name):
        command(f"copy {name} {name}")
        return {path.relative_to(f"{name}/utils").as_posix() for path in Path(name, "utils").rglob("*.py")}

    grpo_modules, agent_modules = list_copied_modules("grpo"), list_copied_modules("multi_turn")
    assert {"__init__.py", "completions.py", "sampler.py"} <= grpo_modules & agent_modules
    assert "episodes.py" in agent_modules - grpo_modules
    assert {"supervised.py", "demonstrations.py"}.isdisjoint(grpo_modules) and "supervised.py" in list_copied_modules(
        "sft"
    )
    assert not any(Path(name, "plainrl").exists() for name in ("grpo", "multi_turn", "sft"))


def test_variant_imports_utils_when_run_as_file():
    """Python adds only the script's directory to sys.path, so variants/utils/ must redirect to utils/."""
    code = f"import sys; sys.path.insert(0, {str(toy.ROOT / 'variants')!r}); "
    code += "import utils.kv_cache as module; print(module.__file__)"
    module_path = subprocess.check_output([sys.executable, "-I", "-c", code], text=True)
    assert Path(module_path.strip()).resolve() == toy.ROOT.resolve() / "utils" / "kv_cache.py"


@pytest.fixture(scope="module")
def install_directory(tmp_path_factory):
    """A directory with the wheel and a virtual environment that has the dependencies, but not the checkout."""
    directory = tmp_path_factory.mktemp("installed")
    subprocess.run(
        [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", directory], cwd=toy.ROOT, check=True
    )
    subprocess.run([sys.executable, "-m", "venv", directory / "env"], check=True)
    python, [wheel] = directory / "env" / "bin" / "python", directory.glob("*.whl")
    subprocess.run([python, "-m", "pip", "-q", "install", "--no-deps", "--no-compile", wheel], check=True)
    [site] = directory.glob("env/lib/*/site-packages")
    (site / "libraries.pth").write_text(sysconfig.get_path("purelib"))
    return directory


@pytest.fixture
def run(install_directory, tmp_path):
    def run(line):
        program, *arguments = shlex.split(line)
        environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        options = dict(cwd=tmp_path, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
        return toy.wait_for_process(
            subprocess.Popen([install_directory / "env" / "bin" / program, *arguments], **options)
        )

    return run


def test_wheel_contains_one_package_and_licence(install_directory):
    files = zipfile.ZipFile(next(install_directory.glob("*.whl"))).namelist()
    assert {file.split("/")[0].split("-")[0] for file in files} == {"plainrl"}
    assert any(file.endswith("LICENSE") for file in files) and not any(file.endswith(".pyc") for file in files)


@pytest.mark.slow
def test_installed_sweep_runs_copy_and_example_in_empty_directory(run, tmp_path):
    run("plainrl copy grpo idea/mine.py")
    with (tmp_path / "idea" / "utils" / "completions.py").open("a") as file:
        file.write("print('WARNING: these are my utils')\n")
    (tmp_path / "utils.py").write_text("POINTS = 7\n")
    reward = "from utils import POINTS\ndef own(completions, **_): return [POINTS] * len(completions)"
    (tmp_path / "own.py").write_text(reward)
    flags = "--steps 1 --eval-every 0 --reward task examples/lab/sloppy_reward.py:shows_working own.py:own"
    output = run(f"plainrl sweep --lab --seeds 1 --out study --commands 'idea/mine.py {flags}'")
    assert "site-packages/plainrl/scripts/examples/lab/model" in output and "these are my utils" in output
    assert "| mine | 1 | 1 |" in run("plainrl plot study --x")
    [directory] = tmp_path.glob("study/*/seed-1")
    assert toy.read_log(directory)[0]["reward/own"] == 7
    assert toy.read_log(directory, "samples")[0]["completion"] in run(f"plainrl show {directory}")


@pytest.mark.slow
def test_copy_all_writes_documented_files_and_supports_accelerate(run, task, tmp_path):
    run("plainrl copy all .")
    manual = "".join(page.read_text() for page in [toy.ROOT / "README.md", *toy.ROOT.glob("docs/*.md")])
    documented_paths = re.findall(
        r"(?<![\w/])(?:examples|benchmarks|variants|supervised|utils|plainrl)/[\w/.]*\w", manual
    )
    documented_paths = [*documented_paths, *(script.relative_to(toy.ROOT) for script in ALGORITHMS.values())]
    assert [path for path in documented_paths if (toy.ROOT / path).exists() and not (tmp_path / path).exists()] == []
    launch = "python -m accelerate.commands.launch --config_file examples/accelerate/ddp.yaml --num_processes 2"
    flags = shlex.join(toy.format_flags(task))
    assert "on 2 x cpu" in run(f"{launch} --main_process_port {find_free_port()} -m plainrl grpo {flags} --run-dir run")
    assert len(toy.read_log(tmp_path / "run")) == 2


@pytest.mark.slow
def test_copy_all_runs_sweep_and_plot_with_copied_library(run, tmp_path):
    run("plainrl copy all .")
    with (tmp_path / "plainrl" / "paths.py").open("a") as file:
        file.write("print('imported the copied library')\n")
    flags = "--steps 1 --prompts-per-step 2 --eval-every 0"
    command = f"python benchmarks/sweep.py --lab --seeds 1 --out study --commands 'grpo.py {flags}'"
    assert "imported the copied library" in run(command)
    assert "edited" not in run(command)
    output = run("python benchmarks/plot.py study --x")
    assert "imported the copied library" in output and "| grpo | 1 | 1 |" in output
    assert "--learning-rate" in run("python -m variants.gspo --help")


def test_library_does_not_import_cli():
    """Only the entry point may import plainrl.cli, since the commands import the rest of the library."""
    library = toy.ROOT / "plainrl"
    for path in set(library.rglob("*.py")) - {library / "__main__.py", *library.glob("cli/*.py")}:
        assert not any(name.startswith("plainrl.cli") for name in iterate_imported_names(path)), path


def read_pins():
    lines = (toy.ROOT / "requirements.txt").read_text().splitlines()
    return [Requirement(line) for line in lines if not line.startswith("#")]


def test_requirements_has_only_exact_pins_and_no_urls():
    assert "://" not in (toy.ROOT / "requirements.txt").read_text()
    assert [pin for pin in read_pins() if [specifier.operator for specifier in pin.specifier] != ["=="]] == []


def test_pins_satisfy_pyproject_ranges():
    config = tomllib.loads((toy.ROOT / "pyproject.toml").read_text())
    project, pins = config["project"], read_pins()
    groups = [project["dependencies"], *project["optional-dependencies"].values(), config["dependency-groups"]["dev"]]
    for requirement in (Requirement(line) for group in groups for line in group):
        name = canonicalize_name(requirement.name)
        versions = [specifier.version for pin in pins if pin.name == name for specifier in pin.specifier]
        is_satisfied = bool(versions) and all(version in requirement.specifier for version in versions)
        assert is_satisfied, f"requirements.txt pins {versions} for {requirement}. Run `make requirements`"


def iterate_imported_names(path):
    """Yield the absolute name of each import: `from . import a` in utils/ yields `utils.a`."""
    package = ".".join(path.relative_to(toy.ROOT).parent.parts)
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{alias.name}" for alias in node.names)


def test_utils_imports_are_acyclic_and_limited_to_library():
    project = {path.relative_to(toy.ROOT).parts[0] for path in toy.ROOT.glob("[!.]*/*.py")}
    project |= {path.stem for path in toy.ROOT.glob("*.py")}
    modules = {copy_command.get_module_name(path): path for path in toy.ROOT.glob("utils/**/*.py")}
    order = graphlib.TopologicalSorter()
    for module, path in modules.items():
        for name in iterate_imported_names(path):
            package = name.partition(".")[0]
            assert package in ("utils", "plainrl") or package not in project, f"{path} imports {package}"
            if package == "utils":
                order.add(module, name if name in modules else name.rpartition(".")[0])
    order.prepare()  # raises on a cycle
