"""Column formats of public datasets: multi-column questions, options, --prompt-template and conversations.

The rows were written for these tests, with the schemas of the named datasets.
"""

import csv
import json
from pathlib import Path

import pytest
from test_data_files import read_rows

from plainrl import InputError
from plainrl.data.columns import ReadOptions
from plainrl.data.loading import load_rows

PUBLIC_DATA = Path(__file__).parents[4] / "shared" / "data"
PRIME = "Which is prime?"
NUMBERS = ["8", "9", "11", "15"]
LETTERED = f"{PRIME}\n\nA. 8\nB. 9\nC. 11\nD. 15"
USER = {"role": "user", "content": "1 + 6?"}
SEVEN = {"role": "assistant", "content": "7"}
CALL = {"type": "function", "function": {"name": "add", "arguments": {"a": 1, "b": 6}}}


def load_pairs(*rows, **flags):
    return [(row["prompt"], row["answer"]) for row in load_rows(rows, ReadOptions(**flags))]


def load_answers(column, **flags):
    return [
        answer
        for _, answer in load_pairs(*({"question": "q", "answer": ground_truth} for ground_truth in column), **flags)
    ]


MULTI_COLUMN_CASES = {
    "SVAMP": ({"Question": "How many?", "Body": "4 and 3 jars", "Answer": 7.0}, "4 and 3 jars\n\nHow many?", "7.0"),
    "ASDiv": ({"body": "4 and 3 jars.", "question": "How many?", "answer": "7"}, "4 and 3 jars.\n\nHow many?", "7"),
    "BoolQ": ({"question": "is it red", "passage": "It is red.", "answer": True}, "It is red.\n\nis it red", "true"),
    "Alpaca": ({"instruction": "Add.", "input": "3, 4", "output": "7", "text": "Add. 3, 4: 7"}, "Add.\n\n3, 4", "7"),
    "Alpaca, no input": ({"instruction": "1 + 6?", "input": "", "output": "7"}, "1 + 6?", "7"),
    "input inside instruction": ({"instruction": "Add 3 to it.", "input": "3"}, "Add 3 to it.\n\n3", None),
    "LongBench": ({"input": "Who?", "context": ["Ada ran.", "Ben sat."]}, "Ada ran.\nBen sat.\n\nWho?", None),
    "OlympiadBench": ({"context": None, "question": "q", "solution": ["s"], "final_answer": ["7"]}, "q", '["7"]'),
    "APPS": ({"question": "Sort.", "starter_code": "def f(a):", "input_output": "{}"}, "Sort.\n\ndef f(a):", None),
    "HumanEval": ({"prompt": "def f():\n", "canonical_solution": "pass", "test": "..."}, "def f():\n", None),
    "story inside question": ({"story": "4 jars.", "question": "4 jars. Halve."}, "4 jars. Halve.", None),
    "MuSR": ({"narrative": "Ada ran.", "question": "Who?"}, "Ada ran.\n\nWho?", None),
    "a table": ({"question": "Who?", "table": "Ada | 3"}, "Ada | 3\n\nWho?", None),
    "OpenOrca": ({"system_prompt": "Be brief.", "question": "Who?"}, "Be brief.\n\nWho?", None),
    "label equal to solution": ({"problem": "q", "label": 7, "solution": r"So \boxed{7}."}, "q", "7"),
    "label equal to reply": ({"messages": [USER, {"role": "gpt", "content": "7"}], "label": 7}, [USER], "7"),
    "options inside prompt": ({"prompt": "x or y?", "choices": ["x", "y"], "answer": "y"}, "x or y?", "y"),
    "options with no letters": ({"question": "q", "options": "red / tan", "answer": "tan"}, "q\n\nred / tan", "tan"),
    "two boxes": ({"problem": "q", "solution": r"\boxed{2} and \boxed{5}"}, "q", r"\boxed{2} and \boxed{5}"),
    "duplicate prompt columns": ({"problem": "1 + 6?", "question": "1 + 6? ", "answer": "7"}, "1 + 6?", "7"),
    "duplicate answer columns": ({"question": "1 + 6?", "target": 7, "label": "7"}, "1 + 6?", "7"),
    "empty answer with label": ({"question": "A 8, B 11", "answer": None, "label": "B"}, "A 8, B 11", "B"),
    "operands, not options": ({"question": "A + B?", "A": 1, "B": 6, "answer": 7}, "A + B?", "7"),
}


