"""A run's digests, state, logs and saved models, and its messages to the user."""

import hashlib
import json
import os
import re
import shutil
from collections import Counter, defaultdict, deque
from pathlib import Path
from unittest.mock import patch

import numpy
import pytest
import torch

import grpo
import toy
from plainrl import InputError
from plainrl.cli import show
from plainrl.paths import find_script
from plainrl.runs import digests, training_context
from plainrl.runs.digests import compute_digests, list_changed_files
from plainrl.runs.model_card import build_model_card
from toy import read_config


def patch_step_start(edit):
    """Call `edit(run, step)` at the start of each step of the training loop."""
    iterate_steps = grpo.RunDirectory.iterate_steps

    def iterate_steps_with_edit(run, completed_steps):
        for step in iterate_steps(run, completed_steps):
            edit(run, step)
            yield step

    return patch.object(grpo.RunDirectory, "iterate_steps", iterate_steps_with_edit)


@pytest.fixture
def project(task, tmp_path, monkeypatch):
    """A user's project directory, with every kind of file that a run depends on."""
    directory = tmp_path / "project"
    shutil.copytree(task["model"], directory / "start")
    shutil.copy(task["dataset"][0], directory / "prompts.jsonl")
    shutil.copy(grpo.__file__, directory / "custom.py")
    (directory / "chat.jinja").write_text("{{ messages[0].content }}")
    (directory / "letters_helper.py").write_text("LETTER = 'a'\n")
    (directory / "score.py").write_text(
        "from letters_helper import LETTER\ndef f(completions, **_): return [LETTER in c for c in completions]\n"
    )
    monkeypatch.chdir(directory)
    monkeypatch.setattr(grpo, "__file__", str(directory / "custom.py"))
    return task | dict(model="start", dataset=("prompts.jsonl",), reward=("score.py:f",), chat_template="chat.jinja")


def append_newline(name):
    Path(name).write_bytes(Path(name).read_bytes() + b"\n")


def test_digests_depend_on_content_but_not_location(project, tmp_path, monkeypatch):
    before = compute_digests(project, Path("custom.py"))
    assert {"custom.py", "utils/sampler.py", "plainrl/errors.py", "model.safetensors (--model)"} < before.keys()
    moved = shutil.copytree(".", tmp_path / "moved", copy_function=shutil.copyfile)
    monkeypatch.setattr(digests, "LIBRARY", shutil.copytree(digests.LIBRARY, moved / "plainrl"))
    shutil.copytree(toy.ROOT / "utils", moved / "utils")
    monkeypatch.chdir(moved)
    moved_flags = dict(
        model=f"{moved}/start", dataset=[f"{moved}/prompts.jsonl"], reward=[f"{moved}/score.py:f@prompts"]
    )
    assert compute_digests(project | moved_flags, moved / "custom.py") == before

    for file, name in {
        "custom.py": "custom.py",
        "utils/sampler.py": "utils/sampler.py",
        "plainrl/data/files.py": "plainrl/data/files.py",
        "prompts.jsonl": "prompts.jsonl (--dataset)",
        "score.py": "score.py (--reward)",
        "letters_helper.py": "letters_helper.py (--reward)",
        "chat.jinja": "chat.jinja (--chat-template)",
        "start/tokenizer.json": "tokenizer.json (--model)",
        "start/generation_config.json": "generation_config.json (--model)",
    }.items():
        append_newline(file)
        after = compute_digests(project, Path("custom.py"))
        assert list_changed_files(before, after) == [name]
        before = after


@pytest.mark.parametrize("name", ["added_tokens.json", "special_tokens_map.json", "chat_template.json", "spiece.model"])
def test_digests_include_legacy_tokenizer_files(name, project):
    before = compute_digests(project, Path("custom.py"))
    Path("start", name).write_text("{}")
    assert list_changed_files(before, compute_digests(project, Path("custom.py"))) == [f"{name} (--model)"]


def test_digests_detect_one_byte_change_in_large_file(tmp_path):
    path, seen_digests = tmp_path / "model.safetensors", set()
    (tmp_path / "config.json").write_text("{}")
    with path.open("wb", buffering=0) as file:
        file.truncate(72_000_000)
        for offset in (0, 40_001, 71_999_999):
            file.seek(offset)
            file.write(b"x")
            seen_digests.add(compute_digests({"model": tmp_path}, Path(__file__))["model.safetensors (--model)"])
    assert len(seen_digests) == 3 and hashlib.sha256(path.read_bytes()).hexdigest() in seen_digests


