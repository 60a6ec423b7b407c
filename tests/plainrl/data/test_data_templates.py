"""Chat templates: rendered prompts, stop criteria, and the decoded text that rewards receive."""

import json
import sys
from types import SimpleNamespace

import pytest
import torch
import transformers
from test_data_prompts import DEFAULTS, fixed_context_length  # noqa: F401
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

import grpo
import toy
from plainrl import InputError
from plainrl.cli.data import main
from plainrl.data.chat_format import ChatFormat
from plainrl.data.segments import CallEncoder
from utils.dataset import load_prompts
from utils.tokenization import build_stop_criteria, decode_completion, load_tokenizer

TURNS = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
CHATML = TURNS + "{{ '<|im_start|>assistant\n' if add_generation_prompt }}"
THINKING = CHATML + "{{ '<think>\n' if add_generation_prompt }}"
SPECIAL_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", "<|return|>", "<think>", "</think>", "<tool_call>"]
USER = {"role": "user", "content": "1 + 6?"}
RENDERED_PROMPT = "<|im_start|>user\n1 + 6?<|im_end|>\n<|im_start|>assistant\n"
PREFILLED_CHAT = [USER, {"role": "assistant", "content": "Let me see.\n<think>"}]
TOOL = {"type": "function", "function": {"name": "add", "parameters": {"type": "object"}}}
CONTINUE_KWARGS = '{"continue_final_message": true}'


def make_tokenizer(template=CHATML):
    """Return a base model's tokenizer: a token for each byte and for ">.", and an EOS that the template omits."""
    vocabulary = {token: i for i, token in enumerate([*sorted(pre_tokenizers.ByteLevel.alphabet()), ">."])}
    backend = Tokenizer(models.BPE(vocabulary, [(">", ".")]))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(SPECIAL_TOKENS)
    backend.add_tokens([AddedToken("\n\n", normalized=False)])
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<|endoftext|>", chat_template=template)


@pytest.fixture
def render_rows(tmp_path):
    """A function that returns each row's rendered prompt, and whether it ends inside a reasoning block."""

    def render_rows(*rows, template=CHATML, **flags):
        path = tmp_path / "rows.jsonl"
        path.write_text("".join(json.dumps({"answer": "7"} | row) + "\n" for row in rows))
        tokenizer = make_tokenizer(template)
        flags = DEFAULTS | dict(eval_every=0, max_prompt_tokens=500) | flags
        prompts, _ = load_prompts(SimpleNamespace(dataset=(str(path),), **flags), tokenizer)
        return [(tokenizer.decode(prompt.ids), prompt.opens_thinking) for prompt in prompts]

    return render_rows


def test_load_prompts_prints_one_rendered_prompt(render_rows, capsys):
    render_rows({"prompt": "1 + 6?"}, {"prompt": "2 + 5?"})
    assert capsys.readouterr().err == f"The model continues prompts such as {RENDERED_PROMPT!r}\n"


@pytest.mark.parametrize("tools", [[TOOL], json.dumps([TOOL]), [TOOL | {"strict": None}]])
def test_tools_are_rendered_per_row_or_rejected(render_rows, tools):
    rows = {"prompt": [USER], "tools": tools}, {"prompt": [USER]}
    texts = [text for text, _ in render_rows(*rows, template="{{ tools | tojson if tools }}" + CHATML)]
    assert texts == [json.dumps([TOOL]) + RENDERED_PROMPT, RENDERED_PROMPT]
    with pytest.raises(InputError, match="never shows `tools`"):
        render_rows(*rows)


def test_invalid_tools_are_rejected_unless_disabled(render_rows):
    row, template = {"prompt": [USER], "tools": ["add"]}, "{{ tools or '' }}" + CHATML
    with pytest.raises(InputError, match="not a list of JSON schemas"):
        render_rows(row, template=template)
    assert render_rows(row, template=template, chat_template_kwargs='{"tools": null}') == [(RENDERED_PROMPT, False)]


def test_prompt_keeps_reply_prefix_with_continue_final_message(render_rows):
    rows = {"prompt": PREFILLED_CHAT}, {"prompt": [USER]}
    assert render_rows(*rows, chat_template_kwargs=CONTINUE_KWARGS) == [
        (RENDERED_PROMPT + "Let me see.\n<think>", True),
        (RENDERED_PROMPT, False),
    ]
    assert render_rows(*rows) == [(RENDERED_PROMPT, False)] * 2