@pytest.mark.parametrize("name", MULTI_COLUMN_CASES)
def test_prompt_joins_all_question_columns(name):
    row, prompt, answer = MULTI_COLUMN_CASES[name]
    assert load_pairs(row) == [(prompt, answer)]


def test_prompt_includes_input_with_explicit_prompt_column():
    assert load_pairs({"instruction": "Add.", "input": "3, 4"}, prompt_column="instruction") == [("Add.\n\n3, 4", None)]


@pytest.mark.parametrize(
    ("row", "column"),
    [
        ({"prompt": "Who?", "context": "Ada ran."}, "context"),
        ({"question": "Who?", "text": "Ada ran."}, "text"),
        ({"question": "Who?", "context": {"title": ["Ada"]}}, "context"),
        ({"question": "Who?", "flores_passage": "Ada ran."}, "flores_passage"),
        ({"question": "Who?", "problem_statement": "Ada ran."}, "problem_statement"),
        ({"prompt": "Who?", "table": "Ada | 3"}, "table"),
        ({"prompt": "Who?", "question": "Who ran?"}, "question"),
        ({"question": "Who?", "document_2": "Ada ran."}, "document_2"),
        ({"question": "Who?", "Incorrect Answer 1": "Ben"}, "Incorrect Answer 1"),
        ({"question": "Who?", "options": {"temperature": 1, "seed": 2}}, "options"),
        ({"prompt": "1) 11 2) 8", "choices": ["8", "11"], "answer": 1}, "choices"),
        ({"question": "Who?", "pre_text": ["Ada ran."]}, "pre_text"),
        ({"prompt": "Who?", "system": "Be brief."}, "system"),
    ],
)
def test_load_rows_rejects_omitted_context_column(row, column):
    with pytest.raises(InputError, match=f"omit the column {column!r}; add it with --prompt-template"):
        load_pairs(row)
    assert load_pairs(row, template="{prompt}")[0][0] == load_pairs(row, is_v1=True)[0][0] == row.get("prompt", "Who?")


@pytest.mark.parametrize(
    ("row", "flags", "names"),
    [
        ({"text": "1 + 6? 7", "messages": [USER, SEVEN]}, {"prompt_column": "messages"}, "'text' or 'messages'"),
        ({"input": "a.png", "messages": [USER, SEVEN]}, {"prompt_column": "messages"}, "'input' or 'messages'"),
        (
            {"prompt": [USER], "label": "sums", "solution": r"\boxed{7}"},
            {"answer_column": "solution"},
            "'label' or 'sol",
        ),
        ({"prompt": [USER], "target": "pupils", "output": "7"}, {"answer_column": "output"}, "'target' or 'output'"),
        ({"messages": [USER, SEVEN], "label": True}, {"answer_column": "closing_reply"}, "'label' or 'closing_reply'"),
    ],
)
def test_load_rows_rejects_generic_name_that_conflicts_with_other_column(row, flags, names):
    with pytest.raises(InputError, match=f"could be {names}.*--{min(flags).replace('_', '-')}"):
        load_pairs(row)
    assert load_pairs(row, **flags) == [([USER], "7")]


def test_load_rows_keeps_original_prompts_for_v1_run():
    assert load_pairs({"question": "Who?", "table": "Ada | 3", "answer": "2,5"}, is_v1=True) == [("Who?", "2,5")]
    assert load_pairs({"text": "a", "messages": [USER], "label": "b", "output": "c"}, is_v1=True) == [("a", "b")]
    assert load_pairs({"question": PRIME, "choices": NUMBERS, "answer": 2}, is_v1=True) == [(LETTERED, "C")]
    assert load_pairs({"question": "Na?", "answers": ["a", "b"], "target": "c"}, is_v1=True) == [("Na?", "c")]


