"""The ifeval reward, and the task that trains for it. The examples are model-labelled."""

import json
import re
from pathlib import Path

import pytest

from plainrl import InputError
from plainrl.cli.score import main
from plainrl.data import Prompt
from plainrl.data.tasks import get_task
from plainrl.rewards import ifeval
from plainrl.rewards.registry import has_label
from utils.completions import Completion
from utils.evaluation import report_evaluation
from utils.metrics import compute_reward_metrics
from utils.rewards import Rewards

BENCHMARK = Path(__file__).parents[4] / "shared" / "data" / "ifeval" / "input_data.jsonl"
TASK = get_task("instructions")
ENGLISH = "the weather was fine and so we walked along the water for a while with the other children"
GERMAN = "Das Wetter war schön, und deshalb gingen wir am Wasser spazieren."
INSTRUCTION_IDS = {instruction_id.partition(":")[2]: instruction_id for instruction_id in ifeval.CHECKS}
# For each instruction type: its kwargs, texts that pass, and texts that fail.
EXAMPLES = {
    "existence": ({"keywords": ["cat", "C++"]}, ["Cats like c++."], ["cat", "cat C"]),
    "forbidden_words": ({"forbidden_words": ["cat", "dog"]}, ["Cats bark."], ["A Dog.", "cat-like"]),
    "frequency": ({"keyword": "cat", "relation": "at least", "frequency": 2}, ["Cat, cats"], ["cat"]),
    "letter_frequency": ({"letter": "A", "let_relation": "less than", "let_frequency": 2}, ["an"], ["An ant"]),
    "response_language": ({"language": "de"}, [GERMAN, "42"], [ENGLISH]),
    "number_words": ({"relation": "less than", "num_words": 3}, ["two - words"], ["it's three"]),
    "number_sentences": (
        {"relation": "at least", "num_sentences": 2},
        ["Go! Now", 'He said "go." We went.', "1. Go", "P.S. Go"],
        ["Dr. J. Lee paid 2.50 for U.S. tea.", "Well... no?!", 'He said "go."\n', "one\ntwo"],
    ),
    "number_paragraphs": ({"num_paragraphs": 2}, ["a\n***\nb", "***a***b***"], ["a\n\nb", "a*** ***b", "a***b***c"]),
    "nth_paragraph_first_word": (
        {"num_paragraphs": 2, "nth_paragraph": 2, "first_word": "then"},
        ['a\n\n"Then, b"'],
        ["Then a\n\nb", "a\n\nThence b", "a\n\nthen\n\nc", "then"],
    ),
    "number_placeholders": ({"num_placeholders": 2}, ["[a] [b c] []"], ["[a [b]]", "[a] [b\n]"]),
    "postscript": ({"postscript_marker": "P.S."}, ["a\nP.S. b", "p. s. b"], ["PS b", "P.S b"]),
    "constrained_response": ({}, ["Well. My answer is no."], ["my answer is no.", "My answer is not yes."]),
    "json_format": ({}, ['```JSON\n{"a": 1}\n```', "[1]"], ['Here: {"a": 1}', "{'a': 1}", "[" * 5000]),
    "multiple_sections": ({"section_spliter": "Day", "num_sections": 2}, ["Day 1 Day2 Day 3"], ["Day 1 DAY 2 Day"]),
    "number_bullet_lists": ({"num_bullets": 2}, ["* a\n  - b\n**c**"], ["* a * b", "* a\n* b\n---"]),
    "number_highlighted_sections": ({"num_highlights": 2}, ["*a* **b**"], ["**a**", "* * *a\nb*"]),
    "title": ({}, ["a\n<<B>> c"], ["<< >>", "<<a\nb>>", "<a>", ">>a<<"]),
    "repeat_prompt": ({"prompt_to_repeat": "Say hi. "}, [" say hi. Hi"], ["Sure. Say hi."]),
    "two_responses": ({}, ["a\n******\nb"], ["a ****** a", "a *** b", "a******b******a"]),
    "end_checker": ({"end_phrase": "Bye now."}, ['"So bye now."\n'], ["Bye now. Really", "Bye now"]),
    "quotation": ({}, [' "a\nb" '], ['"', '"a".']),
    "capital_word_frequency": ({"capital_relation": "at least", "capital_frequency": 2}, ["I'm OK"], ["WELL-KNOWN"]),
    "english_capital": ({}, [ENGLISH.upper()], [ENGLISH.title()]),
    "english_lowercase": ({}, [ENGLISH], [ENGLISH.capitalize(), GERMAN.lower()]),
    "no_comma": ({}, ["a; b"], ["1,000"]),
}


def create_row(*names):
    return {
        "instruction_id_list": [INSTRUCTION_IDS[name] for name in names],
        "kwargs": [EXAMPLES[name][0] for name in names],
    }


def create_prompt(row):
    return Prompt([], {"prompt": "?"} | row, "custom")


