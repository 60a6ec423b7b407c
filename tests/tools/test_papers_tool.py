"""`expand` and `collapse` of tools/papers.py, on a temporary copy of the scripts and papers."""

import re
import shutil
import sys

import pytest

from plainrl.papers import DiffConflictError, Paper
from plainrl.paths import ALGORITHMS, PAPERS, ROOT
from tools import papers


@pytest.fixture
def root(tmp_path, monkeypatch):
    """The root directory of the copy, which the tool uses instead of the checkout."""
    for path in [*ALGORITHMS.values(), *PAPERS.values(), ROOT / papers.INDEX, ROOT / "papers/catalogue.toml"]:
        target = tmp_path / path.relative_to(ROOT)
        target.parent.mkdir(exist_ok=True)
        shutil.copy(path, target)
    monkeypatch.setattr(papers, "ROOT", tmp_path)
    monkeypatch.setattr(papers, "PAPERS", {name: tmp_path / "papers" / path.name for name, path in PAPERS.items()})
    return tmp_path


@pytest.fixture
def run_command(root, monkeypatch):
    def run_command(command):
        monkeypatch.setattr(sys, "argv", ["tools.papers", command])
        papers.main()

    return run_command


def read_papers(root):
    return {path.stem: Paper.read(path) for path in root.glob("papers/*.diff")}


def build_scripts(root):
    return {name: paper.build_script() for name, paper in read_papers(root).items()}


def test_expand_and_collapse_preserve_scripts_and_index(root, run_command):
    scripts, index = build_scripts(root), (root / papers.INDEX).read_text()
    assert scripts.keys() == PAPERS.keys()
    run_command("expand")
    assert {path.stem: path.read_text() for path in root.glob("expanded/*.py")} == scripts
    run_command("collapse")
    assert build_scripts(root) == scripts and (root / papers.INDEX).read_text() == index
    assert not (root / "expanded").exists()


def test_collapse_keeps_rename_in_parents_and_papers(root, run_command):
    def rename_parameter(source):
        return re.sub(r"\blogprobs\b", "token_logprobs", source)

    expected = {name: rename_parameter(script) for name, script in build_scripts(root).items()}
    run_command("expand")
    for path in root.rglob("*.py"):
        path.write_text(rename_parameter(path.read_text()))
    run_command("collapse")
    assert build_scripts(root) == expected
    assert any(re.search(r"^\+.*token_logprobs", paper.diff, re.MULTILINE) for paper in read_papers(root).values())


def test_collapse_applies_parent_edit_to_dependent_papers(root, run_command):
    old, new = 'if __name__ == "__main__":', 'VERSION = 2\n\nif __name__ == "__main__":  # edited'
    scripts = build_scripts(root)
    children = {name for name, paper in read_papers(root).items() if paper.parent == "grpo.py"}
    assert set() < children < scripts.keys()
    run_command("expand")
    (root / "grpo.py").write_text((root / "grpo.py").read_text().replace(old, new))
    run_command("collapse")
    for name, script in build_scripts(root).items():
        assert script == (scripts[name].replace(old, new) if name in children else scripts[name])
        assert ("VERSION = 2" in script) == (name in children)


def test_collapse_inherits_context_line_and_keeps_line_changed_by_paper(root, run_command):
    for name in PAPERS.keys() - {"dual_clip"}:
        papers.PAPERS.pop(name).unlink()
    paper = read_papers(root)["dual_clip"]
    script, parent_path = paper.build_script(), root / paper.parent
    context_line, removed_line = re.search(r"^ (.+\n)-(.+\n)", paper.diff, re.MULTILINE).groups()
    edited_context, edited_removed = (line.replace("\n", "  # edited\n") for line in (context_line, removed_line))
    run_command("expand")
    parent_path.write_text(
        parent_path.read_text().replace(context_line + removed_line, edited_context + edited_removed)
    )
    with pytest.raises(DiffConflictError):
        paper.build_script()
    run_command("collapse")
    merged_script = build_scripts(root)["dual_clip"]
    assert edited_context in merged_script and merged_script.replace(edited_context, context_line) == script


def test_expand_rejects_existing_directory(root, run_command):
    (root / "expanded").mkdir()
    (root / "expanded" / "dual_clip.py").write_text("edited")
    with pytest.raises(SystemExit, match="expanded/ exists"):
        run_command("expand")
    assert (root / "expanded" / "dual_clip.py").read_text() == "edited"


def test_collapse_requires_expanded_directory(run_command):
    with pytest.raises(SystemExit, match="Run `expand` first"):
        run_command("collapse")
