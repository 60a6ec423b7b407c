"""End-to-end runs: learning, console output, saved files, and errors for invalid input."""

import importlib.util
import json
import math
import random
import shutil
from statistics import fmean
from unittest.mock import patch

import numpy
import pytest
import torch
from accelerate.utils import set_seed
from torch.optim.optimizer import register_optimizer_step_pre_hook

import dapo
import forks
import grpo
import ppo
import toy
from plainrl import InputError
from plainrl.hardware.devices import has_bfloat16_cpu
from utils.completions import Score

METRICS = {"step", "reward", "loss", "grad_norm", "entropy", "clip_fraction", "completion_length", "truncated_fraction"}
METRICS |= {"zero_advantage_fraction", "skipped_fraction", "sampler_logprob_gap"}
METRICS |= {"time/generate", "time/update", "time/step"}


def load_weights(model_directory):
    return toy.load_model(model_directory).state_dict()


def has_equal_weights(actual, expected):
    return all(torch.equal(actual[name], expected[name]) for name in actual)


def test_copied_script_learns_from_command_line(task, tmp_path):
    name = "grpo.py"
    shutil.copy(toy.ROOT / name, tmp_path)
    shutil.copytree(toy.ROOT / "utils", tmp_path / "utils")
    settings = task | dict(steps=15, group_size=8, learning_rate=3e-3, eval_every=15, run_dir=tmp_path / "run")
    output = forks.run_python_file(tmp_path / name, *toy.format_flags(settings))
    metrics = toy.read_log(tmp_path / "run")
    assert metrics[1]["reward"] < 0.5 and fmean(row["reward"] for row in metrics[-3:]) > 0.8
    assert metrics[-1]["eval/reward"] == 1 and all(set(row) >= METRICS for row in metrics[1:])
    assert all(text in output for text in ("Step 0: held-out reward", "[15/15] reward", "--resume", "run/model"))
    assert "Warning" not in output and (tmp_path / "run" / name).read_text() == (toy.ROOT / name).read_text()


@pytest.mark.parametrize("script", [dapo, toy.rloo, toy.reinforce_pp], ids=toy.get_script_name)
def test_script_learns_toy_task(script, task, tmp_path):
    """The lab's tests cover GRPO and PPO."""
    rows = toy.read_log(toy.train(script, task, tmp_path, steps=8, group_size=8, learning_rate=5e-3, save_every=0))
    assert rows[0]["reward"] < 0.5 and rows[-1]["reward"] > 0.75


def test_default_model_trains_on_default_task(tmp_path):
    task = dict(
        steps=1, prompts_per_step=2, group_size=2, max_new_tokens=3, eval_every=0, reward=toy.get_reward_spec("noisy")
    )
    with patch.object(grpo.RunDirectory, "save_if_due"), patch("torch.optim.AdamW.step"):  # each writes gigabytes
        [row] = toy.read_log(toy.train(grpo, task, tmp_path))
    precision, max_gap = ("bfloat16", 0.1) if has_bfloat16_cpu() else ("float32", 1e-4)
    assert json.loads((tmp_path / "config.json").read_text())["precision"] == precision
    assert row["sampler_logprob_gap"] < max_gap and row["grad_norm"] > 0


def test_mixed_datasets_have_separate_rewards_and_metrics(task, tmp_path):
    other_path = tmp_path / "other.jsonl"
    other_path.write_text("".join(json.dumps({"prompt": f"k {word}"}) + "\n" for word in "abcde"))
    rewards = (toy.get_reward_spec("has_a") + "@prompts", toy.get_reward_spec("constant") + "@other")
    settings = dict(dataset=(*task["dataset"], str(other_path)), dataset_weights=(3, 1), reward=rewards, eval_every=1)
    row = toy.read_log(toy.train(grpo, task, tmp_path / "run", **settings))[1]
    assert row["dataset/other"] == row["eval/dataset/other"] == pytest.approx(0.7)
    assert row["reward"] == pytest.approx(0.75 * row["dataset/prompts"] + 0.25 * 0.7)


def test_unscored_completion_gets_zero_advantage(task, tmp_path):
    samples = toy.read_log(
        toy.train(grpo, task, tmp_path, reward=(toy.get_reward_spec("sometimes_none"),), group_size=8), "samples"
    )
    unscored = [row["advantage"] for row in samples if row["reward"] is None]
    assert unscored and max(map(abs, unscored)) < 1e-6 < max(row["advantage"] for row in samples)


