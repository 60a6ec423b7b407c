"""examples/agents/gem_environment.py against the real package, which `make test` installs in .venv-gem."""

import json
import os
import runpy
import sys
from pathlib import Path
from unittest.mock import MagicMock

import pytest

import toy
from plainrl import InputError, cli
from utils.episodes import Task, Tasks, load_environment
from variants import multi_turn

EXAMPLE = toy.ROOT / "examples/agents/gem_environment.py"
GEM_DIRECTORY = Path(os.environ.get("PLAINRL_TEST_GEM", toy.ROOT / ".venv-gem"))
needs_gem = pytest.mark.skipif(not (GEM_DIRECTORY / "gem").exists(), reason="GEM is not installed")


def load_example(environment_id):
    args = multi_turn.Args(environment=f"{EXAMPLE}:{environment_id}")
    tokenizer = multi_turn.load_tokenizer(args)
    return load_environment(args, tokenizer, Tasks(args, tokenizer, {}))


@pytest.fixture
def gem(monkeypatch):
    """The host is a new interpreter with this sys.path, so only it imports GEM and the versions that GEM pins."""
    monkeypatch.setattr(sys, "path", [str(GEM_DIRECTORY), *sys.path])


@needs_gem
def test_sudoku_shows_board_and_is_determined_by_seed(gem):
    env = load_example("game:Sudoku-v0-easy")
    first, repeated, other = (prompt.text for prompt, _ in env.reset({0: Task(1), 1: Task(1), 2: Task(2)}))
    assert first == repeated != other and all(f"\nR{row} " in first for row in range(1, 5))
    texts = [r"\boxed{1 1 1}", "I pass."]
    move, no_move = env.step({i: (text, env.tokenizer.encode(text), None) for i, text in enumerate(texts)})
    assert "\nR4 " in move.observation and not move.done and not move.error
    assert (no_move.reward, no_move.done) == (-0.1, True)


@needs_gem
def test_example_rejects_environment_that_executes_model_output(gem, monkeypatch):
    monkeypatch.delenv("PLAINRL_UNCONFINED", raising=False)
    with pytest.raises(InputError, match="outside the sandbox"):
        load_example("rg:spiral_matrix")


@needs_gem
def test_stored_gem_run_resumes_with_example(gem, task, tmp_path):
    flags = dict(model=task["model"], environment=f"{EXAMPLE}:game:GuessTheNumber-v0-easy", max_turns=2, eval_every=0)
    flags |= dict(steps=1, prompts_per_step=1, group_size=2, max_new_tokens=2, run_dir=str(tmp_path))
    path = multi_turn.train(multi_turn.Args(**flags)) / "config.json"
    config = json.loads(path.read_text())
    config["args"]["environment"] = "gem:game:GuessTheNumber-v0-easy"
    path.write_text(json.dumps(config))
    cli.main(["resume", str(tmp_path), "--steps", "2"])
    assert [row["step"] for row in toy.read_log(tmp_path)] == [1, 2]


def test_format_observation_returns_tool_message_for_tool_output(monkeypatch):
    monkeypatch.setitem(sys.modules, "gem", MagicMock())
    format_observation = runpy.run_path(str(EXAMPLE))["format_observation"]
    info = {"prefix": "before", "suffix": "after", "use_tool": True}
    assert format_observation("reply\n", info) == [{"role": "tool", "content": "before\nreply\nafter"}]
