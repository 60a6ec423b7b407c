"""Small updates take effect in bfloat16 and float16, and `--precision auto` never rounds away a run's updates."""

import json
from unittest.mock import patch

import pytest
import torch

import grpo
import toy
from plainrl.runs import precision as auto_precision
from plainrl.runs.precision import resolve_auto_precision
from utils.precision import dither_weights

PRECISIONS = pytest.mark.parametrize("precision", ["bfloat16", "float16"])


@pytest.fixture(scope="module")
def bfloat16_model(tmp_path_factory):
    """A model that is stored in bfloat16, as most on the hub are."""
    directory = tmp_path_factory.mktemp("bfloat16_model")
    return toy.make_model(directory, dtype=torch.bfloat16, hidden_size=256, intermediate_size=512)


@pytest.fixture
def bfloat16_cpu():
    with patch.object(auto_precision, "has_bfloat16_cpu", return_value=True):
        yield


def load_trainable_model(model, **flags):
    return grpo.load_model(grpo.Args(model=model, **flags), trainable=True)


def read_precision(directory):
    return json.loads((directory / "config.json").read_text())["precision"]


@PRECISIONS
def test_dithering_makes_rounded_small_updates_unbiased(precision, bfloat16_model, accelerator):
    dtype = getattr(torch, precision)
    retained_fractions = {}
    for name, flag in [("undithered", "float32"), ("dithered", precision)]:
        weight = load_trainable_model(bfloat16_model, precision=flag).model.layers[0].mlp.up_proj.weight.detach()
        update = 3e-6 * torch.randn_like(weight).sign()
        rounded_update = (weight + update).to(dtype).float() - weight.to(dtype).float()
        retained_fractions[name] = ((rounded_update * update).sum() / update.square().sum()).item()
    assert retained_fractions["undithered"] < 0.2 and retained_fractions["dithered"] == pytest.approx(1, abs=0.1)


@PRECISIONS
@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_dithering_preserves_outputs_and_is_deterministic(family, precision, accelerator, tmp_path):
    base_model = toy.make_model(tmp_path, family, dtype=torch.bfloat16)
    undithered, first, second = (
        load_trainable_model(base_model, precision=flag) for flag in ("float32", precision, precision)
    )
    assert not all(map(torch.equal, undithered.parameters(), first.parameters(), strict=True))
    assert all(map(torch.equal, first.parameters(), second.parameters(), strict=True))
    ids = torch.tensor([[4, 5, 6]])
    with torch.autocast("cpu", getattr(torch, precision)):
        assert torch.equal(first(ids).logits, undithered(ids).logits)


def test_dithering_skips_zeros_and_higher_precision_weights(task, bfloat16_model, accelerator):
    exact = load_trainable_model(task["model"], precision="bfloat16")
    assert all(map(torch.equal, exact.parameters(), toy.load_model(task["model"]).parameters(), strict=True))
    model = load_trainable_model(bfloat16_model, precision="float32")
    row = model.model.layers[0].mlp.up_proj.weight.detach()[0].zero_()
    dither_weights(model, "bfloat16")
    assert not row.any()


@pytest.mark.parametrize(
    "has_instructions, is_bfloat16, expected",
    [(True, True, torch.bfloat16), (True, False, torch.float32), (False, True, torch.float32)],
)
def test_auto_precision_selects_bfloat16_when_cpu_and_model_support_it(
    has_instructions, is_bfloat16, expected, task, bfloat16_model, tmp_path
):
    output_dtypes = set()

    def record_dtype(module, _, output):
        if isinstance(module, torch.nn.Linear) and module.out_features == module.in_features:
            output_dtypes.add(output.dtype)

    with (
        patch.object(auto_precision, "has_bfloat16_cpu", return_value=has_instructions),
        torch.nn.modules.module.register_module_forward_hook(record_dtype),
    ):
        toy.train(grpo, task, tmp_path, steps=1, model=bfloat16_model if is_bfloat16 else task["model"])
    assert output_dtypes == {expected} and f"torch.{read_precision(tmp_path)}" == str(expected)


@pytest.mark.parametrize(
    "first_precision, is_recorded, expected",
    [("auto", True, "bfloat16"), ("float32", True, "float32"), ("auto", False, "float32")],
    ids=["bfloat16", "float32", "config_without_precision"],
)
def test_auto_precision_is_inherited_by_resumed_and_derived_runs(
    first_precision, is_recorded, expected, task, bfloat16_model, bfloat16_cpu, tmp_path
):
    directory = toy.train(grpo, task, tmp_path / "run", model=bfloat16_model, steps=1, precision=first_precision)
    if not is_recorded:
        config = json.loads((directory / "config.json").read_text())
        del config["precision"]
        (directory / "config.json").write_text(json.dumps(config))
    later = toy.train(grpo, task, tmp_path / "later", model=str(directory / "model"), steps=1)
    toy.train(grpo, task, directory, model=bfloat16_model, steps=2, resume=True)
    assert read_precision(directory) == read_precision(later) == expected


def test_bfloat16_resume_equals_uninterrupted_run(task, bfloat16_model, bfloat16_cpu, tmp_path):
    resumed, uninterrupted = toy.run_resumed_and_uninterrupted(
        grpo, task | {"model": bfloat16_model, "steps": 3}, tmp_path, 2
    )
    assert resumed == uninterrupted and read_precision(tmp_path / "resumed") == "bfloat16"


def test_float16_run_resumes_in_float16_without_flag(task, bfloat16_model, bfloat16_cpu, tmp_path):
    task = task | {"model": bfloat16_model, "resume": True}
    uninterrupted = toy.train(grpo, task, tmp_path / "uninterrupted", steps=3, precision="float16")
    resumed = toy.train(grpo, task, tmp_path / "resumed", steps=1, precision="float16")
    for steps in (2, 3):  # by the second resume, the stored flag is "auto"
        toy.train(grpo, task, resumed, steps=steps, precision="auto")
    assert read_precision(resumed) == "float16"
    assert toy.read_run_results(resumed) == toy.read_run_results(uninterrupted)


@pytest.mark.parametrize("has_gpu", [False, True])
@pytest.mark.parametrize("flags", [{"precision": "float32"}, {"lora_rank": 2}], ids=str)
def test_auto_precision_selects_float32_for_model_trained_in_float32_or_with_lora(
    flags, has_gpu, task, bfloat16_model, bfloat16_cpu, tmp_path
):
    saved = str(toy.train(grpo, task, tmp_path, model=bfloat16_model, steps=1, **flags) / "model")
    base_args = grpo.Args(model=bfloat16_model, reward=("math", len))
    derived_args = [grpo.Args(model=saved), grpo.Args(model=bfloat16_model, reward=("math", saved))]
    with patch.object(torch.cuda, "is_available", return_value=has_gpu):
        assert resolve_auto_precision(vars(base_args), {}) == ("auto" if has_gpu else "bfloat16")
        assert [resolve_auto_precision(vars(args), {}) for args in derived_args] == ["float32", "float32"]