@pytest.mark.parametrize(
    "prompt", [RENDERED_PROMPT + "<think>", [{"role": "user", "content": RENDERED_PROMPT + "<think>"}]]
)
def test_template_is_skipped_for_templated_prompt(render_rows, prompt):
    assert render_rows({"prompt": prompt}, {"prompt": "1 + 6?"}) == [
        (RENDERED_PROMPT + "<think>", True),
        (RENDERED_PROMPT, False),
    ]
    with pytest.raises(InputError, match="cannot add --system-prompt"):
        render_rows({"prompt": prompt}, system_prompt="Be brief.")
    with pytest.raises(InputError, match=r"another model, with \[/INST\]"):
        render_rows({"prompt": prompt}, {"prompt": "[INST] 1 + 6? [/INST]"})


def test_template_is_applied_if_prompt_only_mentions_markers(render_rows):
    question = "What do <|im_start|> and <|im_end|> mean?"
    assert render_rows({"prompt": question})[0][0] == RENDERED_PROMPT.replace("1 + 6?", question)


@pytest.mark.parametrize(
    ("prompt", "reason"),
    [
        ("<s>[INST] 1 + 6? [/INST]", "templated for another model"),
        ("User: 1 + 6?\nAssistant: Let me see.\n<think>", "end with an assistant prefix"),
    ],
)
def test_load_prompts_rejects_prompt_from_other_template(render_rows, prompt, reason):
    with pytest.raises(InputError, match=f"{reason}.*--chat-template none"):
        render_rows({"prompt": prompt})
    assert render_rows({"prompt": prompt}, template=None)[0][0] == prompt


@pytest.mark.parametrize(
    ("template", "prompt", "is_open"),
    [
        (THINKING, "1 + 6?", True),
        (THINKING + "Okay,", "1 + 6?", True),
        (THINKING + "</think>", "1 + 6?", False),
        (CHATML, "Begin with <think>", False),
        ("Q: {{ messages[0].content }} A:", "Use <think> tags.", False),
        ("Q: {{ messages[0].content }} A: <think> So", "1 + 6?", True),
        (CHATML + "[THINK]", "1 + 6?", True),
        ("Use [THINK] and [/THINK].[INST]{{ messages[0].content }}[/INST]", "1 + 6?", False),
        (CHATML + "<seed:think>", "1 + 6?", True),
        (CHATML + "<seed:think>No thought.</seed:think>", "1 + 6?", False),
        (CHATML + "<|channel|>analysis<|message|>", "1 + 6?", True),
        (CHATML + "<|channel|>analysis<|message|><|end|><|channel|>final<|message|>", "1 + 6?", False),
        (None, "Use <think> tags. 1 + 6?", False),
        (None, "1 + 6? <think>\n", True),
        (None, "User: 1 + 6?\nAssistant: <think> So", True),
    ],
)
def test_opens_thinking_is_true_only_for_tag_in_assistant_turn(render_rows, template, prompt, is_open):
    assert render_rows({"prompt": prompt}, template=template)[0][1] is is_open


@pytest.fixture
def model_directory(tmp_path):
    make_tokenizer().save_pretrained(tmp_path / "model")
    return tmp_path / "model"


def test_chat_template_flag_accepts_jinja_file_or_none(model_directory, tmp_path):
    def load_template(choice):
        return load_tokenizer(grpo.Args(model=str(model_directory), chat_template=choice)).chat_template

    (tmp_path / "a.jinja").write_bytes(THINKING.replace("\n", "\r\n").encode("utf-8-sig"))
    (tmp_path / "b.jinja").write_text("Q: {question}")
    assert [load_template(choice) for choice in (None, "none", str(tmp_path / "a.jinja"))] == [CHATML, None, THINKING]
    for choice in ("chatml", str(tmp_path / "b.jinja")):
        with pytest.raises(InputError, match="a Jinja file that reads `messages`, or none; not"):
            load_template(choice)


def test_args_reject_empty_stop_string():
    with pytest.raises(InputError, match="--stop"):
        grpo.Args(model="absent", stop=("</answer>", ""))