@pytest.mark.parametrize(
    "columns",
    [
        {"golden_answers": ["sodium", "natrium"]},
        {"answers": ["sodium", "natrium"], "label": "chemistry"},
        {"answers": {"text": ["sodium", "sodium", "natrium"], "answer_start": [0, 0, 9]}},
        {"answers": [{"text": "sodium"}, {"text": "natrium"}]},
        {"answer": {"value": "sodium", "aliases": ["sodium", "natrium"]}},
        {"possible_answers": '["sodium", "natrium"]'},
    ],
)
def test_load_rows_stores_list_as_accepted_answers(columns):
    [row] = load_rows([{"question": "Na?"} | columns])
    assert (row["answer"], row["accepted_answers"]) == ("sodium", ["sodium", "natrium"])


@pytest.mark.parametrize(
    ("column", "expected"),
    [
        (["2,5", "1,250", "1.234,5", "1.000", "Paris"], ["2.5", "1.250", "1234.5", "1000", "Paris"]),
        (["-2,05", "3,5 kg"], ["-2.05", "3.5 kg"]),
        (["12,50 €"], ["12.50 €"]),
        (["1\u202f234,5", "2,5", "1\xa0000"], ["1234.5", "2.5", "1000"]),
        (["1,250", "7"], None),
        (["2,5", "0.5"], None),
        (["2,5", "1,2,3"], None),
        (["2,5", "1,-2"], None),
        (["(2,5)", "[1,2]"], None),
    ],
)
def test_decimal_commas_are_detected_from_entire_column(column, expected):
    assert load_answers(column) == (expected or column)


def test_ambiguous_commas_require_notation():
    with pytest.raises(InputError, match=r"'2,5' suggests .* decimal commas.*answer:decimal-comma or answer:verbatim"):
        load_answers(["7", "2,5"])
    assert load_answers(["7", "2,5"], answer_column="answer:decimal-comma") == ["7", "2.5"]
    assert load_answers(["7", "2,5"], answer_column=":verbatim") == ["7", "2,5"]
    with pytest.raises(InputError, match=r"'1.250.000' suggests"):  # in the same column, 1.000 would be parsed as 1
        load_answers(["1.000", "1.250.000"])
    assert load_answers(["1.000", "1.250.000"], answer_column=":decimal-comma") == ["1000", "1250000"]


MULTIPLE_CHOICE_CASES = {
    "MMLU": {"question": PRIME, "choices": NUMBERS, "answer": 2},
    "MMLU-Pro": {"question": PRIME, "options": NUMBERS, "answer": "C", "answer_index": 2},
    "HellaSwag": {"ctx": PRIME, "endings": NUMBERS, "label": "2"},
    "ARC": {"question": PRIME, "choices": {"text": NUMBERS, "label": list("ABCD")}, "answerKey": "C"},
    "ARC, numbered": {"question": PRIME, "choices": {"text": NUMBERS, "label": list("1234")}, "answerKey": "3"},
    "ARC, nested": {
        "question": {"stem": PRIME, "choices": [{"text": n, "label": c} for n, c in zip(NUMBERS, "ABCD")]},
        "answerKey": "C",
    },
    "MedQA": {"question": PRIME, "options": dict(zip("ABCD", NUMBERS)), "answer": "11"},
    "MedMCQA": {"question": PRIME, **dict(zip(["opa", "opb", "opc", "opd"], NUMBERS)), "cop": 2},
    "ReClor": {"question": PRIME, "answers": NUMBERS, "label": 2},
    "C-Eval": {"question": PRIME, **dict(zip("ABCD", NUMBERS)), "answer": "c"},
    "numbers": {"question": PRIME, "choices": [8, 9, 11, 15], "answer": 11},
    "already lettered": {"query": LETTERED, "choices": NUMBERS, "gold": [2]},
    "complete prompt": {"prompt": PRIME, "choices": NUMBERS, "answer": "(C)"},
}


@pytest.mark.parametrize("name", MULTIPLE_CHOICE_CASES)
def test_options_and_ground_truth_are_converted_to_letters(name):
    is_index = name in ("MMLU", "HellaSwag", "MedMCQA", "ReClor", "already lettered")  # ambiguous with one row
    assert load_pairs(MULTIPLE_CHOICE_CASES[name], answer_column=":from0" if is_index else None) == [(LETTERED, "C")]


