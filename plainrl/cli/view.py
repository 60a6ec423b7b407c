"""Write one web page with the curves and completions of runs. It needs no server and no network."""

import argparse
from pathlib import Path

from plainrl.errors import InputError, log_message
from plainrl.viewer.document import GENERATOR_TAG, MAX_MEGABYTES, build_document


def validate_output_path(path: Path) -> None:
    """Only an earlier page may be replaced."""
    if path.suffix.lower() not in (".html", ".htm") or path.is_dir():
        raise InputError(f"--out must name an HTML file, such as view.html, not {path}.")
    if path.exists() and path.stat().st_size:
        with path.open("rb") as file:
            if GENERATOR_TAG.encode() not in file.read(1024):
                raise InputError(f"{path} exists, and `plainrl view` did not write it. Choose another --out.")


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="plainrl view", description=__doc__)
    directory_help = "the directory of a run, a sweep, an evaluation or an analysis"
    parser.add_argument("runs", type=Path, nargs="+", metavar="RUN", help=directory_help)
    parser.add_argument("--out", type=Path, metavar="FILE.html", help="view.html in the first directory by default")
    parser.add_argument("--steps", type=int, nargs=2, metavar=("FIRST", "LAST"), help="only these steps' samples")
    size_help = "the size of the logged samples to include; beyond it, groups are omitted (default: %(default)g)"
    parser.add_argument("--max-megabytes", type=float, default=MAX_MEGABYTES, metavar="N", help=size_help)
    args = parser.parse_args(argv)
    if not args.max_megabytes > 0:
        raise InputError(f"--max-megabytes must be positive, not {args.max_megabytes:g}.")
    path = args.out or args.runs[0] / "view.html"
    try:
        validate_output_path(path)
        document = build_document(args.runs, args.steps, args.max_megabytes).encode()
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(document)
    except OSError as error:
        raise InputError(f"{error.filename or path}: {error.strerror}. Check RUN and --out.") from None
    log_message(f"Wrote {path} ({len(document) / 1e6:.1f} MB). Open it in a browser: {path.resolve().as_uri()}")
