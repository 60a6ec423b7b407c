"""Rendering and parsing with templates that omit, move or rewrite parts of a conversation."""

import json
import random
import re
import sys

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import GenerationConfig, LlamaConfig, PreTrainedTokenizerFast

import toy
from plainrl import InputError
from plainrl.cli.data import main
from plainrl.data import ChatFormat, DataSource
from plainrl.data.conversation import Renderer, parse_completion
from plainrl.data.messages import THINKING_TAGS, format_transcript, normalize_message
from plainrl.data.segments import CallEncoder
from plainrl.rewards.thinking import strip_reasoning
from supervised import dpo, reward_model, sft


def make_template(body="{{ m.content }}", generation_suffix=""):
    return (
        "{% if tools %}<|tools|>{{ tools[0].function.name }}{% endif %}"
        "{% for m in messages if m.role in ['system', 'user', 'assistant', 'tool'] %}"
        "<|turn|>{{ m.role }}:" + body + "<|stop|>{% endfor %}"
        "{% if add_generation_prompt %}<|turn|>assistant:" + generation_suffix + "{% endif %}"
    )


PLAIN = make_template()
CALLS = make_template("{{ m.content }}{% for c in m.tool_calls or [] %}({{ c.function | tojson }}){% endfor %}")
REASONING_FIELD = make_template("{{ '<think>' + m.thinking + '</think>' if m.thinking and loop.last }}{{ m.content }}")
CHANNELS = (
    "{% for m in messages %}{% if m.role == 'tool' %}"
    "{{ raise_exception('no call') if not loop.previtem.tool_calls }}"
    "<|start|>{{ loop.previtem.tool_calls[0].function.name }}<|message|>{{ m.content }}<|end|>"
    "{% elif m.tool_calls %}<|start|>assistant<|message|>{{ m.tool_calls[0].function.name }}<|call|>"
    "{% elif m.role == 'assistant' %}"
    "<|start|>assistant<|channel|>final<|message|>{{ m.content }}{{ '<|stop|>' if loop.last else '<|end|>' }}"
    "{% else %}<|start|>{{ m.role }}<|message|>{{ m.content }}<|end|>{% endif %}"
    "{% endfor %}{{ '<|start|>assistant' if add_generation_prompt }}"
)
MOVES_SYSTEM = (
    "{% for m in messages[1:] %}{% if m.role == 'user' %}"
    "[{{ messages[0].content if loop.last }}{{ m.content }}]{% else %}{{ m.content }}<|stop|>{% endif %}{% endfor %}"
)
STOPS_IN_HEADER = (
    "{% for m in messages %}{{ '<|call|>' if m.role == 'user' else '>' }}{{ m.content }}{% endfor %}"
    "{{ '>' if add_generation_prompt }}"
)
USER = {"role": "user", "content": "Q"}
REPLY = {"role": "assistant", "content": "A"}
FUNCTION = {"name": "look", "arguments": {"at": "sky"}}
CALL = {"role": "assistant", "content": "", "tool_calls": [{"type": "function", "function": FUNCTION}]}
PROMPT = "<|turn|>user:Q<|stop|><|turn|>assistant:"


def make_tokenizer(template):
    backend = Tokenizer(
        models.BPE({token: i for i, token in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}, [])
    )
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(sorted({"<|stop|>", "<|call|>", *re.findall(r"<\|\w+\|?>|<\w+\|>", template)}))
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<|stop|>", chat_template=template)


@pytest.fixture
def run_data_command(tmp_path, capfd):
    def run_data_command(template, row, *flags):
        tokenizer = make_tokenizer(template)
        tokenizer.save_pretrained(tmp_path)
        LlamaConfig(vocab_size=len(tokenizer)).save_pretrained(tmp_path)
        GenerationConfig(eos_token_id=tokenizer.encode("<|stop|><|call|>")).save_pretrained(tmp_path)
        (tmp_path / "rows.jsonl").write_text(json.dumps(row))
        main([str(tmp_path / "rows.jsonl"), "--model", str(tmp_path), *flags])
        sys.stdout.flush()
        return json.loads(capfd.readouterr().out)

    return run_data_command


