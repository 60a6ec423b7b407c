"""SWE-RL's reward (arXiv 2502.18449): the similarity of the model's patch to the true one, or -1 without a patch.

--reward examples/patch_reward.py:patch_similarity

The rows need a `patch` column with a unified diff, as SWE-bench's have. That the model writes such a diff too, in a
```diff block, is our choice: in the paper, search-and-replace edits are applied and then compared as diffs.
"""

import re
from difflib import SequenceMatcher
from statistics import fmean

from plainrl.rewards.thinking import strip_reasoning

BLOCK = re.compile(r"^```diff\n(.*?)^```", re.MULTILINE | re.DOTALL)
FILE_HEADER = re.compile(r"^--- (?:a/)?(\S+).*\n\+\+\+ (?:b/)?(\S+).*\n(?=@@)", re.MULTILINE)


def group_hunks_by_file(patch: str) -> dict[str, str]:
    """git's extended header lines, such as `index`, are dropped."""
    _, *parts = FILE_HEADER.split(patch)
    hunks = {}
    for old_path, new_path, text in zip(parts[::3], parts[1::3], parts[2::3]):
        lines = [line for line in text.splitlines() if line.startswith(("@@", "+", "-", " "))]
        hunks[old_path if new_path == "/dev/null" else new_path] = "\n".join(lines)
    return hunks


def patch_similarity(solution_str: str, patch: str, opens_thinking: bool = False) -> float:
    """difflib's ratio, averaged over the files that either patch changes."""
    expected = group_hunks_by_file(patch)
    if not expected:
        raise ValueError("a row's `patch` is not a unified diff")
    predicted = group_hunks_by_file("".join(BLOCK.findall(strip_reasoning(solution_str, opens_thinking) or "")))
    if not predicted:
        return -1.0
    pairs = [(predicted.get(path, ""), expected.get(path, "")) for path in predicted | expected]
    return fmean(SequenceMatcher(None, left, right, autojunk=False).ratio() for left, right in pairs)
