"""A random reward, as a control: any gain that it also produces cannot be attributed to your real reward.

python grpo.py --reward task examples/coin_flip_reward.py:coin_flip --reward-weights 0 1
"""

import random
from typing import Any


def coin_flip(completions: list[Any], **_: Any) -> list[float]:
    return [float(random.random() < 0.5) for _ in completions]
