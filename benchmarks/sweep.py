"""`python benchmarks/sweep.py` is equivalent to `plainrl sweep`."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # prefer this tree's plainrl/ to an installed one

from plainrl.cli import main

if __name__ == "__main__":
    main(["sweep", *sys.argv[1:]])
