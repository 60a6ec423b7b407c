"""variants/async_rl.py, with its generators and its scorer in real processes."""

import math
import os
import signal
import tempfile
import threading
import time
from concurrent import futures
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from statistics import fmean
from unittest.mock import patch

import psutil
import pytest
import torch
from test_maths import INPUTS, build_batch, pad_rows
from test_variants import GRPO, OLD, assert_formula, compute_clipped_loss

import forks
import grpo
import toy
from plainrl import InputError, processes
from plainrl.remote import RemoteObject
from plainrl.runs.error_handling import CLEANUP_STACK
from stand_in_engine import WEIGHT_UPDATE_CALLS, install_recording_engine
from toy_children import has_ended, wait_until
from variants import async_rl


def get_reward_specs(name):
    return (f"{__file__.replace('test_async', 'async_rewards')}:{name}",)


@contextmanager
def patch_children(apply_patch):
    forks.CHILD_PATCHES.append(apply_patch)
    try:
        yield
    finally:
        forks.CHILD_PATCHES.remove(apply_patch)


@contextmanager
def call_before(name, action):
    """Call `action(call_index)` before each call of a function of async_rl.py, here and in the children."""

    def create_patch():
        from unittest.mock import patch

        from variants import async_rl

        original, calls = getattr(async_rl, name), []

        def run_both(*arguments, **options):
            calls.append(name)
            action(len(calls))
            return original(*arguments, **options)

        return patch.object(async_rl, name, run_both)

    with create_patch(), patch_children(lambda: create_patch().start()):
        yield


@pytest.fixture(autouse=True)
def scratch_directory(tmp_path_factory, monkeypatch):
    """The TMPDIR in which weights files are exchanged. Every run must delete its files."""
    directory = tmp_path_factory.mktemp("scratch")
    monkeypatch.setattr(tempfile, "tempdir", str(directory))
    monkeypatch.setenv("TMPDIR", str(directory))
    yield directory
    assert not list(directory.glob("plainrl-*"))


# Numerical results


@pytest.mark.parametrize(
    "settings",
    [
        dict(lora_rank=2, kl_coef=0.1, num_minibatches=3, update_epochs=2, stop=("c",), temperature=0.7),
        dict(precision="bfloat16", reward=(toy.get_reward_spec("noisy"),), num_minibatches=2),
    ],
)
def test_zero_lag_matches_grpo_bit_for_bit(settings, task, tmp_path):
    task = task | dict(steps=3, eval_every=1, eval_samples=2) | settings
    metrics, *rest = toy.read_run_results(toy.train(async_rl, task, tmp_path / "async", lag=0))
    assert [row.pop("lag") for row in metrics[1:]] == [0, 0, 0]
    assert (metrics, *rest) == toy.read_run_results(toy.train(grpo, task, tmp_path / "grpo"))
    assert toy.read_log(tmp_path / "async", "eval_samples") == toy.read_log(tmp_path / "grpo", "eval_samples")


@pytest.mark.parametrize("lag, lora_rank", [(2, 2), (9, 0)])
def test_rollout_uses_weights_from_lag_steps_earlier(lag, lora_rank, task, tmp_path):
    settings = dict(steps=6, save_every=1, keep_models=True, eval_every=2, lag=lag, lora_rank=lora_rank)
    directory = toy.train(async_rl, task, tmp_path, **settings)
    models = [toy.load_model(task["model"]), *(toy.load_model(directory / f"model-{step}") for step in range(1, 6))]

    @torch.no_grad()
    def compute_entropy(model, step):
        rows = [row for row in toy.read_log(directory, "samples") if row["step"] == step]
        return -torch.cat(
            [toy.compute_reference_logprobs(model, row["prompt_ids"], row["completion_ids"]) for row in rows]
        ).mean()

    for row in toy.read_log(directory)[1:]:
        matching_steps = [
            i for i, model in enumerate(models) if abs(compute_entropy(model, row["step"]) - row["entropy"]) < 1e-5
        ]
        assert matching_steps == [max(0, row["step"] - 1 - lag)] == [row["step"] - 1 - row["lag"]]
        assert row["stale_logprob_gap"] > 1e-3 if row["lag"] else row["sampler_logprob_gap"] < 1e-5


