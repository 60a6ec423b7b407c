"""Differences between experiments, checked against scipy's t-tests and by simulation."""

import numpy as np
import pytest
from scipy import stats

from plainrl.experiments.comparisons import compute_difference


def index_by_seed(scores, first_seed=1):
    return dict(enumerate(scores, first_seed))


def test_difference_is_paired_with_equal_seeds():
    scores, baseline_scores = [0.5, 0.62, 0.71, 0.55], [0.45, 0.58, 0.65, 0.51]
    low, high = stats.ttest_rel(scores, baseline_scores).confidence_interval(1 - 0.05 / 3)
    gap = compute_difference(
        index_by_seed(scores), dict(reversed(index_by_seed(baseline_scores).items())), comparisons=3
    )
    assert (gap.mean - gap.margin, gap.mean + gap.margin) == pytest.approx((low, high))
    assert (
        gap.format_conclusion() == "higher"
        and compute_difference(index_by_seed(baseline_scores), index_by_seed(scores)).format_conclusion() == "lower"
    )


def test_difference_uses_welch_interval_without_shared_seeds():
    scores, baseline_scores = [0.5, 0.62, 0.71, 0.55], [0.4, 0.41, 0.45]
    low, high = stats.ttest_ind(scores, baseline_scores, equal_var=False).confidence_interval()
    assert (
        compute_difference(index_by_seed(scores), index_by_seed(baseline_scores, first_seed=11)).format_interval()
        == f"+0.175 ± {(high - low) / 2:.3f}"
    )


def test_difference_includes_seeds_that_only_one_side_has():
    gap = compute_difference(index_by_seed([0.7, 0.72, 0.7, 0.0, 0.0]), index_by_seed([0.5, 0.51, 0.49]))
    assert gap.mean == pytest.approx(0.424 - 0.5) and gap.direction is None


@pytest.mark.parametrize(
    "scores, baseline_scores, reason",
    [
        ([0.9], [0.1, 0.2], "at least two seeds"),
        ([0.9, 0.9], [0.1, 0.1], "variance over seeds is zero"),
        ([0.3, 0.8], [0.2, 0.7], "variance over seeds is zero"),  # equal up to rounding
        ([0.1, 0.2], [0.2, 0.1], "over 1,000 seeds"),
    ],
)
def test_conclusion_gives_reason_when_not_significant(scores, baseline_scores, reason):
    conclusion = compute_difference(index_by_seed(scores), index_by_seed(baseline_scores)).format_conclusion()
    assert conclusion.startswith("cannot tell") and reason in conclusion


@pytest.mark.parametrize("seeds, comparisons", [(8, 1), (3, 5)])
def test_family_wise_error_rate_is_5_percent(seeds, comparisons):
    rng = np.random.default_rng(0)
    false_positives = []
    for _ in range(1000):
        seed_effects = rng.normal(0, 3, seeds)
        baseline, *others = map(index_by_seed, (seed_effects + rng.normal(0, 1, (1 + comparisons, seeds))).tolist())
        false_positives.append(any(compute_difference(other, baseline, comparisons).direction for other in others))
    assert 0.03 <= np.mean(false_positives) <= 0.07


@pytest.mark.parametrize("comparisons", [1, 10])
def test_estimated_seed_count_gives_80_percent_power(comparisons):
    differences = [-0.4, 0.6, 1.6]  # a mean of 0.6, and a standard deviation of 1
    seeds = compute_difference(
        index_by_seed(differences), index_by_seed([0.0] * 3), comparisons
    ).estimate_required_seeds()
    studies = np.random.default_rng(0).normal(0.6, 1, (500, seeds)).tolist()
    directions = [
        compute_difference(index_by_seed(study), index_by_seed([0.0] * seeds), comparisons).direction
        for study in studies
    ]
    assert 0.75 <= directions.count("higher") / len(directions) <= 0.87
