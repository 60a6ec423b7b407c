"""`plainrl chat`, on runs of the lab's model."""

import io
import shutil
import sys

import pytest

import grpo
import plainrl.cli
import toy
from plainrl.cli.lab import LAB_DIRECTORY
from supervised import reward_model, sft

SYSTEM_PROMPT = "+1"
ROWS = [
    {"messages": [{"role": "user", "content": "1 +2"}, {"role": "assistant", "content": "5 5"}]},
    {"messages": [{"role": "user", "content": "2 +2"}, {"role": "assistant", "content": "6"}]},
]
ROWS[0]["messages"] += [{"role": "user", "content": "2 +2"}, {"role": "assistant", "content": "7"}]
LAB_FLAGS = dict(model=LAB_DIRECTORY / "model", steps=1, eval_every=0)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """A run whose model has memorised two conversations."""
    flags = dict(
        dataset=ROWS, system_prompt=SYSTEM_PROMPT, steps=25, prompts_per_step=2, learning_rate=3e-3, save_every=0
    )
    return toy.train(sft, LAB_FLAGS, tmp_path_factory.mktemp("run"), **flags)


@pytest.fixture
def chat(monkeypatch, capsys):
    def run_chat(stdin_text, *arguments):
        capsys.readouterr()
        monkeypatch.setattr(sys, "path", list(sys.path))
        monkeypatch.setattr(sys, "stdin", io.StringIO(stdin_text))
        plainrl.cli.main(["chat", *map(str, arguments)])
        return capsys.readouterr()

    return run_chat


def test_chat_keeps_history_until_empty_line(run, chat):
    assert chat("1 +2\n2 +2\n\n2 +2\n", run).out == "5 5\n7\n6\n"


def test_chat_before_finds_relative_model_path_from_another_directory(chat, tmp_path, monkeypatch):
    monkeypatch.chdir(LAB_DIRECTORY)
    toy.train(sft, LAB_FLAGS, tmp_path, model="model", dataset=ROWS, prompts_per_step=1)
    monkeypatch.chdir(tmp_path.parent)
    assert chat("1 +2\n", tmp_path, "--before").out.startswith("before:\n    1 +2")


def test_chat_before_matches_initial_evaluation_with_system_prompt(run, chat, tmp_path):
    flags = dict(steps=0, eval_every=1, eval_dataset=[{"prompt": "2 +2", "answer": "4"}], max_new_tokens=20)
    flags |= dict(dataset=flags["eval_dataset"], reward=toy.get_reward_spec("has_a"), sampler="torch")
    runs = [
        toy.train(grpo, LAB_FLAGS | flags, tmp_path / str(i), system_prompt=text)
        for i, text in enumerate([SYSTEM_PROMPT, ""])
    ]
    prompted, unprompted = (toy.read_log(directory, "eval_samples")[0]["completion"] for directory in runs)
    assert prompted != unprompted
    output = chat("2 +2\n", run / "model", "--before", "--max-new-tokens", 20).out
    assert output == f"before:\n    {prompted}\nafter:\n    6\n"


def test_chat_reports_long_prompt_and_truncated_reply(run, chat):
    output = chat("1 " * 200 + "\n1 +2\n", run, "--max-new-tokens", 1)
    assert output.out == "5\n" and "limit of 127 tokens" in output.err and "truncated" in output.err


def test_chat_rejects_invalid_arguments(run, chat, tmp_path):
    pairs = [{"prompt": "1", "chosen": "2", "rejected": "3"}]
    reward_model_run = toy.train(reward_model, LAB_FLAGS, tmp_path / "scorer", dataset=pairs)
    unsaved = shutil.copytree(run, tmp_path / "unsaved", ignore=shutil.ignore_patterns("model"))
    for arguments, message in [
        ([tmp_path / "nowhere"], "no saved model"),
        ([unsaved], "no saved model"),
        ([reward_model_run], "is a reward model"),
        ([run, "--temperature", "nan"], "--temperature"),
    ]:
        with pytest.raises(SystemExit, match=f"^error: .*{message}"):
            chat("1 +2\n", *arguments)
