"""Per-turn credit assignment, group filtering, dataset environments, tools, and agents in the lab."""

import json
import math
import os
import re
import sys
from statistics import fmean

import pytest
import torch
from test_multi_turn import in_process_backend, start_environment, task  # noqa: F401

import plainrl.cli
import toy
from examples import search_task
from plainrl import InputError
from plainrl.cli import show
from plainrl.data import Prompt
from plainrl.environments.doors import Doors
from plainrl.environments.search import Corpus, Search
from plainrl.sandbox import UNCONFINED_ENV_VAR
from toy_environments import send_actions
from utils.completions import Turn
from utils.episodes import Task
from utils.segments import split_segments
from variants import archer, multi_turn, turn_ppo

# ruff: noqa: F811


def build_episode(rewards, states="", group=0):
    turns = [Turn("", "", (k, k + 1), reward) for k, reward in enumerate(rewards)]
    ones = [1] * len(turns)
    return multi_turn.Episode(Prompt([1], {}, ""), group, ids=ones, logprobs=ones, turns=turns, states=list(states))


GROUP = [build_episode([0, 0, 1], "xxy"), build_episode([0, 1], "xy"), build_episode([0, 0, 0], "xyy")]


def compute_advantages(episodes, **flags):
    return multi_turn.compute_turn_advantages(episodes, multi_turn.Args(gamma=0.9, **flags))


# The formulas


def test_rebn_matches_formula():
    expected = [0.5195, 0.7195, 0.9418, 0.7195, 0.9418, -1.2807, -1.2807, -1.2807]
    assert compute_advantages(GROUP, credit="rebn") == pytest.approx(expected, abs=1e-4)
    assert compute_advantages([build_episode([0.1])] * 7, credit="rebn", group_size=1) == [0] * 7


def test_gigpo_matches_formula_within_each_group():
    expected = [0.4908, 0.5808, 0.8333, 0.5808, 0.8333, -1.3192, -1.1667, -1.1667]
    others = [build_episode([5], "x", group=1), build_episode([3], "z", group=1)]
    assert compute_advantages(GROUP + others, credit="gigpo") == pytest.approx([*expected, 1, -1], abs=1e-4)


def test_gigpo_matches_grpo_without_anchor_term(accelerator):
    scores, batch = multi_turn.make_episode_batch(GROUP, split_segments(GROUP), multi_turn.Args(), 1)
    actual = multi_turn.broadcast_to_tokens(
        compute_advantages(GROUP, credit="gigpo", anchor_weight=0, gigpo_std=True), split_segments(GROUP)
    )
    torch.testing.assert_close(actual, toy.grpo.compute_advantages(scores, batch, toy.grpo.Args()))


@pytest.mark.parametrize("gae_lambda, expected", [(0.5, [0.0445, 0.41, 0.2]), (1, [0.81 - 0.5, 0.9 - 0.4, 1 - 0.8])])
def test_gae_over_turns(gae_lambda, expected):
    args = turn_ppo.Args(gamma=0.9, gae_lambda=gae_lambda)
    assert turn_ppo.compute_gae([0, 0, 1], [0.5, 0.4, 0.8], args) == pytest.approx(expected)


@pytest.mark.parametrize("fraction, expected_groups", [(0.25, {1}), (0, {1}), (0.5, {0, 1}), (1, {0, 1, 2, 3})])
def test_select_high_variance_groups_keeps_highest_std(fraction, expected_groups):
    groups = [(1, 0, 0, 0), (1, 1, 0, 0), (1, 1, 1, 1), (0.6, 0.4, 0.5, 0.5)]
    episodes = [build_episode([reward], group=group_id) for group_id, group in enumerate(groups) for reward in group]
    assert multi_turn.select_high_variance_groups(episodes, fraction) == [
        e for e in episodes if e.group in expected_groups
    ]


def test_void_episode_has_no_loss_but_counts_in_baseline(accelerator):
    episodes, args = [build_episode([1]), build_episode([0]), build_episode([0])], multi_turn.Args()
    episodes[2].masked = True
    scores, batch = multi_turn.make_episode_batch(episodes, split_segments(episodes), args, 1)
    assert multi_turn.compute_advantages(scores, batch, args).flatten().tolist() == [1, -0.5, 0]


