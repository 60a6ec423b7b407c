"""The gradient equals a plain recomputation over every model call, however the calls merge into segments."""

import json
import random
import time
from collections import defaultdict
from statistics import fmean
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch
from test_distributed import launch_jobs
from test_multi_turn import start_environment, task  # noqa: F401

import toy
from paper_scripts import load_paper
from plainrl import InputError
from plainrl.data.logged_samples import split_sample
from supervised import dpo
from utils.sampler import TorchSampler
from utils.tokenization import StopCriteria
from variants import archer, multi_turn, turn_ppo

# ruff: noqa: F811

# As Qwen3's template drops earlier reasoning, this one drops the part of an earlier reply up to its last `c`.
REWRITING_TEMPLATE = (
    "{% for m in messages %}{% if m.role == 'assistant' %}{{ m.content.split('c')[-1] }} </s> "
    "{% else %}{{ m.content }} j {% endif %}{% endfor %}"
)
AGENTS = toy.ROOT / "tests" / "toy_agents.py"
CASES = ["rewriting-template", "summarise", "alternate"]


def build_case(name, task, directory):
    settings = task | dict(steps=1, update_epochs=1, max_turns=4, prompts_per_step=3, micro_batch_tokens=40)
    if name != "rewriting-template":
        return settings | dict(environment=None, agent=f"{AGENTS}:{name}")
    (directory / "rewriting.jinja").write_text(REWRITING_TEMPLATE)
    return settings | dict(chat_template=str(directory / "rewriting.jinja"))


def record_run(script, settings, directory):
    """Return the gradients, and the set of contexts that the sampler received."""
    with patch.object(TorchSampler, "generate", autospec=True, side_effect=TorchSampler.generate) as generate:
        gradients = toy.record_unsaved_gradients(script, settings, directory)
    return gradients, {tuple(request.ids) for call in generate.call_args_list for request in call.args[1]}


def list_calls(row):
    """Each model call of a logged episode: its context and its sampled ids."""
    calls, segments, position = [], defaultdict(list, {0: row["prompt_ids"]}), 0
    for turn in row["turns"]:
        index, (start, end) = turn.get("segment", 0), turn["span"]
        calls.append((segments[index] + row["completion_ids"][position:start], row["completion_ids"][start:end]))
        segments[index], position = calls[-1][0] + calls[-1][1], end
    return calls


def recompute_gradient(model_directory, rows, aggregation, get_advantage):
    """One forward pass for each model call, with no merging, packing, padding or mask."""
    model = toy.load_model(model_directory)
    lengths = [sum(len(ids) for _, ids in list_calls(row)) for row in rows]
    for row, length in zip(rows, lengths):
        denominator = {"sequence": len(rows) * length, "token": sum(lengths), "constant": len(rows) * 6}[aggregation]
        for turn, (context, ids) in zip(row["turns"], list_calls(row)):
            logprobs = toy.compute_reference_logprobs(model, context, ids)
            (-get_advantage(row, turn) * logprobs.sum() / denominator).backward()
    return torch.cat([p.grad.flatten() for p in model.parameters()])


def recompute_loop_gradient(settings, rows):
    def get_advantage(row, _):
        return row["reward"] - fmean(r["reward"] for r in rows if r["group"] == row["group"] and r is not row)

    return recompute_gradient(settings["model"], rows, settings.get("loss_aggregation", "sequence"), get_advantage)


def count_segments(row):
    return len({turn.get("segment", 0) for turn in row["turns"]})


def read_episodes(directory, contexts):
    """Return the logged episodes, after asserting that their calls are the sampler's and that only some merged."""
    rows = toy.read_log(directory, "samples")
    assert {tuple(context) for row in rows for context, _ in list_calls(row)} == contexts
    assert any(1 < count_segments(row) < len(row["turns"]) for row in rows) and len(set(map(count_segments, rows))) > 1
    return rows


@pytest.mark.parametrize(
    "name, aggregation", [*((name, "sequence") for name in CASES), (CASES[0], "token"), (CASES[0], "constant")]
)
def test_loop_gradient_equals_recomputation_over_model_calls(name, aggregation, task, tmp_path):
    settings = build_case(name, task, tmp_path) | dict(loss_aggregation=aggregation)
    gradients, contexts = record_run(multi_turn, settings, tmp_path / "run")
    rows, [metrics] = read_episodes(tmp_path / "run", contexts), toy.read_log(tmp_path / "run")
    toy.assert_same_gradients(gradients, [recompute_loop_gradient(settings, rows)])
    assert metrics["segments_per_episode"] == fmean(map(count_segments, rows))
    assert metrics["sampler_logprob_gap"] < 1e-5 and not metrics["failed_fraction"]
    for row in rows:  # the reward of an agent that a limit truncated counts too
        texts = [
            turn["action"].partition("e")[0] if name == "alternate" and k % 2 else turn["action"]
            for k, turn in enumerate(row["turns"])
        ]
        assert row["reward"] == sum("a" in text.split() for text in texts)


