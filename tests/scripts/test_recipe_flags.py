"""The flags that published recipes need: schedules, LoRA's alpha and adapter, remote code and stop strings."""

import json

import peft
import pytest
import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

import grpo
import toy
from plainrl import InputError


@pytest.mark.parametrize(
    "schedule, factors",
    [
        ("constant", [0.5, 1, 1, 1, 1, 1]),
        ("linear", [0.5, 1, 1, 0.75, 0.5, 0.25]),
        ("cosine", [0.5, 1, 1, 0.853553, 0.5, 0.146447]),
    ],
)
def test_learning_rates_of_policy_and_critic_decay_after_warmup(schedule, factors, task, tmp_path):
    task, learning_rates = task | dict(prompts_per_step=1, max_new_tokens=1), []
    with register_optimizer_step_pre_hook(
        lambda optimizer, *_: learning_rates.append([g["lr"] for g in optimizer.param_groups])
    ):
        toy.train(toy.ppo, task, tmp_path, steps=6, warmup_steps=2, lr_schedule=schedule, num_minibatches=1)
    assert learning_rates == [pytest.approx([1e-2 * factor, 1e-4 * factor], rel=1e-4) for factor in factors]


def test_lora_alpha_scales_adapters_and_defaults_to_rank(task, tmp_path):
    task = task | dict(lora_rank=2, steps=1)
    default, same, triple = (toy.record_gradients(grpo, task, tmp_path / str(a), lora_alpha=a) for a in (None, 2, 6))
    toy.assert_same_gradients(same + triple, [default[0], 3 * default[0]])


@pytest.mark.parametrize("family", ["llama", "gpt2", "qwen3_moe", "qwen3_5_text", "vision"])
def test_saved_adapter_loads_in_peft_and_equals_merged_model(family, task, tmp_path):
    start = tmp_path / "start"
    start = toy.make_vision_model(start) if family == "vision" else toy.make_model(start, family)
    run_directory = toy.train(
        grpo, task, tmp_path / "run", model=start, lora_rank=2, lora_alpha=8, steps=1, max_new_tokens=3
    )
    ids = torch.tensor([[4, 5, 6, 7]])
    adapted = peft.PeftModel.from_pretrained(toy.load_model(start), run_directory / "adapter")(ids).logits
    torch.testing.assert_close(adapted, toy.load_model(run_directory / "model")(ids).logits, atol=1e-4, rtol=0)
    assert not torch.allclose(adapted, toy.load_model(start)(ids).logits, atol=1e-3)
    with pytest.raises(InputError, match=r"is a LoRA adapter.*merge_and_unload"):
        toy.train(grpo, task, tmp_path / "again", model=str(run_directory / "adapter"))


def test_remote_code_runs_only_when_trusted(task, tmp_path):
    start = tmp_path / "start"
    toy.make_model(start)
    (start / "own.py").write_text(
        f"import pathlib\nimport transformers\n\npathlib.Path({str(tmp_path / 'ran')!r}).touch()\n\n"
        "class OwnConfig(transformers.LlamaConfig):\n    model_type = 'own'\n\n"
        "class OwnModel(transformers.LlamaForCausalLM):\n    config_class = OwnConfig\n"
    )
    custom_config = dict(
        model_type="own", auto_map={"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}
    )
    (start / "config.json").write_text(json.dumps(json.loads((start / "config.json").read_text()) | custom_config))
    with pytest.raises(InputError, match="--trust-remote-code"):
        toy.train(grpo, task, tmp_path / "run", model=str(start))
    assert not (tmp_path / "ran").exists()
    run_directory = toy.train(grpo, task, tmp_path / "run", model=str(start), trust_remote_code=True, kl_coef=0.1)
    assert (tmp_path / "ran").exists() and toy.read_log(run_directory)[0]["grad_norm"] > 0
    toy.train(grpo, task, tmp_path / "again", model=str(run_directory / "model"), trust_remote_code=True, steps=1)


def test_stop_string_ends_completion_and_stays_in_text(task, tmp_path):
    task = task | dict(steps=1, prompts_per_step=8, group_size=32, max_new_tokens=12)
    unstopped = toy.read_log(toy.train(grpo, task, tmp_path / "free"), "samples")
    stopped = toy.read_log(toy.train(grpo, task, tmp_path / "stopped", stop=("c", "d e")), "samples")
    matched_stops = set()
    for full, shortened in zip(unstopped, stopped, strict=True):
        ends = [
            (full["completion"].find(stop) + len(stop), stop) for stop in ("c", "d e") if stop in full["completion"]
        ]
        end, stop = min(ends, default=(None, None))
        if "<" not in " ".join(toy.WORDS[i] for i in full["completion_ids"][:-1]):
            assert shortened["completion"] == full["completion"][:end]
            assert not (stop and shortened["truncated"])
            matched_stops.add(stop)
    assert matched_stops == {"c", "d e", None}
