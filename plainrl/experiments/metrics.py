"""Select the metrics to plot."""

from plainrl.experiments.experiments import Experiment

RL_METRICS = ("eval/reward", "reward", "entropy", "completion_length", "kl")
SUPERVISED_METRICS = ("eval/accuracy", "eval/logprob", "eval/loss", "loss")  # for runs without a reward


def get_logged_metrics(experiments: list[Experiment]) -> set[str]:
    rows = (row for experiment in experiments for run in experiment.runs.values() for row in run.rows)
    return {name for row in rows for name, value in row.items() if isinstance(value, int | float)}


def select_default_metrics(logged_metrics: set[str]) -> list[str]:
    rl_metrics = [name for name in RL_METRICS if name in logged_metrics]
    return rl_metrics or [name for name in SUPERVISED_METRICS if name in logged_metrics]