def test_gradient_on_two_processes_equals_recomputation(task, tmp_path):
    cases = {name: build_case(name, task, tmp_path) for name in CASES[:2]}
    launch_jobs("ddp", 2, [(name, multi_turn, settings) for name, settings in cases.items()], tmp_path)
    for name, settings in cases.items():
        _, contexts = record_run(multi_turn, settings, tmp_path / f"{name}-single")
        expected = recompute_loop_gradient(settings, read_episodes(tmp_path / name, contexts))
        for rank in range(2):
            toy.assert_same_gradients(torch.load(tmp_path / f"{name}-{rank}.pt"), [expected])


@pytest.mark.parametrize(
    "script, flags", [(multi_turn, dict(credit="gigpo")), (turn_ppo, dict(gamma=0.5, gae_lambda=1))]
)
def test_turn_advantages_and_critic_follow_model_calls(script, flags, task, tmp_path):
    settings = build_case(CASES[0], task, tmp_path) | flags
    [actual], contexts = record_run(script, settings, tmp_path / "run")
    rows = read_episodes(tmp_path / "run", contexts)
    expected = recompute_gradient(task["model"], rows, "sequence", lambda _, turn: turn["advantage"])
    toy.assert_same_gradients([actual[: len(expected)]], [expected])
    if script is turn_ppo:  # the head starts at zero, so its gradient is the mean of -G times the last hidden state
        backbone, terms = toy.load_model(task["model"]).base_model, []
        for row in rows:
            returns = multi_turn.compute_returns([turn["reward"] for turn in row["turns"]], 0.5)
            terms += [-G * backbone(torch.tensor([ids]))[0][0, -1] for G, (ids, _) in zip(returns, list_calls(row))]
        toy.assert_same_gradients([actual[-32:]], [torch.stack(terms).mean(0)])


def test_minibatch_holds_all_segments_of_episodes(task, tmp_path):
    settings = build_case(CASES[0], task, tmp_path) | dict(num_minibatches=12, learning_rate=0)
    gradients, contexts = record_run(multi_turn, settings, tmp_path / "run")
    rows = read_episodes(tmp_path / "run", contexts)
    expected = [recompute_gradient(task["model"], [row], "sequence", lambda row, _: row["advantage"]) for row in rows]
    toy.assert_same_gradients(sorted(gradients, key=torch.norm), sorted(expected, key=torch.norm))


def test_archer_replays_contexts_that_were_sampled_from(task, tmp_path):
    settings = toy.build_args(archer, task | dict(dataset=())) | build_case(CASES[0], task, tmp_path)
    with patch.object(archer, "resample_actions", wraps=archer.resample_actions) as resample:
        _, contexts = record_run(archer, settings | dict(replayed_turns=20), tmp_path / "run")
    rows = read_episodes(tmp_path / "run", contexts)
    expected = [
        (context, context + ids, next_call[0] if next_call else context + ids)
        for calls in map(list_calls, rows)
        for (context, ids), next_call in zip(calls, [*calls[1:], None])
    ]
    assert all((t["state"], t["acted"], t["next_state"]) in expected for t in resample.call_args.args[0])


@pytest.mark.parametrize("name", ["spear", "spa_rl"])
def test_paper_gradient_is_independent_of_merging(name, task, tmp_path):
    script, settings = load_paper(name), build_case(CASES[0], task, tmp_path)
    settings |= dict(replay_rise_steps=1) if name == "spear" else {}
    merged, contexts = record_run(script, settings, tmp_path / "merged")
    read_episodes(tmp_path / "merged", contexts)
    split_segments = script.split_segments
    with patch.object(script, "split_segments", lambda episodes: split_segments(episodes, merges_calls=False)):
        toy.assert_same_gradients(record_run(script, settings, tmp_path / "separate")[0], merged)


def test_logged_episode_is_split_into_segments_for_sft(task, tmp_path):
    _, contexts = record_run(multi_turn, build_case("alternate", task, tmp_path), tmp_path / "run")
    for row in read_episodes(tmp_path / "run", contexts):
        actual = [
            (segment.prompt.ids + segment.ids[:index], token)
            for segment in split_sample(row, "")
            for index, token in enumerate(segment.ids)
            if index not in segment.masked_indices
        ]
        expected = [(context + ids[:k], token) for context, ids in list_calls(row) for k, token in enumerate(ids)]
        assert sorted(actual) == sorted(expected)


def test_dpo_rejects_logged_episodes_with_several_segments(task, tmp_path):
    settings = build_case("alternate", task, tmp_path)
    record_run(multi_turn, settings, tmp_path / "run")
    dataset, template = (str(tmp_path / "run" / "samples.jsonl"),), settings.get("chat_template")
    args = dpo.Args(model=task["model"], chat_template=template, dataset=dataset, run_dir=str(tmp_path / "dpo"))
    with pytest.raises(InputError, match="rewrote its history"):
        dpo.train(args)


