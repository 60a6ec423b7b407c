"""`plainrl stages`: its file, its commands, its table, and resuming."""

import json
import random
import shlex
import shutil
import signal
import sys

import pytest

import grpo
import toy
from plainrl import InputError
from plainrl.cli.stages import execute_command, load_stages, main
from plainrl.paths import NAMES, find_script
from plainrl.stages import load_pass_rates
from plainrl.stages.flags import flatten_flags, group_flags
from plainrl.stages.plan import read_args_class
from plainrl.stages.runner import StageFailedError
from plainrl.stages.transfer import TransferTable, compute_backward_transfer, get_domains, get_eval_names
from stage_runs import run_command, run_file


def write_file(directory, commands, **keys):
    lines = [f"{key} = {json.dumps(value)}" for key, value in keys.items()]
    lines += [f"[[stages]]\nname = {json.dumps(name)}\ncommand = {json.dumps(text)}" for name, text in commands.items()]
    (directory / "plan.toml").write_text("\n".join(lines))
    return directory / "plan.toml"


def expand_values(path, overrides=""):
    return {stage.name: stage.values for stage in load_stages(path, overrides.split())[1]}


def test_transfer_and_backward_transfer():
    scores = {"first": {"a": 0.6, "b": 0.2}, "second": {"a": 0.5, "b": 0.7}}
    backward_transfer = compute_backward_transfer(list(scores.values()), [["a"], ["b"]])
    table = TransferTable("reward", "base", {"a": 0.2, "b": 0.1}, scores, backward_transfer)
    assert table.transfer["first"]["b"] == pytest.approx(0.1) and backward_transfer == pytest.approx(-0.1)
    assert table.format_text().splitlines()[-2:] == [
        "second             0.500 (+0.300)  0.700 (+0.600)",
        "backward_transfer: -0.100",
    ]
    assert compute_backward_transfer(list(scores.values()), [["a"], ["a", "b"]]) is None


def test_stages_chain_models_seeds_and_token_limits(tmp_path):
    commands = {
        "warm": "sft --dataset a.csv",
        "short": "python grpo.py --max-new-tokens 8",
        "probe": "grpo --steps 0 --eval-dataset other.csv",
        "long": "plainrl dapo --max_new_tokens=32 --steps 7 --dataset f.py:f:{run:probe}",
        "branch": "grpo --model {run:short}/best --max-new-tokens 8 --seed 5",
    }
    path = write_file(tmp_path, commands, flags="--model base --group-size 4 --steps 3 --eval-dataset b.csv")
    values = expand_values(path)
    models = ["base", "{run:warm}/model", "{run:short}/model", "{run:short}/model", "{run:short}/best"]
    assert [flags["model"] for flags in values.values()] == models
    assert [flags["seed"] for flags in values.values()] == [1, 1001, 2001, 2001, 5]
    assert [values[name]["eval_max_new_tokens"] for name in ("short", "probe", "long")] == [32, None, 32]
    assert values["probe"]["log_samples"] == -1 != values["short"]["log_samples"]
    overridden = expand_values(path, "--steps 1 --model other")
    assert [flags["steps"] for flags in overridden.values()] == [1, 1, 0, 1, 1]
    assert [flags["model"] for flags in overridden.values()] == ["other", *models[1:]]


def test_domains_follow_dataset_names_and_generated_data(tmp_path):
    commands = {"a": "grpo --dataset chains-easy", "b": "grpo --dataset f.py:f:{run:a}", "c": "grpo --dataset x.csv"}
    path = write_file(tmp_path, commands, flags="--eval-dataset chains-test-easy x_test.csv y.csv")
    path.write_text(path.read_text() + '\n[[stages]]\nname = "d"\ncommand = "grpo"\ndomain = "y"')
    domains = [get_domains(stage, get_eval_names(stage)) for stage in load_stages(path, [])[1]]
    assert domains == [["chains-test-easy"], ["chains-test-easy"], ["x"], ["y"]]


def test_independent_stages_share_model_and_seed(tmp_path):
    path = write_file(tmp_path, {"a": "grpo", "b": "rloo"}, flags="--model base", independent=True)
    assert [(flags["model"], flags["seed"]) for flags in expand_values(path).values()] == [("base", 1)] * 2


def test_flags_of_every_script_can_be_read():
    assert all(read_args_class(find_script(name)).steps for name in NAMES)


def test_grouped_flags_keep_last_occurrence():
    rng = random.Random(0)
    for _ in range(200):
        expected, arguments = {}, []
        for name in rng.choices(["max_new_tokens", "stop", "track"], k=rng.randrange(6)):
            flag = rng.choice([name, name.replace("_", "-"), f"no-{name}", f"{name}=--x"])
            expected[name] = [f"--{flag}", *rng.choices(["-1", "a b", ""], k=rng.randrange(3))]
            arguments += expected[name]
        assert group_flags(arguments, "") == expected == group_flags(flatten_flags(expected), "")