def test_train_reloads_edited_reward_file_in_same_process(task, tmp_path):
    for value in (1, 25):
        (tmp_path / "custom.py").write_text(f"def f(completions, **_): return [{value}] * len(completions)")
        directory = toy.train(grpo, task, tmp_path / str(value), steps=1, reward=f"{tmp_path}/custom.py:f")
        assert toy.read_log(directory)[0]["reward"] == value
        assert read_config(directory)["digests"]["custom.py (--reward)"] == digests.compute_digest(
            tmp_path / "custom.py"
        )


def test_resume_reports_and_records_changed_files(project, capsys):
    directory = toy.train(grpo, project, "run", steps=1)
    first, text = read_config(directory)["digests"], Path("custom.py").read_text()
    os.utime("prompts.jsonl", (0, 0))
    toy.train(grpo, project, directory, steps=2, resume=True)
    assert "changed since" not in capsys.readouterr().err and read_config(directory)["changes"] == []

    append_newline("custom.py")
    toy.make_model("start", initializer_range=0.2)
    toy.train(grpo, project, directory, steps=2, resume=True)  # nothing is left to run
    assert read_config(directory)["changes"] == [] and len(list(directory.glob("*.py"))) == 1
    capsys.readouterr()
    toy.train(grpo, project, directory, steps=3, resume=True)
    assert re.search(r"changed since step 2 .*custom\.py.*model\.safetensors \(--model\)", capsys.readouterr().err)
    [change] = read_config(directory)["changes"]
    assert change["after_step"] == 2 and "custom.py" in change["files"] and read_config(directory)["digests"] == first
    assert [(directory / name).read_text() for name in ("custom.py", "custom_from_step_2.py")] == [text, text + "\n"]


@pytest.mark.parametrize("saved_steps", [0, 1])
def test_resume_discards_script_version_without_checkpoint(saved_steps, project):
    text = Path("custom.py").read_text()
    toy.train(grpo, project, "run", steps=saved_steps, eval_every=5)
    append_newline("custom.py")
    with (
        patch.object(grpo.RunDirectory, "save_if_due", side_effect=KeyboardInterrupt),
        pytest.raises(KeyboardInterrupt),
    ):
        toy.train(grpo, project, "run", eval_every=5, resume=True)
    Path("custom.py").write_text(text if saved_steps else text + "# a third version\n")
    directory = toy.train(grpo, project, "run", eval_every=5, resume=True)
    assert [path.read_text() for path in directory.glob("*.py")] == [Path("custom.py").read_text()]
    assert read_config(directory)["changes"] == []
    assert read_config(directory)["digests"]["custom.py"] == digests.compute_digest(Path("custom.py"))


def test_resume_restores_run_state(task, tmp_path):
    state = {"recent": deque([1.5, (2, deque())], maxlen=3), "nested": {1: [deque("ab")]}, "seen": {"a"}}
    state |= {"counts": Counter("aab"), "mean": torch.tensor(0.25)}
    with patch_step_start(lambda run, _: run.state.update(state)):
        toy.train(grpo, task, tmp_path, steps=1)
    restored = {}
    with patch_step_start(lambda run, _: restored.update(run.state)):
        toy.train(grpo, task, tmp_path, steps=2, resume=True)
    assert repr({key: restored[key] for key in state}) == repr(state)
    assert torch.load(tmp_path / "checkpoint" / "state.pt", weights_only=True)["step"] == 2


@pytest.mark.parametrize("value", [defaultdict(list), {"a": deque([numpy.float64(1)])}, [lambda: 0]])
def test_save_rejects_unloadable_run_state(value, task, tmp_path):
    edit = patch_step_start(lambda run, _: run.state.update(custom=value))
    with edit, pytest.raises(InputError, match=r"run.state\['custom'\] cannot be restored"):
        toy.train(grpo, task, tmp_path, save_every=1)
    assert toy.read_log(tmp_path)[-1]["step"] == 1 and (tmp_path / "model").exists()


def test_resume_restores_flag_changed_in_loop(task, tmp_path):
    def anneal_temperature(run, step):
        run.args.temperature *= numpy.float64(0.8)

    args = grpo.Args(**task, run_dir=str(tmp_path / "interrupted"), resume=True)
    with patch_step_start(anneal_temperature):
        grpo.train(args)
        args.steps = 4
        grpo.train(args)
        assert toy.read_run_results(tmp_path / "interrupted") == toy.read_run_results(
            toy.train(grpo, task, tmp_path / "uninterrupted", steps=4)
        )
    assert torch.load(tmp_path / "interrupted/checkpoint/state.pt")["changed_flags"] == pytest.approx(
        {"temperature": 0.8**4}
    )
    assert args.temperature == 1


