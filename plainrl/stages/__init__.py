"""Training in stages: the plan of `plainrl stages`, its table of transfer, and the results that a later stage reads."""

from plainrl.stages.pass_rates import ProblemResult, load_pass_rates

__all__ = ["ProblemResult", "load_pass_rates"]
