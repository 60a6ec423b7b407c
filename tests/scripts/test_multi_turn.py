"""Episodes of several turns: their tokens, their limits, and environments that fail."""

import itertools
import json
import math
import random
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch
import transformers

import grpo
import toy
from examples import tool_environment
from plainrl import InputError
from plainrl.data import ChatFormat
from plainrl.data.segments import CallEncoder
from plainrl.environments import environment as environments
from plainrl.environments import host
from plainrl.environments.calculator import Calculator
from plainrl.environments.guessing_game import GuessingGame
from toy_children import has_ended, wait_until
from toy_environments import send_actions
from utils.episodes import FIRST_TRAINING_SEED, Task, Tasks, load_environment
from utils.tokenization import StopCriteria
from variants import multi_turn


@pytest.fixture(autouse=True, scope="module")
def in_process_backend():
    """Run the environments that never fail in this process, like the built-in ones, which is much faster."""
    subprocess_backend = environments.SubprocessBackend

    def create_backend(spec, options, keeps_history, *arguments):
        if not str(spec).endswith(("Chatty", "OneTurn", "Wordy", "Informative", "ShowsRow")):
            return subprocess_backend(spec, options, keeps_history, *arguments)
        create_episode, has_reward = host.load_episode_factory(spec, options, keeps_history)
        backend = environments.InProcessBackend(create_episode, map)
        backend.has_reward = has_reward
        return backend

    with patch.object(environments, "SubprocessBackend", create_backend):
        yield


@pytest.fixture
def task(variant_task):
    return toy.build_args(multi_turn, variant_task)


def load_toy_environment(task, name, **changes):
    args = multi_turn.Args(**task | dict(environment=toy.get_environment_spec(name)) | changes)
    return start_environment(args, multi_turn.load_tokenizer(args))


def start_environment(args, tokenizer):
    return load_environment(args, tokenizer, Tasks(args, tokenizer, {}))


def run_scripted_episode(args, tokenizer, script):
    """Run an episode whose actions are the ids in `script`. Return it, and the context of each request."""
    script, contexts = iter(script), []

    def generate(requests):
        contexts.append(requests[0].ids)
        return [(ids := next(script), [-1.0] * len(ids))]

    sampler = SimpleNamespace(generate=generate, stops=StopCriteria([0, 2]))
    [episode] = multi_turn.EpisodeRunner(sampler, start_environment(args, tokenizer), None, args).run_episodes(
        [Task(0)], 1, random.Random(0)
    )
    return episode, contexts


def split_turns(row):
    """Split a sample's ids into the agent's turns and the observations between them."""
    pairs = itertools.groupby(zip(row["sampled"], row["completion_ids"]), lambda pair: pair[0])
    return [[token for _, token in part] for _, part in pairs]


def test_gradient_comes_only_from_agent_tokens(task, tmp_path):
    [actual] = toy.record_gradients(multi_turn, task, tmp_path, steps=1, update_epochs=1)
    model, rows, [metrics] = toy.load_model(task["model"]), toy.read_log(tmp_path, "samples"), toy.read_log(tmp_path)
    for row in rows:
        others = [other["reward"] for other in rows if other["group"] == row["group"] and other is not row]
        logprobs = toy.compute_reference_logprobs(model, row["prompt_ids"], row["completion_ids"])
        (-(row["reward"] - sum(others) / 3) * logprobs[torch.tensor(row["sampled"]).bool()].mean() / 16).backward()
        assert row["reward"] == sum(toy.WORDS.index("a") in turn for turn in split_turns(row)[::2])
        assert all(reply[:2] == [14, 15] for reply in split_turns(row)[1::2])  # "k l"
    toy.assert_same_gradients([actual], [torch.cat([p.grad.flatten() for p in model.parameters()])])
    assert {len(split_turns(row)) for row in rows} == {1, 3, 5} and metrics["sampler_logprob_gap"] < 1e-5
    assert metrics["generated_tokens"] == sum(sum(row["sampled"]) for row in rows)


def test_single_turn_matches_grpo_with_leave_one_out_baseline(task, variant_task, tmp_path):
    (tmp_path / "one.jsonl").write_text(json.dumps({"prompt": "a b c d"}))
    settings = dict(dataset=(str(tmp_path / "one.jsonl"),), advantage_scale="none", steps=1)
    [expected] = toy.record_gradients(grpo, variant_task, tmp_path / "grpo", **settings)
    settings = dict(environment=toy.get_environment_spec("OneTurn"), update_epochs=1, steps=1)
    toy.assert_same_gradients(toy.record_gradients(multi_turn, task, tmp_path / "loop", **settings), [expected * 4 / 3])