def test_log_rejects_change_to_init_only_flag(task, tmp_path):
    edit = patch_step_start(lambda run, step: setattr(run.args, "learning_rate", 1 / step))
    with edit, pytest.raises(InputError, match=r"args.learning_rate .* only during initialisation.*peak_lr"):
        toy.train(grpo, task, tmp_path)


@pytest.mark.parametrize("penalty", [0, 1])
def test_alerts_warn_of_constant_reward_only_with_zero_advantages(penalty, task, tmp_path, capsys):
    def compute_penalized_advantages(rewards, batch, args, compute_advantages=grpo.compute_advantages):
        return compute_advantages(rewards - penalty * batch.mask.sum(1), batch, args)

    with patch.object(grpo, "compute_advantages", compute_penalized_advantages):
        toy.train(grpo, task, tmp_path, steps=4, reward=(toy.get_reward_spec("constant"),))
    assert capsys.readouterr().err.count("teaches nothing") == 1 - penalty
    assert bool(toy.read_log(tmp_path)[-1]["grad_norm"]) == bool(penalty)


def test_log_converts_tensors_and_non_finite_values_to_json(task, tmp_path, accelerator):
    with training_context():
        run = grpo.RunDirectory(grpo.Args(**task, run_dir=str(tmp_path)), Path(grpo.__file__))
        run.start(None, None)
        run.log(1, {"reward": float("nan"), "custom": torch.tensor(0.5), "far": numpy.float32("inf")}, [], [])
    [row] = toy.read_log(tmp_path)
    assert row.pop("system/peak_memory_gb") > 0 and row == {"step": 1, "reward": None, "custom": 0.5, "far": None}


def read_weights(directory):
    return (directory / "model.safetensors").read_bytes()


def test_train_writes_expected_run_files(task, tmp_path):
    settings = dict(steps=3, eval_every=2, eval_samples=4, save_every=2, keep_models=True, log_samples=2, kl_coef=0.1)
    toy.train(grpo, task, tmp_path, **settings)
    files = {"config.json", "grpo.py", "metrics.jsonl", "samples.jsonl", "eval_samples.jsonl", "trained.txt"}
    directories = {"source", "checkpoint", "model", "model-2", "model-3", "best"}
    assert {path.name for path in tmp_path.glob("[!.]*")} == files | directories
    config, metrics, samples = read_config(tmp_path), toy.read_log(tmp_path), toy.read_log(tmp_path, "samples")
    assert config["format_version"] == 2 and config["args"]["steps"] == 3 and "torch" in config["versions"]
    assert [row["step"] for row in metrics if "eval/reward" in row] == [0, 2, 3]
    assert 0 < metrics[-1]["eval/pass@1"] <= metrics[-1]["eval/pass@2"] <= metrics[-1]["eval/pass@4"]
    assert {"kl", "reward/has_a"} <= set(metrics[1])
    assert [(row["step"], row["group"]) for row in samples[::4]] == [(s, g) for s in (1, 2, 3) for g in (0, 1)]
    assert read_weights(tmp_path / "model") == read_weights(tmp_path / "model-3") != read_weights(tmp_path / "model-2")
    card = (tmp_path / "model-2" / "README.md").read_text()
    assert "plainrl grpo " in card and "--kl-coef 0.1" in card and "step 2: " in card and "step 3" not in card
    assert "step 3: " in (tmp_path / "model" / "README.md").read_text()  # that evaluation came after the save


def test_model_card_uses_plainrl_command_for_variant_and_paper():
    card = build_model_card(Path(toy.gspo.__file__), {"model": "a/b", "seed": 2}, {"model": "a/b"}, 1, [])
    assert "base_model: a/b" in card and "    plainrl gspo --seed 2\n" in card
    assert "    plainrl sapo\n" in build_model_card(find_script("sapo"), {"model": "a/b"}, {"model": "a/b"}, 1, [])