def score_texts(rows, texts, specs=("ifeval",)):
    prompts = list(map(create_prompt, rows))
    return Rewards(specs, [], prompts)(prompts, texts, [[]] * len(texts))


def load_benchmark_rows():
    if not BENCHMARK.exists():
        pytest.skip("IFEval is not available")
    return [json.loads(line) for line in BENCHMARK.read_text(encoding="utf-8").splitlines()]


@pytest.mark.parametrize("name", INSTRUCTION_IDS)
def test_ifeval_verifies_each_instruction_type(name):
    _, passing, failing = EXAMPLES[name]
    texts = [*passing, *failing, " ", f"<think>{passing[0]}"]
    expected = [1] * len(passing) + [0] * (len(failing) + 2)
    assert [score.total for score in score_texts([create_row(name)] * len(texts), texts)] == expected


@pytest.mark.parametrize(
    ("text", "loose"),
    [('Sure:\n"a"', 1), ('"a"\nEnjoy', 1), ('Sure:\n**"a"**\nEnjoy', 1), ('Sure:\nHere:\n"a"', 0), ("a", 0)],
)
def test_loose_accuracy_ignores_first_line_last_line_and_asterisks(text, loose):
    [score] = score_texts([create_row("quotation")], [text])
    assert (score.total, score.extras["prompt_strict"], score.extras["prompt_loose"]) == (0, 0, loose)


def test_loose_accuracy_rejects_empty_variant():
    assert score_texts([create_row("no_comma")], ["a, b"])[0].extras["instruction_loose"] == 0


ROWS = [create_row("no_comma", "quotation", "title"), create_row("no_comma"), create_row("quotation")]
TEXTS = ["a", "a", 'Sure:\n"a"']
ACCURACIES = {"prompt_strict": 1 / 3, "prompt_loose": 2 / 3, "instruction_strict": 2 / 5, "instruction_loose": 3 / 5}


def test_reward_metrics_weight_instructions_equally(capsys):
    completions = [Completion(create_prompt(row), group=0) for row in ROWS]
    # Ifeval is the default reward for these columns.
    for completion, score in zip(completions, score_texts(ROWS, TEXTS, specs=())):
        completion.score, completion.text = score, ""
    expected = {f"reward/{name}": value for name, value in (ACCURACIES | {"ifeval": 4 / 9}).items()}
    assert compute_reward_metrics(completions) == pytest.approx(expected | {"reward": 4 / 9})
    assert has_label(completions[0].prompt)
    report_evaluation(0, completions, [])
    assert "prompt_loose 0.667, instruction_strict 0.400" in capsys.readouterr().err


def test_score_command_prints_accuracies(tmp_path, capsys):
    lines = [json.dumps(row | {"completion": text}) for row, text in zip(ROWS, TEXTS)]
    (tmp_path / "rows.jsonl").write_text("\n".join(lines))
    main(["--reward", "ifeval", str(tmp_path / "rows.jsonl")])
    captured = capsys.readouterr()
    assert list(map(float, captured.out.split())) == [1 / 3, 1, 0]
    assert captured.err.splitlines() == [f"{name}: {value:.4f}" for name, value in ACCURACIES.items()]


BULLETS = [INSTRUCTION_IDS["no_comma"], INSTRUCTION_IDS["number_bullet_lists"]]


@pytest.mark.parametrize(
    "row",
    [
        {"instruction_id_list": BULLETS, "kwargs": [{"num_bullets": None}, {"num_bullets": 1.0, "keywords": None}]},
        {"instruction_id_list": json.dumps(BULLETS), "kwargs": json.dumps([None, {"num_bullets": 1}])},
        {"instruction_id_list": str(BULLETS), "kwargs": str([{}, {"num_bullets": 1}])},
        {"instruction_id_list": BULLETS, "kwargs": ["{}", '{"num_bullets": 1}']},
        {"answer": str([{"instruction_id": BULLETS, "kwargs": [None, {"num_bullets": 1}]}])},
        {"answer": json.dumps([{"instruction_id": BULLETS, "kwargs": [None, {"num_bullets": 1}]}])},
    ],
)
def test_ifeval_supports_dataset_formats(row):
    assert [score.total for score in score_texts([row] * 2, ["* a", "a"], specs=())] == [1, 0.5]


def test_default_reward_is_math_when_row_has_ground_truth():
    assert score_texts([create_row("no_comma") | {"answer": "4"}], ["So, 4"], specs=())[0].parts == {"math": 1}


