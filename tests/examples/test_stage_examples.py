"""The papers that are a dataset function, a file of stages or a command: their formulas, and real training steps."""

import json
import shlex
from pathlib import Path

import pytest

import toy
from mock_chat_server import serve_replies
from plainrl.catalogue import load_catalogue
from plainrl.cli.stages import load_stages
from plainrl.data.loading import load_rows
from plainrl.rewards.user_files import import_file
from plainrl.stages import ProblemResult, load_pass_rates
from stage_runs import run_command, run_file

COMMANDS = {method.name: method.command for method in load_catalogue(toy.ROOT).methods}
STAGE_FILES = sorted(toy.ROOT.glob("examples/stages/*.toml")) + sorted(toy.ROOT.glob("examples/generated/*.toml"))


@pytest.fixture(autouse=True)
def project_directory(monkeypatch):
    monkeypatch.chdir(toy.ROOT)


def import_example(name):
    return import_file(toy.ROOT / "examples" / f"{name}.py")


def create_results(pass_rates):
    verdicts = [[index < round(rate * 80) for index in range(80)] for rate in pass_rates]
    return [ProblemResult({"rate": rate}, "", verdicts=values) for rate, values in zip(pass_rates, verdicts)]


def get_flag_values(name, flag):
    return [stage.values[flag] for stage in load_stages(Path(f"examples/stages/{name}.toml"), [])[1]]


def write_jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def train_catalogue_command(name, directory, flags):
    """Run the method's own command with further flags, and return its metrics."""
    run_command([*shlex.split(COMMANDS[name])[1:], *flags.split(), "--eval-every", "0", "--run-dir", directory])
    return toy.read_log(directory)


# Formulas =============================================================================================================


def test_sws_divides_budget_by_failure_rate_and_recombines_concepts():
    sws = import_example("generated/sws")
    assert sws.allocate_budget({"a": 0.3, "b": 0.1, "c": 0}, 100) == {"a": 75, "b": 25}
    concepts = sws.extract_concepts((1, ("+2", "*5"))) + sws.extract_concepts((3, ("+1", "*2")))
    assert concepts == [(1, "+2"), (3, "*5"), (3, "+1"), (4, "*2")]
    assert (1, ("+2", "+1")) in {sws.combine_concepts(concepts, 2) for _ in range(500)}


def test_eva_draws_by_regret_and_changes_one_operation():
    eva = import_example("generated/eva")
    assert eva.compute_probabilities([[1, 0], [0.6, 0.4], [1, 1]]) == pytest.approx([0.8333, 0.1667, 0], abs=1e-4)
    for _ in range(50):
        value, operations = eva.mutate_problem((7, ("+1", "*2", "+3")))
        assert value == 7 and len(set(operations)) == 3 and len({"+1", "*2", "+3"} & set(operations)) == 2


def test_synthetic_data_rl_adapts_difficulty_and_keeps_lowest_pass_rates(monkeypatch):
    module = import_example("generated/synthetic_data_rl")
    selected = module.select_lowest_pass_rates(create_results([0, 0.1, 0.5, 1, 0.3]), 2)
    assert [result.row["rate"] for result in selected] == [0.1, 0.3]
    results = [ProblemResult({"prompt": "1 +1 +2 +3"}, "", is_solved_greedily=value) for value in (True, False)]
    monkeypatch.setattr(module, "load_pass_rates", lambda _: results)
    assert [len(row["prompt"].split()) - 1 for row in module.adapt_difficulty("")] == [3, 4, 3, 2]


def test_hard_prompts_are_selected_by_pass_rate(monkeypatch):
    module = import_example("stages/hard_prompts")
    monkeypatch.setattr(module, "load_pass_rates", lambda _: create_results([1, 6 / 16, 7 / 16, 0, 0.5, 1, 1, 1]))
    assert module.drop_easy_prompts("") == [{"rate": 6 / 16}, {"rate": 0}]
    assert module.select_hardest_quarter("") == [{"rate": 0}, {"rate": 6 / 16}]