def test_model_card_contains_no_absolute_path(tmp_path):
    (tmp_path / "my project" / "start").mkdir(parents=True)
    (tmp_path / "reward.py").touch()
    flags = dict(model=f"{tmp_path}/my project/start", reward=[f"{tmp_path}/reward.py:f@rows"], stop=["</a>", "/end"])
    flags |= dict(teacher=f"{toy.ROOT}/examples/lab/teacher", vllm_kwargs=f'{{"download_dir": "{tmp_path}/cache"}}')
    card = build_model_card(tmp_path / "grpo.py", flags, {}, 1, [])
    assert str(tmp_path) not in card
    assert (
        "python grpo.py --model start --reward reward.py:f@rows --stop '</a>' /end --teacher examples/lab/teacher "
        """--vllm-kwargs '{"download_dir": "cache"}'"""
    ) in card


@pytest.mark.parametrize("lora_rank", [0, 2])
def test_best_model_is_kept_after_reward_drop_and_resume(lora_rank, task, tmp_path, capsys):
    def score_highest_at_step_2(completions, trainer_state, **_):
        return [len(text) / 100 - abs(trainer_state.global_step - 2) for text in completions]

    flags = dict(reward=score_highest_at_step_2, eval_every=1, save_every=2, keep_models=True, lora_rank=lora_rank)
    for steps in (3, 4):
        toy.train(grpo, task, tmp_path, steps=steps, resume=True, **flags)
    assert read_weights(tmp_path / "best") == read_weights(tmp_path / "model-2") != read_weights(tmp_path / "model")
    best = json.loads((tmp_path / "best" / "step.json").read_text())
    assert best == {"step": 2, "score": toy.read_log(tmp_path)[2]["eval/reward"]}
    assert capsys.readouterr().err.splitlines()[-1].endswith(f"of step 2, in {tmp_path / 'best'}")


def test_best_model_is_discarded_on_restart_with_changed_files(task, tmp_path):
    """The first attempt saves no checkpoint, and its reward function is then fixed."""
    reward = tmp_path / "custom.py"
    flags = dict(reward=f"{reward}:f", eval_every=1, resume=True)
    reward.write_text("def f(completions, **_): return [100] * len(completions)")
    with patch.object(grpo, "optimizer_step", side_effect=KeyboardInterrupt), pytest.raises(KeyboardInterrupt):
        toy.train(grpo, task, tmp_path / "run", **flags)
    reward.write_text("def f(completions, trainer_state, **_): return [trainer_state.global_step] * len(completions)")
    directory = toy.train(grpo, task, tmp_path / "run", **flags)
    assert json.loads((directory / "best" / "step.json").read_text()) == {"step": 2, "score": 2}


def test_best_model_is_selected_by_edited_reward_alone(task, tmp_path):
    reward, directory = tmp_path / "custom.py", tmp_path / "run"
    for steps, scale in [(1, 10), (2, 1)]:
        scores = f"[{scale} * trainer_state.global_step] * len(completions)"
        reward.write_text(f"def f(completions, trainer_state, **_): return {scores}")
        toy.train(grpo, task, directory, reward=f"{reward}:f", eval_every=1, steps=steps, resume=True)
    assert json.loads((directory / "best" / "step.json").read_text()) == {"step": 2, "score": 2}
    assert json.loads((directory / "best-1" / "step.json").read_text()) == {"step": 1, "score": 10}


def test_run_starts_beside_unrelated_file_and_names_conflicting_one(task, tmp_path):
    (tmp_path / "train.log").write_text("log")
    (tmp_path / "grpo.py").write_text("# the user's own")
    with pytest.raises(InputError, match=r"contains grpo\.py\. Choose another --run-dir, or move"):
        toy.train(grpo, task, tmp_path, steps=1, resume=True)
    (tmp_path / "grpo.py").unlink()
    toy.train(grpo, task, tmp_path, steps=1, resume=True)
    assert (tmp_path / "train.log").read_text() == "log" and (tmp_path / "model").exists()


def test_print_text_keeps_whitespace_and_joiners(capsys):
    text = "if x:\n\treturn 10\u00a0km \u0645\u200c\u0634 \U0001f469\u200d\U0001f4bb\u3000"
    show.print_text(text + "\x9b")
    assert capsys.readouterr().out == text + "\\x9b\n"


