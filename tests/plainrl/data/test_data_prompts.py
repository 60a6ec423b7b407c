"""Tokenization of prompts, the held-out split and the training stream."""

import json
import random
from collections import Counter
from types import SimpleNamespace

import pytest
from tokenizers import Tokenizer, models, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

from plainrl import InputError
from plainrl.data import Prompt
from plainrl.models.loading import ModelSource
from utils.dataset import PromptStream, load_prompts

VOCABULARY = ["?", "<s>", "</s>", "system", "user", "assistant", "think", "a", "b", "c"]
CHAT_TEMPLATE = (
    "{% for m in messages %}{{ m.role }} {{ m.content }} {% endfor %}{{ 'assistant' if add_generation_prompt }}"
)
DEFAULTS = dict(eval_dataset=(), dataset_weights=(), prompt_column=None, answer_column=None, system_prompt=None)
DEFAULTS |= dict(chat_template_kwargs="{}", max_prompt_tokens=100, eval_prompts=None, eval_every=1, seed=0)
DEFAULTS |= dict(model="base", trust_remote_code=False, prompt_template=None, steps=1)


@pytest.fixture(autouse=True)
def fixed_context_length(monkeypatch):
    monkeypatch.setattr(ModelSource, "context_length", 500)


def make_tokenizer(template=None, post_processor="$A"):
    backend = Tokenizer(models.WordLevel({word: index for index, word in enumerate(VOCABULARY)}, unk_token="?"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    backend.post_processor = processors.TemplateProcessing(
        single=post_processor, special_tokens=[("<s>", 1), ("</s>", 2)]
    )
    return PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=template)


def load_split(*dataset, tokenizer=None, record=None, keep_shared=False, **flags):
    args = SimpleNamespace(dataset=dataset, **DEFAULTS | flags)
    return load_prompts(args, make_tokenizer() if tokenizer is None else tokenizer, record, keep_shared=keep_shared)


def get_texts(prompts):
    return [prompt.row["prompt"] for prompt in prompts]


def decode_prompts(prompts):
    return [" ".join(VOCABULARY[token] for token in prompt.ids) for prompt in prompts]


def make_questions(count, start=0):
    return [f"q {number}" for number in range(start, start + count)]


@pytest.fixture
def write_dataset(tmp_path):
    def write_dataset(name, prompts):
        path = tmp_path / f"{name}.jsonl"
        path.write_text("".join(json.dumps({"prompt": prompt, "answer": "c"}) + "\n" for prompt in prompts))
        return str(path)

    return write_dataset


@pytest.mark.parametrize(
    ("template", "post_processor", "expected"),
    [
        ("{{ bos_token }} " + CHAT_TEMPLATE, "<s> $A", "<s> user a b assistant"),
        ("{{ bos_token }} " + CHAT_TEMPLATE, "$A", "<s> user a b assistant"),
        (CHAT_TEMPLATE, "<s> $A", "<s> user a b assistant"),
        (CHAT_TEMPLATE, "$A", "user a b assistant"),
        (None, "<s> $A", "<s> a b"),
        (None, "<s> $A </s>", "<s> a b"),
        (None, "$A", "a b"),
    ],
)
def test_load_prompts_adds_single_bos_if_model_uses_bos(write_dataset, template, post_processor, expected):
    path = write_dataset("a", ["a b", [{"role": "user", "content": "a b"}]])
    train_prompts, _ = load_split(path, tokenizer=make_tokenizer(template, post_processor))
    assert decode_prompts(train_prompts) == [expected] * 2


def test_load_prompts_applies_system_prompt_and_template_kwargs(write_dataset):
    messages = [{"role": "system", "content": "c"}, {"role": "user", "content": "a"}]
    path, tokenizer = (
        write_dataset("a", ["a", messages]),
        make_tokenizer(CHAT_TEMPLATE + "{{ ' think' if enable_thinking }}"),
    )
    train_prompts, _ = load_split(
        path, tokenizer=tokenizer, system_prompt="b", chat_template_kwargs='{"enable_thinking": true}'
    )
    assert decode_prompts(train_prompts) == ["system b user a assistant think", "system b c user a assistant think"]
    assert get_texts(train_prompts) == ["a", messages]
    assert decode_prompts(load_split(path, system_prompt="b")[0]) == ["b a", "b c a"]


def test_load_prompts_drops_and_counts_overlong_prompts(write_dataset, capsys, monkeypatch):
    path, tokenizer = write_dataset("a", ["a " * 3, "a " * 6, "a " * 7, "a " * 1000]), make_tokenizer(CHAT_TEMPLATE)
    train_prompts, _ = load_split(path, tokenizer=tokenizer, max_prompt_tokens=8, eval_every=0)
    assert [len(prompt.ids) for prompt in train_prompts] == [5, 8]
    assert "2 of 4 prompts are longer than --max-prompt-tokens 8, and were dropped" in capsys.readouterr().err
    monkeypatch.setenv("RANK", "1")
    load_split(path, tokenizer=tokenizer, max_prompt_tokens=8)
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"max_prompt_tokens": 1}, "1 of 1 prompts are longer than --max-prompt-tokens 1"),
        ({"dataset_weights": (1, 2)}, "--dataset-weights"),
        ({"dataset_weights": (0,)}, "--dataset-weights"),
        ({"dataset_weights": (float("nan"),)}, "--dataset-weights"),
        ({"chat_template_kwargs": "thinking=no"}, "--chat-template-kwargs must be a JSON object"),
        ({"chat_template_kwargs": "[1]"}, "--chat-template-kwargs must be a JSON object"),
        ({"tokenizer": make_tokenizer("{{ raise_exception('no system role') }}")}, "refused .*no system role"),
    ],
)
def test_load_prompts_rejects_invalid_flags(write_dataset, flags, message):
    with pytest.raises(InputError, match=message):
        load_split(write_dataset("a", ["a b"]), **flags)


