"""The sweep, with real processes."""

import json
import os
import shlex
import shutil
import signal
import subprocess
import sys
import time

import pytest

import toy
from plainrl import InputError
from plainrl.cli import sweep
from plainrl.experiments import commands
from plainrl.experiments.experiments import find_experiments
from sweeps import run_sweep_in_process

# A script that records its arguments and fails on request. It imports only the standard library.
PROBE = """import json, os, pathlib, sys, time
directory = pathlib.Path(sys.argv[sys.argv.index("--run-dir") + 1])
for name in ["model", "adapter", "best", "checkpoint"] + ["model-1", "adapter-1"] * ("--keep-models" in sys.argv):
    (directory / name).mkdir(parents=True, exist_ok=True)
(directory / "probe.py").write_text(pathlib.Path(__file__).read_text())
with open(directory.parents[2] / "starts", "a") as file:
    print(json.dumps([*sys.argv[1:-3], os.environ.get("CUDA_VISIBLE_DEVICES")]), file=file)
while "--wait" in sys.argv and not (directory.parents[2] / "continue").exists():
    time.sleep(0.05)
if "--fail" in sys.argv and not (directory.parents[2] / "fixed").exists():
    sys.exit("error: told to fail")
(directory / "metrics.jsonl").write_text('{"step": 1}')
"""


@pytest.fixture
def probe(tmp_path, monkeypatch):
    (tmp_path / "probe.py").write_text(PROBE)
    monkeypatch.chdir(tmp_path)
    return lambda: [json.loads(line) for line in (tmp_path / "starts").read_text().splitlines()]


def wait_until(condition, process):
    while not condition():
        assert process.poll() is None, process.stdout.read()
        time.sleep(0.02)


def test_sweep_continues_after_failure_and_retries_it(probe, tmp_path, capsys):
    arguments = dict(commands=("probe.py --fail", "python probe.py", "probe.py"), out=tmp_path / "out", seeds=2)
    with pytest.raises(InputError, match=r"2 of 4 runs did not finish:\n  probe.py --fail \(seed 1\).*told to fail"):
        sweep.run_sweep(**arguments)
    assert len(probe()) == 4 and len(list(tmp_path.rglob("*.failed"))) == len(list(tmp_path.rglob("finished"))) == 2
    (tmp_path / "fixed").touch()
    sweep.run_sweep(**arguments)
    assert [start[:3] for start in probe()[4:]] == [["--fail", "--seed", "1"], ["--fail", "--seed", "2"]]
    assert not list(tmp_path.rglob("*.failed"))
    assert "4 runs, of which 2 had finished" in capsys.readouterr().out


def test_sweep_adds_commands_and_seeds_and_reports_edited_script(probe, tmp_path, capsys):
    sweep.run_sweep(("probe.py",), tmp_path / "out", seeds=1)
    (tmp_path / "probe.py").write_text(PROBE + "# edited")
    sweep.run_sweep(("-m probe --x 'a b'", "probe.py"), tmp_path / "out", seeds=2)
    assert list(json.loads((tmp_path / "out" / "sweep.json").read_text()).values()) == [
        "probe.py",
        "-m probe --x 'a b'",
    ]
    assert len(probe()) == 4 and probe()[1][:2] == ["--x", "a b"]
    output = capsys.readouterr().out
    assert output.count("before its script was edited: probe.py") == 1
    assert output.count("WARNING: probe.py changed between seed 1 and probe.py (seed 2)") == 1


def test_sweep_deletes_weights_on_request_except_with_keep_models(probe, tmp_path):
    sweep.run_sweep(("probe.py --default",), tmp_path / "out", seeds=1)
    sweep.run_sweep(("probe.py", "probe.py --keep-models"), tmp_path / "out", seeds=1, keep_weights=False)
    remaining = [{path.name for path in run.iterdir() if path.is_dir()} for run in tmp_path.glob("out/*/seed-1")]
    models = {"model", "adapter", "best"}
    assert sorted(remaining, key=len) == [set(), models | {"checkpoint"}, models | {"model-1", "adapter-1"}]


def test_sweep_keeps_model_and_prints_run_warnings(task, tmp_path, capsys):
    flags = toy.format_flags(task | dict(steps=4, reward=(toy.get_reward_spec("constant"),)))
    run_sweep_in_process((shlex.join(["grpo", *flags]),), tmp_path, seeds=1)
    [log] = tmp_path.glob("*/seed-1.log")
    warnings = [line.partition("WARNING")[2] for line in log.read_text().splitlines() if "WARNING" in line]
    output = capsys.readouterr().out
    assert warnings and all(line in output for line in warnings)
    assert (log.with_suffix("") / "model" / "model.safetensors").exists()


