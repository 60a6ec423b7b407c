"""Fit two empirical laws of RL training to the mean over seeds. Unsuitable data raises `FitError`."""

import warnings
from statistics import fmean
from typing import Any

import numpy as np
from scipy import optimize, stats

MIN_POINTS = 6


class FitError(Exception):
    """The data does not support a fit. The message gives the reason."""


def require_condition(condition: Any, reason: str) -> None:
    if not condition:
        raise FitError(reason)


def fit_compute_curve(compute: dict[int, list[float]], scores: dict[int, list[float]]) -> str:
    """Fit ScaleRL's R = R0 + (A - R0) / (1 + (x_mid / x)^B) (arXiv 2510.13786), excluding the first 10% of steps."""
    require_condition(0 in scores, "there is no score before training")
    steps = [step for step in scores if step in compute and step > max(scores) / 10 and fmean(compute[step]) > 0]
    require_condition(
        len(steps) >= MIN_POINTS, f"{len(steps)} evaluations, but {MIN_POINTS} are needed; lower --eval-every"
    )
    initial_score = fmean(scores[0])
    tokens = np.array([fmean(compute[step]) for step in steps])
    x = tokens / tokens[-1]  # the optimiser works best with numbers near 1
    y = np.array([fmean(scores[step]) for step in steps])
    require_condition(
        0 <= initial_score < y[-1] and y.min() >= 0 and y.max() <= 1, "the score must increase and stay within [0, 1]"
    )

    def predict_score(x: Any, ceiling: float, steepness: float, midpoint: float) -> Any:
        return initial_score + (ceiling - initial_score) / (1 + (midpoint / x) ** steepness)

    initial_parameters = [(initial_score + y[-1]) / 2, 2, 0.3]
    try:
        with warnings.catch_warnings(action="ignore"):
            parameters, covariance = optimize.curve_fit(
                predict_score, x, y, initial_parameters, bounds=([initial_score, 0.1, 1e-4], [1.0, 20, 100])
            )
    except RuntimeError:
        raise FitError("the fit does not converge") from None
    ceiling, steepness, midpoint = parameters
    # The evaluations of a run are not independent, so this is a lower bound on the ceiling's uncertainty.
    margin = stats.t.ppf(0.975, len(x) - 3) * np.sqrt(covariance[0, 0])
    gain = ceiling - initial_score
    unexplained = ((y - predict_score(x, *parameters)) ** 2).sum() / ((y - y.mean()) ** 2).sum()

    require_condition(
        predict_score(1, *parameters) - initial_score > 0.75 * gain, "the score has not plateaued; train for longer"
    )
    require_condition(margin < 0.25 * gain, f"the ceiling is uncertain by {margin:.2f} or more; add steps or seeds")
    require_condition(midpoint > x[0] / 2, "the score saturated before the first evaluation; lower --eval-every")
    require_condition(unexplained < 0.2, f"the curve explains only {max(0, 1 - unexplained):.0%} of the variance")
    midpoint_tokens = midpoint * tokens[-1]
    return f"ceiling A = {ceiling:.3f}, B = {steepness:.2f}, half the gain at {midpoint_tokens:,.0f}"


def fit_entropy_law(entropies: dict[int, list[float]], scores: dict[int, list[float]]) -> str:
    """Fit R = b - a * exp(H), from The Entropy Mechanism of RL (arXiv 2505.22617). At H = 0, R = b - a."""
    steps = [step for step in scores if step in entropies]
    require_condition(
        len(steps) >= MIN_POINTS, f"{len(steps)} evaluations, but {MIN_POINTS} are needed; lower --eval-every"
    )
    entropy = np.array([fmean(entropies[step]) for step in steps])
    y = np.array([fmean(scores[step]) for step in steps])
    require_condition(np.ptp(entropy) > 0.05 and np.ptp(y) > 0, "the entropy or the score is almost constant")
    regression = stats.linregress(np.exp(entropy), y)
    require_condition(
        regression.slope < 0 and regression.pvalue < 0.05,
        "the score does not increase significantly as the entropy decreases",
    )
    require_condition(regression.rvalue**2 >= 0.8, f"the law explains only {regression.rvalue**2:.0%} of the variance")
    ceiling = regression.intercept + regression.slope
    require_condition(0 <= ceiling <= 1, f"it would predict a score of {ceiling:.2f}")
    a, b = -regression.slope, regression.intercept
    return f"a = {a:.3f}, b = {b:.3f}, ceiling b - a = {ceiling:.3f} (R² = {regression.rvalue**2:.2f})"
