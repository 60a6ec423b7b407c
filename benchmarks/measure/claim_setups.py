"""The flags that both sides of a claim share, and the thresholds for its verdict. All are fixed before any run."""

import argparse
import shlex
from dataclasses import dataclass

LEARNING_RATES = (7e-4, 1.5e-3, 3e-3)  # searched on a setup's baseline; all of its methods use the best
TIE_TOLERANCE = 0.02  # two learning rates tie if their accuracies differ by at most this
SEARCH_SEEDS = (201, 202, 203)
SEEDS = (21, 22, 23, 24, 25, 26, 27, 28)
EQUIVALENCE_MARGIN = 5  # a difference is small if its entire confidence interval is within this many points of 0
TOKEN_TOLERANCE = 0.15  # the maximum difference between the two sides' token counts, relative to the baseline's

REWARD_FILE = "examples/lab/working_rewards.py"
SUCCESSES_PLACEHOLDER = "SUCCESSES"  # in a command, replaced by a file of the correct completions from a first run
ACCURACY_METRIC = "eval/reward/right"  # the greedy held-out score, for any training reward

# Measured once, on the final model. The chains are longer than the training ones, so that many samples are wrong.
SAMPLED_METRICS = ["pass@8"]
SAMPLING_FLAGS = "--eval-dataset chains-test-medium --eval-max-new-tokens 32 --eval-samples 8"


@dataclass(frozen=True)
class Setup:
    flags: str  # appended to the lab's flags
    baseline: str  # the command on which the learning rate is searched


# The learning rate decays to 0, so that the final score does not depend on the last few updates.
SHORT_CHAINS = "--dataset chains-easy --eval-dataset chains-test-easy --max-new-tokens 18 --lr-schedule linear"
SIXTEEN_STEPS = "--steps 16 --eval-every 4 --prompts-per-step 24 --num-minibatches 2"
SECOND_MODEL = f"{SHORT_CHAINS} {SIXTEEN_STEPS} --model examples/lab/second --reward {REWARD_FILE}:right"
MIXED_CHAINS = "--dataset chains-easy chains-medium --eval-dataset chains-test-medium --max-new-tokens 32"
TOKEN_GRPO = "grpo --loss-aggregation token"

SETUPS = {
    "main": Setup(SECOND_MODEL, "grpo"),
    "many updates": Setup(f"{SECOND_MODEL} --steps 8 --eval-every 2 --prompts-per-step 40 --num-minibatches 8", "grpo"),
    "long": Setup(f"{SECOND_MODEL} --steps 64 --eval-every 16 --prompts-per-step 4 --num-minibatches 1", TOKEN_GRPO),
    "mix": Setup(f"{SECOND_MODEL} {MIXED_CHAINS} --prompts-per-step 20", TOKEN_GRPO),
}


def get_prompts_per_step(setup: str, command: str) -> int:
    """The value of --prompts-per-step in a run of `command`, whose flags override those of `setup`."""
    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("--prompts-per-step", type=int, required=True)
    args, _ = parser.parse_known_args(shlex.split(f"{SETUPS[setup].flags} {command}"))
    return int(args.prompts_per_step)
