"""Select the samples that a page holds. A log can be gigabytes in size, and a browser's memory is limited."""

import math
import re
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from plainrl.errors import InputError
from plainrl.runs.logs import iterate_log_lines

GROUP_PATTERN = re.compile(rb'\{"step": ?\d+, ?"group": ?(\d+)')

type GroupSizes = Counter[tuple[int, int]]  # bytes by step and group, summed over the logs


@dataclass(frozen=True)
class Selection:
    """The first `group_count` groups of `steps`. It applies to every log, so that the runs stay aligned."""

    steps: frozenset[int]
    group_count: int
    description: str = ""  # empty if nothing was omitted because of its size

    def has_group(self, step: int, group: int) -> bool:
        return step in self.steps and group < self.group_count


@dataclass
class SampleLog:
    path: Path
    max_group_size: float = math.inf

    def iterate_lines(self) -> Iterator[tuple[int, int, bytes]]:
        """Yield each line with its step and group, without parsing the rest."""
        counts: Counter[tuple[int, int]] = Counter()
        for step, line in iterate_log_lines(self.path):
            group = int(match[1]) if (match := GROUP_PATTERN.match(line)) else 0
            counts[step, group] += 1
            if counts[step, group] <= self.max_group_size:
                yield step, group, line


def measure_groups(logs: list[SampleLog], first_step: int, last_step: float) -> GroupSizes:
    sizes: GroupSizes = Counter()
    for log in logs:
        for step, group, line in log.iterate_lines():
            if first_step <= step <= last_step:
                sizes[step, group] += len(line)
    return sizes


def select_groups(sizes: GroupSizes, max_bytes: float, required_steps: set[int]) -> Selection:
    """Keep as many groups of each step as fit. If one does not, keep evenly spaced steps and `required_steps`."""

    def measure_selection(selection: Selection) -> int:
        return sum(size for key, size in sizes.items() if selection.has_group(*key))

    steps = sorted({step for step, _ in sizes})
    selection = Selection(frozenset(steps), max((group for _, group in sizes), default=0) + 1)
    if measure_selection(selection) <= max_bytes:
        return selection
    required_steps = (required_steps | {steps[-1]}) & selection.steps
    for stride in (2**exponent for exponent in range(len(steps).bit_length() + 1)):
        kept_steps = frozenset({*steps[::stride], *required_steps})
        counts = range(1, selection.group_count + 1)
        if count := bisect_right(counts, max_bytes, key=lambda n: measure_selection(Selection(kept_steps, n))):
            description = f"at most {count:,} of {selection.group_count:,} groups a step"
            description += f", for {len(kept_steps):,} of {len(steps):,} steps" if stride > 1 else ""
            return Selection(kept_steps, count, description)
    reason = f"one group of the first and of the last step already exceeds --max-megabytes {max_bytes / 1e6:g}"
    raise InputError(f"{reason}. Raise that limit, or choose one step with --steps.")