@pytest.mark.parametrize("gamma", [0, 0.5, 1])
@pytest.mark.parametrize("earlier_rewards", [[], [-1, -1], [-3, -3], [5], [5, -1]])
def test_failed_turn_has_lowest_return_and_lowest_total(earlier_rewards, gamma):
    """This also holds if failing would avoid later penalties, or keep an earlier reward."""
    succeeded, failed = (
        [build_episode([-1]), build_episode([-1, -1, 3]), build_episode([2, -0.5])],
        build_episode([*earlier_rewards, math.nan]),
    )
    multi_turn.penalize_failed_episodes([*succeeded, failed])
    returns = [
        value for e in succeeded for value in multi_turn.compute_returns([turn.reward for turn in e.turns], gamma)
    ]
    assert failed.turns[-1].reward <= min(returns) and failed.total <= min(e.total for e in succeeded)


@pytest.mark.parametrize("script", [multi_turn, turn_ppo])
def test_default_token_limits_are_small_only_for_built_in_games(script, tmp_path):
    def get_limits(environment, context):
        model = toy.make_model(tmp_path / str(context), max_position_embeddings=context)
        args = script.Args(model=model, environment=environment)
        return args.max_prompt_tokens, args.max_new_tokens, args.max_episode_tokens

    assert get_limits("custom.py", 32768) == (4096, 512, 4096) and get_limits("custom.py", 2048) == (1024, 128, 1024)
    assert get_limits("calculator", 32768) == (512, 20, 256)


def test_max_turns_follows_schedule_and_evaluation_uses_final_limit(task, tmp_path):
    args = multi_turn.Args(early_max_turns=(10, 20), max_turns=30)
    assert [multi_turn.get_max_turns(step, args) for step in (100, 101, 999)] == [10, 20, 30]
    settings = dict(early_max_turns=(1, 2), horizon_steps=1, steps=3, eval_every=9, eval_samples=4, learning_rate=0)
    toy.train(multi_turn, task, tmp_path, **settings)
    rows = toy.read_log(tmp_path, "eval_samples") + toy.read_log(tmp_path, "samples")
    assert [max(len(row["turns"]) for row in rows if row["step"] == step) for step in range(3)] == [3, 1, 2]


ENDLESS_ENVIRONMENT = """
class Endless:
    def reset(self, seed):
        return "a", {{}}

    def step(self, action):
        return "a " * {word_count}, 0, False, False, {{}}
"""


@pytest.mark.parametrize(
    "script, word_count, flag, eval_every",
    [(multi_turn, 1, "max_turns", 1), (turn_ppo, 1, "max_turns", 0), (archer, 5000, "max_episode_tokens", 0)],
)
def test_default_limit_that_truncates_all_episodes_is_rejected(script, word_count, flag, eval_every, task, tmp_path):
    (tmp_path / "endless.py").write_text(ENDLESS_ENVIRONMENT.format(word_count=word_count))
    flags = {"environment": str(tmp_path / "endless.py"), flag: 0, "eval_every": eval_every, "prompts_per_step": 1}
    with pytest.raises(InputError, match=f"truncated by the default --{flag.replace('_', '-')}"):
        toy.train(script, task, tmp_path / "run", **flags)


def test_explicit_limit_counts_as_truncation_and_is_named(task, tmp_path, capsys):
    flags = dict(environment="doors", max_turns=3, steps=1, eval_every=1)
    [first, last] = toy.read_log(toy.train(multi_turn, task, tmp_path, **flags))
    assert first["eval/truncated_fraction"] == last["truncated_fraction"] == 1
    assert capsys.readouterr().err.count("--max-turns 3 truncated 4 of 4 episodes") == 1


# Training runs


@pytest.mark.parametrize(
    "script, flags",
    [(multi_turn, dict(credit="rebn")), (multi_turn, dict(credit="gigpo", keep_groups=0.5)), (turn_ppo, {})],
)
def test_gradient_uses_turn_advantages_and_excludes_void_episodes(script, flags, task, tmp_path):
    settings = dict(
        environment=toy.get_environment_spec("Informative"), steps=1, update_epochs=1, loss_aggregation="token"
    )
    [actual] = toy.record_gradients(script, task, tmp_path, **settings, **flags)
    model, rows = toy.load_model(task["model"]), toy.read_log(tmp_path, "samples")
    trained = [row for row in rows if not row["extras"]["void"]]
    assert 0 < len(trained) < len(rows) == 16 * flags.get("keep_groups", 1)
    assert not any("c" in turn["action"] for row in rows for turn in row["turns"][:-1])
    assert any(len({turn["advantage"] for turn in row["turns"]}) > 1 for row in trained)
    tokens = sum(sum(row["sampled"]) for row in trained)
    for row in trained:
        logprobs = toy.compute_reference_logprobs(model, row["prompt_ids"], row["completion_ids"])
        (-sum(turn["advantage"] * logprobs[slice(*turn["span"])].sum() for turn in row["turns"]) / tokens).backward()
    expected = torch.cat([p.grad.flatten() for p in model.parameters()])
    toy.assert_same_gradients([actual[: len(expected)]], [expected])  # the critic's gradient comes last


