"""`python variants/gspo.py` looks for `utils` beside the script. This sends it on to the real one."""

from pathlib import Path

__path__ = [str(Path(__file__).resolve().parents[2] / "utils")]
