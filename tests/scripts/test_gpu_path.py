"""The GPU code paths, as far as a CPU can run them. tests/test_gpu.py needs a real GPU."""

import sys
import tomllib
from datetime import timedelta
from types import SimpleNamespace
from unittest.mock import patch

import peft
import pytest
import torch
import transformers
from torch.optim.optimizer import register_optimizer_step_pre_hook

import grpo
import toy
from fake_device import use_second_device
from plainrl import InputError
from plainrl.hardware import kernels
from plainrl.models import ModelSource, vllm_engine
from plainrl.models.vllm_engine import INSTALL_VLLM
from plainrl.runs import resolve_sampler
from plainrl.runs.precision import resolve_auto_precision
from stand_in_engine import MODULES, Engine
from utils import rewards
from utils.precision import compute_float32_logits
from utils.sampler import GenerationRequest
from utils.tokenization import StopCriteria

EACH_SCRIPT = pytest.mark.parametrize("script", toy.SCRIPTS + toy.VARIANTS, ids=toy.get_script_name)


def patch_gpu(has_bfloat16):
    """Patch torch.cuda to report a GPU. As in torch, emulated bfloat16 counts unless including_emulation is False."""

    def is_bf16_supported(including_emulation=True):
        return has_bfloat16 or including_emulation

    return patch.multiple(torch.cuda, is_available=lambda: True, is_bf16_supported=is_bf16_supported)


@pytest.fixture
def engine(monkeypatch, accelerator):
    for name, module in MODULES.items():
        monkeypatch.setitem(sys.modules, name, module)
    monkeypatch.setattr(vllm_engine, "find_spec", lambda name: True)
    return Engine


@EACH_SCRIPT
def test_script_never_mixes_host_and_device_tensors(script, variant_task, tmp_path):
    settings = toy.build_args(script, variant_task) | dict(kl_coef=0.1, eval_every=2, eval_prompts=2, eval_samples=2)
    with use_second_device():
        for steps in (1, 2):
            toy.train(script, settings, tmp_path, steps=steps, resume=True, prompts_per_step=3, learning_rate=0.01)
    assert [row["step"] for row in toy.read_log(tmp_path)] == [0, 1, 2]


def test_fake_device_detects_host_tensor(task, tmp_path):
    host_weights = patch.object(grpo, "loss_weights", lambda mask, _: mask * torch.ones(mask.shape))
    with use_second_device(), host_weights, pytest.raises(RuntimeError, match="two devices"):
        toy.train(grpo, task, tmp_path)


@pytest.mark.parametrize(
    "script, precision, lora_rank",
    [(script, "bfloat16", 2 * (i % 2)) for i, script in enumerate(toy.SCRIPTS + toy.VARIANTS)]
    + [(script, "float16", rank) for script in (toy.ppo, toy.relift) for rank in (0, 2)],
    ids=lambda value: getattr(value, "__name__", None),
)
@pytest.mark.slow
def test_mixed_precision_uses_16_bit_matmuls_and_float32_weights(script, precision, lora_rank, variant_task, tmp_path):
    output_dtypes = set()

    def record_dtype(module, inputs, output):
        if isinstance(module, torch.nn.Linear) and module.out_features == 64:
            output_dtypes.add(output.dtype)

    settings = dict(precision=precision, lora_rank=lora_rank, kl_coef=0.1, learning_rate=3e-3)
    settings |= dict(lag=0) if script is toy.async_rl else {}  # with a lag, the gap is not rounding alone
    with torch.nn.modules.module.register_module_forward_hook(record_dtype):
        rows = toy.read_log(toy.train(script, toy.build_args(script, variant_task), tmp_path, **settings))
    saved = torch.load(tmp_path / "checkpoint" / "state.pt")["parameters"]
    assert output_dtypes == {getattr(torch, precision)}
    assert {t.dtype for p in saved for t in p.values()} == {torch.float32}
    assert all(row["sampler_logprob_gap"] < 0.02 for row in rows) and any(row["grad_norm"] > 0 for row in rows)