@pytest.mark.parametrize(
    ("options", "listing"), [(["A)8", "B)11"], "A)8\nB)11"), ("a ) 8 , b ) 11",) * 2, ("(A) 8\n(B) 11",) * 2]
)
def test_options_are_unchanged_if_already_lettered(options, listing):
    assert load_pairs({"question": PRIME, "options": options, "correct": "b"}) == [(f"{PRIME}\n\n{listing}", "B")]


def load_choice_answers(options, column, flag=None):
    rows = ({"question": "q", "options": options, "answer": ground_truth} for ground_truth in column)
    return [answer for _, answer in load_pairs(*rows, answer_column=flag)]


@pytest.mark.parametrize(
    ("options", "column", "flag", "letters"),
    [
        (["x", "y"], [0, 1.0], None, "AB"),
        (["x", "y"], ["1", "2"], None, "AB"),
        (["x", "y", "z"], [1, 2], "answer:from1", "AB"),
        (["x", "y", "z"], [1, 2], "answer:from0", "BC"),
        (["2", "1"], [1, 2], "answer:text", "BA"),
        (["x", "y"], [0, 5], "answer:verbatim", "05"),
        (["3", "0", "1"], [0, 1, 2], None, "ABC"),
        (["3", "0", "1"], ["0", "1", "3"], None, "BCA"),
        (["B", "O", "A"], ["O", "A"], None, "BC"),
        (["cab", "van", "bus"], ["cab", "van"], None, "AB"),
        (["x", "y", "z"], [[0, 2], "1"], None, ['["A", "C"]', "B"]),
        (["x", "y", "z"], ["AC", "A and C", ["a", "c"]], None, ['["A", "C"]'] * 3),
    ],
)
def test_answer_notation_is_detected_from_entire_column(options, column, flag, letters):
    assert load_choice_answers(options, column, flag) == list(letters)


@pytest.mark.parametrize(
    ("options", "column", "message"),
    [
        (["x", "y", "z"], [1, 2], "--answer-column answer:from0 for B, or answer:from1 for A"),
        (["2", "1"], [1, 2], "--answer-column answer:from1 for A, or answer:text for B"),
        (["x", "y"], [0, 1, 5], "row 3: '5' matches no option.*answer:verbatim"),
        (["x", "y"], [0, 1, -1], "row 3: '-1' matches no option"),
        ("A. x B. y", [1], "matches no option"),
        ("A. x B. y", ["Paris"], "matches no option"),
    ],
)
def test_load_rows_rejects_ambiguous_or_unmatched_option_answers(options, column, message):
    with pytest.raises(InputError, match=message):
        load_choice_answers(options, column)


@pytest.mark.parametrize("serialize", [json.dumps, repr])
def test_options_are_parsed_from_csv_cell(tmp_path, serialize):
    with (tmp_path / "a.csv").open("w", newline="") as file:
        csv.writer(file).writerows([["question", "choices", "answer"], [PRIME, serialize(NUMBERS), 11]])
    [row] = load_rows(str(tmp_path / "a.csv"))
    assert (row["prompt"], row["answer"]) == (LETTERED, "C")


@pytest.mark.parametrize(
    ("template", "prompt", "answer"),
    [
        ("{Tale} {ask}", "Let S = {ask}. Size?", "1"),
        (r"{tale}\n{meta.unit} in \boxed{answer}, \boxed{{}}", "Let S = {ask}.\ncm in \\boxed{answer}, \\boxed{}", "1"),
        (r'{ask} {{unit}} \frac{a}{b} \neq {"a": 1}', r'Size? {unit} \frac{a}{b} \neq {"a": 1}', "1"),
        ("{ask}\n{choices}\nAnswer:", "Size?\nA. x\nB. y\nAnswer:", "B"),
    ],
)
def test_prompt_template_substitutes_columns(template, prompt, answer):
    row = {"Tale": "Let S = {ask}.", "ask": "Size?", "meta": {"unit": "cm"}, "choices": ["x", "y"], "answer": 1}
    assert load_pairs(row, template=template, answer_column="answer:from0") == [(prompt, answer)]