def test_data_command_prints_model_input(model_directory, tmp_path, monkeypatch, capfd):
    (tmp_path / "a.csv").write_text("left,right,answer\n1,6,7\n")
    flags = ["--model", str(model_directory), "--prompt-template", "{left} + {right}?"]
    monkeypatch.setattr(sys, "argv", ["data", str(tmp_path / "a.csv"), *flags])
    main()
    sys.stdout.flush()
    assert json.loads(capfd.readouterr().out) == {
        "prompt": "1 + 6?",
        "answer": "7",
        "model_input": RENDERED_PROMPT,
        "tokens": 25,
    }


def test_data_command_inherits_prompt_settings_from_run(model_directory, capfd):
    flags = {"steps": 1, "save_every": 1, "system_prompt": "Be brief."}
    (model_directory.parent / "config.json").write_text(
        json.dumps({"format_version": 2, "script": "grpo.py", "args": flags})
    )
    (model_directory.parent / "metrics.jsonl").touch()
    (model_directory.parent / "a.csv").write_text("question\n1 + 6?\n")
    for extra_flags, prefix in [([], "<|im_start|>system\nBe brief.<|im_end|>\n"), (["--system-prompt", ""], "")]:
        main([str(model_directory.parent / "a.csv"), "--model", str(model_directory), *extra_flags])
        sys.stdout.flush()
        assert json.loads(capfd.readouterr().out)["model_input"] == prefix + RENDERED_PROMPT


@pytest.mark.parametrize("serialize", [dict, json.dumps])
def test_template_receives_tool_call_unchanged(render_rows, serialize):
    call = {"function": {"name": "stock", "arguments": serialize({"item": "bolt", "shelf": None})}}
    messages = [USER, {"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": "12"}]
    template = TURNS + "{{ messages[1].tool_calls[0].function | tojson }}"
    assert render_rows({"prompt": messages}, template=template)[0][0].endswith('{"item": "bolt", "shelf": null}}')


def make_stop_criteria(tokenizer, *strings):
    return build_stop_criteria(
        SimpleNamespace(generation_config=SimpleNamespace(eos_token_id=None)), tokenizer, strings
    )


@pytest.mark.parametrize(
    ("template", "end_tokens"),
    [
        (CHATML, ["<|im_end|>"]),
        (CHATML.replace("<|im_end|>", "\n\n</think><|im_end|>"), ["<|im_end|>"]),
        (CHATML.replace("<|im_end|>", "{{ '<|return|>' if loop.last else '<|im_end|>' }}"), ["<|return|>"]),
        (CHATML.replace("<|im_end|>", "\n\n"), []),
        ("{{ raise_exception('one turn only') if messages[1] }}{{ messages[0].content }}", []),
        (None, []),
    ],
)
def test_stop_criteria_include_end_of_turn_token(template, end_tokens):
    tokenizer = make_tokenizer(template)
    assert tokenizer.convert_ids_to_tokens(make_stop_criteria(tokenizer).ids) == ["<|endoftext|>", *end_tokens]


def test_end_of_turn_marker_is_stripped_stop_string_if_not_token():
    tokenizer = make_tokenizer(CHATML.replace("<|im_end|>", "<|eot|>"))
    ids = tokenizer.encode("7<|eot|>")
    assert make_stop_criteria(tokenizer).get_finish_reason(ids) == "string" and decode_completion(tokenizer, ids) == "7"


@pytest.mark.parametrize(
    ("strings", "stop_text", "remainder"),
    [
        (["</answer>"], "<answer>7</answer>", " and more"),
        (["</answer>"], "<answer>7</answer>.", " and more"),
        (["never", "</think>"], "so</think>", "7"),
        (["答え"], "の答え", "は"),
        ([r"\nuser:"], "7\nuser:", " 8"),
    ],
)
def test_stop_criteria_match_only_token_that_completes_stop_string(strings, stop_text, remainder):
    tokenizer = make_tokenizer()
    ids = tokenizer.encode(stop_text + remainder)
    stop_criteria = make_stop_criteria(tokenizer, *strings)
    assert [tokenizer.decode(ids[:n]) for n in range(1, len(ids) + 1) if stop_criteria.get_finish_reason(ids[:n])] == [
        stop_text
    ]


