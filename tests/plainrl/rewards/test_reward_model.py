"""Reward models, tested with tiny randomly initialized classifiers."""

import json

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, models, pre_tokenizers, processors

import forks
import toy
from plainrl import InputError
from plainrl.data import Prompt
from plainrl.rewards import reward_model
from utils.rewards import Rewards

VOCABULARY = ["<pad>", "<end>", "user", "assistant", "a", "b", "c"]
TEMPLATE = "{% for message in messages %}{{ message.role }} {{ message.content }} <end> {% endfor %}"


def save_model(
    model_directory,
    model_type,
    labels,
    template=None,
    model_class=transformers.AutoModelForSequenceClassification,
    **config_kwargs,
):
    """Save a model, and return a function that computes a text's logits without batching or padding."""
    backend = Tokenizer(models.WordLevel({word: i for i, word in enumerate(VOCABULARY)}, "<pad>"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    backend.post_processor = processors.TemplateProcessing("$A", "$A <end> $B:1", [("<end>", 1)])
    input_names = ["input_ids", "attention_mask", "token_type_ids"]
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, chat_template=template, model_input_names=input_names
    )
    tokenizer.save_pretrained(model_directory)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    sizes |= {"vocab_size": len(VOCABULARY), "max_position_embeddings": 16, "initializer_range": 0.5}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, id2label=dict(enumerate(labels)), **sizes, **config_kwargs)
    model = model_class.from_config(config).eval()
    model.save_pretrained(model_directory)

    def compute_logits(*texts):
        encoded = backend.encode(*texts)
        types = {"token_type_ids": torch.tensor([encoded.type_ids])} if len(texts) > 1 else {}
        return model(torch.tensor([encoded.ids]), **types).logits[0].detach()

    return compute_logits


def compute_totals(name, prompt, completions):
    prompts = [Prompt([], {"prompt": prompt}, "dataset")] * len(completions)
    return [score.total for score in Rewards([str(name)], [], prompts)(prompts, completions, [[]] * len(prompts))]


@pytest.mark.parametrize("pad_token_id", [0, None])
def test_reward_model_applies_chat_template_independently_of_batching(pad_token_id, tmp_path, monkeypatch):
    compute_logits = save_model(tmp_path, "llama", ["score"], TEMPLATE, pad_token_id=pad_token_id)
    monkeypatch.setattr(reward_model, "BATCH_TOKENS", 20)
    completions = ["b", "c b a c", "", "c c"]
    expected = [compute_logits(f"user a <end> assistant {text} <end>").item() for text in completions]
    assert compute_totals(tmp_path, "a", completions) == pytest.approx(expected, abs=1e-5)
    assert compute_totals(tmp_path, [{"role": "user", "content": "a"}], completions) == pytest.approx(
        expected, abs=1e-5
    )


@pytest.mark.parametrize(
    ("labels", "suffix", "index"),
    [(["POSITIVE", "neutral", "negative"], "", 0), (["no", "yes"], "", 1), (["Calm", "sad", "angry"], ":calm", 0)],
)
def test_classifier_returns_label_probability(labels, suffix, index, tmp_path):
    compute_logits = save_model(tmp_path, "bert", labels)
    expected = [compute_logits(text).softmax(-1)[index].item() for text in ("a b", "a c c b", "c " * 15 + "b")]
    # The last is left-truncated.
    actual = compute_totals(f"{tmp_path}{suffix}", "a", [" b", " c c b", " c" * 30 + " b"])
    assert actual == pytest.approx(expected, abs=1e-5)


def test_load_classifier_preserves_rng_state(tmp_path):
    save_model(tmp_path, "bert", ["no", "yes"])
    state = torch.get_rng_state()
    compute_totals(tmp_path, "a", [" b"])
    assert torch.equal(torch.get_rng_state(), state)


def test_render_merges_system_message_when_template_rejects_it(tmp_path):
    role_check = "{% if messages[0].role != 'user' %}{{ raise_exception('The user must begin') }}{% endif %}"
    compute_logits = save_model(tmp_path, "llama", ["score"], role_check + TEMPLATE)
    chat = [{"role": "system", "content": "c"}, {"role": "user", "content": "a"}]
    assert compute_totals(tmp_path, chat, ["b"]) == pytest.approx(
        [compute_logits("user c a <end> assistant b <end>").item()], abs=1e-5
    )
    with pytest.raises(InputError, match=r"rejected a prompt \(The user must begin\)"):
        Rewards([str(tmp_path)], [], [Prompt([], {"prompt": [{"role": "assistant", "content": "a"}]}, "dataset")])