def test_optimizer_step_applies_warmup_and_gradient_clipping(task, tmp_path):
    records = []

    def record_step(optimizer, *_):
        [group] = optimizer.param_groups
        records.append((group["lr"], torch.nn.utils.get_total_norm([p.grad for p in group["params"]]).item()))

    with register_optimizer_step_pre_hook(record_step):
        toy.train(grpo, task, tmp_path, steps=3, warmup_steps=2, max_grad_norm=0.01)
    assert records == [pytest.approx((lr, 0.01), rel=1e-3) for lr in (0.005, 0.01, 0.01)]
    assert all(row["grad_norm"] > 0.1 for row in toy.read_log(tmp_path))


def test_training_preserves_small_updates_to_bfloat16_checkpoint(task, tmp_path):
    base_model = toy.make_model(tmp_path / "start", dtype=torch.bfloat16)
    toy.train(grpo, task, tmp_path / "run", model=base_model, learning_rate=1e-6, steps=1)
    changes = (load_weights(tmp_path / "run" / "model")["model.norm.weight"] - 1).abs()
    assert changes.median().item() == pytest.approx(1e-6, rel=0.1)


def test_training_keeps_embeddings_tied(task, tmp_path):
    trained = toy.load_model(toy.train(grpo, task, tmp_path) / "model")
    assert trained.lm_head.weight is trained.model.embed_tokens.weight
    assert not torch.equal(trained.lm_head.weight, toy.load_model(task["model"]).lm_head.weight)


def test_lora_merges_into_copy_and_uses_base_model_as_reference(task, accelerator):
    args = grpo.Args(**task, lora_rank=2)
    model, base, ids = grpo.load_model(args, trainable=True), toy.load_model(task["model"]), torch.tensor([[4, 5, 6]])
    assert all(p.requires_grad == ("lora_" in name) for name, p in model.named_parameters())
    layer = model.model.layers[0].mlp.up_proj
    torch.nn.init.normal_(layer.lora_B["default"].weight)
    with grpo.disable_adapters(model, args):
        assert torch.equal(model(ids).logits, base(ids).logits)
    assert not torch.allclose(model(ids).logits, base(ids).logits)
    before = layer.base_layer.bfloat16().weight.clone()
    merged = [dict(grpo.iterate_merged_weights(model)) for _ in range(100)][-1]
    assert torch.equal(layer.base_layer.weight, before) and set(merged) == set(base.state_dict())
    expected = before + layer.lora_B["default"].weight @ layer.lora_A["default"].weight
    torch.testing.assert_close(merged["model.layers.0.mlp.up_proj.weight"], expected)


def test_ratio_is_clipped_only_after_first_update(script, task, tmp_path):
    rows = toy.read_log(toy.train(script, task, tmp_path / "one_update", num_minibatches=1, kl_coef=0.1))
    assert [row["clip_fraction"] for row in rows] == [0, 0] and abs(rows[0]["kl"]) < 1e-6 < abs(rows[1]["kl"])
    rows = toy.read_log(toy.train(script, task, tmp_path / "three_epochs", steps=1, update_epochs=3, kl_coef=0))
    assert rows[0]["clip_fraction"] > 0 and rows[0]["sampler_logprob_gap"] < 1e-5


def test_ppo_warms_up_critic_with_group_size_one(task, tmp_path):
    settings = dict(group_size=1, prompts_per_step=16, critic_warmup_steps=25, critic_learning_rate=3e-3, steps=25)
    rows = toy.read_log(toy.train(ppo, task, tmp_path, **settings, kl_coef=0))
    assert has_equal_weights(load_weights(tmp_path / "model"), load_weights(task["model"]))
    assert rows[0]["explained_variance"] == 0 and fmean(row["explained_variance"] for row in rows[-5:]) > 0.1
    toy.train(ppo, task, tmp_path, **settings | dict(steps=26), kl_coef=0, resume=True)
    assert not has_equal_weights(load_weights(tmp_path / "model"), load_weights(task["model"]))


def test_dapo_refills_batch_and_reports_reward_before_filtering(task, tmp_path):
    toy.train(dapo, task, tmp_path, reward=(toy.get_reward_spec("few_prompts_only"),), max_sampling_rounds=20, steps=1)
    [row], samples = toy.read_log(tmp_path), toy.read_log(tmp_path, "samples")
    assert row["kept_groups"] == 4 and row["sampling_rounds"] > 1 and len(samples) == 16
    assert all(len({sample["reward"] for sample in samples[i : i + 4]}) == 2 for i in range(0, 16, 4))
    assert row["reward"] < fmean(sample["reward"] for sample in samples)
    assert torch.load(tmp_path / "checkpoint" / "state.pt")["position"] == 4 * row["sampling_rounds"]


