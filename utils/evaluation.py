"""The metrics of an evaluation: the greedy reward, pass@k and maj@k, with confidence intervals."""

import math
from collections import defaultdict
from itertools import chain, filterfalse
from statistics import NormalDist, fmean, pvariance, stdev
from typing import Any

from plainrl import InputError, log_message
from utils.completions import Completion
from utils.metrics import compute_reward_metrics, count_unscored

type Problem = tuple[list[Completion], list[Completion]]  # its greedy completions and its sampled ones


def report_evaluation(step: int, greedy: list[Completion], sampled: list[Completion]) -> dict[str, float]:
    """Print and return the metrics, overall and for each dataset. `greedy` is empty with --no-eval-greedy."""
    sample_count = len(sampled) // (len(greedy) or len({c.group for c in sampled}))
    failure_score = min([0.0] + [c.score.total for c in greedy + sampled if c.score.total < 0])
    failure_count = count_reward_failures(greedy) + count_reward_failures(sampled)
    valid = [c for c in greedy or sampled if not has_reward_failure(c)]
    metrics = compute_reward_metrics(valid, failure_score)
    lines = []
    sources = list(dict.fromkeys(c.prompt.source for c in valid))
    for source in [None, *sources] if len(sources) > 1 else [None]:
        problems = group_problems(greedy, sampled, sample_count, source)
        scored = [c.score for _, samples in problems for c in samples if not math.isnan(c.score.task)]
        is_binary = {score.is_verdict for score in scored} == {True}
        scores = compute_problem_scores(problems, sample_count, failure_score, is_binary)
        source_metrics, line = summarize_problems(problems, scores, f"dataset/{source}/" if source else "")
        metrics |= source_metrics
        lines.append(f"{source}: {line}" if source else f"Step {step}: held-out {line}")
    if extras := dict.fromkeys(name for c in valid for name in c.score.extras):
        lines.append(", ".join(f"{name} {metrics[f'reward/{name}']:.3f}" for name in extras))
    if failure_count:
        metrics["reward_failures"] = failure_count
        lines.append(f"{failure_count:,} of {len(greedy + sampled):,} completions are excluded, since a reward failed")
    example = (greedy or sampled)[0]
    log_message("\n  ".join([*lines, f"{example.prompt.text[-150:]!r} -> {example.text[:300]!r}"]))
    return {f"eval/{name}": value for name, value in metrics.items()}


def has_reward_failure(completion: Completion) -> bool:
    """Whether a reward, such as a judge, failed. The completion is then neither correct nor incorrect."""
    return any(map(math.isnan, completion.score.parts.values()))


def count_reward_failures(completions: list[Completion]) -> int:
    """Raise `InputError` above a tenth, since the score of the remaining completions would be biased."""
    count = sum(map(has_reward_failure, completions))
    if count > max(1, len(completions) / 10) or count == len(completions) > 0:
        raise InputError(f"a reward failed on {count} of {len(completions)} evaluation completions. Check --reward.")
    return count


def group_problems(
    greedy: list[Completion], sampled: list[Completion], sample_count: int, source: str | None
) -> list[Problem]:
    """`sampled` has `sample_count` completions of each prompt, in greedy's order. Duplicate problems are merged.

    Episodes are never merged, since equal first observations can hide different tasks.
    """
    problems: dict[Any, Problem] = defaultdict(lambda: ([], []))
    for i, c in enumerate(greedy or sampled[::sample_count]):
        samples = list(filterfalse(has_reward_failure, sampled[i * sample_count : (i + 1) * sample_count]))
        if source in (None, c.prompt.source) and (not has_reward_failure(c) if greedy else samples):
            problem_greedy, problem_sampled = problems[i if c.turns else c.prompt.problem_key]
            problem_greedy += greedy[i : i + 1]
            problem_sampled += samples
    return list(problems.values())


