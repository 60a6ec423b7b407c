"""The IFEval benchmark's controls, its results by instruction kind, and its tables in the manual."""

import pytest

import toy
from benchmarks.measure import ifeval
from plainrl.rewards.ifeval import score_reply

BENCHMARK = toy.ROOT.parent / "shared" / "data" / "ifeval" / "input_data.jsonl"


def test_on_topic_fraction_requires_new_words_from_own_prompt():
    rows = [{"prompt": f"Write about {topic}.", "kwargs": [{}]} for topic in ("owls", "rivers", "bread", "chess")]
    rows[3]["kwargs"] = [{"prompt_to_repeat": "Write about chess."}]
    answers = ["Owls hunt at night.", "Owls hunt at night.", "ok", "Write about chess. No."]
    assert ifeval.compute_on_topic_fraction(answers, rows) == 1 / 4


def test_kind_table_separates_relations_and_lists_trained_kinds_first():
    rows = [
        {
            "instruction_id_list": ["length_constraints:number_words", "keywords:letter_frequency"],
            "kwargs": [
                {"relation": relation, "num_words": 3},
                {"relation": None, "let_relation": "at least", "letter": "o", "let_frequency": 2},
            ],
        }
        for relation in ("at least", "at least", "less than")
    ]
    table = ifeval.format_kind_table({"long": ["one two three four"] * 3, "short": ["one"] * 3}, rows)
    assert table.splitlines() == [
        "| Kind | Trained | Instructions | long | short |",
        "|---|---|---|---|---|",
        "| `length_constraints:number_words`, at least | yes | 2 | 2 | 0 |",
        "| `length_constraints:number_words`, less than | yes | 1 | 0 | 1 |",
        "| `keywords:letter_frequency`, at least | no | 3 | 3 | 0 |",
    ]


@pytest.mark.skipif(not BENCHMARK.exists(), reason="IFEval is not available")
def test_published_answers_reproduce_documented_scores():
    rows = ifeval.read_rows(BENCHMARK)
    page = (toy.ROOT / "docs" / "ifeval.md").read_text(encoding="utf-8")
    texts = {name: ifeval.read_answers(ifeval.PUBLISHED / f"{name}.jsonl", rows) for name in ifeval.PUBLISHED_LABELS}
    scores = [list(map(score_reply, answers, rows, strict=True)) for answers in texts.values()]
    assert " | ".join(f"**{100 * ifeval.compute_accuracies(results)['score']:.1f}**" for results in scores) in page
    assert ifeval.format_kind_table(texts, rows) in page