def test_dapo_skips_update_after_max_sampling_rounds(task, tmp_path, capsys):
    before = load_weights(toy.train(dapo, task, tmp_path, steps=1) / "model")  # Adam now has momentum
    with patch.object(dapo.Rewards, "__call__", lambda _, prompts, *__: [Score(0.0, 0.0, {})] * len(prompts)):
        toy.train(dapo, task, tmp_path, steps=2, resume=True)
    row = toy.read_log(tmp_path)[-1]
    assert (row["sampling_rounds"], row["kept_groups"], row["loss"]) == (3, 0, 0)
    assert (
        has_equal_weights(load_weights(tmp_path / "model"), before)
        and "did not fill a batch" in capsys.readouterr().err
    )


def test_dapo_equals_grpo_when_features_are_disabled(task, tmp_path):
    disabled_features = dict(clip_high=0.2, dynamic_sampling=False, overlong_penalty=0, loss_aggregation="sequence")
    task = task | dict(num_minibatches=2, learning_rate=0.3)
    toy.assert_same_gradients(
        toy.record_gradients(dapo, task, tmp_path / "a", **disabled_features),
        toy.record_gradients(grpo, task, tmp_path / "b"),
    )


def test_warnings_include_hint_and_print_once(task, tmp_path, capsys):
    toy.train(grpo, task, tmp_path / "fine", steps=3)
    assert "WARNING" not in capsys.readouterr().err
    with patch.object(grpo.TorchSampler, "generate", lambda _, requests: [([4], [-9.0])] * len(requests)):
        toy.train(grpo, task, tmp_path / "bad", steps=4)
    output = capsys.readouterr().err
    assert [output.count(text) for text in ("has not varied", "Raise --max-new-tokens")] == [1, 1]


@pytest.mark.parametrize("script, non_finite_value", [(grpo, "loss"), (grpo, "gradient"), (ppo, "gradient")])
def test_non_finite_update_leaves_weights_unchanged(script, non_finite_value, task, tmp_path, capsys):
    before, compute_loss = load_weights(toy.train(script, task, tmp_path, steps=1) / "model"), script.compute_loss

    def compute_non_finite_loss(logprobs, batch, args):
        loss, metrics = compute_loss(logprobs, batch, args)
        return loss + (math.inf if non_finite_value == "loss" else (logprobs.sum() * 0).sqrt()), metrics

    with patch.object(script, "compute_loss", compute_non_finite_loss):
        toy.train(script, task, tmp_path, steps=2, resume=True)
    saved = torch.load(tmp_path / "checkpoint" / "state.pt")["parameters"]
    assert has_equal_weights(load_weights(tmp_path / "model"), before) and all(
        t.isfinite().all() for p in saved for t in p.values()
    )
    assert "not finite" in capsys.readouterr().err and "NaN" not in (tmp_path / "metrics.jsonl").read_text()


def score_with_overflow(completions, **_):
    """Each score is finite in Python, and infinite in float32."""
    return [math.exp(90 + len(text)) for text in completions]


def test_train_raises_when_all_updates_are_non_finite(script, task, tmp_path, capsys):
    with pytest.raises(InputError, match=r"not finite.*huge rewards"):
        toy.train(script, task, tmp_path, reward=score_with_overflow, steps=1)
    assert "Done" not in capsys.readouterr().err


@pytest.mark.parametrize("method", ["sasr", "relift", "chord", "distill", "regression", "partial_rollouts", "t1"])
def test_variant_raises_when_all_updates_are_non_finite(method, variant_task, tmp_path):
    script, task = toy.build_recipe(method, variant_task | dict(steps=1))
    overflow = patch("torch.nn.utils.clip_grad_norm_", return_value=torch.tensor(math.inf))
    with overflow, pytest.raises(InputError, match="not finite"):
        toy.train(script, task, tmp_path)


def test_train_raises_after_ten_consecutive_non_finite_steps_across_resume(task, tmp_path):
    def score_with_overflow_after_step_1(completions, trainer_state, **_):
        return score_with_overflow(completions) if trainer_state.global_step else list(map(len, completions))

    task = task | dict(max_new_tokens=2)
    toy.train(grpo, task, tmp_path, reward=score_with_overflow_after_step_1, steps=5)
    with pytest.raises(InputError, match="not finite"):
        toy.train(grpo, task, tmp_path, reward=score_with_overflow_after_step_1, steps=1000, resume=True)
    assert toy.read_log(tmp_path)[-1]["step"] == 11


