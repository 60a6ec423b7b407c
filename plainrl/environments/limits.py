"""Report the episodes that --max-turns or --max-episode-tokens truncated."""

from collections import Counter
from typing import Any

from plainrl.errors import InputError, log_message


class DefaultLimit(int):
    """The value of a limit whose flag was omitted. The type distinguishes it from an equal value that was passed."""


class TruncationMonitor:
    """Check rollouts. Each episode's `exceeded_limit` is the name of a field of `args`, or None."""

    def __init__(self) -> None:
        self.logged_limits: set[str] = set()

    def check(self, episodes: list[Any], args: Any, is_before_training: bool) -> None:
        """Log each limit once. Before training, raise InputError if default limits truncated every episode."""
        counts = Counter(episode.exceeded_limit for episode in episodes if episode.exceeded_limit)
        flags = {name: f"--{name.replace('_', '-')} {getattr(args, name)}" for name in counts}
        default_count = sum(count for name, count in counts.items() if isinstance(getattr(args, name), DefaultLimit))
        if is_before_training and default_count == len(episodes):
            reason = f"all {len(episodes):,} episodes were truncated by the default {' or '.join(flags.values())}"
            hint = "Start a new run with a higher limit, or pass this one explicitly to accept the truncation"
            raise InputError(f"{reason}. {hint}.")
        for name in sorted(counts.keys() - self.logged_limits):
            self.logged_limits.add(name)
            log_message(f"note: {flags[name]} truncated {counts[name]:,} of {len(episodes):,} episodes")
