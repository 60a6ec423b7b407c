"""`plainrl papers [WORD]` searches the catalogue of methods."""

import argparse
import re
import shutil
import textwrap

from plainrl.catalogue import ARXIV_ID, EVIDENCE_LEVELS, Catalogue, Method, load_catalogue
from plainrl.cli.listing import format_titles
from plainrl.errors import InputError
from plainrl.paths import LIBRARY, ROOT, format_suggestion

MAX_DETAILED_MATCHES = 8  # more matches get one line each
SCRIPT_COMMAND = re.compile(r"^python (?:variants/)?(\w+)\.py")


def format_source(method: Method) -> str:
    return f"arXiv {method.source}" if ARXIV_ID.fullmatch(method.source) else method.source


def format_details(method: Method) -> str:
    fields = {
        "Problem": "; ".join([method.problem, *method.other_problems]),
        "Checked against": EVIDENCE_LEVELS[method.checked],
        "Left out": method.omitted,
        "Departures": method.departures,
    }
    width = max(shutil.get_terminal_size().columns, 40)
    paragraphs = [method.idea, *(f"{label}: {text}" for label, text in fields.items() if text)]
    lines = [textwrap.fill(text, width, initial_indent="  ", subsequent_indent="    ") for text in paragraphs]
    # The path and the command work outside a checkout too. They are not wrapped, so that they can be copied.
    root = LIBRARY.parent if method.file.startswith("plainrl/") else ROOT
    lines += [f"  File: {root / method.file}"] if method.file else []
    lines += [f"  Run: {SCRIPT_COMMAND.sub(r'plainrl \1', method.command)}"] if method.command else []
    return "\n".join([f"{method.title or method.name} ({format_source(method)})", *lines])


def format_summaries(methods: list[Method]) -> str:
    return format_titles({method.name: f"{method.idea} [{method.checked}]" for method in methods})


def print_catalogue(catalogue: Catalogue) -> None:
    for problem, methods in catalogue.group_by_problem().items():
        print(f"{problem}:\n{format_summaries(methods)}\n")
    print("Try these first:")
    print(format_titles({problem: method.name for problem, method in catalogue.recommendations.items()}))
    print(f"\n{len(catalogue.methods)} methods. `plainrl papers NAME` shows a method's command and its evidence.")


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser("plainrl papers", description="Search the methods, or list all by problem.")
    parser.add_argument("words", nargs="*", metavar="WORD", help="of a name, a problem or an idea; or an arXiv id")
    query = " ".join(parser.parse_args(argv).words).strip()
    catalogue = load_catalogue(ROOT)
    if not query:
        return print_catalogue(catalogue)
    matches = catalogue.search(query)
    if not matches:
        suggestion = format_suggestion(query[:100].lower(), [method.name.lower() for method in catalogue.methods])
        raise InputError(f"no method matches {query[:100]!r}.{suggestion} `plainrl papers` lists all.")
    detailed_count = len(matches) if len(matches) <= MAX_DETAILED_MATCHES else 1
    print("\n\n".join(map(format_details, matches[:detailed_count])))
    if others := matches[detailed_count:]:
        print(f"\n{len(others)} more, which `plainrl papers NAME` describes:\n{format_summaries(others)}")