@pytest.mark.parametrize(
    ("template", "messages", "expected_segments"),
    [
        (PLAIN, [USER, REPLY, USER, REPLY], [f"{PROMPT}[[A<|stop|>]]" * 2]),
        (PLAIN, [USER, REPLY | {"content": "A<|stop|>B"}], [f"{PROMPT}[[A<|stop|>B<|stop|>]]"]),
        (PLAIN, [USER, REPLY | {"reasoning_content": "R"}], [f"{PROMPT}[[<think>R</think>A<|stop|>]]"]),
        (
            PLAIN,
            [{"role": "developer", "content": "D"}, USER, REPLY],
            [f"<|turn|>system:D<|stop|>{PROMPT}[[A<|stop|>]]"],
        ),
        (make_template(generation_suffix="<think>"), [USER, REPLY], [f"{PROMPT}<think>[[</think>A<|stop|>]]"]),
        (
            REASONING_FIELD,
            [USER, REPLY | {"reasoning": "R"}, USER, REPLY | {"content": "[THINK]S[/THINK]B"}],
            [f"{PROMPT}[[<think>R</think>A<|stop|>]]", f"{PROMPT}A<|stop|>{PROMPT}[[<think>S</think>B<|stop|>]]"],
        ),
        (CHANNELS, [USER, CALL], ["<|start|>user<|message|>Q<|end|><|start|>assistant[[<|message|>look<|call|>]]"]),
        (MOVES_SYSTEM, [{"role": "system", "content": "S"}, USER, REPLY], ["[SQ][[A<|stop|>]]"]),
        (STOPS_IN_HEADER, [USER, REPLY, USER, REPLY], ["<|call|>Q>[[A<|call|>]]Q>[[A<|call|>]]"]),
    ],
)
def test_each_reply_is_trained_after_inference_prompt(template, messages, expected_segments, run_data_command):
    assert run_data_command(template, {"messages": messages}, "--script", "sft") == {"segments": expected_segments}


@pytest.mark.parametrize(
    "message",
    [
        {"from": "function_call", "value": json.dumps(FUNCTION)},
        {"role": "assistant", "content": None, "function_call": FUNCTION},
        {"role": "assistant", "content": [{"type": "tool_call", "value": json.dumps(FUNCTION)}]},
        {"role": "assistant", "tool_calls": json.dumps(CALL["tool_calls"])},
    ],
)
def test_tool_call_formats_are_normalized(message):
    assert normalize_message(message) == CALL


def test_typed_parts_are_distributed_or_rejected_by_type():
    parts = [{"type": "reasoning", "value": "R"}, {"type": "text", "text": "A"}]
    assert normalize_message(REPLY | {"content": parts}) == REPLY | {"reasoning_content": "R"}
    with pytest.raises(ValueError, match="input_audio"):
        normalize_message(USER | {"content": [{"type": "input_audio", "input_audio": {}}]})


@pytest.mark.parametrize(
    ("template", "messages", "script", "reason"),
    [
        (PLAIN, [USER, CALL], "sft", "omits a reply's `tool_calls`"),
        (PLAIN, [USER, CALL, USER], "grpo", "omits the `tool_calls` of message 2"),
        (PLAIN, [{"role": "narrator", "content": "N"}, USER], "grpo", "omits message 1 .role 'narrator'"),
        (PLAIN, [USER | {"images": ["a.png"]}], "grpo", "omits the message field `images`"),
        (make_template("", "<think></think>") + "{{ messages[0].content }}", [USER, REPLY], "sft", "reply's `content`"),
        (make_template(generation_suffix="<think></think>"), [USER, REPLY | {"thinking": "R"}], "sft", "closes that"),
    ],
)
def test_omission_is_rejected(template, messages, script, reason, run_data_command, capfd):
    with pytest.raises((InputError, SystemExit)) as error:
        run_data_command(template, {"messages": messages}, "--script", script)
    assert re.search(reason, f"{error.value} {capfd.readouterr().err}")


def test_pair_of_tool_calls_reaches_dpo_and_reward_model(run_data_command):
    row = {"prompt": [USER], "chosen": [CALL], "rejected": [REPLY], "tools": [{"function": {"name": "look"}}]}
    prompt, completion = f"<|tools|>look{PROMPT}", f"({json.dumps(FUNCTION)})<|stop|>"
    assert run_data_command(CALLS, row) == {"chosen": f"{prompt}[[{completion}]]", "rejected": f"{prompt}[[A<|stop|>]]"}
    assert run_data_command(CALLS, row, "--script", "reward_model")["chosen"] == prompt + completion