def test_evaluation_uses_weights_of_current_step(task, tmp_path):
    task = task | dict(eval_every=3, eval_samples=4)
    directory = toy.train(async_rl, task, tmp_path / "run", steps=3, lag=2)
    again = toy.train(grpo, task, tmp_path / "again", steps=0, model=str(directory / "model"))
    first, last, expected = (
        [row["completion_ids"] for row in toy.read_log(run, "eval_samples") if row["step"] == step]
        for run, step in [(directory, 0), (directory, 3), (again, 0)]
    )
    assert first != last == expected


def test_results_do_not_depend_on_timing(task, tmp_path):
    task = task | dict(steps=5, lag=2, reward=(toy.get_reward_spec("noisy"),), eval_every=4, num_minibatches=2)
    expected = toy.read_run_results(toy.train(async_rl, task, tmp_path / "fast"))
    for slowed in ["generate_completions", "optimizer_step"]:
        with call_before(slowed, lambda _: time.sleep(0.1)):
            assert toy.read_run_results(toy.train(async_rl, task, tmp_path / slowed)) == expected


@pytest.mark.parametrize("settings", [dict(lag=2), dict(lag=0, rollout_parts=3, lora_rank=2)])
def test_results_do_not_depend_on_generator_count(settings, task, tmp_path):
    task = task | settings | dict(steps=4, reward=(toy.get_reward_spec("noisy"),), eval_every=2, eval_samples=2)
    one = toy.train(async_rl, task, tmp_path / "one")
    with call_before("generate_completions", lambda _: (tmp_path / f"{os.getpid()}.sampled").touch()):
        three = toy.train(async_rl, task, tmp_path / "three", generators=3)
    assert len(list(tmp_path.glob("*.sampled"))) == 3
    assert toy.read_run_results(one) == toy.read_run_results(three)
    assert toy.read_log(one, "eval_samples") == toy.read_log(three, "eval_samples")


def test_rollout_parts_change_only_rounding(task, tmp_path):
    single_part, many_parts = (
        toy.record_gradients(async_rl, task, tmp_path / str(n), steps=3, rollout_parts=n) for n in (1, 20)
    )
    toy.assert_same_gradients(many_parts, single_part)


def test_advantage_free_loss_term_matches_unoptimised_gradient(task, tmp_path):
    original = async_rl.compute_loss

    def compute_edited_loss(logprobs, batch, args):
        loss, metrics = original(logprobs, batch, args)
        mismatch = logprobs.detach() - batch.sampler_logprobs
        return loss + (0.1 * mismatch * logprobs * batch.weights).sum(), metrics

    task = task | dict(steps=3, group_size=2, learning_rate=0.3)
    with patch.object(async_rl, "compute_loss", compute_edited_loss):
        fast, unoptimised = (
            toy.record_gradients(async_rl, task, tmp_path / str(share_prefix), share_prefix=share_prefix)
            for share_prefix in (True, False)
        )
    toy.assert_same_gradients(fast, unoptimised)
    assert all(row["zero_advantage_fraction"] for row in toy.read_log(tmp_path / "True"))


def test_results_do_not_depend_on_checkpoints(task, tmp_path):
    one, other = (toy.train(async_rl, task, tmp_path / str(n), steps=4, lag=2, save_every=n) for n in (0, 1))
    assert toy.read_run_results(one) == toy.read_run_results(other)


SAMPLER_LOGPROBS = [[old - 0.9 * ((i + t) % 5 - 2) for t, old in enumerate(row)] for i, row in enumerate(OLD)]


def compute_areal_loss(new, old, sampler, advantage, cap):
    return min(math.exp(old - sampler), cap) * compute_clipped_loss(new, old, advantage)


def compute_intellect2_loss(new, old, sampler, advantage, cap):
    ratio = math.exp(new - old)
    return max(-advantage * min(ratio, cap), -advantage * min(max(ratio, 0.8), 1.2))


def compute_uncorrected_loss(new, old, sampler, advantage, cap):
    return compute_clipped_loss(new, sampler, advantage)