@pytest.mark.parametrize(
    "flags",
    [
        """--vllm-kwargs '{"hf_token": "madeup", "max_num_batched_tokens": 64}'""",
        """--vllm-kwargs='{"extra": {"S3_SECRET_KEY":"madeup"}}'""",
        "--api-key madeup",
        "--judge_password=madeup",
        "--dataset https://me:madeup@example.com/a.csv",
        "--dataset https://example.com/a.csv?sig=madeup",
    ],
)
def test_sweep_passes_secret_to_run_and_redacts_it_elsewhere(flags, probe, tmp_path, capsys):
    with pytest.raises(InputError) as error:
        sweep.run_sweep((f"probe.py {flags} --fail",), tmp_path / "out", seeds=1)
    assert "madeup" in str(probe())
    files = list((tmp_path / "out").rglob("*"))
    written = [str(path.relative_to(tmp_path)) for path in files] + [p.read_text() for p in files if p.is_file()]
    assert "madeup" not in "".join([*written, *capsys.readouterr(), str(error.value)])


def test_sweep_renames_released_directory_containing_secret(probe, tmp_path):
    arguments = ["probe.py", "--api-key", "madeup"]
    old = tmp_path / "out" / commands.get_directory_name(arguments, redact=False)
    (old / "seed-1").mkdir(parents=True)
    (old / "seed-1" / "finished").touch()
    (tmp_path / "out" / "sweep.json").write_text(json.dumps({old.name: shlex.join(arguments)}))
    sweep.run_sweep((shlex.join(arguments),), tmp_path / "out", seeds=1)
    [(directory, command)] = json.loads((tmp_path / "out" / "sweep.json").read_text()).items()
    assert "madeup" not in directory + command and (tmp_path / "out" / directory / "seed-1" / "finished").exists()
    assert not (tmp_path / "starts").exists()


def test_grid_runs_every_combination(probe, tmp_path):
    sweep.run_sweep(("probe.py",), tmp_path / "out", seeds=1, grid=("max_x=1, 2 3", "fast=True,false"))
    flags = [" ".join(start[:-3]) for start in probe()]
    assert flags == ["--max-x 1 --fast", "--max-x 1 --no-fast", "--max-x 2 3 --fast", "--max-x 2 3 --no-fast"]


@pytest.mark.parametrize(
    "grid, message",
    [
        (("clip", "0.1"), "Use NAME=VALUE"),
        (("clip=0.1,",), "Use NAME=VALUE"),
        (("=1",), "Use NAME=VALUE"),
        (("kl-coef=1", "kl_coef=2"), "twice"),
        (("seed=1,2",), "sets --seed"),
    ],
)
def test_sweep_rejects_invalid_grid(grid, message, probe, tmp_path):
    with pytest.raises(InputError, match=message):
        sweep.run_sweep(("probe.py",), tmp_path / "out", grid=grid)


def test_expand_commands_converts_every_form_to_lab_command(monkeypatch):
    monkeypatch.chdir(toy.ROOT)
    forms = ("dapo", "plainrl dapo", "plainrl lab dapo", "python ppo.py --clip 1", "-m variants.gspo --steps 2")
    assert [" ".join(arguments[3:]) for arguments in commands.expand_commands(forms, (), lab=True)] == [
        "dapo",
        "ppo.py --clip 1",
        "variants/gspo.py --steps 2",
    ]


