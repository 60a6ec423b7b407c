"""`python benchmarks/plot.py` is equivalent to `plainrl plot`."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # prefer this tree's plainrl/ to an installed one

from plainrl.cli import main

if __name__ == "__main__":
    main(["plot", *sys.argv[1:]])
