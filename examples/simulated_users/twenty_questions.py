r"""Twenty Questions, from LMRL Gym (arXiv 2311.18232). As in its code, a turn has the reward -1, and a correct guess 0.

The eight words, the prompt and the scripted answers are ours; its other seven tasks are not implemented. With
`--environment-variables CHAT_URL CHAT_MODEL`, a language model answers instead.

    plainrl multi_turn --environment examples/simulated_users/twenty_questions.py --max-turns 20 --max-new-tokens 12
"""

import os
import random
import re
from typing import Any

from plainrl.chat_client import ChatClient
from plainrl.environments.built_in import Step

PROPERTIES = {
    "cat": {"animal", "alive", "small"},
    "horse": {"animal", "alive", "big"},
    "rose": {"plant", "alive", "small"},
    "oak": {"plant", "alive", "big"},
    "bike": {"vehicle", "small"},
    "bus": {"vehicle", "big"},
    "cup": {"container", "small"},
    "barrel": {"container", "big"},
}
OPENING = f"New game. I am thinking of one of these: {', '.join(PROPERTIES)}. Ask me a yes-or-no question."
EXAMPLE_GAME = [OPENING, "Is it big?", "Yes.", "Is it a horse?", "No.", "Is it a bus?"]  # a small model needs one
MAX_TURNS = 20
SIMULATOR = ChatClient() if "CHAT_URL" in os.environ else None  # created once, before the episodes are forked


class TwentyQuestions:
    def reset(self, seed: int) -> tuple[list[dict[str, str]], dict[str, Any]]:
        self.secret = random.Random(seed).choice(list(PROPERTIES))
        self.turn_count = 0
        texts = [*EXAMPLE_GAME, OPENING]
        return [{"role": "assistant" if i % 2 else "user", "content": text} for i, text in enumerate(texts)], {}

    def answer_question(self, question: str, words: set[str]) -> bool:
        if not SIMULATOR:
            return not words.isdisjoint(PROPERTIES[self.secret])
        instruction = f"The secret word is {self.secret}. Answer the user's question about it with only yes or no."
        messages = [{"role": "system", "content": instruction}, {"role": "user", "content": question}]
        return SIMULATOR.generate_reply(messages)[0].strip().lower().startswith("yes")  # so it cannot leak the word

    def step(self, action: str) -> Step:
        self.turn_count += 1
        words = set(re.findall(r"\w+", action.lower()))
        if words & PROPERTIES.keys() == {self.secret}:  # listing several words is no guess
            return "", 0.0, True, False, {"won": True}
        return "Yes." if self.answer_question(action, words) else "No.", -1.0, self.turn_count == MAX_TURNS, False, {}