def test_template_that_omits_later_message_stops_run(task, tmp_path):
    (tmp_path / "first.jinja").write_text("{{ messages[0].content }}")
    with pytest.raises(InputError, match="the chat template omits message"):
        toy.train(multi_turn, task, tmp_path / "run", chat_template=str(tmp_path / "first.jinja"))


def test_python_class_is_an_environment_and_run_resumes(task, tmp_path):
    reward_word = "a"

    class Local:
        def reset(self, seed):
            return "a b", {}

        def step(self, action):
            return "k", float(reward_word in action.split()), "b" in action, False, {}

    resumed, uninterrupted = toy.run_resumed_and_uninterrupted(
        multi_turn, task | dict(environment=Local, steps=3), tmp_path, 2
    )
    assert resumed == uninterrupted and resumed[0][0]["reward"] > 0
    assert toy.read_config(tmp_path / "resumed")["args"]["environment"] == "Local"


@pytest.mark.parametrize(
    "flags, message",
    [
        (dict(agent="agent.py:run"), "--agent defines the whole episode"),
        (dict(environment="doors", tools=("tools.py",)), "cannot be combined with the built-in"),
        (dict(tools=("tools.py",)), "cannot be combined with a class that has `step`"),
        (dict(environment=None, tools=("tools.py",)), "Add --dataset"),
        (dict(environment="gem:game:Sudoku-v0-easy"), "is not a Python file or a built-in"),
    ],
)
def test_conflicting_episode_flags_raise_before_model_loads(flags, message, task, tmp_path, monkeypatch):
    monkeypatch.setattr(multi_turn, "load_model", None)
    with pytest.raises(InputError, match=message):
        toy.train(multi_turn, task, tmp_path, **flags)


def test_iter_research_prompt_holds_only_report_and_last_result(tmp_path, monkeypatch):
    passages = ["Zorn\nA town on the Quell.", "Ada\nAda lives in Zorn."]
    (tmp_path / "corpus.jsonl").write_text("".join(json.dumps({"contents": text}) + "\n" for text in passages))
    monkeypatch.setenv("CORPUS", str(tmp_path / "corpus.jsonl"))
    from examples.agents import iter_research

    prompts = []
    replies = ["<report>None yet.</report><search>Ada</search>", "<report>Her town: Z.</report><search>town</search>"]
    replies.append("<answer>Quell</answer>")

    def create(messages, **_):
        prompts.append(" ".join(message["content"] for message in messages))
        return SimpleNamespace(choices=[SimpleNamespace(message=SimpleNamespace(content=replies[len(prompts) - 1]))])

    client = SimpleNamespace(chat=SimpleNamespace(completions=SimpleNamespace(create=create)))
    monkeypatch.setattr(iter_research, "OpenAI", lambda **_: client)
    assert iter_research.run_agent("", "", {"prompt": "Which river?", "answer": "Quell"}) == 1
    assert "Ada lives in Zorn" in prompts[1] and "None yet." in prompts[1]
    assert all(text in prompts[2] for text in ("Which river?", "Her town: Z.", "<search>town", "on the Quell"))
    assert "Ada" not in prompts[2] and "None yet." not in prompts[2]


def test_tool_calls_merge_and_last_call_is_scored_without_arguments(accelerator):
    def double(x: int) -> int:
        """Double a number.

        Args:
            x: The number.
        """
        return 2 * x

    template = str(toy.ROOT / "examples" / "tool_template.jinja")
    args = multi_turn.Args(tools=[double], dataset=("arithmetic",), chat_template=template, max_turns=3)
    tokenizer, scored_texts = multi_turn.load_tokenizer(args), []
    call = '<tool_call>{"name": "double", "arguments": {"x": 21}}</tool_call>'
    script = iter([*tokenizer.encode(text), 2] for text in (call, call[:30], f"Again.{call}"))
    sampler = SimpleNamespace(generate=lambda _: [(ids := next(script), [-1.0] * len(ids))], stops=StopCriteria([2]))
    tasks = multi_turn.Tasks(args, tokenizer, {})
    rewards = multi_turn.Rewards([lambda completions: scored_texts.extend(completions) or [1.0]], (), tasks.prompts)
    runner = multi_turn.EpisodeRunner(sampler, start_environment(args, tokenizer), rewards, args)
    [e] = runner.run_episodes([tasks.get_task(0)], 1, random.Random(0))
    assert (scored_texts[-1], e.total, e.segment_count, e.exceeded_limit) == ("Again.", 1, 1, "max_turns")
    assert [len(turn.tool_calls) for turn in e.turns] == [1, 0, 1]
    assert e.turns[1].messages[0]["content"] == "42" and e.turns[2].messages[0]["is_error"]


def test_agent_that_never_calls_model_exceeds_startup_timeout(task, tmp_path):
    flags = dict(environment=None, agent=lambda base_url, api_key: time.sleep(600), startup_timeout=0.2)
    with pytest.raises(InputError, match="took longer than --startup-timeout"):
        toy.train(multi_turn, task, tmp_path, **flags)
