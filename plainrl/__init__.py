"""The PlainRL library. `from plainrl.grpo import Args, train` imports a script, and `curves` plots its runs."""

import os
import sys

from plainrl.errors import InputError, log_message
from plainrl.notebook import ScriptFinder, curves, view_runs

__all__ = ["InputError", "curves", "log_message", "view_runs"]

# Page faults cost a fifth of a step on a CPU, so torch asks for huge pages. It reads this at its first allocation.
os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
sys.meta_path.append(ScriptFinder())
