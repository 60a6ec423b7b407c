"""The math reward: extraction of the final answer, and equivalence with the ground truth."""

import json
import os
import random
import re
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from pathlib import Path

import psutil
import pytest

from plainrl import InputError
from plainrl.rewards import math_equality
from plainrl.rewards.math_reward import extract_answer, find_majority, score

DATA = Path(__file__).parents[4] / "shared" / "data"
TEMPLATES = [r"So \boxed{%s}.", "The answer is %s.", "#### %s", "<answer>%s</answer>", "That leaves %s in all."]


def load_public_rows(name):
    if not (DATA / name).exists():
        pytest.skip(f"{name} is not available")
    return [json.loads(line) for line in (DATA / name).read_text().splitlines()]


@pytest.fixture
def without_sympy(monkeypatch):
    monkeypatch.setattr(math_equality, "is_equal_formula", lambda *pair: pytest.fail(f"{pair} was passed to sympy"))


@pytest.mark.parametrize(
    ("answer", "ground_truth", "expected"),
    [
        ("6", "6", 1),
        ("7", "6", 0),
        ("0", "0", 1),
        ("1,000", "1000", 1),
        ("1000", "1,000", 1),
        ("$5", "5", 1),
        (r"\$5", "5", 1),
        ("-$5", "-5", 1),
        ("5.0", "5", 1),
        ("51", "51.0", 1),
        ("**5**", "5", 1),
        ("25", "025", 1),
        (".5", "1/2", 1),
        ("0.333333", "1/3", 1),
        ("50%", "50", 1),
        ("50%", "0.5", 1),
        ("1e3", "1000", 1),
        ("\N{MINUS SIGN}5", "-5", 1),
        ("-5", "5", 0),
        ("50", "5", 0),
        ("1,000", "0", 0),
        ("5.5", "5", 0),
        ("1/2", "2", 0),
        ("0.33", "1/3", 0),
        ("0.0000001", "0", 0),
        ("50%", "0.5%", 0),
        ("100000000000000000001", "100000000000000000000", 0),
    ],
)
def test_score_compares_plain_numbers_by_value(answer, ground_truth, expected, without_sympy):
    assert [score(template % answer, ground_truth) for template in TEMPLATES] == [expected] * len(TEMPLATES)


@pytest.mark.parametrize(
    ("completion", "ground_truth", "expected"),
    [
        (r"\boxed{\frac{2}{4}}", "0.5", 1),
        (r"\boxed{2\sqrt{2}}", r"\sqrt{8}", 1),
        (r"\boxed{(x+1)^2}", "x^2+2x+1", 1),
        (r"\boxed{x = 5}", "5", 1),
        (r"\boxed{18 \text{ dollars}}", "18", 1),
        (r"\boxed{90^\circ}", "90", 1),
        (r"\boxed{1}, \boxed{3}", "1, 3", 1),
        (r"\boxed{\text{(B)}}", "B", 1),
        (r"The answer is $\frac{\pi}{2}$, in radians.", r"\pi/2", 1),
        (r"The answer is \(2^{10}\).", "1024", 1),
        ("The answer is 3 + 4 = 7", "7", 1),
        ("The answer is Paris.", "paris", 1),
        (r"\boxed{4}", r"Add them to get $\boxed{4}$.", 1),
        (r"\boxed{(2, 1)}", "(1, 2)", 0),
        (r"\boxed{[1, 2)}", "[1, 2]", 0),
        (r"\boxed{silent}", "listen", 0),
        (r"\boxed{2**3}", "23", 0),
        (r"\boxed{5!}", "5", 0),
        (r"\boxed{5x}", "5", 0),
        (r"\boxed{1/0}", "1", 0),
        (r"It is \sqrt{2}", "2", 0),
        (r"\boxed{$}", "", 0),
        ("", "", 0),
    ],
)
def test_score_compares_formulas_symbolically(completion, ground_truth, expected):
    assert score(completion, ground_truth) == expected


@pytest.mark.parametrize(
    ("completion", "expected"),
    [
        (r"\boxed{\frac{3}{2^{4}}}", r"\frac{3}{2^{4}}"),
        (r"\fbox{\frac{3}{2^{4}}}", r"\frac{3}{2^{4}}"),
        (r"\boxed{\left\{1\right.}", r"\left\{1\right."),
        (r"$\boxed 7$", "7"),
        (r"\boxed{12", None),
        (r"\boxed{5}. Wait, I dropped a term, so \boxed{6} after 2 tries", "6"),
        (r"I must use \boxed{}. The answer is 4", "4"),
        ("The answer is 18 dollars for 9 eggs.", "18"),
        ("The answer is 18!", "18"),
        ("The answer is $18, from $2 each.", "18"),
        ("**Final Answer:**\n18\n\nQuestion: what is 2 + 2?", "18"),
        ("Answer: In 5 days she makes 18 dollars.", "18"),
        ("Answer: She starts with 16 eggs.\nShe sells 9 of them for 18 dollars.", "18"),
        ("#### 1. Count the eggs\nThere are 18", "18"),
        ("The answer is 18 (9 x 2)", "18"),
        ("#### 1,000\nThe answer is: 1000", "1000"),
        ("The answer is 5. No, I dropped a term.\nThe answer is 6.", "6"),
        ("It covers 12 cm^2", "12"),
        ("16-7", "7"),
        ("<think>The answer is 3.</think> It is 4", "4"),
        (r"<think>Perhaps \boxed{3}", None),
        ("I cannot say.", None),
    ],
)
def test_extract_answer(completion, expected):
    assert extract_answer(completion) == expected


