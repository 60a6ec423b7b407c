"""`plainrl analyze`, end to end on tiny models."""

import json
import shutil
from pathlib import Path

import pytest
import torch

import grpo
import toy
from naive import write_rows
from plainrl.cli import main
from plainrl.cli.lab import LAB_DIRECTORY
from plainrl.cli.model_probe import ModelProbe


def analyze(base, trained, directory, *flags):
    main(["analyze", *map(str, [base, trained, "--out", directory, "--samples", 4, *flags])])
    return json.loads((directory / "summary.json").read_text())


def read_prompt_ids(directory):
    return [row["prompt_ids"] for row in toy.read_log(directory, "eval_samples")]


@pytest.fixture(scope="module")
def run_directory(task, tmp_path_factory):
    template = tmp_path_factory.mktemp("template") / "template.jinja"
    template.write_text("{% for message in messages %}{{ message.content }} i {% endfor %}")
    flags = dict(chat_template=str(template), system_prompt="j", stop="l", temperature=1.5, lora_rank=2, eval_every=2)
    return toy.train(grpo, task, tmp_path_factory.mktemp("run"), **flags)


@pytest.fixture(scope="module")
def analysis(task, run_directory, tmp_path_factory):
    directory = tmp_path_factory.mktemp("analysis")
    return directory, analyze(task["model"], run_directory, directory, "--shift-samples", 2)


def test_base_model_gets_prompt_reward_and_limits_of_trained_run(analysis):
    directory, summary = analysis
    assert read_prompt_ids(directory / "base") == read_prompt_ids(directory / "trained")
    base, trained, resampled = (
        toy.read_config(directory / name)["args"] for name in ("base", "trained", "base_resampled")
    )
    for name in ("reward", "max_new_tokens", "stop", "seed", "eval_temperature", "eval_top_p"):
        assert base[name] == trained[name], name
    assert base["stop"] == ["l"] and resampled["seed"] != base["seed"]
    for role in ("base", "trained"):
        assert summary["pass_at_k"][role][1] == pytest.approx(toy.read_log(directory / role)[0]["eval/pass@2"])
    assert len(toy.read_log(directory, "problems")) == 4 and (directory / "analysis.png").read_bytes()[1:4] == b"PNG"


def test_token_shifts_match_plain_forward_passes(analysis, task, run_directory):
    directory, _ = analysis
    base, trained = toy.load_model(task["model"]), toy.load_model(run_directory / "model")
    samples = toy.read_log(directory, "samples")
    assert len(samples) == 8 and any(any(row["logprob_shifts"]) for row in samples)
    for row in samples:
        prompt_ids, ids = row["prompt_ids"], row["completion_ids"]
        old, new = (toy.compute_reference_logprobs(model, prompt_ids, ids) for model in (base, trained))
        assert row["logprob_shifts"] == pytest.approx((new - old).tolist(), abs=1e-3)
        argmax = base(torch.tensor([prompt_ids + ids])).logits[0, len(prompt_ids) - 1 : -1].argmax(1)
        assert row["base_top1"] == (argmax == torch.tensor(ids)).tolist()


def test_update_has_rank_of_lora_adapter(analysis):
    matrices = analysis[1]["update"]["float32"]["matrices"]
    assert matrices["model.layers.0.self_attn.q_proj.weight"]["relative_rank"] == 2 / 32
    assert matrices["model.embed_tokens.weight"] == {"sparsity": 1, "relative_rank": 0}


def test_model_has_no_difference_from_itself(run_directory, tmp_path):
    summary = analyze(run_directory, run_directory, tmp_path, "--no-noise-floor", "--prefix-fractions", 0.5)
    assert summary["base"] == summary["trained"] and summary["pass_at_k"]["difference"] == [0, 0, 0]
    assert summary["coverage"]["gained"] == summary["coverage"]["lost"] == summary["token_shift"]["logprob_shift"] == 0
    assert summary["pass_at_k"]["crossover_k"] is None and summary["token_shift"]["top_tokens"] == []
    assert summary["update"]["float32"]["sparsity"] == summary["update"]["bfloat16"]["sparsity"] == 1
    assert summary["contamination"][0]["base"] == summary["contamination"][0]["trained"]


def test_base_model_ignores_settings_of_base_run(task, run_directory, tmp_path):
    flags = ["--dataset", write_rows(tmp_path / "new.jsonl", [{"prompt": "b b"}])[0], "--max-new-tokens", 4]
    flags += ["--reward", toy.get_reward_spec("noisy"), "--no-sparsity"]
    summary = analyze(run_directory, task["model"], tmp_path / "out", *flags)
    assert read_prompt_ids(tmp_path / "out/base") == read_prompt_ids(tmp_path / "out/trained")
    assert toy.read_config(tmp_path / "out/base")["args"]["stop"] == []
    assert summary["pass_at_k"] is summary["coverage"] is None  # the reward is not binary


