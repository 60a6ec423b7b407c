"""Merging model calls into segments, and parsing tool calls, with SmolLM2's tokenizer and published templates."""

import copy
import random

import pytest
import transformers

import toy
from plainrl import InputError
from plainrl.data.chat_format import ChatFormat, decode_exactly
from plainrl.data.conversation import Renderer
from plainrl.data.segments import CallEncoder, PromptRejectedError
from plainrl.data.tool_calls import PROBE_TOOLS, ToolCallParser

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ CONTENT }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
TEMPLATES = {
    "verbatim": CHATML.replace("CONTENT", "m.content"),
    "trims": CHATML.replace("CONTENT", "m.content | trim"),
    "drops-reasoning": CHATML.replace("CONTENT", "m.content.split('</think>')[-1]"),
}
PIECES = ["a", "the", " cat", " ", "\n", "7", "é", "北", "🙂", "<think>x</think>", "?"]


@pytest.fixture(scope="module")
def base_tokenizer():
    return transformers.AutoTokenizer.from_pretrained(toy.grpo.Args.model)


def replace_template(tokenizer, template):
    tokenizer = copy.copy(tokenizer)
    tokenizer.chat_template = template
    return tokenizer


@pytest.mark.parametrize("name", TEMPLATES)
@pytest.mark.parametrize("seed", range(3))
def test_context_decodes_to_rendered_prompt_and_merges_exactly_when_possible(name, seed, base_tokenizer):
    """Random agents append, branch, retry, edit and summarise. Replies are not tokenized canonically."""
    rng, tokenizer = random.Random(seed), replace_template(base_tokenizer, TEMPLATES[name])
    encoder, outcomes = CallEncoder(ChatFormat(tokenizer)), set()

    def create_message(role):
        return {"role": role, "content": "".join(rng.choices(PIECES, k=rng.randint(role == "user", 3)))}

    for _ in range(30):
        states, segments, histories = [], [], []  # `segments` has the token ids
        messages = [create_message("user")]
        for _ in range(8):
            expected = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
            texts = [decode_exactly(tokenizer, ids) for ids in segments]
            call = encoder.add_prompt(states, messages, None)
            if is_merged := call.segment < len(segments):
                segments[call.segment] += call.ids
            else:
                assert call.segment == len(segments) and call.ids == tokenizer.encode(expected)
                segments.append(call.ids)
            assert decode_exactly(tokenizer, segments[call.segment]) == expected
            assert call.prompt_length == len(segments[call.segment])
            assert is_merged == any(expected.startswith(text) and expected != text for text in texts)
            outcomes.add(is_merged)

            reply, has_stop_token = create_message("assistant"), rng.random() < 0.7
            ids = [token for character in reply["content"] for token in tokenizer.encode(character)]
            has_stop_token |= not ids
            ids += [tokenizer.eos_token_id] * has_stop_token
            encoder.add_reply(states[call.segment], reply["content"], ids, has_stop_token)
            segments[call.segment] += ids
            histories.append([*messages, reply, create_message("user")])
            edited = reply | {
                "content": rng.choice([reply["content"] + "!", " " + reply["content"], reply["content"] + " "])
            }
            choices = [histories[-1], rng.choice(histories), messages, [*messages, edited, create_message("user")]]
            [messages] = rng.choices([*choices, [create_message("user")]], weights=[4, 2, 1, 1, 1])
    assert outcomes == {False, True}


def test_templated_first_prompt_is_extended_unchanged(base_tokenizer):
    encoder, states = CallEncoder(ChatFormat(base_tokenizer)), []
    messages = [{"role": "user", "content": "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"}]
    assert encoder.add_prompt(states, messages, None).ids == base_tokenizer.encode(messages[0]["content"])
    encoder.add_reply(states[0], "A", base_tokenizer.encode("A<|im_end|>"), True)
    call = encoder.add_prompt(states, [*messages, *({"role": r, "content": "A"} for r in ("assistant", "user"))], None)
    assert base_tokenizer.decode(call.ids) == "\n<|im_start|>user\nA<|im_end|>\n<|im_start|>assistant\n"