def test_domains_have_their_operators_and_disjoint_splits():
    for name, operators in [("sums", {"+"}), ("products", {"*"}), ("mixed", {"+", "*"})]:
        function = getattr(import_example("stages/domains"), f"generate_{name}")
        train, test = ({row["prompt"] for row in function(split)} for split in ("train", "test"))
        assert train.isdisjoint(test) and all(set(prompt) & {"+", "*"} == operators for prompt in train | test)


def test_files_expand_to_schedules_of_papers():
    assert get_flag_values("acereason", "max_new_tokens") == [12, 16, 20, 24, 24]
    assert get_flag_values("acereason", "group_size") == [8, 16, 16, 16, 16]
    assert set(get_flag_values("acereason", "eval_max_new_tokens")) == {24}
    assert set(get_flag_values("acereason", "num_minibatches")) == {1}
    assert get_flag_values("drive", "group_size") == [8, 64, 64]
    assert get_flag_values("nemotron_cascade", "model")[1:] == ["{run:sums}/model", "{run:products}/model"]
    assert set(get_flag_values("multi_domain", "model")) == {"examples/lab/second"}


def test_logic_reward_has_values_of_authors():
    reward, truth = import_example("logic_reward").knights_and_knaves, "Zoey is a knave, and Ethan is a knight."
    answers = ["(1) Ethan is a knight (2) Zoey is a knave", "Zoey is a knight, Ethan is a knight", "Zoey is a knave"]
    assert [reward(f"<think>a</think><answer>{text}</answer>", truth) for text in answers] == [3, -0.5, -1]
    assert reward(f"<answer>{truth}</answer>", truth) == -3


# Training =============================================================================================================


@pytest.mark.parametrize(
    "path",
    [pytest.param(path, marks=[] if path.stem == "sws" else pytest.mark.slow, id=path.stem) for path in STAGE_FILES],
)
def test_every_stage_of_file_takes_a_step(path, tmp_path):
    table = run_file(path, tmp_path, "--steps 1 --prompts-per-step 16 --eval-prompts 12 --save-every 0")
    assert len(table.scores) >= 1 and all(toy.read_log(tmp_path / name)[-1]["grad_norm"] > 0 for name in table.scores)
    if path.stem == "sws":
        assert set(load_pass_rates(tmp_path / "first")[0].row) == {"prompt", "answer", "demonstration"}
        assert "dataset/generate_problems" in toy.read_log(tmp_path / "augmented")[-1]


def test_rlpt_builds_both_tasks_and_trains_on_grades_of_judge(task, tmp_path, monkeypatch):
    path = write_jsonl(tmp_path / "texts.jsonl", [{"text": f"a {x}. b {x}! c? d."} for x in "efghi"])
    spec = f"examples/generated/rlpt.py:generate_rows:{path}"
    rows = [row for row in load_rows(spec) if row["document_id"] == 0]
    assert [row["prompt"].endswith("[MASK]") for row in rows] == [True, False, True, False, True]
    assert rows[1]["prompt"].endswith("a e. [MASK] c?") and rows[1]["rubric"].endswith(": b e!")

    def grade(request):
        return f"Score: {10 * ('a' in json.loads(request['messages'][1]['content'])['response'])}"

    with serve_replies(monkeypatch, grade, "JUDGE"):
        metrics = train_catalogue_command("RLPT", tmp_path / "run", f"--model {task['model']} --dataset {spec} {STEP}")
    assert metrics[-1]["grad_norm"] > 0