@pytest.mark.parametrize(
    "commands, keys, message",
    [
        ({}, {}, "expected 1 to 1,000"),
        ({"a": "grpo"}, {"flag": ""}, "unknown key 'flag'"),
        ({"a": "grpo"}, {"flags": ["--steps", "1"]}, "flags: input should be a valid string"),
        ({"a": "grpo"}, {"flags": "--stepz 1"}, "no stage's script has the flag --stepz"),
        ({"a": "grpo"}, {"flags": "steps 1"}, "expected a flag"),
        ({"../a": "grpo"}, {}, "stage 1: the name '../a' is invalid"),
        ({"a": "grpo", "A": "grpo"}, {}, "two stages are named"),
        ({"a": "grpo", "b": "grpo --steps many"}, {}, "stage b has an invalid flag"),
        ({"a": "grop"}, {}, "Did you mean grpo"),
        ({"a": ""}, {}, "not an algorithm or a file"),
        ({"a": "lab grpo"}, {}, "lab = true"),
        ({"a": "grpo --stop 'x"}, {}, "Check its quotes"),
        ({"a": "grpo --run-dir x"}, {}, "remove --run-dir"),
        ({"a": "grpo --model x"}, {}, "Put the base model in `flags`"),
        ({"a": "grpo --dataset f.py:f:{run:b}", "b": "grpo"}, {}, "no earlier stage"),
        ({"a": "grpo", "b": "grpo --dataset countdown"}, {}, "differ in --dataset.*Add --eval-dataset"),
        ({"a": "grpo", "b": "grpo --reward format"}, {}, "differ in --reward"),
        ({"a": "grpo --eval-max-new-tokens 5", "b": "grpo"}, {}, "differ in --eval-max-new-tokens"),
        ({"a": "grpo", "b": "grpo --temperature 0.5"}, {"metric": "pass@1"}, "differ in --eval-temperature"),
    ],
)
def test_invalid_file_is_refused_before_any_stage_runs(commands, keys, message, tmp_path):
    with pytest.raises(InputError, match=message):
        main([str(write_file(tmp_path, commands, **keys)), "--out", str(tmp_path / "out")])
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_file_saved_on_windows_is_read(encoding, tmp_path, capsys):
    text = (
        'flags = """\r\n--system-prompt "Sé breve" \\\r\n  --steps 2"""\r\n[[stages]]\r\nname="a"\r\ncommand="grpo"\r\n'
    )
    (tmp_path / "plan.toml").write_bytes(text.encode(encoding))
    main([str(tmp_path / "plan.toml"), "--dry-run"])
    expected = "python -m plainrl grpo --system-prompt 'Sé breve' --steps 2 --run-dir runs/plan/a --resume\n"
    assert capsys.readouterr().out == expected


def test_single_stage_equals_plain_run(task, tmp_path):
    task = task | dict(steps=2, eval_every=2)
    table = run_file(write_file(tmp_path, {"a": "grpo"}, flags=shlex.join(toy.format_flags(task))), tmp_path / "out")
    alone = toy.train(grpo, task, tmp_path / "alone")
    assert toy.read_run_results(tmp_path / "out" / "a") == toy.read_run_results(alone)
    first, *_, last = toy.read_log(alone)
    assert (table.baseline, table.scores) == (
        {"prompts": first["eval/reward"]},
        {"a": {"prompts": last["eval/reward"]}},
    )


def test_repeated_command_resumes_and_never_overwrites(task, tmp_path):
    flags = shlex.join(toy.format_flags(task | dict(steps=1, eval_every=1)))
    path, out = write_file(tmp_path, {"a": "grpo", "b": "grpo"}, flags=flags), tmp_path / "out"
    executed = []

    def execute(arguments):
        executed.append(arguments[-2])
        return 75 if len(executed) == 2 else run_command(arguments[2:])

    with pytest.raises(StageFailedError, match="stage b stopped with exit status 75"):
        run_file(path, out, execute=execute)
    table = run_file(path, out, execute=execute)
    assert run_file(path, out, "--micro-batch-tokens 99", execute) == table
    assert executed == [str(out / name) for name in "abb"]
    assert toy.read_config(out / "b")["args"]["model"] == str(out / "a" / "model")
    assert json.loads((out / "transfer.json").read_text())["scores"] == table.scores
    for overrides in ("--steps 2", "--clip 0.1"):
        with pytest.raises(InputError, match=f"stage a was started with another {overrides.split()[0]}"):
            run_file(path, out, overrides, execute)
    shutil.rmtree(out / "a")
    with pytest.raises(InputError, match="stage b used a run of stage a that no longer exists"):
        run_file(path, out, execute=execute)


def test_signal_reaches_stage_and_stops_later_stages():
    program = "import os, signal; signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM]); import time\n"
    program += (
        "time.sleep(0.2); os.kill(os.getppid(), signal.SIGTERM); assert signal.sigtimedwait([signal.SIGTERM], 60)"
    )
    handler = signal.getsignal(signal.SIGTERM)
    assert execute_command([sys.executable], ["-c", program]) == 75
    assert signal.getsignal(signal.SIGTERM) == handler


def test_pass_rates_match_logged_samples(task, tmp_path):
    run_directory = toy.train(grpo, task, tmp_path / "run", steps=3, prompts_per_step=12, log_samples=-1)
    samples, results = toy.read_log(run_directory, "samples"), load_pass_rates(run_directory)
    assert len(results) == len({sample["prompt"] for sample in samples}) and len({r.pass_rate for r in results}) > 1
    for result in results:
        rewards = [sample["reward"] for sample in samples if {"prompt": sample["prompt"]} == result.row]
        assert result.pass_rate == pytest.approx(sum(rewards) / len(rewards))
        assert sum(result.group_rewards, []) == rewards  # noqa: RUF017
        assert {len(group) for group in result.group_rewards} == {task["group_size"]}


def test_pass_rates_refuse_incomplete_logs(task, tmp_path):
    with pytest.raises(InputError, match="not a run directory"):
        load_pass_rates(tmp_path)
    with pytest.raises(InputError, match="--log-samples -1"):
        load_pass_rates(toy.train(grpo, task, tmp_path / "some", steps=1, log_samples=1))
    with pytest.raises(InputError, match="only the groups that passed its filter"):
        load_pass_rates(toy.train(toy.dapo, task, tmp_path / "filtered", steps=1, log_samples=-1))
