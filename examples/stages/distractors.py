"""The generalization tax (arXiv 2601.18217): add irrelevant text to the observations of half the training episodes.

This is based on the abstract and on secondary sources; the game and the text are ours. To measure the transfer, use
`plainrl eval RUN --environment NAME`.

    plainrl multi_turn --environment examples/stages/distractors.py --max-new-tokens 20
"""

import random
from typing import Any

from plainrl.environments.built_in import Step
from plainrl.environments.guessing_game import GuessingGame

FIRST_TRAINING_SEED = 2**20  # evaluation has the lower seeds
DISTRACTORS = [" A lamp is on the desk.", " It is raining outside.", " Tea is on sale today.", " The door is green."]


class DistractedGame(GuessingGame):
    def reset(self, seed: int) -> tuple[str, dict[str, Any]]:
        self.rng = random.Random(f"distractors {seed}")
        self.distractors = DISTRACTORS if seed >= FIRST_TRAINING_SEED and self.rng.random() < 0.5 else [""]
        observation, info = super().reset(seed)
        return observation + self.rng.choice(self.distractors), info

    def step(self, action: str) -> Step:
        result = super().step(action)
        return result[0] + self.rng.choice(self.distractors), *result[1:]
