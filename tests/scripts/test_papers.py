"""Test that every paper's script passes the static checks and trains, and test the tool that maintains the diffs."""

import math
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import tyro
from test_distributed import assert_same_run

import forks
import plainrl.cli
import toy
from paper_scripts import STATEFUL_PAPERS, build_lab_task, load_paper
from paper_worker import build_longer_task
from plainrl import InputError
from plainrl.papers import DiffConflictError, Paper
from plainrl.paths import PAPERS, find_script
from tools import papers as tool

parametrize_papers = pytest.mark.parametrize("name", PAPERS)


@pytest.mark.parametrize("check", ["ruff check", "ruff format --diff", "mypy"])
def test_paper_scripts_pass_lint_format_and_type_checks(check):
    """Each check is one call for all papers."""
    config = ["--config-file" if check == "mypy" else "--config", "pyproject.toml"]
    command = [sys.executable, "-m", *check.split(), *config, *map(find_script, PAPERS)]
    result = subprocess.run(command, cwd=toy.ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


@parametrize_papers
def test_paper_trains_lab_model_and_restores_state_on_resume(name, tmp_path):
    task = build_lab_task(name, tmp_path)
    if name in STATEFUL_PAPERS:
        task |= dict(steps=3)
        resumed, uninterrupted = toy.run_resumed_and_uninterrupted(load_paper(name), task, tmp_path, stop=2)
        assert resumed == uninterrupted
    else:
        toy.train(load_paper(name), task, tmp_path / "uninterrupted", save_every=0)
    assert 0 < toy.read_log(tmp_path / "uninterrupted")[-1]["grad_norm"] < math.inf
    assert (tmp_path / "uninterrupted" / f"{name}.py").read_text() == find_script(name).read_text()


@pytest.mark.slow
def test_resumed_two_process_run_matches_single_process_run(tmp_path):
    forks.run_python_file("tests/paper_worker.py", tmp_path, *STATEFUL_PAPERS, processes=2)
    for name in STATEFUL_PAPERS:
        directory = tmp_path / name
        single_process = toy.record_gradients(load_paper(name), build_longer_task(name, directory), directory / "alone")
        resumed_gradients = torch.load(directory / "gradients.pt")
        toy.assert_same_gradients(resumed_gradients, single_process[-len(resumed_gradients) :], tolerance=1e-3)
        assert_same_run(directory / "resumed", directory / "alone")


@parametrize_papers
def test_header_is_complete_and_commands_parse(name):
    source = Paper.read(PAPERS[name])
    tool.check_header(source.header)
    for command in source.fields["Commands"].splitlines():
        program, script, *flags = shlex.split(command, comments=True)
        assert (program, script) == ("plainrl", name)
        tyro.cli(load_paper(name).Args, args=flags)


def test_index_is_up_to_date():
    assert (toy.ROOT / tool.INDEX).read_text() == tool.build_index_page(), "run `make sync`"


def test_cli_runs_resumes_copies_and_diffs_paper(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "argv", ["plainrl"])
    for steps in (1, 2):
        flags = f"--steps {steps} --prompts-per-step 4 --eval-every 0 --run-dir run --resume"
        plainrl.cli.main(f"lab dual_clip {flags}".split())
    assert len(toy.read_log("run")) == 2 and "WARNING" not in capsys.readouterr().err
    plainrl.cli.main(["copy", "dual_clip", "idea"])
    assert Path("idea/dual_clip.py").read_text() == Path("run/dual_clip.py").read_text()
    assert load_paper("dual_clip").__doc__.startswith("Title: Dual-clip PPO\n")
    capsys.readouterr()
    plainrl.cli.main(["diff", "dual_clip"])
    plainrl.cli.main(["diff", "idea/dual_clip.py"])
    assert capsys.readouterr().out == PAPERS["dual_clip"].read_text() + "idea/dual_clip.py is the same as dual_clip.\n"


# The tool =============================================================================================================

HEADER = """Title: Mine
Paper: arXiv 1234.56789
Problem: Entropy collapses
Idea: It counts differently.
Formula: \\beta = 1
Commands: plainrl mine
Departures: None."""
PARENT = '"""The parent."""\n' + "".join(f"line_{n} = {n}\n" for n in range(30))


@pytest.fixture
def project(tmp_path, monkeypatch):
    """A repository with one script and one paper, which changes line 20. Return the script's path."""
    script = tmp_path / "grpo.py"
    script.write_text(PARENT)
    for directory in ("papers", "docs"):
        (tmp_path / directory).mkdir()
    (tmp_path / tool.INDEX).write_text("# Papers\n<!-- generated:methods -->\n<!-- end -->\n")
    (tmp_path / "papers" / "catalogue.toml").write_text("methods = []\n[try_first]\n[diffs]\n")
    toy.commit_all(tmp_path)
    monkeypatch.setattr(tool, "ROOT", tmp_path)
    monkeypatch.setattr(tool, "PAPERS", {})
    monkeypatch.setattr(tool, "ALGORITHMS", {"grpo": script})
    copy = PARENT.replace('"""The parent."""', f'r"""{HEADER}\n"""').replace("= 20", "= 'mine'")
    (tmp_path / "mine.py").write_text(copy)
    tool.convert_script_to_diff(tmp_path / "mine.py")
    return script


def read_example_paper(project):
    return Paper.read(project.parent / "papers" / "mine.diff")


def test_diff_round_trips_script(project):
    copy = project.with_name("mine.py")
    assert read_example_paper(project).build_script() == copy.read_text()
    subprocess.run(["git", "apply", "--check", "papers/mine.diff"], cwd=project.parent, check=True)
    tool.refresh_papers()
    line = "- [mine](../papers/mine.diff) (1234.56789, unchecked): It counts differently."
    assert f"## Entropy collapses\n\n{line}\n" in (project.parent / tool.INDEX).read_text()


@pytest.mark.parametrize(
    "old, new, applies",
    [
        ("line_2 = 2\n", "line_2 = 2\nmore = 1\n", True),
        ("line_19 = 19", "line_19 = 'edited'", False),
        ("line_29 = 29\n", "".join(f"line_{n} = {n}\n" for n in range(17, 24)), False),
    ],
    ids=["moved", "context edited", "context repeated"],
)
def test_refresh_rebases_diff_unless_it_applies_exactly(old, new, applies, project):
    before = read_example_paper(project)
    project.write_text(PARENT.replace(old, new))
    if not applies:
        with pytest.raises(DiffConflictError):
            before.build_script()
    tool.refresh_papers()
    assert read_example_paper(project).build_script() == project.with_name("mine.py").read_text().replace(old, new)
    assert (read_example_paper(project) == before) == applies


def test_refresh_reports_conflict_and_keeps_diff(project):
    before = read_example_paper(project)
    project.write_text(PARENT.replace("= 20", "= 'theirs'"))
    with pytest.raises(InputError, match=r"papers/mine.diff: settle the marked lines of runs/conflicts/mine.py"):
        tool.refresh_papers()
    assert read_example_paper(project) == before
    conflict_path = project.parent / "runs" / "conflicts" / "mine.py"
    with pytest.raises(InputError, match="marks of a conflict"):
        tool.convert_script_to_diff(conflict_path)
    conflict_path.write_text(
        re.sub(r"<<<<<<<.*>>>>>>> grpo.py", "line_20 = 'both'", conflict_path.read_text(), flags=re.S)
    )
    tool.convert_script_to_diff(conflict_path)
    assert "line_20 = 'both'" in read_example_paper(project).build_script()


def test_diff_rejects_hunk_with_wrong_line_count(project):
    edited = read_example_paper(project)
    edited.diff += "+more = 1\n"
    with pytest.raises(DiffConflictError, match="counts"):
        edited.build_script()


@pytest.mark.parametrize(
    "old, new, message",
    [
        ("Formula:", "Formulas:", "lacks Formula"),
        ("None.", "None.\nNote: more", "Note is no field"),
        ("differently", "on " * 14, "over 14 words"),
        ("'mine'", "20", "Change something"),
    ],
)
def test_make_rejects_invalid_script(old, new, message, project):
    copy = project.with_name("mine.py")
    copy.write_text(copy.read_text().replace(old, new))
    with pytest.raises(InputError, match=message):
        tool.convert_script_to_diff(copy)


def test_make_rejects_reserved_name(project):
    with pytest.raises(InputError, match="can't be named plot"):
        tool.convert_script_to_diff(Path(shutil.copy(project.with_name("mine.py"), project.with_name("plot.py"))))
