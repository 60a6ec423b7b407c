"""The configurations that each experiment compares. Add a line to an experiment to try your own."""

import math
from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Config:
    steps: int = 20  # rollouts to train on
    learning_rate: float = 1e-3
    baseline: Literal["none", "leave-one-out", "group"] = "group"  # the reward itself, function 3 or function 4
    aggregation: Literal["sequence", "token", "constant"] = "constant"  # the mode of function 7
    epochs: int = 1  # optimiser steps on each rollout
    clip: float | None = None  # the clip range of function 5; None selects function 2 instead
    kl_coef: float = 0.0  # weight of the k3 estimate of the KL to the initial model
    reward_offset: float = 0.0  # added to every reward
    equals_bonus: float = 0.0  # added to the reward for each "=" in the completion


EXPERIMENTS = {
    "baselines": {
        "untrained": Config(steps=0),
        "no baseline, rewards 0/1": Config(baseline="none"),
        "no baseline, rewards 10/11": Config(baseline="none", reward_offset=10),
        "leave-one-out, rewards 0/1": Config(baseline="leave-one-out"),
        "leave-one-out, rewards 10/11": Config(baseline="leave-one-out", reward_offset=10),
        "group advantages, rewards 0/1": Config(baseline="group"),
    },
    "length": {
        "constant, rewards 0/1": Config(aggregation="constant", baseline="none"),
        "sequence, rewards 0/1": Config(aggregation="sequence", baseline="none"),
        "constant, rewards -1/0": Config(aggregation="constant", baseline="none", reward_offset=-1),
        "sequence, rewards -1/0": Config(aggregation="sequence", baseline="none", reward_offset=-1),
        "constant, group advantages": Config(aggregation="constant"),
        "sequence, group advantages": Config(aggregation="sequence"),
    },
    "clipping": {
        "rate 3e-4, 1 epoch": Config(steps=6, learning_rate=3e-4, epochs=1, clip=0.2),
        "rate 3e-4, 8 epochs, no clip": Config(steps=6, learning_rate=3e-4, epochs=8, clip=math.inf),
        "rate 3e-4, 8 epochs, clip 0.2": Config(steps=6, learning_rate=3e-4, epochs=8, clip=0.2),
        "rate 1e-3, 1 epoch": Config(steps=6, learning_rate=1e-3, epochs=1, clip=0.2),
        "rate 1e-3, 8 epochs, no clip": Config(steps=6, learning_rate=1e-3, epochs=8, clip=math.inf),
        "rate 1e-3, 8 epochs, clip 0.2": Config(steps=6, learning_rate=1e-3, epochs=8, clip=0.2),
    },
    "hacking": {
        "no bonus": Config(),
        "bonus 0.5": Config(equals_bonus=0.5),
        "bonus 0.5, KL 0.1": Config(equals_bonus=0.5, kl_coef=0.1),
        "bonus 0.5, KL 1": Config(equals_bonus=0.5, kl_coef=1.0),
        "bonus 0.01": Config(equals_bonus=0.01),
        "bonus 0.01, leave-one-out": Config(equals_bonus=0.01, baseline="leave-one-out"),
    },
}
