"""Samples store each token's text, log-prob and advantage, within a size cap."""

import random
from statistics import fmean
from types import SimpleNamespace

import pytest
import transformers

import grpo
import ppo
import toy
from plainrl.data import Prompt
from plainrl.runs import samples
from utils.completions import Completion


@pytest.fixture(scope="module")
def tokenizer():
    return transformers.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")


def create_run(directory, tokenizer, log_samples):
    return SimpleNamespace(
        directory=directory, tokenizer=tokenizer, args=SimpleNamespace(log_samples=log_samples, steps=9)
    )


def create_completions(group_count, group_size):
    prompt = Prompt([1], {"prompt": "?"}, "rows")
    groups = [group for group in range(group_count) for _ in range(group_size)]
    return [Completion(prompt, group, ids=[100] * 20, logprobs=[-1.0] * 20) for group in groups]


def test_decoded_tokens_concatenate_to_decoded_text(tokenizer):
    rng = random.Random(0)
    pieces = ["word", " ", "\n", "é", "数学", "🙂", "<|im_end|>", "12", "\ufffd"]
    for _ in range(300):
        ids = tokenizer.encode("".join(rng.choices(pieces, k=8)))
        ids = [token_id for token_id in ids if rng.random() < 0.9]  # leaves incomplete characters
        tokens = samples.decode_tokens(tokenizer, ids)
        assert len(tokens) == len(ids) and "".join(tokens) == tokenizer.decode(ids)
    *partial_tokens, last = samples.decode_tokens(tokenizer, tokenizer.encode("🙂"))
    assert set(partial_tokens) == {""} and last == "🙂"


@pytest.mark.parametrize("script", [grpo, ppo], ids=["grpo", "ppo"])
def test_token_values_agree_with_metrics_and_mean_advantage(script, task, tmp_path):
    run = toy.train(script, task, tmp_path, steps=1)
    rows = toy.read_log(run, "samples")
    assert all(len(row["tokens"]) == len(row["logprobs"]) == len(row["completion_ids"]) for row in rows)
    entropy = -fmean(logprob for row in rows for logprob in row["logprobs"])
    assert entropy == pytest.approx(toy.read_log(run)[0]["entropy"], abs=1e-3)
    varying_rows = [row for row in rows if "token_advantages" in row]
    assert bool(varying_rows) == (script is ppo)
    for row in varying_rows:
        assert fmean(row["token_advantages"]) == pytest.approx(row["advantage"], abs=1e-3)


@pytest.mark.parametrize("log_samples", [4, -1])
def test_training_log_keeps_entire_groups_within_cap(log_samples, tokenizer, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(samples, "INITIAL_BYTES", 8000)
    monkeypatch.setattr(samples, "BYTES_PER_STEP", 500)
    run = create_run(tmp_path, tokenizer, log_samples)
    row_counts = []
    for step in range(1, 21):
        row_counts.append(len(samples.write_training_samples(run, step, create_completions(5, 2), [0.0] * 10)))
        assert ((tmp_path / "samples.jsonl").stat().st_size <= 8000 + 500 * step) == (log_samples > 0) or step == 1
    assert (row_counts[0], set(row_counts[5:])) == ((8, {0, 2}) if log_samples > 0 else (10, {10}))
    assert capsys.readouterr().err.count("size cap") == (log_samples > 0)


def test_evaluation_keeps_every_greedy_row_beyond_cap(tokenizer, tmp_path, monkeypatch):
    monkeypatch.setattr(samples, "EVALUATION_BYTES", 2000)
    run = create_run(tmp_path, tokenizer, 4)
    rows = samples.write_evaluation_samples(run, 0, create_completions(6, 1), create_completions(6, 2))
    assert [(row["group"], "tokens" in row) for row in rows if row["greedy"]] == [(i, i < 2) for i in range(6)]
    assert [row["group"] for row in rows if not row["greedy"]] == [0, 0]
