"""Tokenization of each supervised data format, with a real tokenizer. Tokens with a loss are enclosed in «»."""

import itertools
import json

import pytest

import grpo
import toy
from plainrl import InputError
from plainrl.data.replies import ReplyEncoder
from supervised import dpo, reward_model, sft
from utils.dataset import load_prompts
from utils.supervised import get_replies, load_examples
from utils.tokenization import load_tokenizer

END = "<|im_end|>"
SYSTEM = f"<|im_start|>system\nBe brief.{END}\n"
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ CONTENT }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\nOPENING{% endif %}"
)
CALL_MESSAGE = {"role": "assistant", "tool_calls": [{"function": {"name": "look", "arguments": {}}}]}


def make_chat(*texts):
    return [{"role": role, "content": text} for role, text in zip(itertools.cycle(["user", "assistant"]), texts)]


def render_prompt(question):
    return f"<|im_start|>user\n{question}{END}\n<|im_start|>assistant\n"


SKY_PROMPT = render_prompt("Sky?")


@pytest.fixture(scope="module")
def tokenizer():
    return load_tokenizer(sft.Args())


@pytest.fixture
def load_split(tokenizer):
    def load_split(rows, script=sft, **flags):
        flags = ({} if script is reward_model else {"system_prompt": "Be brief."}) | {"eval_every": 0} | flags
        encode = reward_model.encode_for_scoring if script is reward_model else None
        return load_examples(script.Args(dataset=rows, **flags), tokenizer, {}, script.Args.exp_name, encode)

    return load_split


@pytest.fixture
def render_loss_mask(load_split, tokenizer):
    def render_loss_mask(rows, script=sft, **flags):
        texts = []
        for reply in get_replies(list(load_split(rows, script, **flags)[0])):
            text = tokenizer.decode(reply.prompt.ids)
            for is_masked, indices in itertools.groupby(range(len(reply.ids)), reply.masked_indices.__contains__):
                piece = tokenizer.decode([reply.ids[index] for index in indices])
                text += piece if is_masked else f"«{piece}»"
            texts.append(text.removeprefix(SYSTEM))
        return texts

    return render_loss_mask


@pytest.mark.parametrize(
    "row",
    [
        {"messages": make_chat("Sky?", "Blue.")},
        {"messages": json.dumps(make_chat("Sky?", "Blue."))},
        {"messages": make_chat("Sky?", "Blue.", "Thanks!")},
        {"messages": make_chat("Sky?", "Blue."), "prompt": "Sky?", "text": "Sky? Blue."},
        {"conversations": [{"from": "human", "value": "Sky?"}, {"from": "gpt", "value": "Blue."}]},
        {"prompt": make_chat("Sky?"), "completion": make_chat("Sky?", "Blue.")[1:]},
        {"prompt": "Sky?", "completion": "Blue."},
        {"prompt": "Sky?", "completion": f"Blue.{END}\n"},
        {"prompt": "Sky?", "completion": {"from": "gpt", "value": "Blue."}},
        {"prompt": "Sky?", "completion": '{"role": "assistant", "content": "Blue."}'},
        {"prompt": "Sky?", "text": "Blue."},
        {"messages": str(make_chat("Sky?", "Blue."))},
        {"Question": "Sky?", "Response": "Blue.", "answer": "blue"},
        {"instruction": "Sky?", "input": "", "output": "Blue.", "text": "Task: Sky? Reply: Blue."},
    ],
)
def test_loss_mask_covers_only_reply_and_end_marker(row, render_loss_mask):
    assert render_loss_mask([row]) == [f"{render_prompt('Sky?')}«Blue.{END}»"]


def test_loss_mask_covers_only_assistant_turns(render_loss_mask):
    messages = [*make_chat("Sky?", "I will look."), {"role": "tool", "content": "blue"}, *make_chat("", "Blue.")[1:]]
    between = f"\n<|im_start|>tool\nblue{END}\n<|im_start|>assistant\n"
    assert render_loss_mask([{"messages": messages}]) == [
        f"{render_prompt('Sky?')}«I will look.{END}»{between}«Blue.{END}»"
    ]


