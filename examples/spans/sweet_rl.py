"""The data of SWEET-RL (arXiv 2503.15478) for `guessing-game`. papers/sweet_rl.diff trains its critic.

The critic reads the secret number, which the policy never sees. It is trained on pairs of a better and a worse episode,
and then ranks candidates for single turns, on which the policy is trained.

    python -m examples.spans.sweet_rl episodes.jsonl
    plainrl sweet_rl --dataset episodes.jsonl --eval-every 0 --run-dir runs/critic
    python -m examples.spans.sweet_rl turns.jsonl --critic runs/critic/model
    plainrl dpo --dataset turns.jsonl --imitation-coef 0.01
"""

import json
import random
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tyro

from plainrl import InputError
from plainrl.environments.guessing_game import GuessingGame
from plainrl.runs import handle_cli_errors

type Messages = list[dict[str, str]]

MAX_TURNS = 3
CANDIDATE_COUNT = 16  # for one turn
PAIR_COUNT = 4  # drawn from one turn's candidates


@dataclass
class Episode:
    game: GuessingGame
    messages: Messages
    reward: float = 0.0

    def add_secret(self, messages: Messages) -> Messages:
        """The critic's view of `messages`."""
        return [{"role": "user", "content": f"Secret: {self.game.secret}\n{messages[0]['content']}"}, *messages[1:]]


class ChatModel:
    """Sample and score replies with the functions of grpo.py."""

    def __init__(self, name: str, max_new_tokens: int, rng: random.Random) -> None:
        import grpo

        accelerator = grpo.create_accelerator()
        self.args, self.rng = grpo.Args(model=name, max_new_tokens=max_new_tokens), rng
        self.tokenizer = grpo.load_tokenizer(self.args)
        model = grpo.load_model(self.args, trainable=False).to(accelerator.device)
        stops = grpo.build_stop_criteria(model, self.tokenizer)
        self.sampler = grpo.TorchSampler(model, stops, int(grpo.get_model_source(self.args).context_length), self.args)
        self.policy = grpo.Policy(model, self.args)
        self.batcher = grpo.MicroBatcher(accelerator, self.args, grpo.can_share_prefixes(model, self.args))

    def tokenize_chats(self, chats: list[Messages]) -> list[Any]:
        from utils.tokenization import tokenize_prompts

        return tokenize_prompts([{"prompt": chat} for chat in chats], self.tokenizer, self.args, float("inf"))

    def sample_replies(self, chats: list[Messages], count: int) -> list[Any]:
        import grpo
        from utils.tokenization import decode_completion

        replies = grpo.sample(self.sampler, self.tokenize_chats(chats), count, 1.0, self.rng)
        for reply in replies:
            reply.text = decode_completion(self.tokenizer, reply.ids).strip() or "?"  # a message must not be empty
        return replies

    def compute_logprobs(self, chat: Messages, replies: list[list[int]]) -> list[list[float]]:
        from utils.completions import create_demonstration

        [prompt] = self.tokenize_chats([chat])
        logprobs = self.batcher.infer(self.policy, [create_demonstration(prompt, ids) for ids in replies])
        return [values[: len(ids)] for values, ids in zip(logprobs.tolist(), replies)]


def compute_turn_score(critic_logprobs: list[float], reference_logprobs: list[float]) -> float:
    return (sum(critic_logprobs) - sum(reference_logprobs)) / len(critic_logprobs)


def play_episodes(policy: ChatModel, game_seeds: list[int]) -> list[Episode]:
    games = [GuessingGame() for _ in game_seeds]
    episodes = [Episode(g, [{"role": "user", "content": g.reset(seed)[0]}]) for g, seed in zip(games, game_seeds)]
    for turn in range(1, MAX_TURNS + 1):
        active_episodes = [episode for episode in episodes if not episode.reward]
        for episode, reply in zip(active_episodes, policy.sample_replies([e.messages for e in active_episodes], 1)):
            observation, episode.reward, *_ = episode.game.step(reply.text)
            episode.messages.append({"role": "assistant", "content": reply.text})
            if not episode.reward and turn < MAX_TURNS:
                episode.messages.append({"role": "user", "content": str(observation)})
    return episodes


def build_episode_pairs(episodes: list[Episode]) -> list[dict[str, Any]]:
    """Pair the won and the lost episodes that have the same secret."""
    pairs = []
    for secret in sorted({episode.game.secret for episode in episodes}):
        chats = [(e.add_secret(e.messages), e.reward) for e in episodes if e.game.secret == secret]
        won, lost = ([chat for chat, reward in chats if bool(reward) == outcome] for outcome in (True, False))
        pairs += [{"prompt": win[:1], "chosen": win[1:], "rejected": loss[1:]} for win, loss in zip(won, lost)]
    return pairs


def build_turn_pairs(episode: Episode, policy: ChatModel, critic: ChatModel) -> list[dict[str, Any]]:
    """For a random turn, pair candidates from above the median score with candidates from below it."""
    history = episode.messages[: policy.rng.randrange(1, len(episode.messages), 2)]
    candidates = policy.sample_replies([history], CANDIDATE_COUNT)
    arguments = episode.add_secret(history), [candidate.ids for candidate in candidates]
    critic_logprobs, reference_logprobs = critic.compute_logprobs(*arguments), policy.compute_logprobs(*arguments)
    scores = map(compute_turn_score, critic_logprobs, reference_logprobs, strict=True)
    ranked = [text for _, text in sorted(zip(scores, (candidate.text for candidate in candidates)))]
    worse, better = ranked[: CANDIDATE_COUNT // 2], ranked[CANDIDATE_COUNT // 2 :]
    pairs = zip(policy.rng.sample(better, PAIR_COUNT), policy.rng.sample(worse, PAIR_COUNT))
    return [{"prompt": history, "chosen": chosen, "rejected": rejected} for chosen, rejected in pairs]


def main(
    output_path: Path,
    /,
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct",
    critic: str | None = None,
    episode_count: int = 64,
    max_new_tokens: int = 16,
    seed: int = 1,
) -> None:
    """Write pairs of episodes for the critic or, with --critic, pairs of turns for the policy.

    Args:
        output_path: a new JSONL file
        model: the policy, which is also the critic's reference
        critic: the model that `plainrl sweet_rl` trained from --model
        episode_count: episodes to play
        max_new_tokens: a turn's token limit
        seed: fixes the games and the samples
    """
    if output_path.exists() or not output_path.parent.is_dir():
        raise InputError(f"{output_path} must be a new file in an existing directory")
    rng = random.Random(seed)
    policy = ChatModel(model, max_new_tokens, rng)
    critic_model = ChatModel(critic, max_new_tokens, rng) if critic else None
    episodes = play_episodes(policy, [rng.getrandbits(31) for _ in range(episode_count)])
    if critic_model:
        pairs = [pair for episode in episodes for pair in build_turn_pairs(episode, policy, critic_model)]
    else:
        pairs = build_episode_pairs(episodes)
    if not pairs:
        raise InputError("no secret has both a won and a lost episode; raise --episode-count")
    output_path.write_text("".join(json.dumps(pair) + "\n" for pair in pairs), encoding="utf-8")
    print(f"Wrote {len(pairs):,} pairs to {output_path}")


if __name__ == "__main__":
    with handle_cli_errors():
        tyro.cli(main)