@pytest.mark.parametrize(
    "loss, max_weight, cap",
    [
        ("areal", None, math.inf),
        ("areal", 2, 2),
        ("llamarl", None, 5),
        ("llamarl", 2, 2),
        ("intellect2", None, 4),
        ("intellect2", 1.5, 1.5),
        ("uncorrected", None, None),
    ],
)
def test_loss_matches_formula(loss, max_weight, cap):
    old = [[value - 1.5 * (t == 1) for t, value in enumerate(row)] for row in OLD]  # some ratios exceed every cap
    mask = pad_rows([[1.0] * len(row) for row in old])
    tensors = dict(old_logprobs=pad_rows(old), sampler_logprobs=pad_rows(SAMPLER_LOGPROBS), weights=mask / 30)
    batch = build_batch(async_rl, mask, advantages=torch.tensor(GRPO)[:, None] * mask, **tensors)

    def compute_expected(i, t, new):
        if loss == "llamarl":  # its weight has no gradient, so it is evaluated at the unperturbed log-probs
            return -min(math.exp(INPUTS["new_logprobs"][i][t] - SAMPLER_LOGPROBS[i][t]), cap) * GRPO[i] * new / 30
        return globals()[f"compute_{loss}_loss"](new, old[i][t], SAMPLER_LOGPROBS[i][t], GRPO[i], cap) / 30

    assert_formula(async_rl.compute_loss, batch, async_rl.Args(loss=loss, max_weight=max_weight), compute_expected)


def test_areal_matches_llamarl_but_not_uncorrected_with_one_update(task, tmp_path):
    task = task | dict(steps=4, lag=2, learning_rate=0.1)
    areal, llamarl = (
        toy.record_gradients(async_rl, task, tmp_path / loss, loss=loss, max_weight=1.5)
        for loss in ("areal", "llamarl")
    )
    control = toy.record_gradients(async_rl, task, tmp_path / "control", loss="uncorrected")
    toy.assert_same_gradients(llamarl, areal)
    toy.assert_same_gradients(control[:1], areal[:1])
    assert (control[1] - areal[1]).norm() > 0.01 * areal[1].norm()


# Concurrency


def test_sampling_scoring_and_update_run_concurrently(task, tmp_path):
    """The first update, the second scoring and the third sampling each wait until the other two have begun."""

    def add_barrier(name, call):
        def wait_at_barrier(index):
            if index == call:
                (tmp_path / f"{name}.begun").touch()
                wait_until(lambda: len(list(tmp_path.glob("*.begun"))) == 3)

        return call_before(name, wait_at_barrier)

    with add_barrier("optimizer_step", 1), add_barrier("score", 2), add_barrier("generate_completions", 3):
        rows = toy.read_log(toy.train(async_rl, task, tmp_path / "run", steps=3, lag=2))
    for row in rows:
        assert row["time/step"] == pytest.approx(row["time/send"] + row["time/trainer_wait"] + row["time/update"])
        assert {"time/generate", "time/score", "time/generator_wait"} < row.keys()


def test_reward_runs_in_scorer_main_thread_with_step_and_thread_count(task, tmp_path):
    rows = toy.read_log(toy.train(async_rl, task, tmp_path, steps=3, lag=2, reward=get_reward_specs("inspect_process")))
    assert [(row["reward/step"], row["reward/threads"]) for row in rows] == [(0, 1), (1, 1), (2, 1)]
    assert os.getpid() not in [row["reward/pid"] for row in rows]


def test_generator_receives_flag_changed_in_loop(task, tmp_path):
    original = async_rl.optimizer_step

    def shorten_completions(optimizer, update, step, args):
        args.max_new_tokens = 1
        return original(optimizer, update, step, args)

    with patch.object(async_rl, "optimizer_step", shorten_completions):
        rows = toy.read_log(toy.train(async_rl, task, tmp_path, steps=3))
    assert [row["completion_length"] == 1 for row in rows] == [False, False, True]


def test_vllm_never_sleeps_and_is_called_from_one_thread(task, tmp_path, monkeypatch):
    monkeypatch.setattr("plainrl.runs.alerts.Alerts.check", lambda *_: None)  # the log-probs are fake
    with patch_children(partial(install_recording_engine, async_rl.__name__, tmp_path / "calls")):
        toy.train(async_rl, task, tmp_path / "run", steps=3, eval_every=3, save_every=0)
    calls, *callers = zip(*map(str.split, (tmp_path / "calls").read_text().splitlines()))
    assert set(calls) == {"start", "generate", *WEIGHT_UPDATE_CALLS, "reset_prefix_cache"}
    assert calls.count("update_weights") == 3  # the weights of steps 0, 1 and 3
    assert len(set(zip(*callers))) == 1


