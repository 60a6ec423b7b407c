"""Episodes, and their segments: the rows of an agent's batch.

A model call extends an earlier call's segment if its prompt starts with that call's prompt and reply. If the chat
template or the agent has rewritten the history, it starts a new segment. So each token is trained in the context in
which it was sampled.
"""

import math
from dataclasses import dataclass, field, replace
from typing import Any

from torch import Tensor

from utils.completions import Completion, Turn
from utils.packing import pad


@dataclass
class Episode(Completion):
    """`ids` has every call in order: the masked tokens that its prompt adds to its segment, then the sampled ones."""

    states: list[str] = field(default_factory=list)  # before each turn: info["state"], or else the observation
    infos: list[dict[str, float]] = field(default_factory=list)  # after each turn: the numbers in `info`
    final_messages: list[dict[str, Any]] = field(default_factory=list)  # those after the last turn
    content: str | None = None  # the last turn's text without its tool calls, if it has any
    answer_reward: float = 0.0  # the part of the last turn's reward that --reward gave
    is_done: bool = False  # whether the environment or agent ended it
    masked: bool = False  # excluded from the loss, though its reward counts in the baseline
    exceeded_limit: str | None = None  # the field of `Args` that ended the episode before the environment did
    error: str | None = None  # why it failed

    @property
    def total(self) -> float:
        return sum(turn.reward for turn in self.turns)

    @property
    def segment_count(self) -> int:
        return max(turn.segment for turn in self.turns) + 1

    def get_context(self, turn_index: int) -> list[int]:
        """The token ids from which that turn was sampled."""
        turn = self.turns[turn_index]
        ids = [] if turn.segment else list(self.prompt.ids)
        start = 0
        for earlier in self.turns[:turn_index]:
            if earlier.segment == turn.segment:
                ids += self.ids[start : earlier.span[1]]
            start = earlier.span[1]
        return ids + self.ids[start : turn.span[0]]


@dataclass
class Segment(Completion):
    """Model calls of one episode that share a token sequence."""

    episode: int = 0  # the episode's index in the rollout
    spans: dict[int, tuple[int, int]] = field(default_factory=dict)  # turn index in the rollout -> its span in `ids`


def split_segments(episodes: list[Episode], merges_calls: bool = True) -> list[Segment]:
    """The segments of all episodes, in order. Without `merges_calls`, each model call is one segment."""
    segments: dict[tuple[int, int], Segment] = {}
    turns = [(i, e, k, turn) for i, e in enumerate(episodes) for k, turn in enumerate(e.turns)]
    for turn_index, (i, e, k, turn) in enumerate(turns):
        start, end = turn.span
        if segment := segments.get(key := (i, turn.segment if merges_calls else k)):
            segment.append_masked_tokens(e.ids[e.turns[k - 1].span[1] : start])
        else:
            segment = segments[key] = Segment(replace(e.prompt, ids=e.get_context(k)), e.group, episode=i)
        segment.spans[turn_index] = (len(segment.ids), len(segment.ids) + end - start)
        segment.append_sampled_tokens(e.ids[start:end], e.logprobs[start:end], e.finish_reason)
    return list(segments.values())


def select_segments(segments: list[Segment], episode_indices: list[int]) -> list[int]:
    """The indices of those episodes' segments, in the order of `episode_indices`."""
    order = {episode: rank for rank, episode in enumerate(episode_indices)}
    return sorted((i for i, s in enumerate(segments) if s.episode in order), key=lambda i: order[segments[i].episode])


def sum_by_episode(values: Tensor, episode: Tensor) -> Tensor:
    """The sum over all tokens of each episode. [N, T] -> [the highest episode index + 1]"""
    return values.new_zeros(int(episode.max()) + 1).index_add(0, episode, values.sum(1))


def broadcast_to_tokens(values: list[float], segments: list[Segment]) -> Tensor:
    """Broadcast each turn's value to all of its tokens. [turns] -> [N, T]"""
    rows = [[0.0] * len(segment.ids) for segment in segments]
    for row, segment in zip(rows, segments):
        for turn_index, (start, end) in segment.spans.items():
            row[start:end] = [values[turn_index]] * (end - start)
    return pad(rows, 0.0)


def gather_turn_values(values: Tensor, segments: list[Segment], after_turn: bool = False) -> list[float]:
    """The value at each turn's first token, or with `after_turn` at the token after its last. [N, T] -> [turns]"""
    rows = values.tolist()
    by_turn = {k: row[span[after_turn]] for row, segment in zip(rows, segments) for k, span in segment.spans.items()}
    return [by_turn[k] for k in range(len(by_turn))]


def list_turns(episodes: list[Episode]) -> list[Turn]:
    return [turn for e in episodes for turn in e.turns]


def penalize_failed_episodes(episodes: list[Episode]) -> None:
    """Give a failed turn the reward -(its episode's positive total + the largest sum of penalties in any episode).

    So no other episode has a lower total, and no other turn a lower return: breaking a tool is never rewarded.
    """
    failed = [e for e in episodes if math.isnan(e.total)]
    for e in failed:
        e.turns[-1].reward = 0.0
    largest_penalty = max(sum(-turn.reward for turn in e.turns if turn.reward < 0) for e in episodes)
    for e in failed:
        e.turns[-1].reward -= max(0.0, e.total) + largest_penalty
