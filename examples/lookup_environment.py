"""A custom environment: a class with Gymnasium's `reset` and `step`, over text. Here the tool is a phone book.

python -m variants.multi_turn --environment examples/lookup_environment.py
"""

import random

NAMES = ("Ada", "Ben", "Chloe", "Dev")
MAX_TURNS = 3


class PhoneBook:
    def reset(self, seed: int) -> tuple[str, dict]:
        """The same seed must give the same task: a group's episodes are compared with one another."""
        rng = random.Random(seed)
        self.numbers = {name: str(rng.randint(1000, 9999)) for name in NAMES}
        self.target_name = rng.choice(NAMES)
        self.turn_count = 0
        return (
            f"What is {self.target_name}'s extension? Say a name, and I will look it up. Then tell me the number.",
            {},
        )

    def step(self, action: str) -> tuple[str, float, bool, bool, dict]:
        """Return the observation, the reward, `terminated`, `truncated` and `info`, as in Gymnasium."""
        self.turn_count += 1
        if matched_names := [name for name, number in self.numbers.items() if number in action]:
            return "", float(matched_names == [self.target_name]), True, False, {}
        entries = [f"{name}: {number}" for name, number in self.numbers.items() if name in action]
        return "\n".join(entries) or "No such name.", 0.0, False, self.turn_count == MAX_TURNS, {}
