"""Compare what two models solve: pass@k curves, problems gained and lost, and the diversity of answers."""

import math
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from statistics import fmean

from plainrl.experiments.comparisons import compute_difference
from plainrl.runs.evaluation_flags import list_k_values
from plainrl.runs.logs import Record

type Scores = Sequence[list[float]]  # for each problem, the score of each sample; 1 or more is correct
type PassAtK = Callable[[int, list[float]], float]

OUTCOMES = {(True, True): "both", (False, True): "gained", (True, False): "lost", (False, False): "neither"}


def compare_means(base: Sequence[float], trained: Sequence[float]) -> Record:
    """The means over the problems, and the 95% t-interval of the paired difference: None if that has no variance."""
    difference = compute_difference(dict(enumerate(trained)), dict(enumerate(base)))
    low = high = None
    if not math.isnan(difference.standard_error):
        low, high = difference.mean - difference.margin, difference.mean + difference.margin
    return {"base": fmean(base), "trained": fmean(trained), "difference": difference.mean, "low": low, "high": high}


def compare_pass_at_k(base: Scores, trained: Scores, compute_pass_at_k: PassAtK) -> Record:
    """Both curves, by column. `crossover_k` is the first k at which the base model's is higher, or None.

    A reward's failure leaves a problem with fewer samples, so the curves end at the smallest sample count.
    """
    k_values = list_k_values(min(map(len, [*base, *trained])))
    points = [
        compare_means(*([compute_pass_at_k(k, scores) for scores in model] for model in (base, trained)))
        for k in k_values
    ]
    crossover_k = next((k for k, point in zip(k_values, points) if point["difference"] < -1e-12), None)
    return (
        {"k": k_values} | {name: [point[name] for point in points] for name in points[0]} | {"crossover_k": crossover_k}
    )


def classify_outcome(base_count: int, trained_count: int) -> str:
    """A model solves a problem if at least one of its samples is correct."""
    return OUTCOMES[base_count > 0, trained_count > 0]


def compute_coverage(base_counts: Iterable[int], trained_counts: Iterable[int]) -> Record:
    """The number of problems with each outcome, and two rates, which are None if their denominator is 0."""
    counts = Counter(map(classify_outcome, base_counts, trained_counts, strict=True))
    base_solved, trained_solved = counts["both"] + counts["lost"], counts["both"] + counts["gained"]
    return {name: counts[name] for name in OUTCOMES.values()} | {
        "retention_rate": counts["both"] / base_solved if base_solved else None,
        "discovery_rate": counts["gained"] / trained_solved if trained_solved else None,
    }


def compute_answer_entropy(answers: Sequence[Hashable]) -> float:
    """The entropy of the frequencies of one problem's final answers, in nats."""
    return math.fsum(count * math.log(len(answers) / count) for count in Counter(answers).values()) / len(answers)


def compute_accuracy_changes(original: Record, modified: Record) -> Record:
    """Each model's mean score with a modified prompt, and its change from the `original` score."""
    return {
        role: {"accuracy": modified[role], "change": modified[role] - original[role]} for role in ("base", "trained")
    }