def test_episode_keeps_sampled_ids_and_follows_chat_template(accelerator):
    args, tokenizer = multi_turn.Args(), transformers.AutoTokenizer.from_pretrained(multi_turn.Args.model)
    character_ids = [token for letter in "so 2 * 3" for token in tokenizer(letter).input_ids]
    assert character_ids != tokenizer("so 2 * 3").input_ids
    script = [[*character_ids, 2], tokenizer("4 * 5").input_ids, [*tokenizer("20").input_ids, 2]]
    e, requests = run_scripted_episode(args, tokenizer, script)
    contents = [e.prompt.row["prompt"], "so 2 * 3", "The result is 6. What is your answer?", "4 * 5"]
    contents += ["The result is 20. What is your answer?", "20"]
    messages = [{"role": role, "content": text} for role, text in zip(itertools.cycle(["user", "assistant"]), contents)]
    assert tokenizer.decode(e.prompt.ids + e.ids) + "\n" == tokenizer.apply_chat_template(messages, tokenize=False)
    assert e.ids[: len(character_ids)] == character_ids and all((e.prompt.ids + e.ids)[: len(r)] == r for r in requests)
    assert [e.ids[slice(*turn.span)] for turn in e.turns] == script
    assert [token for index, token in enumerate(e.ids) if index not in e.masked_indices] == list(
        itertools.chain(*script)
    )
    assert [text for turn in e.turns for text in (turn.observation, turn.action)] == contents


@pytest.mark.parametrize("closing, last_id", [("<|im_end|>", 2), (" <|im_end|>", 2), ("<|im_end|>", 0)])
def test_turn_closes_once_for_any_template_and_stop_token(closing, last_id, accelerator):
    args = multi_turn.Args(environment="guessing-game", max_turns=2)
    tokenizer = multi_turn.load_tokenizer(args)
    tokenizer.chat_template = tokenizer.chat_template.replace("<|im_end|>", closing)
    e, _ = run_scripted_episode(args, tokenizer, [[last_id]] * 2)
    assert e.ids[0] == last_id and tokenizer.decode(e.ids[1:]).startswith("\n<|im_start|>user\nThat is not a number")


TOOL_EXAMPLE = dict(environment="examples/tool_environment.py", chat_template="examples/tool_template.jinja")


def test_tool_episode_matches_chat_template(accelerator, monkeypatch):
    monkeypatch.chdir(toy.ROOT)
    args = multi_turn.Args(**TOOL_EXAMPLE)
    tokenizer = multi_turn.load_tokenizer(args)
    warehouse = tool_environment.Warehouse()
    row, _ = warehouse.reset(seed=0)
    count = str(warehouse.stock[warehouse.target_item])
    calls = [{"name": "count_stock", "arguments": {"item": item}} for item in (warehouse.target_item, "moons")]
    script = ["".join(f"<tool_call>{json.dumps(call)}</tool_call>" for call in calls), f"There are {count}."]
    e, _ = run_scripted_episode(args, tokenizer, [[*tokenizer(text).input_ids, 2] for text in script])
    messages = [
        {"role": "user", "content": row["prompt"]},
        {"role": "assistant", "content": "", "tool_calls": [{"function": call} for call in calls]},
        {"role": "tool", "content": count},
        {"role": "tool", "content": warehouse.execute_call("not JSON")},
        {"role": "assistant", "content": f"There are {count}."},
    ]
    expected = tokenizer.apply_chat_template(messages, tools=row["tools"], tokenize=False)
    assert tokenizer.decode(e.prompt.ids + e.ids) + "\n" == expected and "How many of an item" in expected
    assert e.score.total == 1 and len(e.turns) == 2


def test_environment_rejects_template_without_tools(task, tmp_path):
    with pytest.raises(InputError, match="never shows `tools`"):
        toy.train(multi_turn, task, tmp_path, environment=str(toy.ROOT / TOOL_EXAMPLE["environment"]), steps=1)
    tokenizer = transformers.AutoTokenizer.from_pretrained(task["model"])
    tokenizer.chat_template = "{% for m in messages if m.role != 'tool' %}{{ m.content }} {% endfor %}"
    messages = [{"role": role, "content": "a"} for role in ("user", "assistant", "tool")]
    tokenizer.chat_template = tokenizer.chat_template.replace("m.content }}", "m.content }} {{ m.tool_calls }}")
    with pytest.raises(InputError, match=r"omits message 3 \(role 'tool'\)"):
        CallEncoder(ChatFormat(tokenizer)).add_prompt([], messages, None)


