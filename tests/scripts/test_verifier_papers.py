"""The diffs that train a verifier or credit spans: their formulas, and the cases in which they equal their parents."""

import copy
import random
from dataclasses import replace

import pytest
import torch
from test_paper_maths import approx, assert_same_run, build_batch, create_completion, to_tensor, train
from tokenizers import Tokenizer, decoders, models
from transformers import AutoTokenizer, PreTrainedTokenizerFast

import forks
import grpo
import ppo
import toy
from paper_scripts import build_lab_task, load_paper, score_correctness
from paper_worker import build_longer_task
from plainrl.cli.lab import LAB_DIRECTORY
from plainrl.data import Prompt
from plainrl.rewards import GenerativeVerifier
from utils.completions import Score
from utils.rewards import Rewards

pytestmark = pytest.mark.usefixtures("accelerator")
EXAMPLES = toy.ROOT / "examples"


def penalize_first_character(solution_str):
    return {"score": 0, "spans": [(0, 1, -1)] if solution_str else []}


def create_scored_completion(text, is_correct=True, **fields):
    return create_completion([1], text=text, score=Score(is_correct, is_correct, {}), **fields)


# Spans ================================================================================================================


@pytest.mark.parametrize("name, parent", [("span_rewards", grpo), ("text2grad", ppo)])
def test_script_without_spans_equals_parent(name, parent, tmp_path):
    assert_same_run(name, parent, tmp_path, {})


@pytest.mark.parametrize("credit, expected", [("token", [1, -2, 4, 0]), ("return", [3, 2, 4, 0])])
def test_span_credit(credit, expected):
    script = load_paper("span_rewards")
    batch, args = build_batch(script, [3, 4]), script.Args(span_credit=credit)
    assert script.compute_span_advantages(to_tensor([[1, -2, 4, 0]] * 2), batch, args)[0].tolist() == expected


def test_span_rewards_trains_only_the_tokens_of_a_span(tmp_path):
    metrics, samples = train("span_rewards", tmp_path, reward=(penalize_first_character,), reward_weights=(2,))
    assert metrics[-1]["span_reward"] == -2 and metrics[-1]["grad_norm"] > 0
    assert all(row["token_advantages"] == [-2] + [0] * (len(row["completion_ids"]) - 1) for row in samples)


def test_text2grad_returns_are_rewards_to_go():
    script = load_paper("text2grad")
    batch = build_batch(script, [3], span_rewards=to_tensor([[1, 0, -1]]), old_values=torch.zeros(1, 3))
    args = script.Args(gamma=1, gae_lambda=1, kl_coef=0)
    assert script.compute_advantages(to_tensor([0]), batch, args).tolist() == [[0, -1, -1]]


@pytest.mark.parametrize(
    "name, reward, flags",
    [
        ("text2grad", "text2grad.py:judge_lab_phrases", {}),
        ("span_rewards", "clip_delta.py:clip_delta", {"span_credit": "return"}),
        ("span_rewards", "lab_steps.py:penalize_errors", {}),
    ],
)
def test_span_reward_alone_gives_a_gradient(name, reward, flags, tmp_path):
    metrics, _ = train(name, tmp_path, reward=(str(EXAMPLES / "spans" / reward),), **flags)
    assert metrics[-1]["reward"] == 0 and metrics[-1]["span_reward"] != 0 and metrics[-1]["grad_norm"] > 0


def test_ssrl_masks_closed_information_blocks():
    pieces = ["q", "<infor", "mation>", "a\nb", "</information", ">x", "y"]
    backend = Tokenizer(models.WordLevel({piece: index for index, piece in enumerate(pieces)}, "q"))
    backend.decoder = decoders.Fuse()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend)
    ids = [0, 1, 2, 3, 4, 5, 6, 1, 2, 3]
    completions = [create_completion(ids, text=tokenizer.decode(ids)), create_completion([0], text="q")]
    mask = load_paper("ssrl").build_information_mask(completions, tokenizer)
    assert mask.int().tolist() == [[0, 1, 1, 1, 1, 1, 0, 0, 0, 0], [0] * 10]