def test_loss_mask_covers_untemplated_document_after_first_token(render_loss_mask):
    assert render_loss_mask([{"text": "The sky is blue.", "label": 1}], system_prompt="") == [
        f"The« sky is blue.{END}»"
    ]


def test_texts_are_concatenated_without_chat_template(render_loss_mask, tokenizer, monkeypatch):
    monkeypatch.setattr(tokenizer, "chat_template", None)
    rows = [{"prompt": "The sky is", "completion": " blue."}]
    assert render_loss_mask(rows, system_prompt="") == [f"The sky is« blue.{END}»"]


def test_sft_target_keeps_full_solution(render_loss_mask):
    assert render_loss_mask([{"question": "1+1?", "answer": "It is 2.\n#### 2"}]) == [
        f"{render_prompt('1+1?')}«It is 2.\n#### 2{END}»"
    ]
    assert render_loss_mask([{"question": "1+1?", "answer": 2}], answer_column="answer") == [
        f"{render_prompt('1+1?')}«2{END}»"
    ]


def test_supervised_split_matches_rl_split(load_split, tokenizer):
    rows = [{"context": "Count. ", "question": f"{n} + 1?", "solution": f"\nIt is {n + 1}."} for n in range(20)]
    supervised_split = load_split(rows, eval_every=1)
    rl_split = load_prompts(grpo.Args(dataset=rows, system_prompt="Be brief."), tokenizer)
    assert len(supervised_split[1]) == 4
    for examples, prompts in zip(supervised_split, rl_split):
        assert [reply.prompt.ids for reply in get_replies(list(examples))] == [prompt.ids for prompt in prompts]


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "Sky?", "chosen": "Blue.", "rejected": "Red."},
        {"prompt": make_chat("Sky?"), "chosen": make_chat("", "Blue.")[1:], "rejected": make_chat("", "Red.")[1:]},
        {"chosen": make_chat("Sky?", "Blue."), "rejected": make_chat("Sky?", "Red.")},
        {"chosen": str(make_chat("Sky?", "Blue.")), "rejected": str(make_chat("Sky?", "Red."))},
        {"messages": make_chat("Sky?"), "chosen": make_chat("", "Blue.")[1], "rejected": make_chat("", "Red.")[1]},
        {"chosen": "\n\nHuman: Sky?\n\nAssistant: Blue.", "rejected": "\n\nHuman: Sky?\n\nAssistant: Red."},
        {
            "prompt": "Sky?",
            "chosen": make_chat("Sky?", "Blue."),
            "rejected": make_chat("Sky?", "Red."),
            "messages": make_chat("?"),
        },
    ],
)
def test_pairs_are_tokenized_for_dpo_and_reward_model(row, render_loss_mask, load_split, tokenizer):
    assert render_loss_mask([row], dpo) == [f"{render_prompt('Sky?')}«{reply}{END}»" for reply in ("Blue.", "Red.")]
    scored = [tokenizer.decode(reply.prompt.ids) for reply in get_replies(list(load_split([row], reward_model)[0]))]
    assert scored == [
        tokenizer.apply_chat_template(make_chat("Sky?", reply), tokenize=False) for reply in ("Blue.", "Red.")
    ]


def test_pair_prompt_defaults_to_common_prefix(render_loss_mask):
    texts = {"chosen": "The sky is blue.", "rejected": "The sky is red."}
    assert render_loss_mask([texts], dpo, system_prompt="") == [f"The sky is« blue.{END}»", f"The sky is« red.{END}»"]
    chats = {"chosen": make_chat("Hi", "Hello", "Sky?", "Blue."), "rejected": make_chat("Hi", "Hello", "Sky?", "Red.")}
    assert render_loss_mask([chats], dpo)[1] == f"{render_prompt('Hi')}Hello{END}\n{render_prompt('Sky?')}«Red.{END}»"


