"""The supervised scripts: their formulas, their gradients against naive implementations, and their runs."""

import json
import math
import random

import pytest
import torch
import transformers
from torch.nn.functional import logsigmoid

import forks
import grpo
import toy
from plainrl import InputError
from plainrl.cli import plot
from supervised import dpo, reward_model, sft

parametrize_stages = pytest.mark.parametrize("stage", [sft, reward_model, dpo], ids=lambda script: script.Args.exp_name)


def make_rows(count):
    """Prompts and responses of unequal lengths. A chosen response ends in `a`, and a rejected one in `b`."""
    rng = random.Random(0)

    def sample_words(minimum, maximum):
        return " ".join(rng.choices("cdefghijkl", k=rng.randint(minimum, maximum)))

    rows = [
        dict(prompt=sample_words(3, 9), chosen=f" {sample_words(0, 4)} a", rejected=f" {sample_words(0, 4)} b")
        for _ in range(count)
    ]
    return [row | {"completion": row["chosen"], "margin": rng.random()} for row in rows]


ROWS = make_rows(5)


@pytest.fixture(scope="module")
def base_flags(task, tmp_path_factory):
    """Flags that all three scripts take."""
    file = tmp_path_factory.mktemp("pairs") / "pairs.jsonl"
    file.write_text("".join(json.dumps(row) + "\n" for row in make_rows(40)))
    flags = dict(model=task["model"], dataset=(str(file),), steps=2, prompts_per_step=5, learning_rate=0.01)
    return flags | dict(eval_every=2, eval_prompts=5, micro_batch_tokens=40)


# The formulas, against independently computed values ===============================================


@pytest.mark.parametrize("dft, expected", [(False, 0.7675), (True, 0.2906)])
def test_sft_loss_matches_formula(dft, expected, base_flags):
    logprobs = torch.tensor([[0.5, 0.25], [0.8, 0.123]]).log().requires_grad_()
    weights = torch.tensor([[1, 1], [1, 0]]) / 3
    args = sft.Args(**base_flags, dft=dft)
    assert sft.compute_loss(logprobs, weights, args)["loss"].item() == pytest.approx(expected, abs=1e-4)
    assert sft.compute_loss(logprobs.detach(), weights, args)["loss"].item() == pytest.approx(0.7675, abs=1e-4)


@pytest.mark.parametrize("margin, centre_coef, expected", [(0, 0, 0.3133), (0.5, 0, 0.4741), (0, 0.01, 0.3533)])
def test_reward_model_loss_matches_formula(margin, centre_coef, expected, base_flags):
    args = reward_model.Args(**base_flags, centre_coef=centre_coef)
    metrics = reward_model.compute_loss(torch.tensor([[1.5, 0.5]]), torch.tensor([margin]), args)
    assert metrics["loss"].item() == pytest.approx(expected, abs=1e-4) and metrics["accuracy"] == 1


@pytest.mark.parametrize(
    "flags, expected",
    [
        ({}, 0.5544),
        (dict(label_smoothing=0.1), 0.5844),
        (dict(method="hinge"), 0.7),
        (dict(method="ipo"), 14.6944),
        (dict(imitation_coef=1), 2.5544),
        (dict(method="simpo", beta=2), 0.2014),
    ],
)
def test_dpo_losses_match_formulas(flags, expected, base_flags):
    logprobs, reference, lengths = torch.tensor([[[-4.0, -9]], [[-5, -7]], [[2, 3]]])
    reference = reference * (flags.get("method") != "simpo")
    metrics = dpo.compute_loss(logprobs, reference, lengths, lengths[0, 0], dpo.Args(**base_flags | flags))
    assert metrics["loss"].item() == pytest.approx(expected, abs=1e-4)


def test_dpo_rejects_label_smoothing_for_ipo(base_flags):
    with pytest.raises(InputError, match="--label-smoothing"):
        dpo.Args(**base_flags, method="ipo", label_smoothing=0.1)


# The gradients, against one sequence at a time through transformers' own forward pass ==============


def encode_text(text):
    return [toy.WORDS.index(word) for word in text.split()]


def compute_response_logprobs(model, row, column):
    return toy.compute_reference_logprobs(model, encode_text(row["prompt"]), [*encode_text(row[column]), toy.EOS])


def compute_sft_loss(model, _):
    return -torch.cat([compute_response_logprobs(model, row, "chosen") for row in ROWS]).mean()


def compute_simpo_loss(model, _):
    margins = [
        compute_response_logprobs(model, r, "chosen").mean() - compute_response_logprobs(model, r, "rejected").mean()
        for r in ROWS
    ]
    return -logsigmoid(2 * torch.stack(margins) - 0.5).mean()


