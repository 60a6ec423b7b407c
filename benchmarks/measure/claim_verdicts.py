"""Compute the difference between a claim's method and baseline, its confidence interval, and the verdict."""

from dataclasses import dataclass, replace
from statistics import fmean

from benchmarks.measure.claim_list import Claim
from benchmarks.measure.claim_runs import CURVE_METRICS, Record
from benchmarks.measure.claim_setups import EQUIVALENCE_MARGIN, TOKEN_TOLERANCE, get_prompts_per_step
from plainrl.experiments.comparisons import Difference, compute_difference

RELATIVE_METRICS = ["length", "decoding_passes"]  # in percent of the baseline's; other metrics are in points
INCONCLUSIVE = "cannot tell"


@dataclass
class Comparison:
    claim: Claim
    method_runs: list[Record]  # one per seed
    baseline_runs: list[Record]  # with the same seeds

    def compute_final_means(self, metric: str) -> tuple[float, float]:
        """The method's and the baseline's final value of `metric`, averaged over seeds."""
        method_mean = fmean(run[metric][-1] for run in self.method_runs)
        return method_mean, fmean(run[metric][-1] for run in self.baseline_runs)

    def get_prompt_counts(self) -> tuple[int, int]:
        """The method's and the baseline's prompts per step."""
        method_count = get_prompts_per_step(self.claim.setup, self.method_runs[0]["command"])
        return method_count, get_prompts_per_step(self.claim.setup, self.baseline_runs[0]["command"])

    def compute_effect(self) -> Difference:
        """The method minus the baseline, paired by seed, in points or in percent."""
        metric = self.claim.metric
        pairs = [(a[metric][-1], b[metric][-1]) for a, b in zip(self.method_runs, self.baseline_runs, strict=True)]
        scale = 100 / fmean(value for _, value in pairs) if metric in RELATIVE_METRICS else 100
        scores = {index: scale * value for index, (value, _) in enumerate(pairs)}
        baseline = {index: scale * value for index, (_, value) in enumerate(pairs)}
        return compute_difference(scores, baseline)

    def find_confound(self) -> str | None:
        """Why the comparison is invalid: the sides differ in prompts per step, updates or tokens, or are identical."""
        method_prompts, baseline_prompts = self.get_prompt_counts()
        if method_prompts != baseline_prompts:
            return "unequal prompts per step"
        if self.method_runs[0]["updates"] != self.baseline_runs[0]["updates"]:
            return "unequal updates"
        method_tokens, baseline_tokens = self.compute_final_means("tokens")
        if self.claim.equal_tokens and abs(method_tokens - baseline_tokens) > TOKEN_TOLERANCE * baseline_tokens:
            return "unequal tokens"
        if all(a[name] == b[name] for a, b in zip(self.method_runs, self.baseline_runs) for name in CURVE_METRICS):
            return "never acts"
        return None


def get_verdict(claim: Claim, effect: Difference) -> str:
    low = effect.mean - effect.margin
    high = effect.mean + effect.margin
    if claim.direction == "no lower":
        if low > -EQUIVALENCE_MARGIN:
            return "holds"
        return "reversed" if high < -EQUIVALENCE_MARGIN else INCONCLUSIVE
    labels = []
    if effect.direction:
        labels.append("holds" if effect.direction == claim.direction else "reversed")
    if low > -EQUIVALENCE_MARGIN and high < EQUIVALENCE_MARGIN:
        labels.append(f"within {EQUIVALENCE_MARGIN}")
    return ", ".join(labels) or INCONCLUSIVE


def adjust_intervals(claims: list[Claim], effects: list[Difference]) -> list[Difference]:
    """Widen the intervals by the Benjamini-Hochberg procedure, which bounds the false discovery rate of the verdicts.

    For m rows, find the largest k such that k rows are conclusive when each interval has the level 1 - 0.05 * k / m.
    """
    for conclusive_count in range(len(effects), 0, -1):
        effects = [replace(effect, comparisons=len(effects) / conclusive_count) for effect in effects]
        verdicts = map(get_verdict, claims, effects, strict=True)
        if sum(verdict != INCONCLUSIVE for verdict in verdicts) >= conclusive_count:
            break
    return effects


@dataclass
class Finding:
    comparison: Comparison
    effect: Difference
    verdict: str


def evaluate_claims(comparisons: list[Comparison]) -> list[Finding]:
    """A confounded comparison gets no verdict, and does not count towards the m rows of `adjust_intervals`."""
    valid_comparisons = [comparison for comparison in comparisons if not comparison.find_confound()]
    valid_effects = iter(
        adjust_intervals([row.claim for row in valid_comparisons], [row.compute_effect() for row in valid_comparisons])
    )
    findings = []
    for comparison in comparisons:
        if confound := comparison.find_confound():
            findings.append(Finding(comparison, comparison.compute_effect(), f"none: {confound}"))
        else:
            effect = next(valid_effects)
            findings.append(Finding(comparison, effect, get_verdict(comparison.claim, effect)))
    return findings