def test_each_turn_is_a_segment_if_template_strips_reasoning(render_loss_mask, tokenizer, monkeypatch):
    template = CHATML.replace("CONTENT", "m.content.split('</think>')[-1]").replace("OPENING", "<think>\n")
    monkeypatch.setattr(tokenizer, "chat_template", template)
    reasoning_reply = "<think>\nLook.</think>Blue."
    assert render_loss_mask([{"messages": make_chat("Sky?", reasoning_reply)}]) == [
        f"{render_prompt('Sky?')}<think>\n«Look.</think>Blue.{END}»"
    ]
    assert render_loss_mask([{"messages": make_chat("Sky?", reasoning_reply, "Sea?", reasoning_reply)}]) == [
        f"{render_prompt('Sky?')}<think>\n«Look.</think>Blue.{END}»",
        f"{render_prompt('Sky?')}Blue.{END}\n{render_prompt('Sea?')}<think>\n«Look.</think>Blue.{END}»",
    ]


@pytest.mark.parametrize("fields", [{"weight": 0}, {"loss": False}, {"loss_weight": 0.0}, {"trainable": False}])
def test_masked_turn_is_only_context(fields, render_loss_mask):
    messages = make_chat("Sky?", "Red.", "Sure?", "Blue.")
    messages[1] |= fields
    assert render_loss_mask([{"messages": messages}]) == [
        f"{SKY_PROMPT}Red.{END}\n{render_prompt('Sure?')}«Blue.{END}»"
    ]


def test_history_and_greeting_precede_prompt(render_loss_mask):
    row = {"instruction": "Sea?", "output": "Green.", "history": [["Sky?", "Blue."]]}
    assert render_loss_mask([row]) == [f"{SKY_PROMPT}Blue.{END}\n{render_prompt('Sea?')}«Green.{END}»"]
    greeting_row = {"messages": make_chat("", "Welcome.", "Sky?", "Blue.")[1:]}
    assert render_loss_mask([greeting_row]) == [f"<|im_start|>assistant\nWelcome.{END}\n{SKY_PROMPT}«Blue.{END}»"]


def test_json_reply_is_text_and_nan_reply_is_dropped(render_loss_mask):
    reply = '[{"role": "nurse", "name": "Ann"}]'
    rows = [{"prompt": "Sky?", "completion": completion} for completion in (reply, float("nan"))]
    assert render_loss_mask(rows) == [f"{SKY_PROMPT}«{reply}{END}»"]


def test_margin_column_is_case_insensitive(load_split):
    examples, _ = load_split([{"Prompt": "Sky?", "Chosen": "Blue.", "Rejected": "Red.", "Margin": "1.5"}], reward_model)
    assert get_replies(list(examples))[0].prompt.row["margin"] == 1.5


def test_implicit_prompt_ends_at_word_boundary(render_loss_mask, load_split, tokenizer):
    row = {"chosen": "It is a pear.", "rejected": "It is a pebble."}
    assert render_loss_mask([row], dpo, system_prompt="") == [f"It is a« pear.{END}»", f"It is a« pebble.{END}»"]
    scored = get_replies(list(load_split([row], reward_model)[0]))
    assert [tokenizer.decode(reply.prompt.ids) for reply in scored] == list(row.values())


def test_templated_document_has_one_end_marker(render_loss_mask):
    [text] = render_loss_mask([{"text": f"{SKY_PROMPT}Blue.{END}\n"}], system_prompt="")
    assert text.endswith(f"Blue.{END}»")