@pytest.mark.parametrize(
    ("model_type", "pad_token_id", "max_length"), [("roberta", 0, 15), ("xlm-roberta", 1, 14), ("bert", 0, 16)]
)
def test_reward_model_truncates_to_max_positions(model_type, pad_token_id, max_length, tmp_path):
    compute_logits = save_model(tmp_path, model_type, ["score"], pad_token_id=pad_token_id)
    expected = compute_logits("c " * (max_length - 1) + "b").item()
    assert compute_totals(tmp_path, "a", [" c" * 30 + " b"]) == pytest.approx([expected], abs=1e-5)


def test_reward_model_encodes_text_pairs(tmp_path):
    compute_logits = save_model(tmp_path, "bert", ["no", "yes"])
    expected = [compute_logits("a", text).softmax(-1)[1].item() for text in ("b", "c c b")]
    assert compute_totals(f"{tmp_path}:pair", "a", ["b", "c c b"]) == pytest.approx(expected, abs=1e-5)
    assert compute_totals(f"{tmp_path}:no:pair", "a", ["b"]) == pytest.approx([1 - expected[0]], abs=1e-5)


@pytest.mark.parametrize(("precision", "dtype"), [("float32", torch.float32), ("bfloat16", torch.bfloat16)])
def test_reward_model_uses_precision_and_is_not_binary(precision, dtype, tmp_path):
    save_model(tmp_path, "bert", ["no", "yes"])
    prompts = [Prompt([], {"prompt": "a"}, "dataset")]
    rewards = Rewards([str(tmp_path)], [], prompts, precision=precision)
    assert rewards.rewards[0].adapter.function.model.dtype == dtype
    assert not rewards(prompts, [" b"], [[]])[0].is_verdict


def test_reward_model_scores_match_on_all_ranks_with_fsdp2(task, tmp_path):
    """Accelerate's FSDP2 defaults would load zeros on every rank except rank 0."""
    save_model(tmp_path / "reward", "llama", ["score"], TEMPLATE, pad_token_id=0)
    settings = task | dict(reward=(str(tmp_path / "reward"),), steps=1)
    (tmp_path / "jobs.json").write_text(json.dumps([("grpo", settings, str(tmp_path / "run"))]))
    forks.run_python_file("tests/distributed_worker.py", "fsdp", tmp_path / "jobs.json", processes=2)
    rows = toy.read_log(tmp_path / "run", "samples")
    prompts = [Prompt([], row, "dataset") for row in rows]
    expected_scores = Rewards(settings["reward"], [], prompts)(
        prompts, [row["completion"] for row in rows], [[]] * len(rows)
    )
    assert len(rows) == 16 and all(score.total for score in expected_scores)
    assert [row["reward"] for row in rows] == pytest.approx([score.total for score in expected_scores], abs=1e-5)


def test_load_classifier_rejects_dropped_head_weight_but_ignores_unused_head(tmp_path):
    compute_logits = save_model(tmp_path, "llama", ["score"])
    file = tmp_path / "model.safetensors"
    save_file(load_file(file) | {"lm_head.weight": torch.ones(7, 8)}, file, {"format": "pt"})
    assert compute_totals(tmp_path, "a", [" b"]) == pytest.approx([compute_logits("a b").item()], abs=1e-5)
    save_file(load_file(file) | {"score.bias": torch.tensor([5.0])}, file, {"format": "pt"})
    with pytest.raises(InputError, match=r"would drop its head's score\.bias"):
        compute_totals(tmp_path, "a", [" b"])


def test_reward_model_rejects_invalid_checkpoint_or_label(tmp_path):
    save_model(tmp_path / "moods", "bert", ["calm", "sad", "angry"])
    save_model(tmp_path / "policy", "llama", ["score"], model_class=transformers.AutoModelForCausalLM)
    (tmp_path / "empty").mkdir()
    for name, message in [
        ("moods", "MODEL:LABEL with one of the labels calm, sad, angry"),
        ("moods:glad", "calm, sad, angry"),
        ("policy", "not a trained sequence classifier"),
        ("empty", "could not be loaded"),
    ]:
        with pytest.raises(InputError, match=message):
            compute_totals(tmp_path / name, "a", ["b"])
