"""Confidence intervals and power analysis for the difference between two experiments, over seeds."""

import math
from dataclasses import dataclass
from statistics import fmean, stdev, variance

from scipy import stats

SIGNIFICANCE_LEVEL = 0.05  # the family-wise error rate of one table of comparisons
POWER = 0.8  # the probability of detecting a true difference with the seed count of `estimate_required_seeds`
MAX_SEEDS = 1000


@dataclass
class Difference:
    mean: float
    standard_error: float  # of the mean; NaN if the seeds give no estimate
    degrees_of_freedom: float  # of the t-distribution
    seeds: int
    paired: bool
    comparisons: float  # the number of simultaneous comparisons, for the Bonferroni correction

    def get_critical_value(self, degrees_of_freedom: float) -> float:
        return float(stats.t.isf(SIGNIFICANCE_LEVEL / self.comparisons / 2, degrees_of_freedom))

    @property
    def margin(self) -> float:
        return self.get_critical_value(self.degrees_of_freedom) * self.standard_error

    @property
    def direction(self) -> str | None:
        """The sign of the difference, as "higher" or "lower", or None if it is not significant."""
        if math.isnan(self.standard_error) or abs(self.mean) <= self.margin:
            return None
        return "higher" if self.mean > 0 else "lower"

    def estimate_required_seeds(self) -> int | None:
        """The smallest seed count that reaches POWER at the observed mean and variance, or None above MAX_SEEDS."""
        for seeds in range(self.seeds + 1, MAX_SEEDS + 1):
            standard_error = self.standard_error * math.sqrt(self.seeds / seeds)
            degrees_of_freedom = self.degrees_of_freedom * (seeds - 1) / (self.seeds - 1)
            if (
                abs(self.mean)
                >= (self.get_critical_value(degrees_of_freedom) + stats.t.ppf(POWER, degrees_of_freedom))
                * standard_error
            ):
                return seeds
        return None

    def format_conclusion(self) -> str:
        if self.direction:
            return self.direction
        if self.seeds < 2:
            return "cannot tell: each experiment needs at least two seeds"
        if math.isnan(self.standard_error):
            return "cannot tell: the variance over seeds is zero"
        if seeds := self.estimate_required_seeds():
            return f"cannot tell: about {seeds} seeds are needed"
        return f"cannot tell: over {MAX_SEEDS:,} seeds are needed"

    def format_interval(self, scale: float = 1, decimals: int = 3) -> str:
        mean = f"{scale * self.mean:+.{decimals}f}"
        return mean if math.isnan(self.standard_error) else f"{mean} ± {scale * self.margin:.{decimals}f}"


def compute_difference(scores: dict[int, float], baseline: dict[int, float], comparisons: int = 1) -> Difference:
    """Compare two mappings from seed to score.

    Runs with the same seed see the same prompts, so the test is paired if both sides have the same seeds. Otherwise
    pairing would exclude some runs.
    """
    if scores.keys() != baseline.keys() or len(scores) < 2:
        return compute_unpaired_difference(list(scores.values()), list(baseline.values()), comparisons)
    differences = [scores[seed] - baseline[seed] for seed in sorted(scores)]
    is_constant = math.isclose(min(differences), max(differences))  # allow for rounding errors
    standard_error = math.nan if is_constant else stdev(differences) / math.sqrt(len(differences))
    return Difference(
        fmean(differences), standard_error, len(differences) - 1, len(differences), paired=True, comparisons=comparisons
    )


def compute_unpaired_difference(scores: list[float], baseline: list[float], comparisons: int) -> Difference:
    """Welch's t-interval, which does not assume equal variances."""
    samples = (scores, baseline)
    seeds = min(map(len, samples))
    standard_error = degrees_of_freedom = math.nan
    if seeds > 1 and any(map(variance, samples)):
        mean_variances = [variance(sample) / len(sample) for sample in samples]
        standard_error = math.sqrt(sum(mean_variances))
        degrees_of_freedom = sum(mean_variances) ** 2 / sum(
            mean_variance**2 / (len(sample) - 1) for mean_variance, sample in zip(mean_variances, samples)
        )
    return Difference(
        fmean(scores) - fmean(baseline),
        standard_error,
        degrees_of_freedom,
        seeds,
        paired=False,
        comparisons=comparisons,
    )
