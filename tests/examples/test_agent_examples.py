"""The papers that are an environment file: their rewards, and a training step of a pretrained model."""

import json
import random
import shlex

import pytest

import toy
from examples import search_task
from mock_chat_server import serve_replies
from plainrl.catalogue import load_catalogue
from plainrl.environments.guessing_game import GuessingGame
from plainrl.rewards.user_files import import_file
from plainrl.stages import ProblemResult
from stage_runs import run_command, run_file

COMMANDS = {method.name: method.command for method in load_catalogue(toy.ROOT).methods}
ROW = {"prompt": "What is in the den?", "answer": "red fox"}
SEARCH = "<search>den</search>"


@pytest.fixture(autouse=True)
def corpus(tmp_path, monkeypatch):
    (tmp_path / "corpus.jsonl").write_text(json.dumps({"contents": "den\nA red fox is in it."}))
    monkeypatch.setenv("CORPUS", str(tmp_path / "corpus.jsonl"))
    for name in ("CHAT_URL", "SMALL_URL", "LARGE_URL"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.chdir(tmp_path)


def import_example(name):
    return import_file(toy.ROOT / "examples" / f"{name}.py")


def compute_return(environment, actions, **options):
    environment.reset(0, **options)
    return sum(environment.step(action)[1] for action in actions)


@pytest.mark.parametrize(
    "actions, first_stage, second_stage",
    [
        ([SEARCH, "<answer>red fox</answer>"], 2, 1),
        (["<answer>red hen</answer>"], -0.5, 0.5),
        (["Hello", "<answer>red hen</answer>"], -1, -1.5),
        ([SEARCH, SEARCH], -0.5, -2),
    ],
)
def test_r1_searcher_rewards(actions, first_stage, second_stage):
    module = import_example("search_agents/r1_searcher")
    assert compute_return(module.RetrievalStage(), actions, row=ROW) == first_stage
    assert compute_return(module.AnswerStage(), actions, row=ROW) == second_stage


def test_router_is_charged_for_tokens_of_served_and_scripted_models(monkeypatch):
    small, large, answer = "<search>small: q</search>", "<search>large: q</search>", "<answer>red fox</answer>"
    with serve_replies(monkeypatch, lambda _: "word " * 16, "SMALL"):
        module = import_example("search_agents/router_r1")
        assert compute_return(module.CostAwareRouter(), [small, answer], row=ROW) == 0.75
    episodes = [[large, answer], [large, "<answer>hen</answer>"], [large, "Hello"], [large, large], [answer]]
    assert [compute_return(module.CostAwareRouter(), actions, row=ROW) for actions in episodes] == [0.5, 0, -1, -1, 1]
    assert compute_return(module.Router(), [large, answer], row=ROW) == 1


def test_ur2_offers_summarised_search_only_on_hard_prompts(monkeypatch):
    with serve_replies(monkeypatch, lambda _: "A fox.") as requests:
        module = import_example("search_agents/ur2")
        results = [ProblemResult({}, "", **ROW, verdicts=[i < count for i in range(5)]) for count in (1, 4)]
        monkeypatch.setattr(module, "load_pass_rates", lambda _: results)
        hard, easy = module.SelectiveSearch(), module.SelectiveSearch()
        prompts = [game.reset(0, row)[0] for game, row in zip([hard, easy], module.mark_hard_prompts(""))]
        assert ["<search>" in str(prompt) for prompt in prompts] == [True, False]
        assert hard.step(SEARCH)[0] == "<information>A fox.</information>" and "fox" not in easy.step(SEARCH)[0]
    assert len(requests) == 1 and "A red fox is in it." in requests[0]["messages"][0]["content"]


def test_twenty_questions_charges_each_turn_before_correct_guess(monkeypatch):
    module = import_example("simulated_users/twenty_questions")
    game = module.TwentyQuestions()
    game.reset(0)
    secret, all_words = game.secret, " ".join(module.PROPERTIES)
    assert [game.step(f"Is it {size}?")[0] == "Yes." for size in ("big", "small")].count(True) == 1
    assert compute_return(game, ["Is it big?", all_words, f"Is it a {secret}?"]) == -2
    game.reset(0)
    assert [game.step("Is it blue?")[2] for _ in range(20)] == [False] * 19 + [True]
    with serve_replies(monkeypatch, lambda _: f"Yes, a {secret} is.") as requests:
        game = import_example("simulated_users/twenty_questions").TwentyQuestions()
        game.reset(0)
        assert game.step("Is it blue?")[0] == "Yes." and secret in requests[0]["messages"][0]["content"]


def test_distractors_change_half_of_training_observations_and_no_reward():
    game, plain_game, rng = import_example("stages/distractors").DistractedGame(), GuessingGame(), random.Random(0)
    for first_seed, expected_fraction in [(0, 0), (2**20, 0.5)]:
        changed_count = 0
        for seed in range(first_seed, first_seed + 400):
            changed_count += game.reset(seed) != plain_game.reset(seed)
            action = str(rng.randint(1, 7))
            assert game.step(action)[1:] == plain_game.step(action)[1:]
        assert changed_count / 400 == pytest.approx(expected_fraction, rel=0.2)


def run_catalogue_command(name, flags, directory):
    run_command([*shlex.split(COMMANDS[name])[1:], *flags.split(), "--eval-every", "0", "--run-dir", directory])
    return toy.read_log(directory)


def test_tti_command_lengthens_episodes(task, tmp_path):
    (tmp_path / "endless.py").write_text(
        "class Endless:\n    def reset(self, seed): return 'a', {}\n"
        "    def step(self, action): return 'b', 1.0, False, False, {}\n"
    )
    flags = f"--model {task['model']} --environment endless.py --steps 4 --prompts-per-step 1 --group-size 2"
    limits = "--max-new-tokens 1 --max-prompt-tokens 8 --max-episode-tokens 400"
    assert [row["reward"] for row in run_catalogue_command("TTI", f"{flags} {limits}", "run")] == [10, 20, 20, 30]


@pytest.mark.slow
@pytest.mark.parametrize(
    "name, flags",
    [
        ("Router-R1", "--max-turns 2"),
        ("LMRL Gym", "--max-turns 4 --max-new-tokens 8 --prompts-per-step 3"),
        ("Generalization tax", ""),
    ],
)
def test_command_trains_pretrained_model(name, flags):
    small_step = "--steps 1 --prompts-per-step 2 --group-size 4 --update-epochs 1 --save-every 0"
    [row] = run_catalogue_command(name, f"{small_step} {flags}", "run")
    assert row["grad_norm"] > 0 and row["zero_advantage_fraction"] < 1 and row["failed_fraction"] == 0


@pytest.mark.slow
@pytest.mark.parametrize("name", ["r1_searcher", "ur2"])
def test_stages_train_pretrained_model(name, tmp_path, monkeypatch):
    search_task.main(tmp_path / "runs" / "people")
    monkeypatch.setenv("CORPUS", "runs/people/corpus.jsonl")
    text = (toy.ROOT / "examples" / "search_agents" / f"{name}.toml").read_text()
    (tmp_path / "short.toml").write_text(text.replace("--steps 10", "--steps 1"))
    table = run_file("short.toml", tmp_path / "out", "--eval-prompts 4 --group-size 4 --save-every 0")
    rows = [toy.read_log(tmp_path / "out" / stage)[-1] for stage in table.scores]
    assert table.baseline_name == "warm" and all(row["grad_norm"] > 0 == row["failed_fraction"] for row in rows)
