"""Run directories and sweeps from earlier releases can be resumed and plotted.

tools/pin_release.py generates the fixtures in tests/release/ with each release's own code.
"""

import json
import shutil
import tarfile
from pathlib import Path

import pytest

import toy
from plainrl.cli import plot
from plainrl.experiments.experiments import find_experiments
from sweeps import run_sweep_in_process
from tools.pin_release import FIXTURES, train

RELEASES = ["2ab2081", "a93dc32", "a84a4cd"]
RELEASES_WITH_COPIES = ["a84a4cd"]
# The logged keys whose definitions have changed: in all scripts, and by script. None affects a token or a gradient.
REDEFINED_KEYS = {"clip_fraction"}
REDEFINED_KEYS_BY_SCRIPT = {
    "partial_rollouts": {"generated_tokens"},
    **dict.fromkeys(["multi_turn", "turn_ppo", "archer"], frozenset({"truncated", "truncated_fraction"})),
}


def read_commands(release):
    with tarfile.open(FIXTURES / f"{release}.tar.xz") as archive:
        return json.load(archive.extractfile("./commands.json"))


@pytest.fixture
def release_files(release, tmp_path, monkeypatch):
    """Change to a directory with the release's runs, their model and data, and the expected logs."""
    shutil.unpack_archive(FIXTURES / f"{release}.tar.xz", tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)


def assert_logs_match_release(run_directory, name):
    """Later versions may log more. Token ids are exact, and other numbers may round differently on another CPU."""
    redefined_keys = REDEFINED_KEYS.union(REDEFINED_KEYS_BY_SCRIPT.get(name, ()))
    for log in ("samples", "metrics"):
        for row, expected in zip(
            toy.read_log(run_directory, log), toy.read_log(Path("expected", name), log), strict=True
        ):
            for key, value in expected.items():
                if not key.startswith(("time/", "system/")) and key.removeprefix("eval/") not in redefined_keys:
                    is_number = isinstance(value, float) or key in ("parts", "extras")
                    expected_value = pytest.approx(value, rel=1e-3, abs=1e-4) if is_number else value
                    assert row[key] == expected_value, f"{key} at step {row['step']}"


@pytest.mark.parametrize(
    ("release", "name"), [(release, name) for release in RELEASES for name in read_commands(release)]
)
def test_resume_reproduces_logs_of_released_run(name, release_files):
    before = toy.read_log(name)
    train(json.loads(Path("commands.json").read_text())[name], name, "--resume")
    assert toy.read_log(name)[:3] == before[:3]  # equal timings show that it did not restart
    assert_logs_match_release(name, name)


@pytest.mark.parametrize("release", RELEASES)
def test_plot_reads_released_runs(release_files):
    names = json.loads(Path("commands.json").read_text())
    plot.plot_runs(tuple(map(Path, names)), x=(), out=Path("plots"))
    assert Path("plots/summary.md").read_text().count("Unfinished: ") == len(names)
    assert len(Path("plots/curves.csv").read_text().splitlines()) == 1 + 4 * len(names)


@pytest.mark.parametrize("release", RELEASES)
def test_sweep_resumes_and_plots_released_sweep(release_files):
    shutil.copy(toy.ROOT / "grpo.py", "grpo.py")
    finished, interrupted = sorted(Path("sweep").glob("*/seed-?"))
    before = toy.read_log(finished), toy.read_log(interrupted)[:3]
    run_sweep_in_process(tuple(json.loads(Path("sweep/sweep.json").read_text()).values()), Path("sweep"), seeds=3)
    assert (toy.read_log(finished), toy.read_log(interrupted)[:3]) == before
    assert_logs_match_release(interrupted, "sweep")
    # One seed ran on the release, one on both, and one on the current code and defaults. No curve may mix them.
    experiments, _ = find_experiments([Path("sweep")])
    last_steps = [{seed: run.last_step for seed, run in experiment.runs.items()} for experiment in experiments]
    assert last_steps == [{1: 5}, {2: 5}, {3: 5}]
    assert len({experiment.label for experiment in experiments}) == 3
    plot.plot_runs((Path("sweep"),), x=("steps",), metrics=("reward",))
    assert Path("sweep/curves_steps.png").stat().st_size


@pytest.mark.parametrize("release", RELEASES_WITH_COPIES)
def test_released_copy_trains_with_the_current_library(release, tmp_path):
    shutil.unpack_archive(FIXTURES / f"{release}-copy.tar.xz", tmp_path / "copy", filter="data")
    flags = ["--steps", 2, "--eval-every", 0, "--run-dir", tmp_path / "run"]
    toy.run_python_process("-m", "plainrl", "lab", tmp_path / "copy" / "grpo.py", *flags)
    assert [row["grad_norm"] > 0 for row in toy.read_log(tmp_path / "run")] == [True, True]