def test_ssrl_gives_information_tokens_no_advantage(task, tmp_path):
    tokenizer_path = toy.make_model(tmp_path / "model") + "/tokenizer.json"
    with open(tokenizer_path, "r+") as file:  # rename two words to the tags
        text = file.read().replace('"b":', '"<information>":').replace('"c":', '"</information>":')
        file.seek(0)
        file.write(text)
    flags = dict(model=str(tmp_path / "model"), max_new_tokens=20, prompts_per_step=8, steps=1)
    run = toy.train(load_paper("ssrl"), task, tmp_path / "run", **flags)
    rows = [row for row in toy.read_log(run, "samples") if "token_advantages" in row]
    assert rows and toy.read_log(run)[-1]["information_fraction"] > 0
    for row in rows:
        tokens = [token.strip() for token in row["tokens"]]
        start = tokens.index("<information>")
        end = tokens.index("</information>", start) + 1
        assert not any(row["token_advantages"][start:end]) and all(row["token_advantages"][:start])


def test_rlmec_advantages_and_edit_weights():
    script = load_paper("rlmec")
    batch = build_batch(script, [3, 3], rewriter_logprobs=to_tensor([[0.9, 0.45, 0.1]] * 2).log())
    advantages = script.compute_advantages(torch.tensor([True, False]), batch, script.Args())
    assert advantages.flatten().tolist() == approx([0.4, 0, 0, 0, -0.05, -0.1])
    assert script.compute_edit_weights([1, 2, 3, 4], [1, 9, 3, 8, 4]) == [0.5, 1, 0.5, 1, 0.5]


def test_rlmec_advantages_come_from_the_rewriter(tmp_path):
    metrics, samples = train("rlmec", tmp_path, group_size=2)
    teacher = toy.load_model(LAB_DIRECTORY / "teacher")
    for row in samples:
        q = toy.compute_reference_logprobs(teacher, row["prompt_ids"], row["completion_ids"]).exp()
        expected = (q - 0.5).clamp(*(0, 0.5) if row["task_reward"] else (-0.1, 0))
        assert row["advantage"] == approx(expected.mean().item())
    assert metrics[-1]["rewrite_fraction"] == 1 > metrics[-1]["reward/score_correctness"]
    assert metrics[-1]["imitation_loss"] > 0


def test_sweet_rl_critic_compares_mean_log_ratios():
    script = load_paper("sweet_rl")
    arguments = to_tensor([[-3, -8]]), to_tensor([[-6, -4]]), to_tensor([[2, 4]]), torch.tensor(2.0)
    assert script.compute_loss(*arguments, script.Args())["margin"].item() == 1.5 + 1


# Verifiers that are trained during RL =================================================================================


def test_rlv_weighted_vote_and_class_weights():
    script = load_paper("rlv")
    group = [create_scored_completion(text) for text in ("7", "= 7.0", "3", "")]
    assert script.select_by_weighted_vote(group, [0.2, 0.3, 0.9, 1]).text == "3"
    assert script.select_by_weighted_vote(group, [0.5, 0.5, 0.9, 1]).text == "7"
    assert script.select_by_weighted_vote(group[3:], [1]) is None
    assert script.compute_class_weights([True, False, False]) == [0.5, 0.25, 0.25]


def test_rlv_without_verification_loss_is_grpo(tmp_path):
    assert_same_run("rlv", grpo, tmp_path, dict(verifier_coef=0))