def compute_problem_scores(
    problems: list[Problem], sample_count: int, failure_score: float, is_binary: bool
) -> dict[str, list[float]]:
    """Each metric's value on each problem. An unscored completion counts as `failure_score`."""

    def compute_mean_total(completions: list[Completion]) -> float:
        return fmean(failure_score if math.isnan(c.score.total) else c.score.total for c in completions)

    scores = {"reward": [compute_mean_total(greedy or sampled) for greedy, sampled in problems]}
    groups = [sampled for _, sampled in problems if sampled]  # a reward's failure leaves fewer than `sample_count`
    scores[f"mean@{sample_count}"] = list(map(compute_mean_total, groups))
    if sample_count and is_binary:
        for k in [2**power for power in range((sample_count - 1).bit_length())] + [sample_count]:
            scores[f"pass@{k}"] = [compute_pass_at_k(k, [c.score.task for c in g]) for g in groups if len(g) >= k]
        scores[f"maj@{sample_count}"] = [score_majority_vote(group[:sample_count]) for group in groups]
    return {name: values for name, values in scores.items() if values}


def compute_pass_at_k(k: int, scores: list[float]) -> float:
    """The unbiased estimate 1 - C(incorrect, k) / C(n, k). A score of 1 or more is correct."""
    incorrect_count = len(scores) - sum(score >= 1 for score in scores)
    return 1 - math.comb(incorrect_count, k) / math.comb(len(scores), k)


def score_majority_vote(completions: list[Completion]) -> float:
    from plainrl.rewards import math_reward  # imported late, since only maj@k needs the verifier

    index = math_reward.find_majority([c.text for c in completions], bool(completions[0].prompt.opens_thinking))
    return float(index is not None and completions[index].score.task >= 1)


def summarize_problems(
    problems: list[Problem], scores: dict[str, list[float]], prefix: str
) -> tuple[dict[str, float], str]:
    """The means of `scores` with equal weight for each problem, and a line of text that reports them."""
    metrics: dict[str, float] = {f"{prefix}problems": len(problems)}
    phrases: list[str] = []
    for name, values in scores.items():
        key = prefix + name
        if prefix and name == "reward":
            key = prefix.removesuffix("/")  # as in training, a dataset's reward is logged under the dataset's name
        mean, low, high = compute_confidence_interval(values)
        metrics |= {key: mean, f"low/{key}": low, f"high/{key}": high}
        phrases.append(f"{name} {mean:.3f} ({'' if phrases else '95% interval '}{low:.3f} to {high:.3f})")
    phrases[0] += f" on {len(problems):,} problems"

    greedy, sampled = (list(chain(*completions)) for completions in zip(*problems))
    label = "failed" if (greedy or sampled)[0].turns else "unscored"
    for suffix, kind, completions in [("", "greedy", greedy), ("_samples", "sampled", sampled)]:
        if completions:
            truncated = metrics[f"{prefix}truncated_fraction{suffix}"] = fmean(c.truncated for c in completions)
            unscored = metrics[prefix + label + suffix] = count_unscored(completions)
            phrases.append(f"{truncated:.0%} of {kind} truncated" if sampled else f"{truncated:.0%} truncated")
            phrases += [f"{unscored:,} of {len(completions):,} {kind} {label} and counted wrong"] if unscored else []
    return metrics, ", ".join(phrases)


def compute_confidence_interval(values: list[float]) -> tuple[float, float, float]:
    """The mean of `values`, and the lower and upper bound of its 95% confidence interval.

    Values in [0, 1] get the Wilson interval, whose width stays positive when all are equal. Its effective sample size
    is the number of binary values whose mean would have the same variance. Other values get the normal interval.
    """
    n: float = len(values)
    z = NormalDist().inv_cdf(0.975)
    mean = fmean(values)
    if all(0 <= value <= 1 for value in values):
        if variance := pvariance(values):  # n - 3 allows for the error of this estimate, as Student's t does
            n = max(n, (n - 3) * mean * (1 - mean) / variance)
        centre = (n * mean + z**2 / 2) / (n + z**2)
        margin = z * math.sqrt(n * mean * (1 - mean) + z**2 / 4) / (n + z**2)
        return mean, max(0.0, centre - margin), min(1.0, centre + margin)
    margin = z * stdev(values) / math.sqrt(n) if n > 1 else math.nan
    return mean, mean - margin, mean + margin