def test_cot_pass_at_k_needs_correct_answer_and_chain(task, tmp_path):
    rewards = tmp_path / "rewards.py"
    rewards.write_text(
        "def answer(completions, **_): return [1, 1, 0, 0]\n"
        "def chain(completions, **_): return [1] + [0] * (len(completions) - 1)\n"
    )
    flags = ["--dataset", *task["dataset"], "--prompts", 1, "--max-new-tokens", 2, "--reward", f"{rewards}:answer"]
    flags += ["--cot-reward", f"{rewards}:chain", "--no-noise-floor", "--shift-samples", 0, "--no-sparsity"]
    summary = analyze(task["model"], task["model"], tmp_path / "out", *flags)
    assert [summary[name]["trained"][1] for name in ("pass_at_k", "cot_pass_at_k")] == pytest.approx([5 / 6, 0.5])
    assert toy.read_log(tmp_path / "out", "problems")[0]["base"]["cot_correct_count"] == 1


def test_plan_template_changes_accuracy_on_same_problems(tmp_path):
    rows = [{"prompt": "7 *5", "plan": "+3", "answer": "12"}, {"prompt": "2 *3 +4", "plan": "+1", "answer": "10"}]
    flags = ["--dataset", *write_rows(tmp_path / "chains.jsonl", rows), "--prompt-template", "{prompt}"]
    flags += ["--plan-template", "{prompt} {plan}", "--max-new-tokens", 16, "--no-noise-floor", "--no-sparsity"]
    summary = analyze(LAB_DIRECTORY / "model", LAB_DIRECTORY / "teacher", tmp_path / "out", *flags)
    accuracy = summary["reward"]["trained"]
    assert accuracy >= 0.5 and summary["plan"]["trained"] == {"accuracy": 0, "change": -accuracy}


def test_other_vocabulary_and_architecture_skip_tokens_and_weights(run_directory, tmp_path):
    base = toy.make_model(tmp_path / "base", "qwen3", vocab_size=19)
    summary = analyze(base, run_directory, tmp_path / "out", "--no-noise-floor")
    assert summary["token_shift"] is summary["update"] is None and summary["base"]["branching_factor"] > 1


@pytest.mark.slow
def test_float32_sparsity_excludes_dither(task, tmp_path):
    base = toy.make_model(tmp_path / "base", dtype=torch.bfloat16)
    flags = dict(model=base, precision="bfloat16", learning_rate=0, steps=1, eval_every=1)
    run_directory = toy.train(grpo, task, tmp_path / "run", **flags)
    assert analyze(base, run_directory, tmp_path / "first", "--no-noise-floor")["update"]["float32"]["sparsity"] == 1
    shutil.rmtree(run_directory / "model-0")
    assert analyze(base, run_directory, tmp_path / "second", "--no-noise-floor")["update"]["float32"] is None


@pytest.mark.parametrize(
    "base, flags, message",
    [
        (str(Path(__file__).parent), "", "won't load"),
        (None, "--cot-reward missing.py:check", "missing.py"),
        (None, "--plan-template {plan}", "plan"),
        (None, "--prefix-fractions 1", "below 1"),
    ],
)
def test_invalid_input_is_rejected_before_sampling(base, flags, message, task, run_directory, tmp_path):
    with pytest.raises(SystemExit, match=message):
        analyze(base or task["model"], run_directory, tmp_path / "out", *flags.split())
    assert not (tmp_path / "out").exists()


def test_episode_tokens_are_scored_in_their_own_segment(task):
    turns = [{"span": [0, 2]}, {"span": [4, 6], "segment": 1}, {"span": [7, 8], "segment": 1}]
    sample = {"group": 0, "prompt_ids": [4, 5], "completion_ids": [6, 7, 8, 9, 10, 11, 12, 13], "turns": turns}
    [logprobs], _ = ModelProbe(grpo.Args(**task)).score_tokens([sample], lambda _, targets: targets)
    model = toy.load_model(task["model"])
    first = toy.compute_reference_logprobs(model, [4, 5], [6, 7]).tolist()
    second = toy.compute_reference_logprobs(model, [8, 9], [10, 11, 12, 13]).tolist()
    assert logprobs == pytest.approx([*first, 0, 0, *second[:2], 0, second[3]], abs=1e-5)


@pytest.mark.slow
def test_analyze_plays_environment_with_both_models(task, tmp_path):
    flags = ["--environment", toy.get_environment_spec("Chatty"), "--prompts", 3, "--max-new-tokens", 4]
    summary = analyze(task["model"], task["model"], tmp_path, *flags)
    assert (
        summary["problem_count"] == 3
        and summary["reward"]["difference"] == summary["token_shift"]["logprob_shift"] == 0
    )
