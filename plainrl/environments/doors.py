"""The `doors` environment."""

import random
import re
from typing import Any

from plainrl.environments.built_in import Step


class Doors:
    """The lab's task. In each state, one of four doors is rewarded and leads to the next. The seed sets their order."""

    CORRECT_DOORS = tuple(random.Random(0).choices(range(4), k=23))
    TURN_COUNT = 12

    def reset(self, seed: int) -> tuple[str, dict[str, Any]]:
        self.states = random.Random(seed).sample(range(len(self.CORRECT_DOORS)), self.TURN_COUNT + 1)  # not yet passed
        return str(self.states[0]), {}

    def step(self, action: str) -> Step:
        """An integer action selects door `action % 4`. Any other action selects no door."""
        number = re.fullmatch(r"\d{1,9}", action.strip())
        is_correct = number is not None and int(number[0]) % 4 == self.CORRECT_DOORS[self.states[0]]
        if is_correct:
            self.states.pop(0)
        return str(self.states[0]), is_correct / self.TURN_COUNT, len(self.states) == 1, False, {}
