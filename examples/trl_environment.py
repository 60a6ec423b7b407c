"""A class as TRL's `environment_factory` takes it: `reset`, `get_reward`, and a public method for each tool.

plainrl multi_turn --environment examples/trl_environment.py --chat-template examples/tool_template.jinja
"""

import random


class Counter:
    def reset(self, **columns: object) -> str:
        """`columns` is the row of --dataset, if there is one. The returned text is appended to its prompt."""
        self.value = 0
        self.target = random.randint(1, 20)  # the global generator is seeded, so a group's episodes share the target
        return f"Increment the counter to {self.target}."

    def increment(self, amount: int) -> int:
        """Add to the counter, and return its new value.

        Args:
            amount: The number to add.
        """
        self.value += amount
        return self.value

    def get_reward(self) -> float:
        return float(self.value == self.target)