def test_score_matches_labelled_completions():
    """The rows of math_answers.jsonl were written for this test, and are model-labelled."""
    lines = Path(__file__).parents[2].joinpath("math_answers.jsonl").read_text(encoding="utf-8").splitlines()
    for row in map(json.loads, lines):
        ground_truth = row["answer"] if isinstance(row["answer"], str) else json.dumps(row["answer"])
        assert score(row["completion"], ground_truth, question=row.get("prompt", "")) == row["want"], row


@pytest.mark.parametrize(
    ("texts", "expected"),
    [
        (["7", r"\boxed{\frac{1}{2}}", "I cannot say.", "It is 0.50"], 1),
        (["999", "Answer: 1,000 dollars", "So 1000."], 1),
        (["", "6", "5", "5", "6"], 1),
        (["A", "Answer: (B) 12", "B"], 1),
        (["No.", "Yes, it is.", "Answer: Yes"], 1),
        (["Answer: Gemini 11", "Answer: Apollo 11", r"\boxed{\text{apollo 11}}"], 1),
        (["<think>7", "<think>7", "8"], 2),
        (["I cannot say.", ""], None),
        ([], None),
    ],
)
def test_find_majority(texts, expected, without_sympy):
    assert find_majority(texts) == expected


def test_find_majority_ignores_unclosed_reasoning():
    assert find_majority(["7", "7", "7</think>8"], thinking=True) == 2


def test_score_never_accepts_two_names():
    rng = random.Random(4)
    fragments = [
        "Paris",
        "Lyon",
        " is ",
        " is the ",
        " in ",
        ", ",
        ". ",
        " because ",
        " or ",
        "\n",
        "Answer: ",
        "capital",
    ]
    texts = ["".join(rng.choices(fragments, k=rng.randint(1, 7))) for _ in range(2000)]
    question = "Is Paris or Lyon the capital?"
    outcomes = {
        tuple(score(text, ground_truth, question=question) for ground_truth in ("Paris", "Lyon")) for text in texts
    }
    assert outcomes == {(0, 0), (1, 0), (0, 1)}


@pytest.mark.parametrize(
    ("completion", "ground_truth", "expected"),
    [
        ("The answer is Paris.", "A", 1),
        ("Paris", "A", 1),
        (r"\boxed{\frac{1}{2}}", "D", 1),
        (r"\boxed{12 \text{ cm}}", "B", 1),
        (r"\boxed{12}", "B", 0),
        ("The answer is Paris.", "B", 0),
        ("Answer: Paris or Rome", "A", 0),
        ("Answer: B. Paris", "A", 0),
        ("A. Paris\nB. 12 cm\nC. 12 m\nD. 0.5", "D", 0),
    ],
)
def test_score_accepts_option_text(completion, ground_truth, expected):
    assert score(completion, ground_truth, question="Which?\n\nA. Paris\nB. 12 cm\nC. 12 m\nD. 0.5") == expected


def test_strict_score_requires_marker_for_options():
    assert [score(template % "B", "B", strict=True) for template in TEMPLATES] == [1, 0, 1, 1, 0]


def test_score_raises_and_recovers_after_worker_is_killed():
    assert score(r"\boxed{2^3}", "8") == 1
    [fork] = psutil.Process(math_equality.WORKER.idle_children[os.getpid()].pid).children()
    fork.kill()
    with pytest.raises(InputError, match="cannot compare formulas"):
        score(r"\boxed{2^4}", "16")
    assert (score(r"\boxed{2^4}", "16"), score(r"\boxed{2^4}", "17")) == (1, 0)


def test_score_never_accepts_two_options():
    rng = random.Random(3)
    fragments = ["B", "C", "(B)", "(C)", " ", "\n", ",", ".", " or ", "Answer: ", "<answer>", "</answer>", r"\boxed{B}"]
    texts = ["".join(rng.choices(fragments, k=rng.randint(1, 6))) for _ in range(300)]
    assert {(score(text, "B"), score(text, "C")) for text in texts} == {(0, 0), (1, 0), (0, 1)}


def test_strict_score_requires_box_hashes_or_tags():
    assert [score(template % 5, "5", strict=True) for template in TEMPLATES] == [1, 0, 1, 1, 0]