# Failures and shutdown


def test_resume_restores_pending_rollouts_after_crash(task, tmp_path):
    lag, stop = 3, 2  # so some of the pending rollouts are beyond the last step
    task = task | dict(
        steps=4, lag=lag, save_every=1, eval_every=2, reward=(toy.get_reward_spec("noisy"),), resume=True
    )
    task |= dict(num_minibatches=2, stop=("c",))
    with call_before("optimizer_step", lambda index: 1 / (index - 2 * stop - 1)), pytest.raises(ZeroDivisionError):
        toy.train(async_rl, task, tmp_path / "resumed")
    assert len(torch.load(tmp_path / "resumed" / "checkpoint" / "state.pt")["pending"]) == lag
    with pytest.raises(InputError, match="--lag was"):
        toy.train(async_rl, task, tmp_path / "resumed", lag=2)
    toy.train(async_rl, task, tmp_path / "resumed", generator_device="cpu", generators=2)
    assert toy.read_run_results(tmp_path / "resumed") == toy.read_run_results(
        toy.train(async_rl, task, tmp_path / "uninterrupted")
    )


@pytest.mark.parametrize(
    "change, message",
    [
        (dict(dataset=("absent.jsonl",)), "absent.jsonl"),
        (dict(reward=("absent",)), "not a built-in reward"),
        (dict(generator_device="cuda:3"), "choose from: auto, cpu"),
        (dict(loss="uncorrected", max_weight=2), "no weight to cap"),
        (dict(lag=-1), "--lag is -1"),
        (dict(generators=3), "Add --rollout-parts 3"),
        (dict(reward=(lambda completions: 0,)), "Give rewards as FILE.py:FUNCTION"),
    ],
)
def test_invalid_input_raises_before_model_loads(change, message, task, tmp_path):
    with patch.object(async_rl, "load_model", side_effect=AssertionError), pytest.raises(InputError, match=message):
        toy.train(async_rl, task, tmp_path, **change)


def test_child_errors_stop_trainer_with_reason(task, tmp_path):
    others = psutil.Process().children()
    with pytest.raises(InputError, match="raised KeyError: 'oops'"):
        toy.train(async_rl, task, tmp_path / "reward", reward=(toy.get_reward_spec("raises"),))
    with (
        call_before("generate_completions", lambda _: 1 / 0),
        pytest.raises(InputError, match="generator failed: it raised"),
    ):
        toy.train(async_rl, task, tmp_path / "sampler")
    with patch("torch.save", side_effect=OSError("No space")), pytest.raises(InputError, match=r"No space.*TMPDIR"):
        toy.train(async_rl, task, tmp_path / "disk")
    assert set(psutil.Process().children()) <= set(others)


def test_cleanup_fails_queued_calls_without_blocking_threads(scratch_directory):
    """A blocked thread would keep the trainer from exiting."""
    with CLEANUP_STACK:
        remote = RemoteObject(threading.Event, (), {}, 1, scratch_directory / "none")
        calls = [remote.submit("wait") for _ in range(3)]
    assert not futures.wait(calls, timeout=60).not_done and all(call.exception() for call in calls)


def wait_for_hung_pids(scratch_directory):
    """Wait until the reward hangs. Return the pids of the scorer and of the reward's subprocess."""
    wait_until((scratch_directory / "pids").exists)
    return list(map(int, (scratch_directory / "pids").read_text().split()))


def kill_self():
    os.kill(os.getpid(), signal.SIGKILL)


@pytest.mark.parametrize(
    "function, fault, reason, lags",
    [
        ("score", lambda: 1 / 0, "ZeroDivisionError", [0, 1, 2, 2, 2]),
        ("generate_completions", kill_self, "crashed or was killed", [0, 1, 0, 1, 2]),
    ],
)
def test_failure_in_step_3_preserves_earlier_steps(fault, reason, function, lags, task, tmp_path):
    task = task | dict(steps=5, lag=2, save_every=2, resume=True)
    with call_before(function, lambda index: index < 3 or fault()), pytest.raises(InputError, match=reason):
        toy.train(async_rl, task, tmp_path / "resumed")
    assert torch.load(tmp_path / "resumed" / "checkpoint" / "state.pt")["step"] == 2
    assert (tmp_path / "resumed" / "model" / "model.safetensors").exists()
    assert [row["lag"] for row in toy.read_log(toy.train(async_rl, task, tmp_path / "resumed"))] == lags
    if function == "score":  # the pending rollouts were saved too
        assert toy.read_run_results(tmp_path / "resumed") == toy.read_run_results(
            toy.train(async_rl, task, tmp_path / "uninterrupted")
        )