def test_rlv_loss_and_vote_match_separate_forward_passes(tmp_path):
    flags = dict(eval_every=1, eval_dataset=("chains-test-easy",), eval_prompts=6, learning_rate=0)
    metrics, samples = train("rlv", tmp_path, **flags)
    model, tokenizer = toy.load_model(LAB_DIRECTORY / "model"), AutoTokenizer.from_pretrained(LAB_DIRECTORY / "model")

    def compute_label_logprob(row, label):
        *prompt_ids, label_id = tokenizer.encode(f"{row['prompt']} ? {row['completion']} ? {label}")
        return toy.compute_reference_logprobs(model, prompt_ids, [label_id]).item()

    losses = [
        [-compute_label_logprob(row, label) for row in samples if row["task_reward"] == label] for label in (0, 1)
    ]
    assert metrics[-1]["verifier_loss"] == approx(sum(sum(values) / len(values) for values in losses) / 2)
    votes = [{} for _ in range(6)]
    for row in toy.read_log(tmp_path / "run", "eval_samples"):
        if row["step"] == 1 and not row["greedy"]:
            probability = to_tensor([compute_label_logprob(row, label) for label in (1, 0)]).softmax(0)[0].item()
            key = [word for word in row["completion"].split() if word.isdigit()][-1], row["answer"]
            votes[row["group"]][key] = votes[row["group"]].get(key, 0) + probability
    winners = [max(group_votes, key=group_votes.get) for group_votes in votes]
    assert metrics[-1]["eval/weighted_vote"] == approx(sum(answer == truth for answer, truth in winners) / 6)


def test_cooper_weights_are_the_gradient_of_the_bradley_terry_loss():
    script = load_paper("cooper")
    loss, weights = script.compute_pair_weights(to_tensor([[-0.5], [-2], [-1], [-1.5]]))  # s = (1.5, 0.5)
    assert [loss.item(), *weights[:, 0].tolist()] == approx([0.3133, -0.2689, 0.2689, 0.2689, -0.2689])


def test_cooper_pairs_a_correct_completion_with_a_rejected_copy():
    tokenizer = AutoTokenizer.from_pretrained(LAB_DIRECTORY / "model")
    prompt = Prompt([3], {"prompt": "12 *4", "answer": "2"}, "rows")
    correct = create_scored_completion("12 *2 = 2", prompt=prompt)
    completions = [replace(correct, text="3", score=Score(0, 0, {}), group=group) for group in (0, 1)] + [correct]
    rule, create_pairs = Rewards([score_correctness], [], [prompt]), load_paper("cooper").create_pairs
    before = copy.deepcopy(completions)
    original, corrupted = create_pairs(completions, ["5"], rule, tokenizer, random.Random(0))
    assert original is correct and corrupted.text == "12 *2 = 5" and completions == before
    assert create_pairs(completions, ["2"], rule, tokenizer, random.Random(0)) == []


@pytest.mark.parametrize("learning_rate", [0, 3e-3])
def test_cooper_trains_verifier_unless_frozen(learning_rate, tmp_path):
    flags = dict(model=str(LAB_DIRECTORY / "second"), steps=12, learning_rate=0, verifier_learning_rate=learning_rate)
    metrics, _ = train("cooper", tmp_path, **flags)
    assert (sum(row["verifier_loss"] for row in metrics[-3:]) / 3 < 0.5) == bool(learning_rate)


def test_cooper_policy_is_trained_on_the_verifier(tmp_path):
    task = build_lab_task("cooper", tmp_path)
    verifier = GenerativeVerifier(task["model"], task["reference_template"], ("1", "0"))
    _, samples = train("cooper", tmp_path, advantage_scale="none")
    scores = to_tensor(verifier.score_completions(samples, [row["completion"] for row in samples])).view(6, -1)
    expected = (scores - scores.mean(1, keepdim=True)).flatten().tolist()
    assert [row["advantage"] for row in samples] == approx(expected) and max(expected) > 0.01


@pytest.mark.slow
def test_resumed_two_process_runs_match_single_process_runs(tmp_path):
    """test_papers.py makes this comparison for cooper, which has a second network in its checkpoint."""
    names = ["rlv", "rlmec"]
    forks.run_python_file("tests/paper_worker.py", tmp_path, *names, processes=2)
    for name in names:
        directory = tmp_path / name
        expected = toy.record_gradients(load_paper(name), build_longer_task(name, directory), directory / "alone")
        gradients = torch.load(directory / "gradients.pt")
        toy.assert_same_gradients(gradients, expected[-len(gradients) :], tolerance=1e-3)