def test_pair_trains_on_last_calls_if_template_rewrites_turns(run_data_command):
    row = {"chosen": [USER, REPLY | {"thinking": "R"}, USER, REPLY], "rejected": [USER, REPLY | {"content": "B"}]}
    assert run_data_command(REASONING_FIELD, row) == {
        "chosen": f"{PROMPT}A<|stop|>{PROMPT}[[A<|stop|>]]",
        "rejected": f"{PROMPT}[[B<|stop|>]]",
    }


def test_tool_result_is_rendered_after_inserted_call():
    tokenizer = make_tokenizer(CHANNELS)
    observation = [{"role": "tool", "name": "look", "content": "blue"}]
    expected = "<|start|>look<|message|>blue<|end|><|start|>assistant"
    for has_stop_token, prefix in [(True, ""), (False, "<|call|>")]:
        encoder, segments = CallEncoder(ChatFormat(tokenizer)), []
        encoder.add_prompt(segments, [USER], None)
        encoder.add_reply(segments[0], "A", tokenizer.encode("A<|call|>" if has_stop_token else "A"), has_stop_token)
        call = encoder.add_prompt(segments, [USER, REPLY, *observation], None)
        assert (call.segment, tokenizer.decode(call.ids)) == (0, prefix + expected)


@pytest.mark.parametrize(
    ("template", "reasoning", "separator"),
    [
        (CHANNELS, "<|channel|>analysis<|message|>5", "<|end|><|start|>assistant<|channel|>final<|message|>"),
        (make_template("<|channel>thought\n<channel|>{{ m.content }}"), "<|channel>thought\n5", "<channel|>"),
    ],
)
def test_decoding_keeps_reasoning_tags_that_also_mark_turns(template, reasoning, separator):
    tokenizer = make_tokenizer(template)
    texts = [
        ChatFormat(tokenizer).decode_completion(tokenizer.encode(t)) for t in (reasoning, f"{reasoning}{separator}7")
    ]
    assert list(map(strip_reasoning, texts)) == [None, "7"]


def test_parse_completion_inverts_render_completion():
    rng = random.Random(0)
    for opening_tag, closing_tag in THINKING_TAGS.items():
        for suffix in ("", opening_tag):
            renderer = Renderer(make_tokenizer(f"{{# {opening_tag} #}}" + make_template(generation_suffix=suffix)))
            for _ in range(20):
                reasoning, content = ("x" + "".join(rng.choices("a7 \n<>|[]{}é", k=12)) for _ in range(2))
                message = REPLY | {"content": content, "reasoning_content": reasoning}
                text = renderer.render_completion([USER], message, None, ["<|stop|>"])[1].removesuffix("<|stop|>")
                parsed = parse_completion(text, bool(suffix))
                assert (parsed["reasoning_content"].lstrip("\n"), parsed["content"]) == (reasoning, content)
                assert parse_completion(text.partition(closing_tag)[0], bool(suffix))["content"] is None


def test_transcript_has_roles_and_calls():
    assert format_transcript([USER, CALL]) == f"user: Q\n\nassistant: {json.dumps(FUNCTION)}"


@pytest.mark.parametrize("script", [sft, dpo, reward_model])
def test_epochs_set_step_count(script, task, tmp_path):
    rows = [{"prompt": word, "completion": "a", "chosen": " a", "rejected": " b"} for word in "abcde"]
    flags = dict(model=task["model"], dataset=rows, epochs=1.5, prompts_per_step=4, eval_every=0, run_dir=str(tmp_path))
    assert [row["step"] for row in toy.read_log(script.train(script.Args(**flags)))] == [1, 2]


def test_legacy_run_resumes_with_unchanged_prompts(tmp_path):
    tokenizer = make_tokenizer(PLAIN)
    LlamaConfig(vocab_size=len(tokenizer)).save_pretrained(tmp_path)
    rows = [{"prompt": [{"role": role, "content": "D"}, USER]} for role in ("developer", "narrator")]
    source = DataSource(str(tmp_path), dataset=(rows,))
    [prompts], _ = source.load_split(tokenizer, {"keep_shared": False})  # a record without `reader_version`
    assert [tokenizer.decode(prompt.ids) for prompt in prompts] == [PROMPT, PROMPT]
    with pytest.raises(InputError, match="omits message 1"):
        source.load_split(tokenizer, {})
