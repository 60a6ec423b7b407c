"""A single-player TextArena game. Each observation holds the game's history, so each call starts a new segment.

pip install textarena
plainrl multi_turn --agent examples/agents/textarena_agent.py:run_agent --max-turns 20

`textarena.make` plays locally. Word games download NLTK data on first use.
"""

import textarena
from openai import OpenAI

GAME_ID = "GuessTheNumber-v0"


def run_agent(base_url: str, api_key: str, seed: int) -> float:
    # TextArena's own OpenAIAgent would retry for 10 seconds after the error at a limit.
    client = OpenAI(base_url=base_url, api_key=api_key)
    game = textarena.make(GAME_ID)
    game.reset(num_players=1, seed=seed)
    is_done = False
    while not is_done:
        _, observation = game.get_observation()
        completion = client.chat.completions.create(model="policy", messages=[{"role": "user", "content": observation}])
        is_done, _ = game.step(completion.choices[0].message.content)
    rewards, _ = game.close()
    return rewards[0]