def test_prompt_settings_are_inherited_from_parent_run_unless_overridden(task, tmp_path):
    template = tmp_path / "chat.jinja"
    template.write_text("{% for m in messages %}{{ m.content }} {% endfor %}{{ ending | default('j') }}")
    settings = dict(system_prompt="k k", chat_template=str(template), chat_template_kwargs='{"ending": "i"}')
    task = task | dict(steps=1, eval_every=1)
    parent = toy.train(grpo, task, tmp_path / "parent", **settings)
    template.unlink()
    (tmp_path / "link").symlink_to(parent / "model")
    for name, model, flags, expected_prefix, expected_suffix in [
        ("child", f"{parent}/model/", {}, "k k a", "i"),
        ("grandchild", tmp_path / "child" / "best", dict(steps=0), "k k a", "i"),
        ("linked", tmp_path / "link", dict(steps=0, system_prompt="h"), "h a b", "i"),
        ("bare", parent / "model", dict(steps=0, system_prompt="", chat_template_kwargs="{}"), "a b c", "j"),
    ]:
        directory = toy.train(grpo, task, tmp_path / name, model=model, **flags)
        tokens = [toy.WORDS[i] for i in toy.read_log(directory, "eval_samples")[0]["prompt_ids"]]
        assert (" ".join(tokens[:3]), tokens[-1]) == (expected_prefix, expected_suffix), name


def test_disabled_chat_template_is_inherited_from_parent_run(task, tmp_path):
    start = shutil.copytree(task["model"], tmp_path / "start")
    (start / "chat_template.jinja").write_text("k {{ messages[0].content }}")
    parent = toy.train(grpo, task, tmp_path / "parent", model=start, chat_template="none", steps=1, eval_every=1)
    child = toy.train(grpo, task, tmp_path / "child", model=parent / "model", steps=0, eval_every=1)
    assert {row["prompt_ids"][0] for row in toy.read_log(child, "eval_samples")} == {toy.WORDS.index("a")}


SECRET = "hf_" + "MadeUp" * 6


@pytest.mark.parametrize(
    "flags",
    [
        dict(vllm_kwargs='{"hf_token": "MadeUp"}'),
        dict(vllm_kwargs='{"model_loader_extra_config": {"AWS_SECRET_ACCESS_KEY": "MadeUp"}}'),
        dict(model="https://me:MadeUp@localhost/model"),
        dict(dataset="https://localhost/rows.csv?access_token=MadeUp"),
        dict(reward="https://me:MadeUp@localhost/v1"),
        dict(exp_name=SECRET),
        dict(stop=("a", SECRET)),
    ],
    ids=lambda flags: next(iter(flags)),
)
def test_args_reject_secret_without_printing_it(flags):
    with pytest.raises(InputError, match="Export") as error_info:
        grpo.Args(**flags)
    assert "MadeUp" not in str(error_info.value)


def test_args_accept_non_secret_token_and_key_options():
    options = '{"max_num_batched_tokens": 64, "tokenizer": "a/b"}'
    args = grpo.Args(vllm_kwargs=options, system_prompt="Answer as key=value.")
    assert args.vllm_kwargs == options


@pytest.mark.parametrize("user_value, expected", [(None, "1"), ("0", "0")])
def test_vllm_usage_statistics_are_disabled_by_default(user_value, expected):
    with patch.dict(os.environ, {"VLLM_NO_USAGE_STATS": user_value or ""}):
        if user_value is None:
            del os.environ["VLLM_NO_USAGE_STATS"]
        grpo.create_accelerator()
        assert os.environ["VLLM_NO_USAGE_STATS"] == expected


@pytest.fixture(scope="module")
def sampled_run(task, tmp_path_factory):
    directory = tmp_path_factory.mktemp("sampled_run")
    rows = [row | {"answer": row["prompt"][::-1]} for row in toy.read_log(Path(task["dataset"][0]).parent, "prompts")]
    (directory / "letters.json").write_text(json.dumps(rows))
    flags = dict(
        dataset=(str(directory / "letters.json"),),
        reward=(toy.get_reward_spec("has_a"), toy.get_reward_spec("constant")),
    )
    return toy.train(grpo, task, directory / "run", eval_every=2, eval_samples=3, log_samples=2, **flags)


def test_sample_logs_record_reward_parts(sampled_run):
    training, evaluation = toy.read_log(sampled_run, "samples"), toy.read_log(sampled_run, "eval_samples")
    assert len(training) == 2 * 2 * 4 and {row["truncated"] for row in training} == {True, False}
    for row in training + evaluation:
        assert (row["answer"], row["source"]) == (row["prompt"][::-1], "letters")
        assert row["parts"] == {"has_a": "a" in row["completion"], "constant": 0.7}
        assert row["truncated"] == (row["completion_ids"][-1] not in (toy.EOS, toy.END))
    last = [row for row in evaluation if row["step"] == 2]
    assert [row["group"] for row in last] == [0, 1, 2, 3, 0, 0, 0, 1, 1, 1]
    assert len({(row["group"], row["prompt"]) for row in last}) == 4
    assert sum(row["reward"] for row in last if row["greedy"]) / 4 == pytest.approx(
        toy.read_log(sampled_run)[2]["eval/reward"]
    )