def test_sweep_reports_reward_edited_between_seeds(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    reward = "def score(completions, **_):\n    return [len(text) * {} for text in completions]\n"
    command = "grpo --steps 1 --prompts-per-step 2 --eval-every 0 --reward reward.py:score"
    for seeds in (1, 2):
        (tmp_path / "reward.py").write_text(reward.format(seeds))
        run_sweep_in_process((command,), tmp_path / "out", seeds=seeds, lab=True)
    output = capsys.readouterr()
    before, after = [line for line in output.out.splitlines() if line.startswith("WARNING:")]
    assert "(seed 1) was started before its files were edited: reward.py (--reward)." in before
    assert (
        after.startswith("WARNING: reward.py (--reward) changed between seed 1 and")
        and "--dataset chains" in output.err
    )
    assert [list(experiment.runs) for experiment in find_experiments([tmp_path / "out"])[0]] == [[1], [2]]


def test_sweep_rejects_corrupt_sweep_file_and_preserves_runs(probe, tmp_path):
    sweep.run_sweep(("probe.py",), tmp_path / "out", seeds=1)
    (tmp_path / "out" / "sweep.json").write_text('{"probe')
    with pytest.raises(InputError, match=r"sweep.json is corrupt. Delete it"):
        sweep.run_sweep(("probe.py",), tmp_path / "out", seeds=1)
    (tmp_path / "out" / "sweep.json").unlink()
    sweep.run_sweep(("probe.py",), tmp_path / "out", seeds=1)
    assert len(probe()) == 1


def test_sweep_runs_without_progress_bar_or_unix_modules(probe):
    code = f"""import sys
sys.modules.update(fcntl=None, resource=None)
sys.path.insert(0, {str(toy.ROOT)!r})
from plainrl.cli import sweep
sweep.get_visible_gpus = list  # avoids importing torch
sweep.run_sweep(("probe.py",), sweep.Path("out"), seeds=1)"""
    environment = os.environ | {"TQDM_DISABLE": "1"}
    result = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "finished probe.py" in result.stdout and "%|" not in result.stderr


def test_sweep_warns_when_workers_share_gpu(capsys):
    for workers, gpus in ((2, ["0", "1"]), (2, [])):
        sweep.build_worker_environments(workers, gpus)
    assert capsys.readouterr().out == ""
    sweep.build_worker_environments(2, ["0"])
    assert "WARNING: 2 workers share 1 GPU" in capsys.readouterr().out


def test_sweep_assigns_one_gpu_per_worker(probe, tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5,7")
    monkeypatch.setattr("torch.cuda.device_count", lambda: 2)
    sweep.run_sweep(("probe.py",), tmp_path / "out", seeds=2)
    assert sorted(probe()) == [["--seed", "1", "5"], ["--seed", "2", "7"]]


def test_sweep_runs_released_copy_in_lab(tmp_path, monkeypatch, capsys):
    """The sweep starts `plainrl lab`. The copy imports its own utils/, which has the layout of a84a4cd."""
    monkeypatch.chdir(tmp_path)
    shutil.unpack_archive(toy.ROOT / "tests/release/a84a4cd-copy.tar.xz", "idea", filter="data")
    command = "idea/grpo.py --steps 1 --prompts-per-step 2 --eval-prompts 4"
    for _ in range(2):  # the second sweep compares the recorded digests with the files
        sweep.run_sweep((command,), tmp_path / "out", seeds=1, lab=True)
    output = capsys.readouterr().out
    assert "1 runs, of which 1 had finished" in output and "edited" not in output
    [experiment], notes = find_experiments([tmp_path / "out"])
    assert experiment.runs[1].last_step == 1 and notes == []
    assert "utils/runs/folder.py" in experiment.version.get_digests(0)


def start_sweep(command, out):
    """Start a sweep in a subprocess. Replacing get_visible_gpus avoids importing torch."""
    code = "import sys; from plainrl.cli import sweep; sweep.get_visible_gpus = list; sweep.main(sys.argv[1:])"
    return toy.start_python_process("-c", code, "--commands", command, "--seeds", 1, "--out", out)


def test_sweep_does_not_restart_run_that_outlives_killed_sweep(probe, tmp_path):
    command = f"{tmp_path / 'probe.py'} --wait"
    first = start_sweep(command, tmp_path / "out")
    try:
        wait_until((tmp_path / "starts").exists, first)
        first.kill()
        with pytest.raises(InputError, match="another process is running it"):
            sweep.run_sweep((command,), tmp_path / "out", seeds=1)
    finally:
        (tmp_path / "continue").touch()
    assert len(probe()) == 1


@pytest.mark.parametrize(
    "command, message",
    [("nope.py", "not an algorithm"), ("", "not an algorithm"), ("probe.py --seed=3", "sets --seed"), ("'a", "quotes")],
)
def test_sweep_rejects_invalid_command_before_any_run(command, message, probe, tmp_path):
    with pytest.raises(InputError, match=message):
        sweep.run_sweep(("probe.py", command), tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_sweep_terminates_run_on_sigterm_and_restarts_it(probe, tmp_path):
    command = f"{tmp_path / 'probe.py'} --wait"
    first = start_sweep(command, tmp_path / "out")
    try:
        wait_until((tmp_path / "starts").exists, first)
        first.send_signal(signal.SIGTERM)
        assert "Repeat the command" in toy.wait_for_process(first, succeeds=False)
    finally:
        (tmp_path / "continue").touch()
    assert not list(tmp_path.rglob("metrics.jsonl"))
    sweep.run_sweep((command,), tmp_path / "out", seeds=1)
    assert len(probe()) == 2 and list(tmp_path.rglob("finished"))