@pytest.mark.parametrize("template", [CHATML, CHATML.replace("{{ m.content }}", "{{ m.content }}<think></think>")])
def test_decode_completion_keeps_special_token_tags(template):
    tokenizer = make_tokenizer(template)
    for content in ["<think>so</think><tool_call>7", "plain\n\ntext ."]:
        assert (
            decode_completion(tokenizer, tokenizer.encode(f"<|im_start|>{content}<|im_end|><|endoftext|>")) == content
        )


@pytest.mark.parametrize(
    ("template", "last_token", "prefix"),
    [
        (CHATML, "<|im_end|>", "\n"),
        (CHATML, "<|endoftext|>", "\n"),
        (CHATML, None, "<|im_end|>\n"),
        (CHATML.replace("<|im_end|>", " <|im_end|>"), "<|im_end|>", "\n"),
        (CHATML.replace("<|im_end|>\n", ""), "<|endoftext|>", ""),  # a turn ends only where the next begins
    ],
)
def test_merged_call_ends_turn_once(template, last_token, prefix):
    tokenizer = make_tokenizer(template)
    encoder, segments = CallEncoder(ChatFormat(tokenizer)), []
    messages = [{"role": role, "content": "7"} for role in ("user", "assistant", "user")]
    encoder.add_prompt(segments, messages[:1], None)
    encoder.add_reply(segments[0], "7", tokenizer.encode("7" + (last_token or "")), bool(last_token))
    call = encoder.add_prompt(segments, messages, None)
    assert call.segment == 0 and tokenizer.decode(call.ids).startswith(f"{prefix}<|im_start|>user\n7")


def save_scripted_model(model_directory, template, words):
    """Save a bigram model that generates `words` after a newline, and then repeats "9"."""
    tokenizer = make_tokenizer(template)
    tokenizer.add_tokens([word for word in words if word not in SPECIAL_TOKENS])
    vocab_size = len(tokenizer)
    shape = dict(hidden_size=vocab_size, intermediate_size=2, num_hidden_layers=1, num_attention_heads=1, head_dim=2)
    config = transformers.LlamaConfig(vocab_size=vocab_size, eos_token_id=tokenizer.eos_token_id, **shape)
    model = transformers.LlamaForCausalLM(config).requires_grad_(False)
    model.model.layers[0].self_attn.o_proj.weight.zero_()
    model.model.layers[0].mlp.down_proj.weight.zero_()
    model.model.embed_tokens.weight.copy_(torch.eye(vocab_size))
    output_ids = tokenizer.encode("\n" + "".join(words) + "99")
    model.lm_head.weight.zero_()[output_ids[1:], output_ids[:-1]] = 10
    model.save_pretrained(model_directory)
    tokenizer.save_pretrained(model_directory)
    return str(model_directory)


@pytest.mark.parametrize(
    ("template", "words", "flags", "reward"),
    [
        (CHATML, ["It is 7", "<|im_end|>"], {}, 1),
        (CHATML, ["It is 7", " and then "], {}, 0),
        (CHATML, ["It is 7", " and then "], {"stop": (" and",)}, 1),
        (THINKING, ["It could be 7", ", but wait"], {"max_new_tokens": 2}, 0),
        (THINKING, ["Hm", "</think>", "It is 7", "<|im_end|>"], {}, 1),
        (CHATML, ["Hm", "</think>", "<answer>7</answer>", "<|im_end|>"], {"reward": ("format",)}, 0),
        (CHATML, ["<think>", "Hm", "</think>", "<answer>7</answer>", "<|im_end|>"], {"reward": ("format",)}, 1),
    ],
)
def test_evaluation_gives_expected_reward_to_scripted_model(tmp_path, template, words, flags, reward):
    (tmp_path / "a.csv").write_text("question,answer\n1 + 6?,7\n")
    rows = (str(tmp_path / "a.csv"),)
    task = dict(model=save_scripted_model(tmp_path / "model", template, words), dataset=rows, eval_dataset=rows)
    [row] = toy.read_log(toy.train(grpo, task | dict(steps=0, max_new_tokens=7), tmp_path / "run", **flags))
    assert row["eval/reward"] == reward