def test_show_prints_step_without_importing_torch(sampled_run):
    program = "import sys; from plainrl.cli.show import main; main(sys.argv[1:]); assert 'torch' not in sys.modules"
    output = toy.run_python_process("-c", program, sampled_run, "--step", "1")
    assert re.findall("=== (.*)", output) == ["Step 1, group 0 (letters)", "Step 1, group 1 (letters)"]
    assert output.count("constant 0.7") == 8 and output.count("answer: ") == 2 and "truncated" in output


def test_show_prints_evaluations_and_reports_missing_step(sampled_run, tmp_path, capsys):
    for flags in (["--eval"], ["--step", "0"]):
        show.main([str(sampled_run), *flags])
        assert capsys.readouterr().out.count("greedy") == 4
    with pytest.raises(InputError, match=r"no step 9\. It has 1 to 2"):
        show.main([str(sampled_run), "--step", "9"])
    with pytest.raises(InputError, match="no samples"):
        show.main([str(tmp_path)])


def test_show_sorts_and_escapes_v1_samples(tmp_path, capsys):
    shared = {"step": 3, "group": 0, "prompt": [{"role": "user", "content": "é\a"}], "advantage": 0}
    texts = {None: "unscored", -1: "\x1b[2J\r\u202e\ud800", 2: "best\n--- reward 9"}
    rows = [json.dumps(shared | {"reward": reward, "completion": text}) + "\n" for reward, text in texts.items()]
    (tmp_path / "samples.jsonl").write_text("".join(rows) + '{"step": 4, "gro')
    show.main([str(tmp_path)])
    assert capsys.readouterr().out.splitlines() == [
        "=== Step 3, group 0",
        r"  > user: é\x07",
        "--- reward 2, advantage 0",
        "    best",
        "    --- reward 9",
        "--- reward -1, advantage 0",
        r"    \x1b[2J\r\u202e\ud800",
        "--- reward none, advantage 0",
        "    unscored",
    ]


def test_tracker_resumes_wandb_run_and_logs_no_secrets(task, tmp_path, monkeypatch, capfd):
    import wandb

    for name in ("HF_TOKEN", "JUDGE_API_KEY", "MY_PASSWORD"):
        monkeypatch.setenv(name, SECRET)
    monkeypatch.setenv("WANDB_API_KEY", "MadeUp" + "0" * 34)
    rows = toy.read_log(Path(task["dataset"][0]).parent, "prompts")
    chats = [{"prompt": [{"role": "user", "content": row["prompt"] + " k"}]} for row in rows]
    (tmp_path / "chats.json").write_text(json.dumps(chats))
    task = task | dict(dataset=(*task["dataset"], str(tmp_path / "chats.json")), track=True, eval_every=5)
    try:
        directory = toy.train(grpo, task, tmp_path / "run", steps=1, resume=True)
        with patch.object(grpo.RunDirectory, "finish", side_effect=KeyboardInterrupt), pytest.raises(KeyboardInterrupt):
            toy.train(grpo, task, directory, steps=2, resume=True)
        assert wandb.run is None  # so a process that exits immediately has sent its last rows
    finally:
        wandb.teardown()
    records = list(directory.glob("wandb/offline-run-*/*.wandb"))
    assert {path.name for path in records} == {f"run-{read_config(directory)['wandb_id']}.wandb"}
    assert all(b"eval/reward" in path.read_bytes() and b"grad_norm" in path.read_bytes() for path in records)
    tables = [json.loads(path.read_text()) for path in directory.glob("wandb/offline-run-*/files/media/table/samples*")]
    assert {row[0].endswith(" k") for table in tables for row in table["data"]} == {True, False}
    assert {len(table["data"]) for table in tables} == {16} and list(
        directory.glob("wandb/offline-run-*/files/grpo.py")
    )
    assert not [path for path in directory.rglob("*") if path.is_file() and b"MadeUp" in path.read_bytes()]
    assert "MadeUp" not in "".join(capfd.readouterr())