@pytest.mark.parametrize(
    "hedge",
    [
        r"\boxed{5} or \boxed{6}",
        r"$\boxed{5}$, $\boxed{6}$",
        "\\boxed{5}\n\\boxed{6}",
        r"\boxed{5, 6}",
        r"\boxed{5 or 6}",
        r"\boxed{5 \text{ or } 6}",
        r"\boxed{5 \text{ or 6}}",
        r"\boxed{x = 5 \text{ or } x = 6}",
        r"\boxed{5.5 \pm 0.5}",
        r"\boxed{5 \le x \le 6}",
        "The answer is 5 or 6.",
        "The answer is $5$ or $6$.",
        "The answer is 5. Or maybe 6.",
        "#### 5 6",
        "<answer>5, 6</answer>",
        "She has 5 apples, or perhaps 6.",
        "<answer>\n5\n6\n</answer>",
        "<answer>5</answer><answer>6</answer>",
        "#### 5\n#### 6",
        "The answer is 5, or the answer is 6.",
        "1 2 3 4 5 6",
    ],
)
def test_score_rejects_hedged_answer(hedge):
    assert (score(hedge, "5"), score(hedge, "6")) == (0, 0)


@pytest.mark.parametrize("answer", ["9^{9^{9^{9}}}", "1e999999999", "9" * 100_000], ids=len)
def test_score_rejects_huge_number_and_recovers(answer):
    assert score(rf"\boxed{{{answer}}}", "1") == 0
    assert score(rf"\boxed{{\sqrt{{{len(answer) ** 2}}}}}", str(len(answer))) == 1


@pytest.mark.parametrize("fragment", [r"\boxed{", r"\boxed{2}", r"\frac{", "2,", "2^", " ", "$", "answer is ", "#"])
def test_score_rejects_long_repetition(fragment):
    assert score("2" + fragment * 20_000, "1") == 0


def test_score_works_outside_main_thread():
    with ThreadPoolExecutor(1) as pool:
        scores = pool.map(lambda n: score(rf"\boxed{{\sqrt{{{n * n}}}}}", str(n + n % 2)), range(100, 112))
    assert list(scores) == [1, 0] * 6


def test_score_accepts_random_number_formats(without_sympy):
    rng = random.Random(0)
    for _ in range(500):
        value = rng.randint(-(10 ** rng.randint(1, 9)), 10 ** rng.randint(1, 9))
        formatted = rng.choice(["{}", "{:,}", "{}.00", "${:,}", "**{}**"]).format(value)
        steps = "".join(f"Step {i}: {rng.randrange(99)} * 2 = {rng.randrange(99)}.\n" for i in range(rng.randrange(4)))
        completion = steps + rng.choice(TEMPLATES) % formatted
        assert score(completion, str(value)) == 1, completion
        for incorrect in {value + 1, -value, value * 10, abs(value) % 1000} - {value}:
            assert score(completion, str(incorrect)) == 0, completion


def test_extract_answer_round_trips_random_boxed_formulas():
    rng = random.Random(1)

    def generate_formula(depth):
        if depth == 0:
            return rng.choice(["1", "x", r"\{", r"\}", r"\pi"])
        return rng.choice([r"\frac{%s}{%s}", "%s^{%s}", "{%s}+%s"]) % (
            generate_formula(depth - 1),
            generate_formula(rng.randrange(depth)),
        )

    for _ in range(500):
        content = generate_formula(rng.randrange(5))
        box = rf"From 2 {{cases}}, \boxed{{{content}}}"
        assert extract_answer(box + " as in step {3}.") == content
        assert extract_answer(box[:-1]) is None


def test_score_never_accepts_two_numbers():
    rng = random.Random(2)
    fragments = [*"5 6 5 6 { } $ , . = - / ^ ( ) or #### <answer> </answer> </think>".split(), " ", "\n"]  # noqa: SIM905
    fragments += [r"\boxed{", r"\boxed{5}", r"\boxed{6}", r"\text{", "The answer is "]
    texts = ["".join(rng.choices(fragments, k=rng.randint(1, 8))) for _ in range(600)]
    outcomes = {(score(text, "5"), score(text, "6")) for text in texts}
    assert outcomes == {(0, 0), (1, 0), (0, 1)}


def test_score_matches_gsm8k_labels():
    rows = load_public_rows("gsm8k/labelled_solutions.jsonl")
    assert all(score(row["completion"], row["answer"]) == row["is_correct"] for row in rows)


def test_score_accepts_math500_solutions_only_for_own_answer():
    rows = load_public_rows("math500/test.jsonl")
    assert all(score(row["solution"], row["answer"]) for row in rows)
    assert all(score(rf"\boxed{{{row['answer']}}}", row["answer"]) for row in rows)
    pairs = [(row, other) for row, other in pairwise(rows[:101]) if row["answer"] != other["answer"]]
    assert sum(score(row["solution"], other["answer"]) for row, other in pairs) <= 1


def test_score_matches_documented_table():
    page = (Path(__file__).parents[3] / "docs" / "rewards.md").read_text(encoding="utf-8")
    rows = page.partition("| Scores 1 | Scores 0 |\n")[2].partition("\n\n")[0].splitlines()[1:]
    assert rows
    for row in rows:
        [ground_truth], correct, incorrect = (re.findall("`(.*?)`", cell) for cell in row.split(" | "))
        assert [score(f"Answer: {text}", ground_truth) for text in correct + incorrect] == [1] * len(correct) + [
            0
        ] * len(incorrect), row