def test_prompt_template_wraps_detected_prompt():
    assert load_pairs({"body": "4 jars.", "question": "Halve."}, template="Q: {prompt}") == [
        ("Q: 4 jars.\n\nHalve.", None)
    ]
    assert load_pairs({"messages": [USER]}, template="Q: {prompt}") == [([USER | {"content": "Q: 1 + 6?"}], None)]
    wrapped = load_rows("arithmetic", ReadOptions(template="Q: {prompt}"))
    assert wrapped[0]["prompt"] == "Q: " + load_rows("arithmetic")[0]["prompt"]


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{qustion}", "no column 'qustion'.*'question', 'answer'.*--prompt-template"),
        ("{{question}}", "has no column in braces"),
        ("{question} {answer}", "both prompt and answer.*--prompt-template"),
    ],
)
def test_load_rows_rejects_invalid_prompt_template(template, message):
    with pytest.raises(InputError, match=message):
        load_pairs({"question": "q", "answer": "7"}, template=template)


SHAREGPT = [{"from": "human", "value": "1 + 6?"}, {"from": "gpt", "value": "7"}]
CALL_MESSAGE = {"role": "assistant", "content": None, "tool_calls": [CALL]}
RESULT_MESSAGE = {"role": "tool", "content": "7"}


@pytest.mark.parametrize(
    ("row", "messages"),
    [
        ({"conversations": SHAREGPT}, [USER]),
        ({"messages": [USER, {"role": "model", "content": "7"}]}, [USER]),
        ({"conversations": json.dumps(SHAREGPT)}, [USER]),
        ({"prompt": [{"role": "user", "content": [{"type": "text", "text": "1 + 6?"}]}], "answer": 7}, [USER]),
        ({"prompt": [{"role": "user", "content": [{"type": "text", "value": "1 + 6?"}]}], "answer": 7}, [USER]),
        ({"conversations": SHAREGPT, "system": "Be brief."}, [{"role": "system", "content": "Be brief."}, USER]),
        ({"prompt": [USER | {"tool_calls": None}], "answer": 7}, [USER]),
        (
            {"prompt": [USER, CALL_MESSAGE, RESULT_MESSAGE], "answer": 7},
            [USER, CALL_MESSAGE | {"content": ""}, RESULT_MESSAGE],
        ),
    ],
)
def test_load_rows_normalizes_conversations(row, messages):
    assert load_pairs(row) == [(messages, "7")]


ARGUMENTS = {"item": "bolt", "shelf": None, "note": '{"a": 1}'}


@pytest.mark.parametrize("serialize_calls", [list, json.dumps])
@pytest.mark.parametrize("serialize_arguments", [dict, json.dumps])
def test_tool_calls_are_decoded_with_all_arguments(serialize_calls, serialize_arguments):
    calls = serialize_calls([{"function": {"name": "stock", "arguments": serialize_arguments(ARGUMENTS)}}])
    [(messages, _)] = load_pairs({"prompt": [USER, CALL_MESSAGE | {"tool_calls": calls}, RESULT_MESSAGE]})
    assert messages[1]["tool_calls"] == [{"function": {"name": "stock", "arguments": ARGUMENTS}}]


def test_load_rows_rejects_image_content():
    with pytest.raises(InputError, match=r"row 1: .* a part that is not text"):
        load_pairs(
            {"prompt": [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "What is it?"}]}]}
        )


@pytest.mark.skipif(not PUBLIC_DATA.exists(), reason="needs local copies of SVAMP, MMLU-STEM and Knights and Knaves")
def test_load_rows_reads_public_multi_column_datasets(capsys):
    svamp = load_rows(str(PUBLIC_DATA / "svamp/test.jsonl"))
    assert len(svamp) == 1000
    assert all(row["prompt"] == f"{row['Body'].strip()}\n\n{row['Question'].strip()}" for row in svamp)
    assert all(float(row["answer"]) == row["Answer"] for row in svamp)
    mmlu = PUBLIC_DATA / "mmlu_stem/test.jsonl"
    for row, raw_row in zip(load_rows(str(mmlu)), read_rows(mmlu), strict=True):
        assert row["answer"] == "ABCD"[raw_row["answer"]]
        assert f"\n{row['answer']}. {raw_row['choices'][raw_row['answer']].strip()}" in row["prompt"]
    knights = load_rows(str(PUBLIC_DATA / "knights_and_knaves/test.parquet"))
    assert all(json.loads(row["answer"]) == row["reward_model"]["ground_truth"] for row in knights)
    assert capsys.readouterr().err == ""
