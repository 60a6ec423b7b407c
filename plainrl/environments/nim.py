"""The `nim` environment: a two-player game, which variants/spiral.py trains on by self-play."""

import random
import re
from typing import Any


class Nim:
    """Each observation is for the player to move, and each reward for the one who has just moved.

    The first player can always win, by leaving a multiple of 4. `best_moves` is the fraction of the winning
    positions in which the optimal move was played.
    """

    RULES = "We take 1, 2 or 3 stones in turn, and the last stone wins. Reply with only your number. Stones left:"

    def reset(self, seed: int) -> tuple[str, dict[str, Any]]:
        self.stones = random.Random(seed).choice([5, 6, 7, 9, 10, 11])
        self.best_moves: list[bool] = []
        return f"{self.RULES} {self.stones}", {}

    def step(self, action: str) -> tuple[str, float, bool, bool, dict[str, Any]]:
        """The last number in `action` is the move. An illegal move loses the game."""
        numbers = re.findall(r"\d{1,9}", action)
        removed_count = int(numbers[-1]) if numbers else 0
        if self.stones % 4:
            self.best_moves.append(removed_count == self.stones % 4)
        info = {"best_moves": sum(self.best_moves) / len(self.best_moves)}
        if not 1 <= removed_count <= min(3, self.stones):
            return "", -1.0, True, False, info
        self.stones -= removed_count
        return f"{self.RULES} {self.stones}", float(self.stones == 0), self.stones == 0, False, info
