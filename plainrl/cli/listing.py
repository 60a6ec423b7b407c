"""List the scripts and the papers with their titles: `plainrl list`."""

from pathlib import Path

from plainrl.papers import Paper
from plainrl.paths import ALGORITHMS, CORE, PAPERS, SUPERVISED


def read_title(script: Path) -> str:
    """The first line of the script's docstring."""
    return script.read_text(encoding="utf-8").splitlines()[0].strip('"')


def format_titles(titles_by_name: dict[str, str]) -> str:
    width = max(map(len, titles_by_name))
    return "\n".join(f"  {name:<{width}}  {title}" for name, title in titles_by_name.items())


def print_all_scripts() -> None:
    variants = [script for script in ALGORITHMS.values() if script not in CORE + SUPERVISED]
    for heading, scripts in [("Algorithms", CORE), ("Variants", variants), ("Supervised", SUPERVISED)]:
        print(f"{heading}:\n{format_titles({script.stem: read_title(script) for script in scripts})}\n")
    papers = map(Paper.read, PAPERS.values())
    titles = {paper.name: f"{paper.fields['Title']} ({paper.fields['Paper']})." for paper in papers}
    print(f"Papers:\n{format_titles(titles)}\n\nRun one with `plainrl NAME [flags]`.")
