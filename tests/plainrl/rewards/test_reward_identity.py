"""What a run records about a reward, beyond its name and its files."""

from functools import partial
from pathlib import Path

import pytest

from plainrl.rewards.identity import get_reward_identity

EXAMPLES = Path(__file__).parents[3] / "examples"


@pytest.mark.parametrize("spec", ["judge", "judge-rank@sums", f"{EXAMPLES}/judge_reward.py:judge"])
def test_identity_has_judge_model_and_options_but_no_key(spec, monkeypatch):
    monkeypatch.setenv("JUDGE_MODEL", "grader")
    monkeypatch.setenv("JUDGE_API_KEY", "placeholder")
    monkeypatch.setenv("JUDGE_OPTIONS", '{"max_tokens": 9, "api_key": "placeholder"}')
    assert get_reward_identity(spec) == {"judge_model": "grader", "judge_options": {"max_tokens": 9}}
    assert get_reward_identity("math") == get_reward_identity(f"{EXAMPLES}/coin_flip_reward.py:coin_flip") == {}


@pytest.mark.parametrize(
    "source",
    [
        "def f(completions): return [VALUE]",
        "f = lambda completions: [VALUE]",
        "def f(completions, scale=VALUE): return [scale]",
        "SCALE = VALUE\ndef f(completions): return [SCALE]",
        "def helper(): return VALUE\ndef f(completions): return [helper()]",
        "def create(scale): return lambda completions: [scale]\nf = create(VALUE)",
        "f = partial(lambda completions, scale: [scale], scale=VALUE)",
        "class f:\n def __call__(self, completions): return [VALUE]",
        "class F:\n def __init__(self, scale): self.scale = scale\n def __call__(self): ...\nf = F(VALUE)",
    ],
)
def test_identity_of_callable_changes_only_with_definition(source):
    def define_reward(value):
        namespace = {"__name__": "notebook", "partial": partial}
        exec(source.replace("VALUE", str(value)), namespace)
        return namespace["f"]

    first, repeated, edited = (get_reward_identity(define_reward(value)) for value in (1, 1, 2))
    assert first == repeated != edited


def test_identity_of_callable_ignores_state():
    call_count, history = 0, []

    def count_calls(completions):
        nonlocal call_count
        call_count += 1
        history.append(completions)

    before = get_reward_identity(count_calls)
    count_calls([])
    assert get_reward_identity(count_calls) == before
