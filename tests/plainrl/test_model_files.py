"""Invalid model files raise a one-line `InputError`, and saved models and adapters are complete."""

import json
import shutil
from pathlib import Path

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file

import grpo
import toy
from plainrl import InputError
from plainrl.models import ModelSource, create_adapter_writer
from utils.models import get_lora_targets


@pytest.fixture
def model(task, tmp_path):
    return shutil.copytree(task["model"], tmp_path / "start")


def assert_load_fails(message, task, model, capfd):
    with pytest.raises(InputError, match=message) as error_info:
        toy.train(grpo, task, model.with_name("run"), model=str(model))
    assert "\n" not in str(error_info.value) and "REPORT" not in capfd.readouterr().err
    assert not model.with_name("run").exists()


@pytest.mark.parametrize(
    "name", ["config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors"]
)
def test_load_model_reports_truncated_file(name, task, model, capfd):
    content = (model / name).read_bytes()
    for damaged in (content[: len(content) // 2], b"", b"[]"):
        (model / name).write_bytes(damaged)
        assert_load_fails(f"start/{name} is damaged", task, model, capfd)


@pytest.mark.parametrize("name", ["config.json", "tokenizer.json"])
def test_load_model_reports_file_with_invalid_content(name, task, model, capfd):
    (model / name).write_text("{}")
    assert_load_fails(name, task, model, capfd)


def test_load_tokenizer_rejects_missing_files(task, tmp_path, capfd):
    model = Path(toy.make_model(tmp_path / "start", "gpt2"))
    for file in model.glob("tokenizer*"):
        file.unlink()
    assert_load_fails("tokenizer.json: it has no vocabulary", task, model, capfd)


@pytest.mark.parametrize(
    "change, problem",
    [
        (dict(num_hidden_layers=3), "9 missing"),
        (dict(tie_word_embeddings=False), "1 missing, such as lm_head.weight"),
        (dict(intermediate_size=48), "6 with a different shape"),
        (dict(num_hidden_layers=1), "9 in extra layers"),
    ],
)
def test_load_model_rejects_weights_that_mismatch_config(change, problem, task, model, capfd):
    (model / "config.json").write_text(json.dumps(json.loads((model / "config.json").read_text()) | change))
    assert_load_fails(f"don't match its config.json: {problem}", task, model, capfd)


def test_load_model_ignores_unused_head(model, capsys):
    weights = load_file(model / "model.safetensors")
    save_file(weights | {"v_head.weight": weights["model.norm.weight"].clone()}, model / "model.safetensors")
    assert ModelSource(str(model)).load_model().config.num_hidden_layers == 2
    assert "such as v_head.weight" in capsys.readouterr().err


def test_save_model_copies_processor_files(task, model, tmp_path):
    names = ["preprocessor_config.json", "processor_config.json"]
    for name in names:
        (model / name).write_text(json.dumps({"file": name}))
    run_directory = toy.train(grpo, task, tmp_path / "run", model=str(model), steps=1, lora_rank=2)
    assert [json.loads(Path(run_directory, "model", name).read_text())["file"] for name in names] == names


@pytest.mark.parametrize("method", ["fp8", "bitsandbytes"])
def test_load_model_rejects_quantised_model(method, task, model, capfd):
    config = json.loads((model / "config.json").read_text()) | {"quantization_config": {"quant_method": method}}
    (model / "config.json").write_text(json.dumps(config))
    assert_load_fails("is quantised", task, model, capfd)


MOE_SHAPE = toy.SHAPE | dict(head_dim=8, num_local_experts=4, num_experts_per_tok=2)
MOE_FAMILIES = {
    "granitemoe": MOE_SHAPE,
    "gpt_oss": MOE_SHAPE,
    "llama4_text": MOE_SHAPE | dict(intermediate_size_mlp=64),
    "mixtral": MOE_SHAPE | dict(output_router_logits=True),
    "qwen3_moe": toy.FAMILIES["qwen3_moe"],
}


@pytest.mark.parametrize("lora_rank", [0, 2])
@pytest.mark.parametrize("family", MOE_FAMILIES)
def test_train_updates_experts_of_each_moe_family(family, lora_rank, task, tmp_path, monkeypatch):
    monkeypatch.setitem(toy.FAMILIES, family, MOE_FAMILIES[family])
    initial_model = toy.make_model(tmp_path / "start", family)
    run_directory = toy.train(grpo, task, tmp_path / "run", model=initial_model, lora_rank=lora_rank, kl_coef=0.1)
    before, after = (toy.load_model(model).state_dict() for model in (initial_model, run_directory / "model"))
    experts = [name for name, weight in before.items() if weight.dim() == 3]
    assert len(experts) == 4 and not any(torch.equal(before[name], after[name]) for name in experts)
    first, second = toy.read_log(run_directory)
    assert max(first["sampler_logprob_gap"], second["sampler_logprob_gap"]) < 1e-4
    assert first["kl"] < 1e-8 < second["kl"]


@pytest.mark.parametrize("family, as_scorer", [("llama", False), ("qwen3_moe", False), ("llama", True)])
def test_adapter_writer_matches_peft_save_pretrained(family, as_scorer, tmp_path):
    source = ModelSource(toy.make_model(tmp_path / "start", family))
    model = source.load_model(as_scorer)
    lora = peft.LoraConfig(task_type="SEQ_CLS" if as_scorer else None, r=2, **get_lora_targets(model, True))
    peft_model = peft.get_peft_model(model, lora)
    for weight in model.parameters():
        if weight.requires_grad:
            torch.nn.init.normal_(weight, std=0.1)
    actual, expected = tmp_path / "actual", tmp_path / "expected"
    create_adapter_writer(model)(actual)
    peft_model.save_pretrained(expected, save_embedding_layers=False)
    for name in ("adapter_config.json", "adapter_model.safetensors"):
        assert (actual / name).read_bytes() == (expected / name).read_bytes(), name
    loaded = peft.PeftModel.from_pretrained(source.load_model(as_scorer), actual)
    ids = torch.tensor([[4, 5, 6, 7]])
    torch.testing.assert_close(loaded(ids).logits, model(ids).logits)


def test_train_rejects_token_without_embedding_only_if_used(task, model, tmp_path):
    tokenizer = grpo.load_tokenizer(grpo.Args(model=str(model)))
    tokenizer.add_tokens(["<unit>"])
    tokenizer.save_pretrained(model)
    assert toy.read_log(toy.train(grpo, task, tmp_path / "unused", model=str(model), steps=1))[0]["grad_norm"] > 0
    (tmp_path / "data.jsonl").write_text('{"prompt": "a <unit>"}\n')
    with pytest.raises(InputError, match="has embeddings for only 16"):
        toy.train(grpo, task, tmp_path / "used", model=str(model), dataset=(str(tmp_path / "data.jsonl"),))


MAMBA_FAMILIES = {
    "falcon_h1": dict(toy.SHAPE, head_dim=8, mamba_d_ssm=32, mamba_n_heads=4, mamba_d_head=8, mamba_d_state=8),
    "mamba": dict(hidden_size=32, num_hidden_layers=1, state_size=4),
    "mamba2": dict(hidden_size=32, num_hidden_layers=1, state_size=4, num_heads=8, head_dim=8, n_groups=1),
}


@pytest.mark.parametrize("family", MAMBA_FAMILIES)
def test_lora_trains_mamba_model_without_output_projection(family, task, tmp_path, monkeypatch):
    monkeypatch.setitem(toy.FAMILIES, family, MAMBA_FAMILIES[family] | dict(chunk_size=8, mamba_chunk_size=8))
    model = toy.make_model(tmp_path / "start", family)
    directory = toy.train(grpo, task, tmp_path / "run", model=model, lora_rank=2, steps=1)
    adapter = load_file(directory / "adapter" / "adapter_model.safetensors")
    assert any(weight.any() for name, weight in adapter.items() if "in_proj.lora_B" in name)
    assert not [name for name in adapter if "out_proj" in name]