@pytest.mark.parametrize(("row_count", "held_out_count"), [(1, 0), (2, 0), (3, 1), (10, 2), (100, 20), (1000, 30)])
def test_split_keeps_most_rows_for_training(write_dataset, row_count, held_out_count):
    train_prompts, eval_prompts = load_split(write_dataset("a", make_questions(row_count)), eval_prompts=30)
    assert (len(train_prompts), len(eval_prompts)) == (row_count - held_out_count, held_out_count)
    assert len(train_prompts.take(0, 4)) == 4


@pytest.mark.parametrize("seed", range(20))
def test_split_is_disjoint_and_independent_of_seed(write_dataset, seed):
    rng = random.Random(seed)
    datasets = [rng.choices(make_questions(60), k=rng.choice((1, 5, 80))) for _ in range(rng.randint(1, 3))]
    paths = [
        write_dataset(f"set{index}", map(rng.choice((str.upper, str.lower)), rows))
        for index, rows in enumerate(datasets)
    ]
    max_count = rng.randint(1, 20)
    train_prompts, eval_prompts = load_split(*paths, eval_prompts=max_count, seed=seed)
    held_out = {text.lower() for text in get_texts(eval_prompts)}
    assert [text.lower() for text in get_texts(train_prompts)] == [
        text for rows in datasets for text in rows if text not in held_out
    ]
    assert len(eval_prompts) <= max_count and all(train_prompts.datasets)
    assert eval_prompts == load_split(*paths, eval_prompts=max_count, seed=seed + 1)[1]


def test_split_balances_datasets_unless_evaluation_is_disabled(write_dataset):
    paths = (
        write_dataset("big", make_questions(500)),
        write_dataset("middle", make_questions(100, 500)),
        write_dataset("small", make_questions(10, 600)),
    )
    assert Counter(p.source for p in load_split(*paths, eval_prompts=20)[1]) == {"big": 9, "middle": 9, "small": 2}
    train_prompts, eval_prompts = load_split(*paths, eval_every=0, eval_dataset=("absent.jsonl",))
    assert (len(train_prompts), eval_prompts) == (610, [])


def test_overlong_prompt_is_dropped_in_training_and_rejected_in_evaluation(write_dataset):
    path = write_dataset("a", ["a " * 499, "b " * 500])
    assert [len(prompt.ids) for prompt in load_split(path, max_prompt_tokens=10**6)[0]] == [499]
    with pytest.raises(InputError, match="1 of 2 prompts are longer than the model's 499 tokens"):
        load_split("arithmetic", eval_dataset=(path,), max_prompt_tokens=10**6)
    with pytest.raises(InputError, match="1 of 2 prompts are longer than --max-prompt-tokens 100"):
        load_split("arithmetic", eval_dataset=(write_dataset("b", ["a", "b " * 101]),))


def test_prompt_has_verifier_only_for_built_in_task(write_dataset):
    train_prompts, _ = load_split("arithmetic", write_dataset("custom", make_questions(5)), dataset_weights=(3, 1))
    counts = Counter((p.source, p.verify and p.verify(p.row["answer"], p.row)) for p in train_prompts.take(0, 40))
    assert counts == {("arithmetic", 1.0): 30, ("custom", None): 10}


def make_stream(sizes, weights=(), seed=0):
    datasets = [[Prompt([], {"prompt": (k, i)}, str(k)) for i in range(size)] for k, size in enumerate(sizes)]
    return PromptStream(datasets, weights, seed)


@pytest.mark.parametrize("resume_step", [2, 3])
def test_stream_resumes_at_same_position(resume_step):
    before, after = make_stream([6]), make_stream([6])
    steps = [(before if step < resume_step else after).take(2 * step, 2) for step in range(6)]
    assert [prompt for step in steps for prompt in step] == make_stream([6]).take(0, 12)


def test_stream_reshuffles_all_prompts_each_epoch():
    prompts = make_stream([30, 7, 1])
    first, second = get_texts(prompts.take(0, 38)), get_texts(prompts.take(38, 38))
    assert sorted(first) == sorted(second) == get_texts(prompts)
    assert first != second and first != get_texts(make_stream([30, 7, 1], seed=1).take(0, 38))


@pytest.mark.parametrize("seed", range(20))
def test_stream_follows_weights_in_any_window(seed):
    rng = random.Random(seed)
    sizes = [rng.randint(1, 20) for _ in range(rng.randint(1, 4))]
    weights = [rng.uniform(0.05, 3) for _ in sizes]
    full_stream, start, count = make_stream(sizes, weights, seed).take(0, 400), rng.randrange(300), rng.randint(1, 100)
    window = make_stream(sizes, weights, seed).take(start, count)
    assert window == full_stream[start : start + count]
    for index, (size, weight) in enumerate(zip(sizes, weights)):
        assert abs(sum(p.source == str(index) for p in window) - count * weight / sum(weights)) < len(sizes)
        counts = Counter(get_texts(prompt for prompt in full_stream if prompt.source == str(index)))
        use_counts = [counts[index, i] for i in range(size)]
        assert max(use_counts) - min(use_counts) <= 1
