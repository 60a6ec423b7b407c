"""The formulas of `plainrl analyze`, against values that were computed independently."""

import itertools
import math
import random

import pytest
import torch
from scipy import stats

import toy
from examples import rast_decoding
from plainrl.analysis import contamination, outcomes, sparsity, tokens
from utils.evaluation import compute_pass_at_k


def compare_counts(base_counts, trained_counts, sample_count):
    scores = ([[1.0] * c + [0.0] * (sample_count - c) for c in counts] for counts in (base_counts, trained_counts))
    return outcomes.compare_pass_at_k(*scores, compute_pass_at_k)


def test_crossover_is_first_k_at_which_base_is_higher():
    curves = compare_counts((1, 1), (4, 0), 4)
    assert curves["k"] == [1, 2, 4] and curves["crossover_k"] == 4
    assert curves["base"] == pytest.approx([0.25, 0.5, 1]) and curves["trained"] == [0.5, 0.5, 0.5]
    assert compare_counts((1, 1), (4, 1), 4)["crossover_k"] is None


def test_interval_is_paired_t_interval():
    base, trained = [0, 3, 8, 5, 1], [1, 5, 8, 7, 1]
    curves = compare_counts(base, trained, 8)
    expected = stats.ttest_rel([c / 8 for c in trained], [c / 8 for c in base]).confidence_interval()
    assert (curves["low"][0], curves["high"][0]) == pytest.approx(expected)


def test_interval_is_omitted_without_variance():
    assert compare_counts((1, 2), (1, 2), 2)["low"] == compare_counts((1,), (2,), 2)["high"] == [None, None]


def test_coverage_counts_gained_and_lost_problems():
    coverage = outcomes.compute_coverage((2, 1, 0, 0, 1), (4, 0, 1, 0, 0))
    assert coverage == dict(both=1, gained=1, lost=2, neither=1, retention_rate=1 / 3, discovery_rate=0.5)
    unsolved = outcomes.compute_coverage([0], [0])
    assert unsolved["retention_rate"] is unsolved["discovery_rate"] is None


def test_answer_entropy_is_in_nats():
    assert outcomes.compute_answer_entropy((7, 7, 7, 3)) == pytest.approx(0.5623, abs=1e-4)


def test_accuracy_changes_are_modified_minus_original():
    changes = outcomes.compute_accuracy_changes(dict(base=0.4, trained=0.6), dict(base=0.3, trained=0.58))
    assert [changes[role]["change"] for role in ("base", "trained")] == pytest.approx([-0.1, -0.02])


def test_shift_is_trained_minus_base_logprob():
    trained, base = ([math.log(p) for p in probs] for probs in [(0.9, 0.5), (0.3, 0.5)])
    assert tokens.add_shifts({}, trained, base, [0, 1])["logprob_shifts"] == pytest.approx([1.0986, 0], abs=1e-3)


def test_shift_summary_ranks_by_absolute_shift_and_skips_observations():
    class Tokenizer:
        decode = staticmethod(str)

    sample = {"completion_ids": [4, 5, 4, 6], "sampled": [1, 1, 1, 0]}
    summary = tokens.summarize_shifts([sample], [[-1, -1, -3, 0]], [[-2, -2.5, -2, -9]], [[1, 0, 1, 1]], Tokenizer)
    assert [(t["id"], t["logprob_shift"], t["total_absolute_shift"]) for t in summary["top_tokens"]] == [
        (4, 0, 2),
        (5, 1.5, 1.5),
    ]
    assert (summary["logprob_shift"], summary["top1_agreement"]) == (0.5, 2 / 3)


def test_rast_adds_small_model_shift_to_large_model_logits():
    large, small_base, small_trained = torch.tensor([[0.0, 0], [1, 0], [2, 0]])
    probs = rast_decoding.combine_logits(large, small_base, small_trained, 1).softmax(0)
    assert probs[0].item() == pytest.approx(0.7311, abs=1e-4)


def test_rast_equals_trained_model_if_large_model_is_small_base(task, tmp_path):
    base, trained = toy.load_model(task["model"]), toy.load_model(toy.make_model(tmp_path, "qwen3"))
    for strength, model in [(1, trained), (0, base)]:
        expected = model.generate(torch.tensor([[4, 5]]), max_new_tokens=8, do_sample=False, eos_token_id=toy.EOS)
        assert (
            rast_decoding.decode_greedily([base, base, trained], [4, 5], strength, 8, toy.EOS)
            == expected[0, 2:].tolist()
        )


def test_branching_factor_is_size_of_smallest_set_with_95_percent():
    assert tokens.compute_branching_factor(torch.tensor([[0.06, 0.6, 0.04, 0.3]]).log()).tolist() == [3]
    logits = torch.zeros(2, 1010)
    logits[1, 7] = 30
    assert tokens.compute_branching_factor(logits).tolist() == [960, 1]


@pytest.mark.parametrize("dtype, expected", [(torch.bfloat16, 2 / 3), (torch.float32, 1 / 3)])
def test_sparsity_depends_on_rounding(dtype, expected):
    update = sparsity.measure_update({"w": torch.ones(3)}, {"w": torch.tensor([1, 1.001, 1.01])}, dtype)
    assert update["sparsity"] == pytest.approx(expected)


@pytest.mark.parametrize("rank, scale", [(0, 1), (2, 1e-6), (2, 1), (64, 1e-5)])
def test_rank_ignores_rounding_of_stored_weights(rank, scale):
    torch.manual_seed(0)
    base = torch.randn(64, 256) * 0.05
    trained = base + scale * torch.linalg.qr(torch.randn(64, 64)).Q[:, :rank] @ torch.randn(rank, 256)
    assert sparsity.measure_update({"w": base}, {"w": trained}, torch.float32)["relative_rank"] == rank / 64


def test_continuation_is_compared_over_remainder_length():
    score = contamination.score_continuation(["c", "d", "e"], "c x e f", None)
    assert score == pytest.approx(dict(exact_match=0, rouge_l=2 / 3, answer_match=None))
    assert contamination.score_continuation(["c", "d"], " c\nd so 7.", "7") == dict(
        exact_match=1, rouge_l=1, answer_match=1
    )


@pytest.mark.parametrize("text", ["7 d", "c d 17", "c d 7.5", "c d 1.7", "c d -7", "c d 7,000", ""])
def test_answer_match_needs_entire_answer_after_question(text):
    assert contamination.score_continuation(["c", "d"], text, "7")["answer_match"] == 0


def test_rouge_l_matches_exhaustive_search():
    def list_subsequences(words):
        return {part for length in range(len(words) + 1) for part in itertools.combinations(words, length)}

    rng = random.Random(0)
    for _ in range(200):
        reference, candidate = rng.choices("abc", k=rng.randint(1, 6)), rng.choices("abc", k=rng.randint(0, 6))
        length = max(map(len, list_subsequences(reference) & list_subsequences(candidate)))
        assert contamination.compute_rouge_l(reference, candidate) == 2 * length / (len(reference) + len(candidate))


def test_split_question_keeps_every_word_and_a_word_on_each_side():
    assert contamination.split_question("a\n b c d e", 0.4) == ("a\n b", ["c", "d", "e"])
    rng = random.Random(0)
    for _ in range(200):
        question = "".join(rng.choices("aé \n\t", k=rng.randint(0, 12)))
        parts = contamination.split_question(question, rng.random())
        assert (parts is None) == (len(question.split()) < 2)
        if parts:
            assert parts[0].strip() and parts[1] and parts[0].split() + parts[1] == question.split()