def compute_dpo_loss(model, start):
    def compute_log_ratio(row, column):
        return (
            compute_response_logprobs(model, row, column).sum()
            - compute_response_logprobs(start, row, column).sum().detach()
        )

    margins = torch.stack([compute_log_ratio(row, "chosen") - compute_log_ratio(row, "rejected") for row in ROWS])
    return -logsigmoid(0.5 * margins).mean() + 0.3 * compute_sft_loss(model, start)


def compute_reward_loss(model, _):
    def compute_score(row, column):
        return model(torch.tensor([encode_text(row["prompt"] + row[column])])).logits[0, 0]

    margins = torch.stack(
        [compute_score(row, "chosen") - compute_score(row, "rejected") - row["margin"] for row in ROWS]
    )
    return -logsigmoid(margins).mean()


def load_scorer(model_directory):
    return transformers.AutoModelForSequenceClassification.from_pretrained(model_directory, num_labels=1)


@pytest.mark.parametrize("family", ["llama", "gemma2"])  # one has dropout; the other a sliding window and logit capping
@pytest.mark.parametrize(
    "stage, flags, loss_function",
    [
        (sft, {}, compute_sft_loss),
        (reward_model, {}, compute_reward_loss),
        (dpo, dict(beta=0.5, imitation_coef=0.3), compute_dpo_loss),
        (dpo, dict(method="simpo", beta=2), compute_simpo_loss),
    ],
    ids=["sft", "reward_model", "dpo", "simpo"],
)
def test_gradients_match_naive_for_two_steps(stage, flags, loss_function, family, base_flags, tmp_path):
    model_directory = toy.make_model(tmp_path / "model", family)
    load = load_scorer if stage is reward_model else toy.load_model
    load(model_directory).save_pretrained(model_directory)  # so that the script and the test load the same head
    model, start = load(model_directory), load(model_directory)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    losses, expected = [], []
    for _ in range(2):
        losses.append(loss_function(model, start))
        losses[-1].backward()
        expected.append(torch.cat([p.grad.flatten() for p in model.parameters()]))
        optimizer.step()
        optimizer.zero_grad()
    flags = flags | dict(model=model_directory, dataset=ROWS, eval_every=0, learning_rate=0.1)
    toy.assert_same_gradients(toy.record_gradients(stage, base_flags, tmp_path / "run", **flags), expected)
    assert [row["loss"] for row in toy.read_log(tmp_path / "run")] == pytest.approx(
        [x.item() for x in losses], abs=1e-4
    )


@pytest.mark.parametrize("stage", [reward_model, dpo], ids=["reward_model", "dpo"])
def test_pair_prompt_is_computed_once(stage, base_flags, tmp_path):
    rows = [{"prompt": "c d e f g h i j k l " * 3, "chosen": "a c", "rejected": "b c"}]
    sizes = []

    def record_token_count(module, inputs):
        if isinstance(module, torch.nn.Embedding) and torch.is_grad_enabled():
            sizes.append(inputs[0].numel())

    flags = dict(dataset=rows, prompts_per_step=1, steps=1, eval_every=0)
    with torch.nn.modules.module.register_module_forward_pre_hook(record_token_count):
        shared = toy.record_gradients(stage, base_flags, tmp_path / "shared", **flags)
        unoptimized = toy.record_gradients(stage, base_flags, tmp_path / "plain", **flags, share_prefix=False)
    assert sizes == [30 + 2 * 2, 2 * (30 + 2)]
    toy.assert_same_gradients(shared, unoptimized)


# Runs ==============================================================================================


@pytest.mark.parametrize("stage, lora_rank", [(sft, 0), (reward_model, 2), (dpo, 0), (dpo, 2)])
def test_resumed_run_equals_uninterrupted_run(stage, lora_rank, base_flags, tmp_path):
    flags = base_flags | dict(lora_rank=lora_rank, steps=4)
    uninterrupted = toy.train(stage, flags, tmp_path / "whole")
    toy.train(stage, flags, tmp_path / "parts", steps=2)
    assert toy.read_run_results(toy.train(stage, flags, tmp_path / "parts", resume=True)) == toy.read_run_results(
        uninterrupted
    )
    first, *_, last = toy.read_log(uninterrupted)
    assert last["eval/loss"] < first["eval/loss"] and last["grad_norm"] > 0
    if stage is dpo:
        assert first["eval/loss"] == pytest.approx(math.log(2)) and last["margin"] != 0