@pytest.mark.parametrize("flags", [dict(steps=5), dict(steps=5, eval_every=1)], ids=["sampled", "greedy"])
def test_train_raises_when_model_diverges(flags, task, tmp_path):
    with pytest.raises(InputError, match=r"has diverged.*--learning-rate"):
        toy.train(grpo, task, tmp_path, learning_rate=1e9, **flags)


def test_train_restores_caller_rng_state(task, tmp_path):
    def draw_after(action):
        set_seed(10)
        action()
        return random.random(), numpy.random.rand(), torch.rand(1).item()

    def run_failing_training():
        with pytest.raises(InputError, match="oops"):
            toy.train(grpo, task, tmp_path / "failed", reward=toy.get_reward_spec("raises"))

    assert (
        draw_after(lambda: toy.train(grpo, task, tmp_path / "run", steps=1))
        == draw_after(run_failing_training)
        == draw_after(lambda: None)
    )


def test_args_wraps_scalar_in_tuple():
    args = grpo.Args(dataset="chains", stop="= 12", reward="math", reward_weights=2)
    assert (args.dataset, args.stop, args.reward, args.reward_weights) == (("chains",), ("= 12",), ("math",), (2,))


def test_args_converts_numpy_numbers_and_paths(tmp_path):
    args = grpo.Args(seed=numpy.int64(3), reward_weights=[numpy.float32(0.5)], dataset=[tmp_path], clip=1)
    assert repr((args.seed, args.reward_weights, args.dataset, args.clip)) == repr((3, (0.5,), (str(tmp_path),), 1.0))


def test_args_rejects_wrong_type_and_names_field():
    invalid_values = {
        bool: ["no", 1, None],
        int: ["5", 2.5, True],
        float: ["0.5", None],
        str: [3, None],
        tuple: [None, (None,)],
    }
    for name, default in vars(grpo.Args()).items():
        for value in invalid_values.get(type(default), [object()]):
            with pytest.raises(InputError, match=f"^{name} is "):
                grpo.Args(**{name: value})


@pytest.mark.parametrize(
    "change, message",
    [
        (dict(model="/no/such/model"), "/no/such/model won't load"),
        (dict(dataset=("missing.jsonl",)), "missing.jsonl"),
        (dict(prompt_column="nope"), "nope"),
        (dict(reward=("math",)), "answer"),
        (dict(reward=("missing.py:f",)), "missing.py"),
        (dict(group_size=1), "--group-size is 1; make it at least 2"),
        (dict(temperature=0), "--temperature"),
        (dict(learning_rate=math.nan), "--learning-rate is nan"),
        (dict(kl_coef=-1), "--kl-coef"),
        (dict(steps=0), "--eval-every is 0"),
        (dict(num_minibatches=17), "at most 16"),
        (dict(max_new_tokens=10**6), "Lower --max-new-tokens"),
        (dict(advantage_scale=None), "advantage_scale is None"),
        (dict(steps=2.5), "steps is 2.5"),
        (dict(stop=""), "--stop has an empty string"),
        (dict(eval_top_p=1.5), "--eval-top-p is 1.5; make it at most 1"),
        (dict(eval_max_new_tokens=10**6), "max-new-tokens"),
        (dict(max_prompt_tokens=2), "--max-prompt-tokens"),
    ],
)
def test_train_rejects_invalid_input_before_loading_model(change, message, task, tmp_path):
    with patch.object(grpo, "load_model", side_effect=AssertionError), pytest.raises(InputError, match=message):
        toy.train(grpo, task, tmp_path / "run", **change)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("name", ["raises", "too_few", "not_a_number"])
def test_train_names_failing_reward(name, task, tmp_path):
    with pytest.raises(InputError, match=name):
        toy.train(grpo, task, tmp_path, reward=(toy.get_reward_spec(name),))


@pytest.mark.skipif(importlib.util.find_spec("vllm") is not None, reason="vLLM is installed")
def test_cli_exits_with_one_line_when_vllm_is_missing():
    [line] = forks.run_python_file("grpo.py", "--sampler", "vllm", succeeds=False).splitlines()
    assert line.startswith("error: vLLM is not installed") and "--sampler torch" in line
