"""multi_turn.py with --agent and --tools, through the episodes' processes."""

import pytest

import toy
from plainrl import InputError
from variants import multi_turn

AGENT = str(toy.ROOT / "tests/toy_agent.py")


def test_agent_trains_reproducibly_on_every_call_at_run_temperature(task, tmp_path):
    task = task | dict(agent=AGENT, reward=(), max_turns=3, temperature=0.7, prompts_per_step=2, update_epochs=1)
    first, second = (toy.train(multi_turn, task, tmp_path / name) for name in ("first", "second"))
    assert toy.read_log(first, "samples") == toy.read_log(second, "samples")
    for row in toy.read_log(first):
        assert (row["reward/calls"], row["segments_per_episode"], row["truncated_fraction"]) == (3, 2, 1)
        assert row["failed_fraction"] == 0 and row["grad_norm"] > 0 and row["sampler_logprob_gap"] < 1e-4


def test_tool_without_docstring_is_reported_at_startup(task, tmp_path):
    (path := tmp_path / "tools.py").write_text("def add(a: int, b: int): ...")
    with pytest.raises(InputError, match=r"failed to start: add: .* no docstring.* rename it to _add"):
        toy.train(multi_turn, task, tmp_path / "run", tools=(str(path),))
