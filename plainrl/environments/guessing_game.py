"""The `guessing-game` environment."""

import random
import re
from typing import Any

from plainrl.environments.built_in import Step


class GuessingGame:
    """Guess a number from 1 to 7. Binary search needs at most three guesses."""

    def reset(self, seed: int) -> tuple[str, dict[str, Any]]:
        self.secret = random.Random(seed).randint(1, 7)
        return "I am thinking of a number from 1 to 7. Reply with your guess.", {}

    def step(self, action: str) -> Step:
        numbers = re.findall(r"\d{1,9}", action)
        if not numbers:
            return "That is not a number. Guess again.", 0.0, False, False, {}
        guess = int(numbers[-1])  # only the last counts; otherwise listing all seven would win
        if guess == self.secret:
            return "Right!", 1.0, True, False, {}
        return f"My number is {'higher' if self.secret > guess else 'lower'} than {guess}.", 0.0, False, False, {}
