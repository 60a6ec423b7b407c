"""`plainrl view` reads runs, selects the samples that fit, and rejects bad input."""

import json
import random
import shutil
from collections import Counter

import pytest

from plainrl.cli import view
from plainrl.errors import InputError
from plainrl.viewer.document import build_document
from plainrl.viewer.selection import select_groups
from tools.pin_release import FIXTURES
from view_runs import build_row, decode_payload, write_run


@pytest.fixture
def run_directory(tmp_path):
    rows = [build_row(step, group, ["a"] * 50) for step in (1, 2, 3) for group in range(4)]
    return write_run(tmp_path / "run", rows)


def list_groups(path):
    return [(sample["step"], sample["group"]) for sample in decode_payload(path.read_text(), "index")["samples"]]


def test_view_replaces_earlier_page_and_ignores_partial_last_line(run_directory):
    view.main([str(run_directory), "--steps", "2", "2"])
    assert list_groups(run_directory / "view.html") == [(2, group) for group in range(4)]
    with (run_directory / "samples.jsonl").open("a") as log:
        log.write('{"step": 4, "gro')
    view.main([str(run_directory)])
    assert len(list_groups(run_directory / "view.html")) == 12


def test_view_reports_groups_omitted_for_size(run_directory, capsys):
    megabytes = (run_directory / "samples.jsonl").stat().st_size * 0.6 / 1e6
    view.main([str(run_directory), "--max-megabytes", str(megabytes)])
    assert list_groups(run_directory / "view.html") == [(step, group) for step in (1, 2, 3) for group in (0, 1)]
    assert "at most 2 of 4 groups a step" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("missing", "has no config.json"),
        ("run/samples.jsonl", "has no config.json"),
        ("run --out run/samples.jsonl", "must name an HTML file"),
        ("run --out notes.html", "did not write it"),
        ("run --out notes.html/page.html", "Check RUN and --out"),
        ("run --steps 7 9", "no sample was logged"),
        ("run --max-megabytes 0", "must be positive"),
        ("run --max-megabytes 0.0001", "Raise that limit"),
        ("corrupt", "corrupt at step 2"),
    ],
)
def test_view_rejects_bad_input_and_changes_no_file(arguments, message, run_directory, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "notes.html").write_text("<p>Notes</p>")
    write_run(tmp_path / "corrupt", [{"step": 2, "group": 0}])
    contents = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    with pytest.raises(InputError, match=message):
        view.main(arguments.split())
    assert {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()} == contents


def test_sweep_directory_expands_to_runs_with_distinct_labels(tmp_path):
    for name in ("a/seed-1", "a/seed-2", "b/seed-1"):
        write_run(tmp_path / name, [])
    index = decode_payload(build_document([tmp_path, tmp_path / "a/seed-1"]), "index")
    assert [run["label"] for run in index["runs"]] == ["a/seed-1", "a/seed-2", "b/seed-1"]
    assert not index["is_fork"]


@pytest.mark.parametrize("release", ["2ab2081", "a93dc32", "a84a4cd"])
def test_page_has_every_sample_of_released_runs(release, tmp_path):
    shutil.unpack_archive(FIXTURES / f"{release}.tar.xz", tmp_path, filter="data")
    directories = [tmp_path / name for name in json.loads((tmp_path / "commands.json").read_text())]
    lines = [
        line for path in directories for log in path.glob("*samples.jsonl") for line in log.read_text().splitlines()
    ]
    samples = decode_payload(build_document(directories), "index")["samples"]
    expected = Counter((row["step"], row["reward"]) for row in map(json.loads, lines))
    assert expected and Counter((sample["step"], sample["reward"]) for sample in samples) == expected


def test_selection_fits_limit_and_keeps_required_steps():
    rng = random.Random(0)
    thinned_count = 0
    for _ in range(200):
        steps = rng.sample(range(100), rng.randint(1, 30))
        sizes = Counter({(step, group): rng.randint(1, 9) for step in steps for group in range(rng.randint(1, 5))})
        max_bytes = rng.randint(27, 300)  # three steps of one group always fit
        selection = select_groups(sizes, max_bytes, {steps[0]})

        def measure_size(group_count, selection=selection, sizes=sizes):
            return sum(size for (step, group), size in sizes.items() if step in selection.steps and group < group_count)

        assert measure_size(selection.group_count) <= max_bytes
        assert {min(steps), max(steps), steps[0]} <= selection.steps and selection.group_count >= 1
        assert bool(selection.description) == (sizes.total() > max_bytes)
        next_size = measure_size(selection.group_count + 1)
        assert next_size > max_bytes or next_size == measure_size(selection.group_count)
        thinned_count += len(selection.steps) < len(steps)
    assert thinned_count > 10