def test_template_that_raises_for_inline_reasoning_gets_it_separately(base_tokenizer):
    check = "{% for m in messages if '</think>' in m.content or '!' in m.content %}"
    check += "{{ raise_exception('No') }}{% endfor %}"
    template = check + TEMPLATES["verbatim"].replace("m.content", "m.thinking if loop.last else '' }}{{ m.content")
    encoder = CallEncoder(ChatFormat(replace_template(base_tokenizer, template)))
    user, reply = {"role": "user", "content": "Q"}, {"role": "assistant", "content": "<think>R</think>A"}
    assert "assistant\nA<|im_end|>" in base_tokenizer.decode(encoder.add_prompt([], [user, reply, user], None).ids)
    with pytest.raises(PromptRejectedError, match="No"):  # this fails one episode, while InputError stops the run
        encoder.add_prompt([], [user, reply | {"content": "A!"}, user], None)


def test_oversized_prompt_is_not_tokenized(base_tokenizer):
    call = CallEncoder(ChatFormat(base_tokenizer), 10).add_prompt([], [{"role": "user", "content": "a" * 2000}], None)
    assert (call.ids, call.prompt_length) == ([], float("inf"))


@pytest.fixture(scope="module")
def parser(base_tokenizer):
    template = (toy.ROOT / "examples" / "tool_template.jinja").read_text()
    return ToolCallParser(Renderer(replace_template(base_tokenizer, template)), ["<|im_end|>"])


def test_parser_inverts_rendering_of_random_calls(parser):
    rng = random.Random(0)

    def create_value(depth):
        scalars = [rng.randint(-9, 9), rng.random(), None, True, "".join(rng.choices([*PIECES, '"', "}", "\\"], k=3))]
        nested = [[create_value(depth - 1)], {"key": create_value(depth - 1)}] if depth else []
        return rng.choice(scalars + nested)

    for _ in range(100):
        functions = [{"name": "f", "arguments": {"x": create_value(2)}} for _ in range(rng.randint(1, 3))]
        message = {"role": "assistant", "content": rng.choice(["", "I will look."])}
        message["tool_calls"] = [{"type": "function", "function": function} for function in functions]
        history = [{"role": "user", "content": "?"}]
        _, text = parser.renderer.render_completion(history, message, PROBE_TOOLS, parser.stop_tokens)
        assert parser.parse_calls(text, False, PROBE_TOOLS) == message


@pytest.mark.parametrize(
    "body",
    ['{"name": "f", "arguments": {', "[1]", '"f"', '{"arguments": {}}', '{"name": "f", "arguments": 3}', "[" * 10**5],
    ids=lambda body: body[:30],
)
def test_malformed_call_is_not_parsed(body, parser):
    text = f'<tool_call>{{"name": "f", "arguments": {{}}}}</tool_call><tool_call>{body}</tool_call><|im_end|>'
    assert parser.parse_calls(text, False, PROBE_TOOLS) is None and parser.contains_call(text)


def test_call_inside_reasoning_is_not_parsed(parser):
    call = '<tool_call>{"name": "f", "arguments": {}}</tool_call>'
    assert (
        parser.parse_calls(f"<think>{call}", False, PROBE_TOOLS) is None is parser.parse_calls(call, True, PROBE_TOOLS)
    )
    message = parser.parse_calls(f"Hm.</think>{call}<|im_end|>", True, PROBE_TOOLS)
    assert (message["reasoning_content"], message["content"], len(message["tool_calls"])) == ("Hm.", "", 1)


def test_parser_rejects_template_without_calls(base_tokenizer):
    with pytest.raises(InputError, match="the chat template omits the `tool_calls`"):
        ToolCallParser(Renderer(base_tokenizer), ["<|im_end|>"])