def test_critic_regresses_return_at_token_before_each_turn(task, tmp_path):
    """The head starts at zero, so only it has a gradient: the mean over turns of -G times the last hidden state."""
    [actual] = toy.record_gradients(turn_ppo, task, tmp_path, steps=1, update_epochs=1, gamma=0.5, gae_lambda=1)
    backbone, terms = toy.load_model(task["model"]).base_model, []
    for row in toy.read_log(tmp_path, "samples"):
        states = backbone(torch.tensor([row["prompt_ids"] + row["completion_ids"]]))[0][0, len(row["prompt_ids"]) - 1 :]
        returns = multi_turn.compute_returns([turn["reward"] for turn in row["turns"]], 0.5)
        terms += [-value * states[turn["span"][0]] for value, turn in zip(returns, row["turns"])]
    toy.assert_same_gradients([actual[-32:]], [torch.stack(terms).mean(0)])


def test_info_sets_metrics_and_states_and_show_prints_turns(task, tmp_path, capsys):
    settings = dict(environment=toy.get_environment_spec("Informative"), credit="gigpo", mask_void_turns=False, steps=1)
    toy.train(multi_turn, task, tmp_path, **settings)
    rows, [metrics] = toy.read_log(tmp_path, "samples"), toy.read_log(tmp_path)
    assert 0 < metrics["reward/won"] == fmean("b" in row["turns"][-1]["action"] for row in rows) < 1
    assert metrics["reward/count"] == metrics["turns"] and not {"reward/note", "reward/state"} & metrics.keys()
    assert any("c" in turn["action"] for row in rows for turn in row["turns"][:-1])
    states = [(row["group"], k) for row in rows for k in range(len(row["turns"]))]
    assert metrics["lone_turn_fraction"] == fmean(states.count(state) == 1 for state in states)

    show.main([str(tmp_path)])
    turn = next(row["turns"][1] for row in rows if len(row["turns"]) > 1 and row["turns"][1]["action"])
    summary = f"reward {turn['reward']:.4g}, advantage {turn['advantage']:.4g}"
    assert f"    > {turn['observation']}\n    turn 2: {summary}\n      {turn['action']}\n" in capsys.readouterr().out


def test_environment_receives_rows_and_reward_scores_last_turn(task, variant_task, tmp_path):
    task |= dict(
        environment=toy.get_environment_spec("ShowsRow"), dataset=variant_task["dataset"], max_prompt_tokens=32
    )
    task |= dict(
        reward=(toy.get_reward_spec("has_a"),), max_episode_tokens=32, eval_every=9, eval_prompts=None, resume=True
    )
    toy.train(multi_turn, task, tmp_path / "resumed", steps=3, eval_every=3)
    uninterrupted = toy.train(multi_turn, task, tmp_path / "uninterrupted", steps=4, eval_every=3)
    assert toy.read_run_results(
        toy.train(multi_turn, task, tmp_path / "resumed", steps=4, eval_every=3)
    ) == toy.read_run_results(uninterrupted)
    trained, held_out = toy.read_log(uninterrupted, "samples"), toy.read_log(uninterrupted, "eval_samples")
    prompts = [{row["prompt"] for row in rows} for rows in (trained, held_out)]
    assert list(map(len, prompts)) == [16, 4] and set.isdisjoint(*prompts)
    for row in trained:
        answer_reward = float("a" in row["turns"][1]["action"])
        assert [turn["reward"] for turn in row["turns"]] == [0.25, 0.25 + answer_reward] and row[
            "reward"
        ] == 0.5 + answer_reward
        assert (row["parts"], row["answer"], row["source"]) == ({"has_a": answer_reward}, "1", "prompts")
    assert any("a" in row["turns"][0]["action"] and row["reward"] == 0.5 for row in trained)