def test_loss_scaling_preserves_small_gradients_in_float16(task, tmp_path):
    def get_small_weights(mask, _):
        return mask * 1e-8

    with patch.object(grpo, "loss_weights", get_small_weights):
        cases = [("float32", 1), ("float16", 2**16), ("float16", 1)]
        [exact], [scaled], [unscaled] = (
            toy.record_gradients(grpo, task, tmp_path / str(i), steps=1, precision=precision, loss_scale=scale)
            for i, (precision, scale) in enumerate(cases)
        )
    assert (scaled - exact).norm() < 0.02 * exact.norm() and (unscaled - exact).norm() > 0.5 * exact.norm()


def test_loss_scale_decreases_after_overflow_and_is_restored_on_resume(task, tmp_path):
    settings = dict(precision="float16", loss_scale=2.0**24, resume=True)
    toy.train(grpo, task, tmp_path / "uninterrupted", steps=4, **settings)
    for steps in (3, 4):
        toy.train(grpo, task, tmp_path / "resumed", steps=steps, **settings)
    norms = [row["grad_norm"] for row in toy.read_log(tmp_path / "uninterrupted")]
    assert norms[0] is None and norms[-1] > 0
    assert toy.read_run_results(tmp_path / "uninterrupted") == toy.read_run_results(tmp_path / "resumed")


@pytest.mark.parametrize("lora_rank", [0, 2])
def test_kl_starts_at_zero_in_bfloat16(lora_rank, task, tmp_path):
    base_model = toy.make_model(tmp_path / "start", dtype=torch.bfloat16)
    settings = dict(model=base_model, precision="bfloat16", kl_coef=0.1, steps=1, lora_rank=lora_rank)
    assert toy.read_log(toy.train(grpo, task, tmp_path / "run", **settings))[0]["kl"] == 0


def test_compute_float32_logits_avoids_16_bit_rounding():
    head = torch.nn.Linear(8, 5).bfloat16().float()
    states = torch.randn(3, 8).bfloat16().float().requires_grad_()
    with torch.autocast("cpu", torch.bfloat16):
        actual = compute_float32_logits(states, head)
    torch.testing.assert_close(actual, head(states))
    gradients = [torch.autograd.grad(logits.sum(), [states, *head.parameters()]) for logits in (actual, head(states))]
    torch.testing.assert_close(*gradients, atol=0.02, rtol=0.02)


def test_attention_disables_gqa_without_flash_attention(task, tmp_path):
    attention = torch.nn.functional.scaled_dot_product_attention
    with patch("torch.nn.functional.scaled_dot_product_attention", wraps=attention) as spy:
        with patch.object(kernels, "has_flash_attention", return_value=False):
            actual = toy.record_gradients(grpo, task, tmp_path / "a", share_prefix=False)
        assert spy.called and not any(call.kwargs.get("enable_gqa") for call in spy.call_args_list)
    toy.assert_same_gradients(actual, toy.record_gradients(grpo, task, tmp_path / "b"))