@pytest.mark.parametrize("signal_number", [signal.SIGKILL, signal.SIGINT])
def test_hung_reward_allows_checkpoint_and_exits_with_trainer(signal_number, task, tmp_path, scratch_directory):
    flags = toy.format_flags(
        task | dict(reward=get_reward_specs("hang_in_second_step"), save_every=1, run_dir=tmp_path)
    )
    # A shell's background job would ignore SIGINT.
    program = "import runpy, signal; signal.signal(2, signal.default_int_handler); "
    trainer = toy.start_python_process(
        "-c", program + "runpy.run_path('variants/async_rl.py', run_name='__main__')", *flags
    )
    try:
        pids = wait_for_hung_pids(scratch_directory) + [
            process.pid for process in processes.list_descendants(trainer.pid)
        ]
        wait_until((tmp_path / "checkpoint" / "state.pt").exists)
        os.kill(trainer.pid, signal_number)
        wait_until(lambda: all(map(has_ended, [trainer.pid, *pids])))
    finally:
        trainer.kill()
        trainer.communicate()


# Startup


@pytest.mark.slow
def test_spawned_children_run_user_copy(task, tmp_path):
    """The program has no __main__ guard, so no child may run it again."""
    task = task | dict(steps=3, eval_every=3, generator_threads=2, reward=get_reward_specs("inspect_process"))
    (tmp_path / "user_copy.py").write_text(Path(async_rl.__file__).read_text())
    flags = toy.format_flags(task | dict(run_dir=tmp_path / "copy"))
    program = "import pathlib, plainrl.cli; "
    program += f"plainrl.cli.run_script(pathlib.Path({str(tmp_path / 'user_copy.py')!r}), {flags})"
    (tmp_path / "program.py").write_text(program)
    output = toy.run_python_process(tmp_path / "program.py")
    assert output.count("Done.") == 1 and "Traceback" not in output and "leaked" not in output
    forked = toy.train(async_rl, task, tmp_path / "forked", generator_threads=1)
    rows = toy.read_log(tmp_path / "copy")[1:]
    assert fmean(row["reward/threads"] for row in rows) == 2
    assert [row["entropy"] for row in rows] == pytest.approx([row["entropy"] for row in toy.read_log(forked)[1:]])


@pytest.mark.parametrize(
    "device, visible, trainers, count, size, expected, is_shared",
    [
        ("auto", None, 5, 1, 1, ["5"], False),
        ("auto", None, 6, 1, 1, ["5"], True),
        ("auto", None, 2, 2, 2, ["2,3", "4,5"], False),
        ("cuda:1", "7,5,6,2,1,0", 1, 2, 1, ["5", "6"], False),
        ("cuda:0", "7,5,6,2,1,0", 1, 1, 1, ["7"], True),
        ("cpu", None, 1, 2, 1, ["", ""], False),
    ],
)
def test_generator_sees_only_assigned_gpus(device, visible, trainers, count, size, expected, is_shared, capsys):
    variables = {"LOCAL_WORLD_SIZE": str(trainers), "CUDA_VISIBLE_DEVICES": visible or ""}
    with patch.dict(os.environ, variables), patch.object(torch.cuda, "device_count", lambda: 6):
        generators = async_rl.build_generator_envs(device, count, size)
        assert ("shares" in capsys.readouterr().err) == is_shared
        with pytest.raises(InputError, match="need 8 GPUs, and there are 6"):
            async_rl.build_generator_envs("auto", 4, 2)
    assert [[env["CUDA_VISIBLE_DEVICES"] for env in ranks] for ranks in generators] == [[e] * size for e in expected]
    assert [env.get("RANK") for env in generators[-1]] == (["0", "1"] if size > 1 else [None])