def test_overlong_row_is_not_tokenized_and_is_rejected_in_evaluation(load_split, monkeypatch):
    rows = [{"prompt": "Sky?", "completion": "Blue."}, {"prompt": "Sea?", "completion": "Green. " * 1000}]
    encoded_replies = []
    encode_reply = ReplyEncoder.encode_reply
    monkeypatch.setattr(
        ReplyEncoder, "encode_reply", lambda *args: encoded_replies.append(args[2]) or encode_reply(*args)
    )
    assert len(load_split(rows, max_length=50)[0]) == 1 and encoded_replies == ["Blue."]
    with pytest.raises(InputError, match=r"1 of 2 rows .* would change --eval-dataset"):
        load_split([{"prompt": "Sun?", "completion": "Red."}], eval_dataset=rows, eval_every=1, max_length=50)


def test_load_examples_drops_and_counts_invalid_or_overlong_rows(render_loss_mask, capsys):
    replies = [("Blue.", "Red."), ("Blue.", "Blue."), ("Blue.", ""), ("Blue.", None), ("Blue. " * 30, "Red.")]
    rows = [{"prompt": "Sky?", "chosen": chosen, "rejected": rejected} for chosen, rejected in replies]
    rows.append({"prompt": "Sky?", "chosen": "Blue.", "rejected": "Green."})
    assert len(render_loss_mask(rows, dpo, max_length=50)) == 4
    assert "4 of 6 rows" in capsys.readouterr().err


@pytest.mark.parametrize(
    "script, row, message",
    [
        (sft, {"prompt": "Sky?", "completion": "Red.", "label": False}, "format for KTO"),
        (dpo, {"prompt": "Sky?", "completions": ["Red."], "labels": [False]}, "format for step rewards"),
        (sft, {"prompt": "Sky?", "chosen": "Blue.", "rejected": "Red."}, "sft needs .* --answer-column"),
        (dpo, {"prompt": "Sky?", "completion": "Blue."}, "dpo needs `chosen` and `rejected`"),
        (sft, {"question": "Sky?", "choices": ["red", "blue"], "answer": 1}, "only final answers"),
        (sft, {"ask": "Sky?", "completion": "Blue."}, "--prompt-column"),
        (sft, {"messages": make_chat("Sky?")}, "all rows lack a prompt or a reply"),
        (sft, {"messages": [{"text": "Sky?"}]}, "row 1: a reply must contain messages"),
        (dpo, {"chosen": make_chat("Sky?", "Blue."), "rejected": make_chat("Sea?", "Red.")}, "all rows lack a prompt"),
        (dpo, {"ask": "The sky?", "chosen": "It is blue.", "rejected": "It is red."}, "omit the column 'ask'"),
        (sft, {"context": "A fact.", "text": "The sky is blue."}, "omit the column 'context'"),
        (sft, {"prompt": "Sea?", "messages": make_chat("Sky?", "Blue.")}, "omit the column 'prompt'"),
        (sft, {"prompt": "Sky?", "reasoning": "Look up.", "response": "Blue."}, "omit the column 'reasoning'"),
        (sft, {"text": "The sky is blue."}, "--system-prompt cannot apply"),
        (sft, {"messages": [*make_chat("Hi", "Hi"), {"role": "bot", "content": "Bye"}]}, "role 'bot' is unknown"),
        (sft, {"prompt": "Sky?", "completion": [make_chat("", "Blue.")[1] | {"weight": 0.5}]}, "`weight` is 0.5"),
        (
            sft,
            {"prompt": "Sky?", "completion": [CALL_MESSAGE]},
            "row 1: the chat template omits a reply's `tool_calls`",
        ),
        (reward_model, {"prompt": "?", "chosen": [CALL_MESSAGE], "rejected": [CALL_MESSAGE]}, "omits the `tool_calls`"),
        (dpo, {"chosen": make_chat("Sky?", "Blue."), "rejected": "Red."}, "row 1: one reply is text"),
        (reward_model, {"prompt": "?", "chosen": "a", "rejected": "b", "margin": "big"}, "row 1: the `margin`"),
        (reward_model, {"prompt": "?", "chosen": "a", "rejected": "b", "margin": "nan"}, "row 1: the `margin`"),
    ],
)
def test_load_examples_rejects_invalid_rows(script, row, message, load_split):
    with pytest.raises(InputError, match=message):
        load_split([row], script)


