"""A base model that is trained with a chat template learns to end its turn, and its saved model stops there."""

import json

import pytest
import transformers

import toy
from plainrl import InputError
from supervised import sft

TEMPLATE = (
    "{% for m in messages %}{{ 'k' if m.role == 'user' else 'l' }} {{ m.content }} <end> {% endfor %}"
    "{% if add_generation_prompt %}l {% endif %}"
)
FLAGS = dict(dataset=[{"prompt": "a b", "completion": "c"}], steps=1, prompts_per_step=1, eval_every=0)


@pytest.fixture(scope="module")
def base_model(tmp_path_factory):
    """Its EOS token is not the template's <end>, whose row of the head nearly equals that of an unused token."""
    directory = toy.make_model(tmp_path_factory.mktemp("base"))
    model, tokenizer = toy.load_model(directory), transformers.AutoTokenizer.from_pretrained(directory)
    model.generation_config.eos_token_id = toy.EOS
    model.lm_head.weight.data[toy.END] = model.lm_head.weight.data[0] * 1.001
    model.save_pretrained(directory)
    tokenizer.add_special_tokens({"additional_special_tokens": ["<end>"]})
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(directory)
    return directory


def test_saved_generation_config_lists_end_of_turn_token(base_model, tmp_path):
    toy.train(sft, FLAGS, tmp_path, model=base_model)
    assert json.loads((tmp_path / "model" / "generation_config.json").read_text())["eos_token_id"] == [toy.EOS, toy.END]


def test_lora_rejects_untrained_end_of_turn_token(base_model, tmp_path):
    with pytest.raises(InputError, match=r"LoRA cannot train the end-of-turn token <end>.* 1 other"):
        toy.train(sft, FLAGS, tmp_path, model=base_model, lora_rank=2)
    toy.train(sft, FLAGS, tmp_path, model=base_model, lora_rank=2, chat_template="none")