def run_and_count_tokens(keep_cache, model, env, args):
    """Return episodes, and the number of input tokens that the model processed, including padding."""
    input_sizes = []
    sampler = multi_turn.TorchSampler(model, StopCriteria([toy.EOS, toy.END]), 64, args)
    if not keep_cache:
        generate = sampler.generate
        sampler.generate = lambda requests: sampler.sleep() or generate(requests)
    runner = multi_turn.EpisodeRunner(sampler, env, None, args)
    with model.get_input_embeddings().register_forward_hook(
        lambda _, inputs, __: input_sizes.append(inputs[0].numel())
    ):
        return runner.run_episodes([Task(0), Task(1), Task(2)], 4, random.Random(0)), sum(input_sizes)


@pytest.fixture(scope="module")
def chatty(variant_task):
    return load_toy_environment(toy.build_args(multi_turn, variant_task), "Chatty")


@pytest.mark.parametrize("family, micro_batch_tokens", [*((family, 1024) for family in toy.FAMILIES), ("llama", 10)])
def test_prefix_cache_reduces_input_tokens_and_preserves_output(
    family, micro_batch_tokens, chatty, accelerator, tmp_path
):
    args = multi_turn.Args(toy.make_model(tmp_path, family), max_new_tokens=5, max_turns=5)
    args.micro_batch_tokens = micro_batch_tokens
    model = multi_turn.load_model(args, trainable=True)
    cached, cached_tokens = run_and_count_tokens(True, model, chatty, args)
    uncached, uncached_tokens = run_and_count_tokens(False, model, chatty, args)
    assert [e.ids for e in cached] == [e.ids for e in uncached] and max(len(e.turns) for e in cached) == 5
    for episode, other in zip(cached, uncached):
        assert episode.logprobs == pytest.approx(other.logprobs, abs=1e-4)
    has_own_cache = family in ("lfm2", "qwen3_5_text", "bloom")  # these cannot use the preallocated KV cache
    assert cached_tokens <= uncached_tokens * (1 if has_own_cache else 0.7)


def test_prefix_cache_holds_last_turn_and_is_cleared_by_sleep(task, accelerator):
    args = multi_turn.Args(**task)
    model = multi_turn.load_model(args, trainable=True)
    sampler = multi_turn.TorchSampler(model, StopCriteria([]), 64, args)
    history = [4, 5]
    for _ in range(3):
        [(ids, _)] = sampler.generate([multi_turn.GenerationRequest(history, 0, 6, 1.0, keep_kv_cache=True)])
        assert list(sampler.prefix_cache) == [tuple(history + ids[:-1])]
        history = [*history, *ids, 6]
    sampler.sleep()
    torch.nn.init.normal_(model.model.layers[0].self_attn.v_proj.weight)
    [(ids, logprobs)] = sampler.generate([multi_turn.GenerationRequest(history, 0, 6, 1.0, keep_kv_cache=True)])
    assert logprobs == pytest.approx(toy.compute_reference_logprobs(model, history, ids).tolist(), abs=1e-4)


@pytest.mark.parametrize("name, max_tokens, expected_turns", [("Chatty", 256, 4), ("Chatty", 16, 3), ("Wordy", 256, 1)])
def test_episodes_respect_turn_and_token_limits(name, max_tokens, expected_turns, task, tmp_path):
    settings = dict(
        environment=toy.get_environment_spec(name), max_turns=4, max_episode_tokens=max_tokens, steps=1, group_size=16
    )
    rows = toy.read_log(toy.train(multi_turn, task, tmp_path, **settings), "samples")
    assert max(len(split_turns(row)) for row in rows) == 2 * expected_turns - 1
    assert all(len(row["completion_ids"]) <= max_tokens and row["sampled"][-1] for row in rows)


@pytest.mark.parametrize(
    "flags, expected",
    [({}, None), ({"max_turns": 2}, "max_turns"), ({"max_episode_tokens": 20}, "max_episode_tokens")],
)
def test_episode_is_truncated_unless_game_reaches_turn_count(flags, expected, accelerator):
    args = multi_turn.Args(environment="guessing-game", **flags)
    episode, _ = run_scripted_episode(args, multi_turn.load_tokenizer(args), [[2]] * 3)
    assert (episode.exceeded_limit, episode.truncated) == (expected, expected is not None)


def test_fault_ends_only_one_episode_and_reports_reason(task, capsys):
    env = load_toy_environment(task, "Faulty", tool_timeout=0.5)
    env.reset(dict.fromkeys(range(7), Task(0)))
    first, *failed, last = send_actions(env, dict(enumerate("acdefga")))
    assert (
        first == last
        and (first.observation, first.reward, first.done) == ("k", 1, True)
        and all(math.isnan(failure.reward) and failure.done for failure in failed)
    )
    reasons = ["'oops' at toy_environments.py, line", "--tool-timeout", "crashed", "terminated, truncated", "finite"]
    assert [reason in result.error for reason, result in zip(reasons, failed)] == [True] * 5
    assert "oops" in capsys.readouterr().err
    env.close()
    env.reset({2: Task(0)})
    assert send_actions(env, {2: "a"}) == [first]