@pytest.fixture
def make_sample(tokenizer):
    def make_sample(text, task_reward, bonus=0.0, **fields):
        row = {
            "step": 1,
            "group": 0,
            "prompt": "Sky?",
            "completion": text,
            "prompt_ids": tokenizer.encode(SYSTEM + SKY_PROMPT),
        }
        row |= {"completion_ids": tokenizer.encode(text + END), "parts": {"task": task_reward, "bonus": bonus}}
        return row | {"reward": task_reward + bonus} | fields

    return make_sample


def test_rejection_sampling_keeps_four_distinct_correct_finished_replies(render_loss_mask, make_sample):
    rows = [
        make_sample("wrong", 0, bonus=5),
        make_sample("cut", 1, truncated=True),
        make_sample("unscored", 1, reward=None),
    ]
    rows += [make_sample(text, 1, step=step) for step, text in enumerate("aabcde")]
    assert render_loss_mask(rows) == [f"{SKY_PROMPT}«{text}{END}»" for text in "abcd"]
    assert render_loss_mask([make_sample("a b c", 1, sampled=[1, 0, 1, 1])]) == [f"{SKY_PROMPT}«a» b« c{END}»"]
    with pytest.raises(InputError, match="no correct answer"):
        render_loss_mask(rows[:3])
    with pytest.raises(InputError, match="another tokenizer"):
        render_loss_mask([make_sample("blue", 1, completion_ids=[500])])


def test_rejection_sampling_reads_only_verdicts_of_primary_reward(render_loss_mask, make_sample):
    rows = [make_sample("right", 1), make_sample("wrong", 1, parts={"bonus": 1})]
    assert render_loss_mask(rows) == [f"{SKY_PROMPT}«right{END}»"]
    with pytest.raises(InputError, match="no correct answer"):
        render_loss_mask([make_sample("wrong", 1) | {"task_reward": None, "is_verdict": False}])
    for rows in [make_sample("right", 3), make_sample("wrong", 1)], [make_sample("graded", 1, is_verdict=False)]:
        with pytest.raises(InputError, match="does not mean correct or incorrect"):
            render_loss_mask(rows)


@pytest.mark.parametrize("flags", [{"system_prompt": "Be kind."}, {"prompt_template": "Q: {prompt}"}])
def test_samples_reject_prompt_flags_that_cannot_apply(flags, load_split, make_sample):
    with pytest.raises(InputError, match="--" + next(iter(flags)).replace("_", "-")):
        load_split([make_sample("blue", 1)], **flags)


def test_logged_group_yields_pair_of_best_and_worst(render_loss_mask, make_sample):
    zero_variance_group = [make_sample("x", 1, step=2), make_sample("y", 1, step=2)]
    rows = [make_sample("fair", 1), make_sample("bad", 0), make_sample("good", 1, bonus=1), *zero_variance_group]
    assert render_loss_mask(rows, dpo) == [f"{SKY_PROMPT}«good{END}»", f"{SKY_PROMPT}«bad{END}»"]
    with pytest.raises(InputError, match="no group whose rewards differ"):
        render_loss_mask(zero_variance_group, dpo)


def test_load_examples_uses_logged_ids_of_real_run(task, tmp_path):
    run = toy.train(grpo, task, tmp_path, steps=1, max_new_tokens=20)
    args = sft.Args(model=task["model"], dataset=run / "samples.jsonl", eval_every=0)
    replies = get_replies(list(load_examples(args, load_tokenizer(args), {}, "sft")[0]))
    correct_rows = [row for row in toy.read_log(run, "samples") if row["reward"] == 1 and not row["truncated"]]
    assert correct_rows and [r.prompt.ids + r.ids for r in replies] == [
        r["prompt_ids"] + r["completion_ids"] for r in correct_rows
    ]
