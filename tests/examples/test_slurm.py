"""The Slurm scripts, with stand-ins for sbatch, srun and scontrol that signal and requeue a job."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import tyro

import dapo
import forks
import grpo
import toy
from naive import write_rows

SLURM_DIRECTORY = toy.ROOT / "examples" / "slurm"
STAND_INS = {
    # Run the script until it is not requeued. The first `time_limit` file to appear triggers its --signal.
    "sbatch": """
        export SLURM_JOB_ID=42 SLURM_JOB_NODELIST=local SLURM_NTASKS=2 SLURM_NTASKS_PER_NODE=2
        export STAND_IN_SIGNAL=$(sed -n 's/^#SBATCH --signal=\\(.*\\)@.*/\\1/p' "$1")
        touch requeued
        while rm requeued 2> /dev/null; do bash "$@"; echo $? >> statuses; done
    """,
    "srun": """
        while [[ $1 == --* ]]; do shift; done
        for ((rank = 0; rank < SLURM_NTASKS; rank++)); do
            SLURM_PROCID=$rank SLURM_LOCALID=$rank BATCH_PID=$PPID "$@" &
            pids+=($!)
        done
        while [[ $(jobs -r) && ! -e time_limit ]]; do sleep 0.1; done
        if [[ -e time_limit && ! -e signalled ]]; then kill -s "$STAND_IN_SIGNAL" "${pids[@]}"; touch signalled; fi
        for pid in "${pids[@]}"; do wait "$pid"; status=$?; ((status > highest)) && highest=$status; done
        exit "${highest:-0}"
    """,
    "scontrol": """
        case "$*" in "show hostnames local") echo 127.0.0.1 ;; "requeue 42") touch requeued ;; *) exit 1 ;; esac
    """,
}
WAITING_REWARD = """
import itertools, pathlib, time

CALLS = itertools.count(1)


def has_a(completions, **_):
    if next(CALLS) == 2:
        pathlib.Path("time_limit").touch()
        while not pathlib.Path("signalled").exists():
            time.sleep(0.1)
    return [float("a" in text) for text in completions]
"""


def run_with_stand_ins(command, directory, **programs):
    (directory / "bin").mkdir()
    for name, source in (STAND_INS | programs).items():
        (directory / "bin" / name).write_text(f"#!/bin/bash\n{source}")
        (directory / "bin" / name).chmod(0o755)
    path = os.pathsep.join([str(directory / "bin"), str(Path(sys.executable).parent), os.environ["PATH"]])
    environment = os.environ | dict(PATH=path, PYTHONPATH=str(toy.ROOT), MASTER_PORT=str(forks.find_free_port()))
    options = dict(stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, timeout=900)
    return subprocess.run(list(map(str, command)), cwd=directory, env=environment, **options).stdout


@pytest.mark.parametrize(
    "program, statuses",
    [
        ("exit 0", "0"),
        ("exit 1", "1"),
        ("[[ -e statuses ]] || exit 75", "75 0"),
        ("[[ -e statuses ]] || { kill -s TERM $BATCH_PID; exit 75; }", "75"),  # as after scancel
    ],
)
def test_job_is_requeued_only_after_a_save_for_the_time_limit(program, statuses, tmp_path):
    record = 'echo "$RANK $LOCAL_RANK $WORLD_SIZE $MASTER_ADDR $# $*" > rank-$RANK\n'
    run_with_stand_ins(["sbatch", SLURM_DIRECTORY / "train.sbatch", "grpo", "a b"], tmp_path, python=record + program)
    assert (tmp_path / "statuses").read_text().split() == statuses.split()
    assert (tmp_path / "rank-1").read_text() == "1 1 2 127.0.0.1 5 -m plainrl grpo a b --resume\n"


@pytest.mark.slow
def test_requeued_job_equals_uninterrupted_run(task, tmp_path):
    (tmp_path / "waiting.py").write_text(WAITING_REWARD)
    flags = toy.format_flags(task | dict(steps=4, reward=("waiting.py:has_a",), run_dir="run"))
    output = run_with_stand_ins(["sbatch", SLURM_DIRECTORY / "train.sbatch", "grpo", *flags], tmp_path)
    assert (tmp_path / "statuses").read_text().split() == ["75", "0"], output
    assert [line[:5] for line in output.splitlines() if "/4] " in line] == ["[1/4]", "[2/4]", "[3/4]", "[4/4]"]
    expected_flags = toy.format_flags(task | dict(steps=4, run_dir=tmp_path / "expected"))
    forks.run_python_file(grpo.__file__, *expected_flags, processes=2)
    assert toy.read_run_results(tmp_path / "run") == toy.read_run_results(tmp_path / "expected")


def test_qwen3_recipe_trains_tiny_model_on_datasets_columns(tmp_path, monkeypatch):
    monkeypatch.setattr(toy, "WORDS", [*toy.WORDS[:9], "\\boxed{9}", "\\boxed{15}", *toy.WORDS[11:]])
    truth = {"ground_truth": "15", "style": "rule-lighteval/MATH_v2"}
    columns = dict(
        solution="15", data_source="math_dapo", ability="MATH", reward_model=truth, extra_info={"index": "0"}
    )
    dapo_rows = [
        {"prompt": f"a b {x}", "source_prompt": [{"role": "user", "content": f"Solve. a b {x}"}]} | columns
        for x in "cdefgh"
    ]
    aime_2024 = [
        dict(id=60, problem="c d e", solution="So \\boxed{015}.", answer="015", url="https://a.example", year="2024")
    ]
    aime_2025 = [dict(problem="d e f", answer="9", id="0")]
    flags = dict(model=toy.make_model(tmp_path / "model", "qwen3"), dataset=write_rows(tmp_path / "a.jsonl", dapo_rows))
    flags["eval_dataset"] = write_rows(tmp_path / "b.jsonl", aime_2024) + write_rows(tmp_path / "c.jsonl", aime_2025)
    flags |= dict(steps=1, prompts_per_step=4, max_new_tokens=3, sampler="torch", run_dir=tmp_path / "run")
    command = ["bash", SLURM_DIRECTORY / "qwen3_math.sh", *toy.format_flags(flags)]
    batch_script, name, *arguments = run_with_stand_ins(command, tmp_path, sbatch='printf "%s\\n" "$@"').splitlines()
    assert (Path(batch_script), name) == (SLURM_DIRECTORY / "train.sbatch", "dapo")
    run = dapo.train(tyro.cli(dapo.Args, args=arguments))
    last_row = toy.read_log(run)[-1]
    assert last_row["grad_norm"] > 0 and last_row["eval/mean@32"] > 0 and last_row["learning_rate"] == 1e-6 / 20