@pytest.mark.parametrize(
    "flags, message",
    [
        (dict(environment="python"), "needs a --dataset"),
        (dict(environment="doors", dataset=("arithmetic",)), "takes no --dataset"),
        (
            dict(environment=toy.get_environment_spec("Costly"), dataset=("arithmetic",)),
            "unexpected keyword argument 'row'",
        ),
        (dict(environment="search"), "needs a --corpus"),
        (dict(environment="search", dataset=("arithmetic",), corpus="absent.jsonl"), "cannot read absent.jsonl"),
        (dict(environment="search", dataset=("arithmetic",), corpus="examples/one_example.jsonl"), "needs `contents`"),
        (dict(reward=("math",)), "Add --dataset, or remove --reward"),
        (dict(early_max_turns=(4,)), "from 1 to --max-turns"),
        (dict(max_episode_tokens=32, eval_max_new_tokens=40), "--max-episode-tokens is 32; make it at least 40"),
        (dict(group_size=1), "--group-size is 1"),
    ],
)
def test_invalid_input_raises_before_model_loads(flags, message, task, tmp_path, monkeypatch):
    monkeypatch.chdir(toy.ROOT)
    monkeypatch.setattr(multi_turn, "load_model", None)
    with pytest.raises(InputError, match=message):
        toy.train(multi_turn, task, tmp_path, **flags)


# The tools


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def run_first_turns(task, actions, **flags):
    """Return a task's first observation, and the result of each action as the first turn of an episode."""
    args = multi_turn.Args(**task | flags)
    tokenizer = multi_turn.load_tokenizer(args)
    env = start_environment(args, tokenizer)
    first = multi_turn.Tasks(args, tokenizer, {}).get_task(0)
    (_, result), *_ = env.reset(dict.fromkeys(range(len(actions)), Task(0, first.prompt)))
    return result.observation, send_actions(env, dict(enumerate(actions)))


def test_bm25_scores_match_formula(tmp_path):
    rows = [{"contents": text} for text in ("red fox", "red red hen", "blue hen")]
    corpus = Corpus(write_rows(tmp_path / "corpus.jsonl", rows))
    scores = 1.9 * corpus.index.get_scores(["red", "hen"])  # bm25s omits this constant factor
    assert scores.tolist() == pytest.approx([0.4831, 1.0406, 0.4831], abs=1e-4)


def test_search_finds_passages_in_scripts_without_spaces(tmp_path):
    passages = {
        "首都": "中国的首都是北京。",
        "タワー": "東京タワーは高い。",
        "ประเทศไทย": "เมืองหลวงของประเทศไทย",
        "서울": "서울은 크다",
    }
    corpus = Corpus(write_rows(tmp_path / "corpus.jsonl", [{"contents": f"T\n{text}"} for text in passages.values()]))
    assert [corpus.search(query) for query in passages] == [f"Doc 1(Title: T) {text}" for text in passages.values()]


@pytest.mark.parametrize(
    "ground_truth, correct, incorrect",
    [
        ("3.5", "3.5.", "35"),
        ("3,5", "3, 5", "35"),
        ("-5", "\N{MINUS SIGN}5", "5"),
        ("1/2", "½", "12"),
        ("0.5", "(0.5)", "05"),
        ("1,000", "$1000", "1.000"),
        ("1990-95", "1990\N{EN DASH}95", "199095"),
        ("C#", "c#.", "C"),
        ("C++", "c++", "C"),
        ("O'Neill", "O\N{RIGHT SINGLE QUOTATION MARK}Neill", "Neill"),
        ("北京", "北京。", "北"),
    ],
)
def test_search_ignores_only_insignificant_punctuation(ground_truth, correct, incorrect):
    search = Search(None)
    search.reset(0, {"prompt": "?", "answer": ground_truth})
    assert [search.step(f"<answer>{answer}</answer>")[1] for answer in (correct, incorrect)] == [1, 0]


def test_search_task_corpus_answers_questions_and_splits_share_no_names(tmp_path):
    search_task.main(tmp_path / "people")
    train, test, demonstrations = (
        toy.read_log(tmp_path / "people", name) for name in ("train", "test", "demonstrations")
    )
    names = [row[key] for row in train + test for key in ("person", "answer")]
    assert len(set(names)) == 1200 and set(names).isdisjoint(re.findall(r"\w+", str(demonstrations)))
    corpus, blank = (Corpus(str(tmp_path / "people" / name)) for name in ("corpus.jsonl", "blank.jsonl"))
    for row in test:
        sentence = search_task.FACTS[row["question"].replace(row["person"], "{}")].format(row["answer"])
        assert sentence in corpus.search(row["person"]) and not blank.search(row["question"])


