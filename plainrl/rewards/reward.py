"""A loaded reward: it calls its function on the prompts that it covers, and validates the results."""

import faulthandler
import reprlib
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from enum import Enum
from typing import Any

from tqdm import tqdm

from plainrl.data.prompt import Prompt
from plainrl.data.rows import is_finite
from plainrl.errors import InputError, escape_control_characters
from plainrl.rewards.adapter import RewardAdapter
from plainrl.rewards.spans import Span, parse_spans

SLOW_REWARD_WARNING_SECONDS = 30.0
BINARY_SCORES = (0, 1, -1)  # unless a function sets `is_binary`, these scores mean correct or incorrect


class Failure(Enum):
    FAILED = "failed"


FAILED = Failure.FAILED  # a reward returns this if it applies but has no score; None means that it does not apply


@dataclass
class RewardResult:
    """One reward's result for one completion."""

    value: float | None = None  # None if the reward does not apply, or failed
    has_failed: bool = False
    is_binary: bool = False  # whether `value` means correct (1 or more) or incorrect
    extras: dict[str, float] = field(default_factory=dict)  # additional values, only for logging
    counts: dict[str, int] = field(default_factory=dict)  # for an extra that is a mean of booleans, their count
    spans: list[Span] = field(default_factory=list)


@dataclass
class Reward:
    name: str
    covers: Callable[[Prompt], bool]
    adapter: RewardAdapter

    def score(
        self,
        prompts: list[Prompt],
        texts: list[str],
        ids: list[list[int]],
        groups: list[int],
        progress: tuple[int, int],
        allow_spans: bool = False,
    ) -> dict[int, RewardResult]:
        """The result for each covered completion, by its index. `progress` is the current step and the step count.

        Without `allow_spans`, the caller would ignore `spans`. That is an error, unless the run only evaluates.
        """
        indices = [i for i, prompt in enumerate(prompts) if self.covers(prompt)]
        if not indices:
            return {}
        columns: list[list[Any]] = [prompts, texts, ids, groups]
        self.adapter.state.global_step, self.adapter.state.max_steps = progress
        with warn_if_slow(self.name):
            results = self.adapter(*([column[i] for i in indices] for column in columns))
        if progress[1] and not allow_spans and any(isinstance(r, dict) and "spans" in r for r in results):
            hint = "Train with `plainrl span_rewards` or `plainrl text2grad`, or return only the score."
            raise InputError(f"the reward {self.name} returns spans, which this script would ignore. {hint}")
        return {i: self.parse_result(result, texts[i]) for i, result in zip(indices, results)}

    def parse_result(self, returned: Any, text: str) -> RewardResult:
        """`returned` is a number, None or FAILED, or a dict with one of those as `score`, `spans` and values to log."""
        fields = returned if isinstance(returned, dict) and "score" in returned else {"score": returned}
        score = fields["score"]
        result = RewardResult(has_failed=score is FAILED, spans=parse_spans(fields.get("spans", []), text, self.name))
        for key, value in fields.items():
            if isinstance(value, list) and set(map(type, value)) == {bool}:
                result.extras[str(key)], result.counts[str(key)] = sum(value) / len(value), len(value)
            elif key != "score" and is_finite(value):
                result.extras[str(key)] = float(value)
        if score is None and result.spans:
            raise InputError(f"the reward {self.name} returned spans with the score None; return a score, such as 0")
        if score is None or score is FAILED:
            return result
        if not is_finite(score):
            rule = "a score is a finite number, or None if the reward does not apply"
            raise InputError(f"the reward {self.name} returned {reprlib.repr(score)}; {rule}")
        result.value = float(score)
        result.is_binary = getattr(self.adapter.function, "is_binary", result.value in BINARY_SCORES)
        return result


@contextmanager
def warn_if_slow(name: str) -> Iterator[None]:
    """Print the name of a slow reward, on any rank. Do not interrupt it, since a judge can legitimately be slow."""

    def print_warning() -> None:
        faulthandler.cancel_dump_traceback_later()
        tqdm.write(
            escape_control_characters(
                f"Still waiting for the reward {name}, after {SLOW_REWARD_WARNING_SECONDS:.0f} s."
            ),
            file=sys.stderr,
        )

    timer = threading.Timer(SLOW_REWARD_WARNING_SECONDS, print_warning)
    timer.start()
    # A backtracking regular expression holds the GIL and blocks the timer, so faulthandler prints a traceback.
    faulthandler.dump_traceback_later(1.5 * SLOW_REWARD_WARNING_SECONDS, file=2)
    try:
        yield
    finally:
        timer.cancel()
        timer.join()
        faulthandler.cancel_dump_traceback_later()