@pytest.mark.parametrize("credit", ["episode", "gigpo"])
def test_failed_episode_scores_no_higher_than_worst_episode(credit, task, tmp_path):
    toy.train(
        multi_turn,
        task,
        tmp_path,
        environment=toy.get_environment_spec("Costly"),
        credit=credit,
        group_size=16,
        steps=1,
    )
    rows, [metrics] = toy.read_log(tmp_path, "samples"), toy.read_log(tmp_path)
    totals = [sum(turn["reward"] for turn in row["turns"]) for row in rows]
    failed = [i for i, row in enumerate(rows) if row["reward"] is None]
    assert min(total for i, total in enumerate(totals) if i not in failed) == -3 < max(totals)
    assert {rows[i]["turns"][-1]["reward"] for i in failed} == {-3} and max(totals[i] for i in failed) == -3
    assert all(rows[i]["turns"][0]["advantage"] < 0 for i in failed)
    assert metrics["failed_fraction"] * 64 == len(failed) and metrics["reward"] == sum(totals) / 64


def test_failed_reset_has_zero_advantage(task, tmp_path):
    toy.train(multi_turn, task, tmp_path, environment=toy.get_environment_spec("OddSeedsFail"), credit="rebn")
    rows = toy.read_log(tmp_path, "samples")
    assert {row["advantage"] for row in rows if row["reward"] is None} == {0} != {row["advantage"] for row in rows}


def test_evaluation_counts_failed_episode_as_incorrect(task, tmp_path):
    settings = dict(environment=toy.get_environment_spec("RaisesWhenWrong"), steps=0, eval_every=1, eval_prompts=30)
    [row] = toy.read_log(toy.train(multi_turn, task, tmp_path, **settings))
    assert (row["eval/reward"], row["eval/reward/won"], row["eval/failed"]) == (0.2, 0.2, 24)


@pytest.mark.parametrize("hang", [False, True])
def test_close_kills_episode_subprocesses(hang, task, tmp_path):
    (tmp_path / ("hang" if hang else "no-hang")).touch()
    env = load_toy_environment(task, "Spawning", tool_timeout=1)
    env.reset({0: Task(0)})
    send_actions(env, {0: str(tmp_path)})
    env.close()
    wait_until(lambda: has_ended(int((tmp_path / "pid").read_text())))
    assert (tmp_path / "closed").exists() != hang


def test_tasks_depend_on_position_and_avoid_held_out_seeds():
    first, repeated, other = (Tasks(multi_turn.Args(seed=seed), None, {}) for seed in (1, 1, 2))
    assert first.get_task(4) != first.get_task(5) == repeated.get_task(5) != other.get_task(5)
    assert (
        min(first.get_task(i).seed for i in range(5000))
        >= FIRST_TRAINING_SEED
        > max(seed for seed, _ in first.held_out)
    )


def test_calculator_evaluates_expressions_and_grades_last_number():
    game = Calculator()
    question = game.reset(seed=3)[0]
    a, b = map(int, question.rstrip("?").split("is ")[-1].split(" * "))
    assert game.step(f"I need {a} x {b} = 5")[:3] == (f"The result is {a * b}. What is your answer?", 0, False)
    assert "undefined" in game.step("1 / 0")[0] and game.step(f"It is {a * b:,}.")[1:3] == (1, True)
    assert game.step(f"{a * b} or 7")[1:3] == (0, True) and game.reset(seed=3)[0] == question


@pytest.mark.parametrize("seed", range(10))
def test_guessing_game_is_solved_by_binary_search(seed):
    game, guess = GuessingGame(), 4
    game.reset(seed=seed)
    for stride in (2, 1, 0):
        observation, reward, *_ = game.step(f"Not 9, but {guess}")
        guess += 0 if reward else stride if "higher" in observation else -stride
    assert reward == 1 and game.step("no idea")[1:3] == (0, False)


@pytest.mark.parametrize("name", ["guessing-game", "examples/lookup_environment.py"])
def test_bundled_environments_run_without_failures(name, task, tmp_path, monkeypatch):
    monkeypatch.chdir(toy.ROOT)
    toy.train(multi_turn, task, tmp_path, environment=name, steps=1)
    assert toy.read_log(tmp_path)[0]["turns"] > 1
    assert not toy.read_log(tmp_path)[0]["failed_fraction"]