def test_vllm_install_hint_matches_pyproject():
    extras = tomllib.loads((toy.ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    assert f'"{extras["vllm"][0].partition(";")[0]}"' in INSTALL_VLLM


@pytest.mark.parametrize("variable", ["ACCELERATE_USE_FSDP", "ACCELERATE_USE_DEEPSPEED"])
def test_train_rejects_fsdp1_and_deepspeed(variable, task, tmp_path, monkeypatch):
    monkeypatch.setenv(variable, "true")
    with pytest.raises(InputError, match="FSDP1, DeepSpeed"):
        toy.train(grpo, task, tmp_path)


def test_wandb_login_fails_before_model_loads_and_progress_bars_stay_enabled(task, tmp_path):
    import wandb
    from huggingface_hub.utils import are_progress_bars_disabled, enable_progress_bars

    enable_progress_bars()  # another test may have turned them off
    no_key = patch("wandb.setup", side_effect=wandb.Error("no key"))
    with no_key, patch.object(grpo, "load_model") as load, pytest.raises(InputError, match="wandb login"):
        toy.train(grpo, task, tmp_path, track=True)
    assert not load.called and not are_progress_bars_disabled()


@pytest.mark.parametrize("family", toy.FAMILIES)
def test_bfloat16_training_supports_each_family(family, task, tmp_path):
    toy.train(grpo, task, tmp_path / "run", model=toy.make_model(tmp_path / "start", family), precision="bfloat16")
    assert all(row["sampler_logprob_gap"] < 0.02 and row["grad_norm"] > 0 for row in toy.read_log(tmp_path / "run"))


@pytest.mark.parametrize(
    "has_bfloat16, precision, expected",
    [(True, "auto", "bfloat16"), (False, "auto", "float32"), (True, "float32", "float32")],
)
def test_precision_applies_to_model_rewards_and_engine(has_bfloat16, precision, expected, task, engine):
    args = grpo.Args(**task, precision=precision)
    model = toy.load_model(task["model"])
    with patch_gpu(has_bfloat16), patch.object(ModelSource, "load_model", return_value=model) as load:
        with patch.object(Engine, "__init__", return_value=None) as constructor, patch.object(Engine, "sleep"):
            grpo.VllmSampler(grpo.load_model(args, trainable=False), None, 10, args)
        with patch("plainrl.rewards.reward_model.RewardModel") as reward_model:
            rewards.Rewards(["owner/model"], (), [], args.precision)
        assert load.call_args.kwargs["dtype"] == reward_model.call_args.args[2] == getattr(torch, expected)
    assert constructor.call_args.kwargs["dtype"] == expected and constructor.call_args.kwargs["enable_sleep_mode"]


def test_create_accelerator_disables_cudnn_attention_and_sets_timeout(task, tmp_path):
    torch.backends.cuda.enable_cudnn_sdp(True)
    with patch.object(grpo, "Accelerator", wraps=grpo.Accelerator) as constructor:
        toy.train(grpo, task, tmp_path, steps=1)
    [handler] = constructor.call_args.kwargs["kwargs_handlers"]
    assert not torch.backends.cuda.cudnn_sdp_enabled()
    assert handler.to_kwargs() == {"backend": None, "timeout": timedelta(hours=3)}


def test_grouped_attention_leaves_transformers_sdpa_unchanged(task, tmp_path):
    with patch.object(kernels, "compute_grouped_attention", wraps=kernels.compute_grouped_attention) as attention:
        toy.train(grpo, task, tmp_path, steps=1)
    assert attention.called and transformers.AttentionInterface()["sdpa"].__module__.startswith("transformers.")
    assert "grouped" not in (tmp_path / "model" / "config.json").read_text()


@pytest.mark.parametrize("family", ["lfm2", "qwen3_5_text", "gemma2", "granite"])
def test_has_linear_lm_head_runs_no_decoder_layer(family, tmp_path):
    args = grpo.Args(model=toy.make_model(tmp_path, family), lora_rank=2)
    model = grpo.load_model(args, trainable=True)
    with patch.object(type(model.model.layers[0]), "forward", side_effect=AssertionError("this kernel needs CUDA")):
        assert grpo.Policy(model, args).has_linear_head == (family in ("lfm2", "qwen3_5_text"))
    assert len(model.model.layers) == 2


def test_engine_options_merge_defaults_and_vllm_kwargs(task, engine):
    args = grpo.Args(**task, vllm_kwargs='{"enforce_eager": false, "swap": 1}')
    grpo.VllmSampler(None, None, 10, args)
    expected = dict(max_num_seqs=256, language_model_only=True, enforce_eager=False, swap=1)
    assert expected.items() <= engine.last.options.items() and "max_num_batched_tokens" not in engine.last.options


@pytest.mark.parametrize(
    "change, message",
    [
        (dict(temperature=2.5), "from 0.01 to 2"),
        (dict(eval_temperature=3.0), "--eval-temperature from 0.01 to 2"),
        (dict(temperature=0.005), "from 0.01 to 2"),
        (dict(vllm_kwargs="[1]"), "--vllm-kwargs must be a JSON object"),
        (dict(vllm_kwargs='{"tensor_parallel_size": 2}'), "Use --tensor-parallel-size"),
        (dict(tensor_parallel_size=2), "must divide the processes"),
    ],
)
def test_vllm_rejects_unsupported_flags_before_loading_model(change, message, task, engine, tmp_path):
    with patch.object(grpo, "load_model", side_effect=AssertionError), pytest.raises(InputError, match=message):
        toy.train(grpo, task, tmp_path, sampler="vllm", **change)


def test_torch_sampler_accepts_high_temperature(task, tmp_path):
    assert toy.read_log(toy.train(grpo, task, tmp_path, temperature=2.5))[0]["sampler_logprob_gap"] < 1e-5


@pytest.mark.parametrize("script, lora_rank", [(toy.dapo, 0), (toy.dapo, 2), (toy.multi_turn, 0)])
def test_engine_wakes_up_once_per_weight_change(script, lora_rank, variant_task, engine, tmp_path):
    def assert_engine_is_asleep(*_):
        assert not engine.last.is_awake

    task = variant_task | dict(reward=(toy.get_reward_spec("few_prompts_only"),), learning_rate=1e-2)
    task |= dict(sampler="vllm", lora_rank=lora_rank, vllm_kwargs='{"enable_sleep_mode": true}')  # as on a GPU
    with register_optimizer_step_pre_hook(assert_engine_is_asleep):
        toy.train(script, toy.build_args(script, task), tmp_path, steps=3, eval_every=1, eval_samples=2)
    calls = engine.last.calls
    cycle = ["wake_up", "sleep"] if lora_rank else ["wake_up", "update_weights", "sleep"]
    assert [call for call in calls if call != "generate"] == ["sleep"] + cycle * 3 + cycle[:-1]
    assert calls.count("generate") > 12 and all(row["sampler_logprob_gap"] < 1e-4 for row in toy.read_log(tmp_path)[1:])


def test_vllm_sampler_updates_weights_after_invalidate_weights_but_not_after_sleep(task, engine):
    args = grpo.Args(**task)  # without a GPU, sleep mode is off, so sleep() discards no weights
    sampler = grpo.VllmSampler(grpo.load_model(args, trainable=True), StopCriteria([toy.EOS]), 10, args)

    def generate_and_count_updates():
        sampler.generate([GenerationRequest([4, 5], seed=0, max_tokens=2, temperature=1.0)])
        return engine.last.calls.count("update_weights")

    assert generate_and_count_updates() == 1
    sampler.sleep()
    assert generate_and_count_updates() == 1
    sampler.invalidate_weights()
    assert generate_and_count_updates() == 2


@pytest.mark.parametrize(
    "method, error, flag",
    [
        ("__init__", ValueError("Free memory on device cuda:0 is less than desired"), "--vllm-memory-fraction"),
        ("__init__", ValueError("No available memory for the cache blocks."), "--vllm-memory-fraction"),
        ("__init__", ValueError("max_num_seqs (512) exceeds available Mamba cache blocks"), "--vllm-kwargs"),
        ("update_weights", RuntimeError("CUDA Error: out of memory"), "--vllm-memory-fraction"),
        ("generate", type("VLLMValidationError", (Exception,), {})("bad temperature"), "rejected a request: bad"),
        ("generate", torch.OutOfMemoryError("CUDA out of memory"), "--vllm-memory-fraction"),
    ],
)
def test_engine_error_names_relevant_flag(method, error, flag, task, engine, tmp_path):
    with patch.object(engine, method, side_effect=error), pytest.raises(InputError, match=flag):
        toy.train(grpo, task, tmp_path, sampler="vllm")


def test_out_of_memory_in_wake_up_advises_lower_memory_fraction(task, engine, tmp_path):
    failure = patch.object(engine, "wake_up", side_effect=RuntimeError("GPU driver error 2: out of memory"))
    with failure, pytest.raises(InputError, match="Lower --vllm-memory-fraction"):
        toy.train(grpo, task, tmp_path, sampler="vllm", vllm_kwargs='{"enable_sleep_mode": true}')


def test_update_names_flag_on_out_of_memory_and_propagates_other_errors(task, tmp_path):
    with patch.object(grpo.Policy, "forward", side_effect=torch.OutOfMemoryError("CUDA out of memory")) as forward:
        with pytest.raises(InputError, match="Lower --micro-batch-tokens"):
            toy.train(grpo, task, tmp_path / "a")
        forward.side_effect = RuntimeError("an illegal memory access")
        with pytest.raises(RuntimeError):
            toy.train(grpo, task, tmp_path / "b")


def test_saved_model_and_adapter_preserve_small_lora_updates(task, engine, tmp_path):
    """bfloat16 rounds such an update away, so the saved model, vLLM and later runs must not merge in bfloat16."""
    base_model = toy.make_model(tmp_path / "start", dtype=torch.bfloat16)
    settings = dict(model=base_model, precision="bfloat16", lora_rank=2, learning_rate=1e-5, steps=1, sampler="vllm")
    run_directory = toy.train(grpo, task, tmp_path / "run", **settings)
    assert engine.last.options["enable_lora"] and "update_weights" not in engine.last.calls
    with patch_gpu(has_bfloat16=True):
        args = grpo.Args(model=str(run_directory / "model"), micro_batch_tokens=8)
        assert resolve_auto_precision(vars(args), {}) == "float32"

    @torch.no_grad()
    def compute_update(model):
        base_weight = toy.load_model(base_model).model.layers[0].mlp.up_proj.weight
        return (model.model.layers[0].mlp.up_proj.weight - base_weight).flatten()

    exact = peft.PeftModel.from_pretrained(toy.load_model(base_model), run_directory / "adapter").merge_and_unload()
    saved = transformers.AutoModelForCausalLM.from_pretrained(run_directory / "model")
    update = compute_update(exact)
    assert compute_update(saved) @ update / (update @ update) == pytest.approx(1, abs=0.01)
    assert compute_update(exact.bfloat16()) @ update / (update @ update) < 0.2


@pytest.mark.parametrize("lora_rank", [0, 2])
def test_apo_swaps_initial_weights_into_engine_and_back(lora_rank, variant_task, engine, tmp_path):
    script, task = toy.build_recipe("apo", variant_task | dict(steps=3, learning_rate=0.02, lora_rank=lora_rank))
    runs = [toy.train(script, task, tmp_path / sampler, sampler=sampler) for sampler in ("vllm", "torch")]
    actual, expected = (torch.load(run / "checkpoint" / "state.pt")["start_values"] for run in runs)
    assert actual == expected and all(row["sampler_logprob_gap"] < 1e-4 for row in toy.read_log(runs[0]))


def test_engine_merges_hf_overrides_and_rounds_max_model_len(task, engine):
    args = grpo.Args(**task, vllm_kwargs='{"hf_overrides": {"rope_theta": 5}}')
    lengths = []
    for max_length in (65, 100, 128, 2049):
        grpo.VllmSampler(None, None, max_length, args)
        lengths.append(engine.last.options["max_model_len"])
    assert lengths == [128, 128, 128, 2048]  # the last is the model's context length
    assert engine.last.options["hf_overrides"] == {"head_dtype": "float32", "rope_theta": 5}


def test_engine_start_restores_thread_count(task, engine):
    with patch.object(Engine, "__init__", lambda *_, **__: torch.set_num_threads(3)), patch.object(Engine, "sleep"):
        grpo.VllmSampler(None, None, 10, grpo.Args(**task))
    assert torch.get_num_threads() == 1


def test_resolve_sampler_selects_cuda_stream_before_ddp_is_built(task, engine, monkeypatch, tmp_path):
    calls, prepare_model = [], grpo.prepare_model

    def select_sampler_on_gpu(args):
        with patch_gpu(has_bfloat16=True):
            return resolve_sampler(args)

    torch_utils = SimpleNamespace(current_stream=lambda: calls.append("current_stream"))
    monkeypatch.setitem(sys.modules, "vllm.utils.torch_utils", torch_utils)
    monkeypatch.setattr(grpo, "resolve_sampler", select_sampler_on_gpu)
    monkeypatch.setattr(
        grpo, "prepare_model", lambda *arguments: calls.append("prepare_model") or prepare_model(*arguments)
    )
    toy.train(grpo, task, tmp_path, sampler="auto", steps=1)
    assert calls == ["current_stream", "prepare_model"]


@pytest.mark.parametrize(("max_python", "expected"), [((3, 13), "needs Python 3.13"), ((4, 0), "pip install")])
def test_gpu_run_without_vllm_explains_installation(max_python, expected, task, accelerator, monkeypatch, capsys):
    monkeypatch.setattr(vllm_engine, "find_spec", lambda name: None)
    monkeypatch.setattr(vllm_engine, "MAX_VLLM_PYTHON", max_python)
    automatic, explicit = (grpo.Args(**task | dict(sampler=sampler)) for sampler in ("auto", "vllm"))
    with patch_gpu(has_bfloat16=True):
        assert resolve_sampler(automatic) == "torch" and expected in capsys.readouterr().err
        with pytest.raises(InputError, match=expected):
            resolve_sampler(explicit)