@pytest.mark.parametrize("mode", ["ddp", "fsdp"])
def test_two_process_run_equals_single_process_run(mode, base_flags, tmp_path):
    idle = dict(lora_rank=2, gradient_checkpointing=True, prompts_per_step=1)  # one process has no work
    cases = [(sft, base_flags), (reward_model, base_flags | idle), (dpo, base_flags | (idle if mode == "ddp" else {}))]
    jobs = [(stage.__name__, flags, str(tmp_path / f"two-{i}")) for i, (stage, flags) in enumerate(cases)]
    (tmp_path / "jobs.json").write_text(json.dumps(jobs))
    forks.run_python_file("tests/distributed_worker.py", mode, tmp_path / "jobs.json", processes=2)
    for i, (stage, flags) in enumerate(cases):
        expected = toy.record_gradients(stage, flags, tmp_path / f"one-{i}")
        toy.assert_same_gradients(torch.load(tmp_path / f"two-{i}-1.pt"), expected)
        for row, other in zip(*(toy.read_run_results(tmp_path / f"{n}-{i}")[0] for n in ("one", "two")), strict=True):
            assert row == pytest.approx(other, abs=1e-3)


@parametrize_stages
@pytest.mark.parametrize("flags", [dict(precision="bfloat16", lora_rank=2), dict(precision="float16")])
def test_half_precision_gradient_is_close_to_float32(stage, flags, base_flags, tmp_path):
    flags = base_flags | flags | dict(steps=1, eval_every=0)
    rounded = toy.record_gradients(stage, flags, tmp_path / "rounded")
    toy.assert_same_gradients(rounded, toy.record_gradients(stage, flags, tmp_path / "exact", precision="float32"), 0.1)


@pytest.mark.parametrize("lora_rank", [0, 2])
def test_reward_model_scores_match_between_training_and_rl(lora_rank, base_flags, task, tmp_path):
    """The template ends in the EOS, which must then serve as padding too."""
    template = tmp_path / "template.jinja"
    template.write_text("{% for m in messages %}{{ m.content }} </s> {% endfor %}")
    flags = dict(chat_template=template, lora_rank=lora_rank, steps=10, eval_every=10, eval_dataset=ROWS)
    run = toy.train(reward_model, base_flags, tmp_path / "run", **flags)
    prompts = [grpo.Prompt([], row, "rows") for row in ROWS]
    rewards = grpo.Rewards([str(run / "model")], [], prompts)
    chosen, rejected = (
        torch.tensor([score.total for score in rewards(prompts, [row[column] for row in ROWS], [[]] * 5)])
        for column in ("chosen", "rejected")
    )
    last = toy.read_log(run)[-1]
    assert last["eval/margin"] == pytest.approx((chosen - rejected).mean().item(), abs=1e-4)
    assert last["eval/mean_score"] == pytest.approx((chosen + rejected).mean().item() / 2, abs=1e-4)
    longer = [len(row["chosen"].split()) - len(row["rejected"].split()) for row in ROWS]
    assert last["eval/accuracy"] == pytest.approx(1)
    assert last["eval/longer_wins"] == pytest.approx(sum(1 if n > 0 else 0.5 * (n == 0) for n in longer) / 5)
    assert toy.read_log(toy.train(grpo, task, tmp_path / "rl", reward=run / "model", steps=1))[-1]["grad_norm"] > 0
    if lora_rank:
        import peft

        adapted = peft.PeftModel.from_pretrained(load_scorer(base_flags["model"]), run / "adapter")
        ids = torch.tensor([[4, 5, 6]])
        assert adapted(ids).logits.item() == pytest.approx(load_scorer(run / "model")(ids).logits.item(), abs=1e-4)


def test_later_stage_holds_out_no_prompt_trained_on_earlier(base_flags, task, tmp_path):
    first = toy.train(sft, base_flags, tmp_path / "sft", system_prompt="l l")
    second = toy.train(dpo, base_flags, tmp_path / "dpo", model=first / "model", eval_prompts=8)
    flags = dict(model=second / "model", dataset=base_flags["dataset"], eval_every=1, steps=1)
    third = toy.train(grpo, task, tmp_path / "grpo", **flags)
    configs = list(map(toy.read_config, (first, second, third)))
    assert len({config["data"]["held_out"] for config in configs}) == 1
    assert {config["args"]["system_prompt"] for config in configs} == {"l l"}
    with pytest.raises(InputError, match="was trained on"):
        toy.train(
            grpo, task, tmp_path / "leak", model=second / "model", eval_dataset=base_flags["dataset"], eval_every=1
        )


@pytest.mark.parametrize("stage, score", [(sft, "eval/logprob"), (dpo, "eval/accuracy")], ids=["sft", "dpo"])
def test_run_has_model_card_and_plots_held_out_score(stage, score, base_flags, tmp_path, capsys):
    run = toy.train(stage, base_flags, tmp_path / "run")
    card = (run / "model" / "README.md").read_text()
    assert "--prompts-per-step 5" in card and str(toy.read_log(run)[-1][score])[:4] in card
    plot.plot_runs((run,), x=())
    assert score in capsys.readouterr().out
