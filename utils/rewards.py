"""Score completions with the weighted sum of a run's rewards. Imports of torch are late: `plainrl score` needs none."""

import math
from collections.abc import Callable, Iterable, Sequence
from itertools import chain
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

from plainrl import InputError
from plainrl.data import Prompt
from plainrl.rewards import Reward, load_rewards, sum_spans_by_token

if TYPE_CHECKING:
    from torch import Tensor

    from utils.completions import Completion, Score


class Rewards:
    """The weighted rewards of a run. The constructor validates every row of `prompts`, before the first step.

    Reward models run in `precision`. With `labels_optional`, a prompt that no reward covers stays unscored.
    A script that trains on `compute_token_rewards` sets `allow_spans`. Any other rejects a reward that returns spans.
    """

    def __init__(
        self,
        specs: Sequence[str | Callable[..., Any]],
        weights: Sequence[float],
        prompts: Iterable[Prompt],
        precision: str = "float32",
        labels_optional: bool = False,
        allow_spans: bool = False,
    ) -> None:
        count = len(specs) or 1
        weights = weights or [1.0] * count
        if len(weights) != count or not all(map(math.isfinite, weights)):
            raise InputError(f"--reward-weights needs one finite number for each of {count} reward(s), not {weights}")
        self.rewards = load_rewards(specs, list(prompts), precision, labels_optional)
        self.weights = list(weights) if specs else [weights[0]] * len(self.rewards)  # each prompt has one default
        self.progress = (0, 1)
        self.allow_spans = allow_spans

    def covers(self, prompts: list[Prompt]) -> bool:
        """Whether any reward applies to any of `prompts`."""
        return any(reward.covers(prompt) for reward in self.rewards for prompt in prompts)

    def set_progress(self, step: int, step_count: int) -> None:
        """Set the `trainer_state` that a reward function may read."""
        self.progress = (step, step_count)

    def __call__(
        self, prompts: list[Prompt], texts: list[str], ids: list[list[int]], groups: list[int] | None = None
    ) -> list[Score]:
        """`groups` has each completion's group id. By default, each completion is its own group."""
        from utils.completions import Score

        return [Score(**vars(s)) for s in self.sum_rewards(prompts, texts, ids, groups or list(range(len(texts))))]

    def sum_rewards(
        self, prompts: list[Prompt], texts: list[str], ids: list[list[int]], groups: list[int]
    ) -> list[Any]:
        """The fields of each completion's `Score`."""
        scores = [SimpleNamespace(total=0.0, task=math.nan, parts={}, extras={}, counts={}, spans=[]) for _ in texts]
        has_primary_reward = [False] * len(texts)
        for reward, weight in zip(self.rewards, self.weights):
            allow_spans = self.allow_spans or weight == 0  # a reward of weight 0 is only logged
            for i, result in reward.score(prompts, texts, ids, groups, self.progress, allow_spans).items():
                add_reward(scores[i], reward, weight, result, is_primary=not has_primary_reward[i])
                has_primary_reward[i] = True
        for unscored in (score for score in scores if not score.parts):
            unscored.total = math.nan
        return scores


def add_reward(score: Any, reward: Reward, weight: float, result: Any, is_primary: bool) -> None:
    """Add one reward's result to `score`. The first reward that covers a prompt is primary: it defines correctness."""
    for key, value in result.extras.items():
        name = f"{reward.name}/{key}" if key in score.extras else key
        score.extras[name] = value
        if key in result.counts:
            score.counts[name] = result.counts[key]
    if result.has_failed:
        score.total = score.parts[reward.name] = math.nan  # omitting the term would count the failure as a reward of 0
    elif result.value is not None:
        score.parts[reward.name] = result.value
        score.total += weight * result.value
        score.spans += [(start, end, weight * value) for start, end, value in result.spans]
        if is_primary:
            score.task, score.is_verdict = result.value, result.is_binary


def score(completions: list[Completion], rewards: Rewards, tokenizer: Any) -> None:
    """Set each completion's `text` and `score`. Only rewards read the text: training uses the sampled ids."""
    from accelerate.utils import gather_object

    from utils.completions import get_group_ids, split_groups
    from utils.distributed import get_rank_slice
    from utils.tokenization import decode_completion

    for c in completions:
        c.text = decode_completion(tokenizer, c.ids[:-1] if c.finish_reason == "token" else c.ids)
    groups = split_groups(completions)
    local = list(chain(*get_rank_slice(groups)))  # a group stays in one process, since a reward may rank it
    scores = rewards([c.prompt for c in local], [c.text for c in local], [c.ids for c in local], get_group_ids(local))
    for c, result in zip(chain(*groups), gather_object(scores)):
        c.score = result


def compute_token_rewards(completions: list[Completion], tokenizer: Any) -> Tensor:
    """[N, T]: the sum of the rewards' weighted spans that overlap each token, and 0 for a masked token."""
    from utils.completions import build_loss_mask
    from utils.packing import pad

    values = [sum_spans_by_token(c.score.spans, c.ids, c.text, tokenizer) for c in completions]
    return pad(values, 0.0) * build_loss_mask(completions)
