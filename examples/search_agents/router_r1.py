r"""Router-R1 (arXiv 2506.09033): the policy consults other models, and pays for their tokens.

As in the authors' code, the reward is -1 if malformed, 0 if wrong, and otherwise 1 - alpha * x, where x is sqrt(cost)
scaled to [0, 1]. They scale by percentiles of recent episodes. Fixed bounds, the prompt and the two models are ours.
A model is scripted, unless --environment-variables has its server, as in SMALL_URL and SMALL_MODEL.

    plainrl turn_ppo --environment examples/search_agents/router_r1.py:CostAwareRouter --dataset arithmetic \
        --max-turns 4 --max-new-tokens 32
"""

import math
import os
import random
import re
from typing import Any

from plainrl.chat_client import ChatClient
from plainrl.data import get_prompt_text
from plainrl.data.rows import Row
from plainrl.environments.built_in import Step
from plainrl.environments.search import normalize_answer

PRICES = {"small": 1, "large": 9}  # for each generated token
SCRIPTED_ACCURACIES = {"small": 0.6, "large": 1.0}
COST_BOUNDS = (2, 6)  # of sqrt(cost): one scripted reply of each model
CLIENTS = {name: ChatClient(name.upper()) for name in PRICES if f"{name.upper()}_URL" in os.environ}
ACTION = re.compile(r"[^<]*(?:<search>\s*(small|large):([^<]+)</search>|<answer>([^<]+)</answer>)\s*")
INSTRUCTION = (
    "To ask a model, write <search>small: a query</search> or <search>large: a query</search>. The large one is more "
    "accurate, and costs more. To finish, write <answer>yours</answer>.\n\n"
)
EXAMPLE = [
    {"role": "user", "content": f"{INSTRUCTION}What is 6 times 7?"},
    {"role": "assistant", "content": "<search>small: What is 6 times 7?</search>"},
    {"role": "user", "content": "<information>The answer is 42</information>"},
    {"role": "assistant", "content": "<answer>42</answer>"},
]


def compute_correct_reward(cost: float, alpha: float) -> float:
    low, high = COST_BOUNDS
    return 1 - alpha * min(max((math.sqrt(cost) - low) / (high - low), 0), 1)


class Router:
    alpha = 0.0  # the authors' default

    def reset(self, seed: int, row: Row) -> tuple[list[Row], dict[str, Any]]:
        self.seed, self.answer = seed, str(row["answer"])
        self.cost = 0
        self.penalty = 0  # charged at the first search, and returned with an answer
        return [*EXAMPLE, {"role": "user", "content": INSTRUCTION + get_prompt_text(row["prompt"])}], {}

    def call_model(self, name: str, query: str) -> tuple[str, int]:
        if name in CLIENTS:
            text, token_count = CLIENTS[name].generate_reply([{"role": "user", "content": query}])
            return text, len(text.split()) if token_count is None else token_count
        rng = random.Random(f"{self.seed} {name}")  # a scripted model ignores the query
        return f"The answer is {self.answer if rng.random() < SCRIPTED_ACCURACIES[name] else rng.randrange(1000)}", 4

    def step(self, action: str) -> Step:
        """An episode that reaches --max-turns has no answer, so it is malformed too, and its rewards sum to -1."""
        refund, self.penalty = self.penalty, 1
        if not (match := ACTION.fullmatch(action)):
            return "", refund - 1.0, True, False, {"cost": self.cost}
        name, query, answer = match.groups()
        if answer:
            is_correct = normalize_answer(answer) == normalize_answer(self.answer)
            reward = compute_correct_reward(self.cost, self.alpha) if is_correct else 0.0
            return "", refund + reward, True, False, {"cost": self.cost, "exact_match": is_correct}
        text, token_count = self.call_model(name, query.strip())
        self.cost += PRICES[name] * token_count
        return f"<information>{text}</information>", refund - 1.0, False, False, {"cost": self.cost}


class CostAwareRouter(Router):
    alpha = 0.5