def test_golden_goose_builds_nine_shuffled_choices(tmp_path, monkeypatch):
    texts = [{"text": f"Start at {n}. Add one. Stop."} for n in range(30)] + [{"text": "The step is not here."}]
    spec = f"examples/generated/golden_goose.py:generate_rows:{write_jsonl(tmp_path / 'texts.jsonl', texts)}"
    monkeypatch.setattr(toy, "WORDS", [*toy.WORDS[:4], *"ABCDEFGHI"])
    with serve_replies(monkeypatch, lambda _: "\n".join(["Add one.", *(f"Add {n}." for n in range(2, 10))])):
        rows = load_rows(spec)
        flags = f"--model {toy.make_model(tmp_path / 'model')} --dataset {spec} {STEP} --max-new-tokens 1"
        metrics = train_catalogue_command("Golden Goose", tmp_path / "run", flags)
    assert len(rows) == 30 and len({row["answer"] for row in rows}) > 5 and metrics[-1]["grad_norm"] > 0
    assert all(f"{row['answer']}. Add one." in row["prompt"] and "[MASK] Stop." in row["prompt"] for row in rows)


STEP = "--steps 1 --prompts-per-step 4 --max-new-tokens 3"


@pytest.fixture
def tagged_model(tmp_path, monkeypatch):
    """A model whose tokens are entire replies, so that a random one is sometimes correct and well formatted."""
    replies = [f"<think>a</think><answer>{answer}</answer>" for answer in ("15", "9", "Al is a knave")]
    monkeypatch.setattr(toy, "WORDS", [*toy.WORDS[:4], *replies])
    return toy.make_model(tmp_path / "model")


def test_open_rs_rewards_correct_formatted_answer_at_half_limit(tagged_model, tmp_path):
    flags = f"--model {tagged_model} --dataset examples/one_example.jsonl --steps 1 --prompts-per-step 64"
    train_catalogue_command(
        "Open-RS", tmp_path / "run", f"{flags} --max-new-tokens 4 --log-samples -1 --advantage-scale none"
    )
    samples = toy.read_log(tmp_path / "run", "samples")
    for group in {sample["group"] for sample in samples}:  # an advantage is the reward less its group's mean
        advantages = {(s["reward"], len(s["completion_ids"])): s["advantage"] for s in samples if s["group"] == group}
        if {(1.5, 2), (0, 4)} <= advantages.keys():  # a wrong, unformatted answer at the limit has the reward -0.5
            assert advantages[1.5, 2] - advantages[0, 4] - 0.5 == pytest.approx(1.25)
            return
    pytest.fail("no group has both completions")


def test_logic_rl_and_deepmath_commands_train(tagged_model, tmp_path):
    rows = [{"question": "Who is Al?", "final_answer": "15", "solution_text": "Al is a knave", "difficulty": 1.0}]
    flags = f"--model {tagged_model} --dataset {write_jsonl(tmp_path / 'rows.jsonl', rows)} {STEP} --max-new-tokens 1"
    logic = train_catalogue_command("Logic-RL", tmp_path / "logic", f"{flags} --answer-column solution_text")
    assert {sample["reward"] for sample in toy.read_log(tmp_path / "logic", "samples")} == {3, -1, -3}
    assert (
        logic[-1]["grad_norm"] > 0 < train_catalogue_command("DeepMath-103K", tmp_path / "deep", flags)[-1]["grad_norm"]
    )


def test_rubric_anchors_command_trains(task, tmp_path, monkeypatch):
    rubric = [{"criterion": "It has a", "points": 3}, {"criterion": "It has b", "points": 1}]
    path = write_jsonl(tmp_path / "rubrics.jsonl", [{"prompt": "a b", "rubric": rubric}])

    def grade(request):
        system, user = (message["content"] for message in request["messages"])
        return f"Score: {10 * (system.partition('It has ')[2][0] in json.loads(user)['response'].split())}"

    with serve_replies(monkeypatch, grade, "JUDGE"):
        train_catalogue_command("Rubric anchors", tmp_path / "run", f"--model {task['model']} --dataset {path} {STEP}")
    samples = toy.read_log(tmp_path / "run", "samples")
    expected = [sum(w for x, w in [("a", 0.75), ("b", 0.25)] if x in s["completion"].split()) for s in samples]
    assert [sample["reward"] for sample in samples] == expected and len(set(expected)) > 1
