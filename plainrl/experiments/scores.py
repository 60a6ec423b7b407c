"""Reduce a run's curve to the score by which experiments are compared."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
from scipy.integrate import trapezoid

from plainrl.errors import InputError
from plainrl.experiments.experiments import Experiment, Run

Axis = Literal["steps", "tokens", "time"]
UNITS = {"steps": "steps", "tokens": "generated tokens", "time": "seconds of training"}


@dataclass
class Budget:
    """The number of steps, tokens or seconds at which every run is scored."""

    metric: str
    axis: Axis
    amount: float
    area_start: float | None  # if set, the score is the curve's mean from this position to `amount`

    def __str__(self) -> str:
        if self.area_start is None:
            return f"{self.metric} after {self.amount:,.10g} {UNITS[self.axis]}"
        return f"mean {self.metric} from {self.area_start:,.10g} to {self.amount:,.10g} {UNITS[self.axis]}"

    def score_run(self, run: Run) -> float | None:
        """Interpolate the curve linearly. Return None if `amount` is outside its range."""
        x, y = run.get_curve(self.metric, self.axis)
        if not x or not x[0] <= self.amount <= x[-1]:
            return None
        if self.area_start is None:
            return float(np.interp(self.amount, x, y))
        breakpoints = [self.area_start, *(point for point in x if self.area_start < point < self.amount), self.amount]
        return float(trapezoid(np.interp(breakpoints, x, y), breakpoints)) / (self.amount - self.area_start)

    def score_experiment(self, experiment: Experiment) -> dict[int, float]:
        """The score of each seed whose run reached `amount`."""
        scores = {seed: self.score_run(run) for seed, run in sorted(experiment.runs.items())}
        return {seed: value for seed, value in scores.items() if value is not None}


def find_axis_error(experiments: list[Experiment], axis: Axis) -> str | None:
    """The reason why `axis` cannot be used, or None. A supervised run, for example, generates no tokens."""
    for experiment in experiments:
        if not all(run.has_axis(axis) for run in experiment.runs.values()):
            return f"{experiment.label} has logged no {UNITS[axis]}"
    return None


def choose_budget(runs: list[Run], metric: str, axis: Axis, amount: float | None, area: bool) -> Budget:
    """Validate `amount`. If it is None, use the largest value that all runs have reached."""
    run_positions = [x for x, _ in (run.get_curve(metric, axis) for run in runs) if x]
    start = max(x[0] for x in run_positions)
    ends = [x[-1] for x in run_positions if x[-1] > start] or [start]  # ignore runs with no value after `start`
    amount = min(ends) if amount is None else amount
    if not start <= amount <= max(ends):
        logged_range = f"{start:,.10g} to {max(ends):,.10g} {UNITS[axis]}"
        raise InputError(f"the runs have {metric} from {logged_range}. Set --at within that range.")
    if area and amount == start:
        raise InputError(f"--area needs two values of {metric}. Train for longer, or increase --at.")
    if axis == "steps" and not area:
        for x in run_positions:
            if amount < x[-1] and amount not in x:
                nearest = min(x, key=lambda step: abs(step - amount))
                raise InputError(f"not every run logged {metric} at step {amount:g}. Try --at {nearest:g}.")
    return Budget(metric, axis, amount, start if area else None)