@pytest.mark.parametrize(
    ("instruction_id", "kwargs", "message"),
    [
        ("count:emoji", [{}], "'count:emoji' is not one of IFEval's 25 instruction types"),
        (INSTRUCTION_IDS["no_comma"], [], "instruction_id_list and kwargs must be non-empty lists of equal length"),
        (INSTRUCTION_IDS["number_words"], [{"num_words": 5}], "number_words cannot be checked"),
        (INSTRUCTION_IDS["number_words"], [{"num_words": 5, "relation": "around"}], "cannot be checked.*around"),
        (INSTRUCTION_IDS["number_bullet_lists"], [{"num_bullets": "3"}], "cannot be checked"),
        (INSTRUCTION_IDS["existence"], [{"keywords": "cat"}], "cannot be checked"),
        (INSTRUCTION_IDS["existence"], [{"keywords": ["cat", 5]}], "cannot be checked"),
        (INSTRUCTION_IDS["response_language"], [{"language": "French"}], "cannot be checked"),
    ],
)
def test_validate_rows_rejects_invalid_instructions(instruction_id, kwargs, message):
    with pytest.raises(InputError, match=f"in custom, the ifeval reward needs .*; at .*{message}"):
        Rewards(["ifeval"], [], [create_prompt({"instruction_id_list": [instruction_id], "kwargs": kwargs})])


def test_benchmark_scores_17_percent_for_constant_reply():
    rows = load_benchmark_rows()
    assert {instruction_id for row in rows for instruction_id in row["instruction_id_list"]} == set(ifeval.CHECKS)
    scores = score_texts(rows, ["ok"] * len(rows))
    values_by_metric = [[s.extras[name] for s in scores for _ in range(s.counts.get(name, 1))] for name in ACCURACIES]
    assert sum(sum(values) / len(values) for values in values_by_metric) / 4 == pytest.approx(0.17, abs=0.01)


@pytest.fixture(scope="module")
def task_rows():
    return TASK.load_rows()


def test_instructions_task_shares_no_five_gram_with_benchmark(task_rows):
    def get_five_grams(rows):
        prompts = (re.findall(r"[a-z]+|\d+", row["prompt"].lower()) for row in rows)
        return {tuple(words[i : i + 5]) for words in prompts for i in range(len(words) - 4)}

    assert get_five_grams(task_rows) & get_five_grams(load_benchmark_rows()) == set()


def build_compliant_answer(row):
    """An answer that follows all of the row's instructions."""
    required = {instruction_id.partition(":")[2] for instruction_id in row["instruction_id_list"]}
    kwargs = {name: value for instruction_kwargs in row["kwargs"] for name, value in instruction_kwargs.items()}
    words = [row["topic"], ENGLISH, "who were walking there through those little things", *kwargs.get("keywords", [])]
    words += ["[name]"] * kwargs.get("num_placeholders", 0) + ["*so*"] * kwargs.get("num_highlights", 0)
    words += ["<<Title>>"] * ("title" in required) + [kwargs.get("postscript_marker", "")]
    if kwargs.get("relation") == "at least":
        words += [kwargs.get("keyword")] * kwargs.get("frequency", 0) + ["then! "] * kwargs.get("num_sentences", 0)
        words += [str(number) for number in range(kwargs.get("num_words", 0))]
    words += [f"{kwargs['section_spliter']} {n}" for n in range(kwargs.get("num_sections", 0))]
    text = " ".join([kwargs.get("prompt_to_repeat", "Now"), *words, kwargs.get("end_phrase", "")])
    text += "\n* x" * kwargs.get("num_bullets", 0) + "\n***\nx" * (kwargs.get("num_paragraphs", 1) - 1)
    variants = {"english_lowercase": text.lower(), "english_capital": text.upper(), "quotation": f'"{text}"'}
    variants |= {"json_format": json.dumps({"a": text}), "two_responses": f"{text} ****** x"}
    return next((variants[name] for name in required if name in variants), text)


def test_instructions_task_rows_are_satisfiable(task_rows):
    assert len({row["prompt"] for row in task_rows}) > 0.99 * len(task_rows)
    assert len({instruction_id for row in task_rows[:500] for instruction_id in row["instruction_id_list"]}) == 20
    assert [row["prompt"] for row in task_rows[:500] if TASK.verify(build_compliant_answer(row), row) < 1] == []


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        (f"Libraries: {ENGLISH}", 1),
        (f"<<Libraries>> [name] {ENGLISH}", 1 / 3),
        (f"Libraries, {ENGLISH}", 0),
        (ENGLISH.capitalize(), 0),
        ("Library ok", 0),
        (f"Libraries: {ENGLISH} " * 4, 0),
    ],
)
def test_instructions_task_penalizes_degenerate_replies_and_unrequested_formatting(reply, expected):
    row = create_row("no_comma") | {"prompt": "Write a poem about a library.", "topic": "library"}
    assert TASK.verify(reply, row) == expected


@pytest.mark.parametrize("specs", [[], ["ifeval"]])
def test_function_name_layout_is_rejected_by_name(specs):
    row = {"prompt": "?", "answer": json.dumps({"func_name": "validate_lowercase", "N": None})}
    with pytest.raises(InputError, match=r"`func_name`.*RLVR-IFeval"):
        Rewards(specs, [], [Prompt([], row, "custom")])
