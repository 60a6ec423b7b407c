"""The paths of the scripts, in a checkout or in an installed package."""

import difflib
from collections.abc import Iterable
from pathlib import Path

from plainrl.papers import write_script

LIBRARY = Path(__file__).resolve().parent
ROOT = LIBRARY / "scripts" if (LIBRARY / "scripts").is_dir() else LIBRARY.parent  # in a wheel, or in a checkout
CORE = [ROOT / f"{name}.py" for name in ("grpo", "ppo", "dapo", "rloo", "reinforce_pp")]
SUPERVISED = [ROOT / "supervised" / f"{name}.py" for name in ("sft", "reward_model", "dpo")]
ALGORITHMS = {path.stem: path for path in [*CORE, *sorted(ROOT.glob("variants/*.py")), *SUPERVISED]}
PAPERS = {path.stem: path for path in sorted(ROOT.glob("papers/*.diff"))}
NAMES = [*ALGORITHMS, *PAPERS]

# `plainrl diff` compares a script with its parent, which is grpo unless it is listed here.
OTHER_PARENTS = {
    "forking_tokens": "dapo",
    "prorl": "dapo",
    "rlpr": "dapo",
    "regression": "rloo",
    "t1": "rloo",
    "relift": "chord",
    "turn_ppo": "multi_turn",
    "spiral": "multi_turn",
    "archer": "turn_ppo",
    "sft": "grpo",
    "reward_model": "sft",
    "dpo": "sft",
}
# Each parent precedes its children.
PARENTS = {name: "grpo" for name in ALGORITHMS if name not in ["grpo", *OTHER_PARENTS]} | OTHER_PARENTS


def find_script(name: str) -> Path:
    """The path of an algorithm's script or a paper's generated script. Any other `name` is treated as a path."""
    return write_script(PAPERS[name]) if name in PAPERS else ALGORITHMS.get(name, Path(name))


def format_suggestion(name: str, candidates: Iterable[str]) -> str:
    return "".join(f" Did you mean {match}?" for match in difflib.get_close_matches(name, list(candidates), n=1))


def find_script_root(script: Path) -> Path:
    """The directory whose utils/ `script` uses: its own, else its parent directory (for a variant), else ROOT."""
    candidates = script.resolve().parents[:2]
    return next((directory for directory in candidates if (directory / "utils" / "completions.py").exists()), ROOT)