def test_search_retrieves_passages_and_grades_answer(task, tmp_path):
    passages = ["Zorn\nA town on the Quell.", "Quell\nThe Quell is a river.", "Long\n" + "word " * 999, "Moss\nA hill."]
    flags = dict(environment="search", corpus=write_rows(tmp_path / "c.jsonl", [{"contents": p} for p in passages]))
    flags["dataset"] = (write_rows(tmp_path / "q.jsonl", [{"question": "Zorn?", "answer": "The Quell"}]),)
    searches = [f"<search>{query}</search><answer>Quell</answer>" for query in ("QUELL?", "absent", "", "word")]
    actions = [*searches, "Quell", "so <answer> quell. </answer>", "<answer>Quell or Moss</answer>"]
    first, results = run_first_turns(task, actions, **flags)
    found, *empty_results, long, reminder = (result.observation for result in results[:5])
    assert first.startswith("Zorn?") and reminder in first
    expected = "Doc 1(Title: Quell) The Quell is a river.\nDoc 2(Title: Zorn) A town on the Quell."
    assert found == f"<information>{expected}</information>" and empty_results == ["<information></information>"] * 2
    assert len(long) < 2100 and long.endswith("</information>")
    assert [(result.reward, result.done) for result in results] == [(0, False)] * 5 + [(1, True), (0, True)]
    assert multi_turn.Args(**flags).stop == ("</search>", "</answer>")


@pytest.mark.skipif(os.environ.get(UNCONFINED_ENV_VAR) == "1", reason="the sandbox is disabled")
def test_python_tool_runs_in_sandbox(task, tmp_path):
    programs = [
        "print(6 * 7)",
        f"open({str(tmp_path / 'new')!r}, 'w')",
        "import time; time.sleep(60)",
        "print('x' * 9999)",
    ]
    actions = [*(f"So:\n```python\n{program}\n```" for program in programs), "It is 42.", "```python\nprint("]
    _, results = run_first_turns(task, actions, environment="python", dataset=("arithmetic",), tool_timeout=1)
    product, denied, slow, long, answer, unclosed = results
    assert product.observation == "```output\n42\n```" and len(long.observation) < 2100
    assert "FileNotFoundError" in denied.observation and not (tmp_path / "new").exists()
    assert "passed a limit" in slow.observation and [result.done for result in results] == [False] * 4 + [True] * 2
    assert (answer.numeric_info["void"], unclosed.numeric_info["void"]) == (0, 1)


def test_python_tool_answer_gets_dataset_default_reward(task, variant_task, tmp_path):
    settings = dict(environment="python", dataset=variant_task["dataset"], max_prompt_tokens=64, max_episode_tokens=32)
    model = toy.make_model(tmp_path / "model")
    tokenizer = tmp_path / "model" / "tokenizer.json"
    tokenizer.write_text(tokenizer.read_text().replace('"k"', '"1"'))
    rows = toy.read_log(toy.train(multi_turn, task, tmp_path / "run", model=model, steps=1, **settings), "samples")
    assert {row["reward"] for row in rows} == {0, 1}
    assert all(row["reward"] == row["parts"]["math"] <= ("1" in row["completion"]) for row in rows)


# The lab


def test_doors_rewards_sum_to_one_for_correct_actions():
    game = Doors()
    state, _ = game.reset(seed=5)
    assert [game.step(action)[:2] for action in ("+1", "", str(game.CORRECT_DOORS[int(state)] + 1))] == [(state, 0)] * 3
    rewards, done = [], False
    while not done:
        state, reward, done, *_ = game.step(str(game.CORRECT_DOORS[int(state)] + 8))
        rewards.append(reward)
    assert rewards == [1 / 12] * 12


def test_agent_learns_in_lab(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    flags = ["--steps", "20", "--eval-every", "20", "--eval-prompts", "20", "--save-every", "0"]
    plainrl.cli.run_in_lab(["multi_turn", *flags, "--run-dir", str(tmp_path)])
    first, *_, last = toy.read_log(tmp_path)
    assert first["eval/reward"] < 0.1 and last["eval/reward"] > 0.35
