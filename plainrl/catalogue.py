"""The catalogue of methods, from papers/catalogue.toml and the diffs' headers. docs/papers.md is generated from it."""

import re
import tomllib
from dataclasses import dataclass, field
from pathlib import Path

from plainrl.papers import Paper

CATALOGUE_FILE = Path("papers/catalogue.toml")  # relative to the project's root, in a checkout and in a wheel
# What an implementation was compared with, from the strongest evidence to the weakest.
EVIDENCE_LEVELS = {
    "code": "the authors' code",
    "peer": "a peer's implementation",
    "paper": "the paper's text",
    "abstract": "only the abstract or secondary accounts",
    "unchecked": "nothing yet",
}
ARXIV_ID = re.compile(r"\d{4}\.\d{5}")


@dataclass
class Method:
    name: str
    source: str  # an arXiv id, or where else the method is from
    problem: str
    idea: str
    checked: str  # a key of EVIDENCE_LEVELS
    file: str = ""  # relative to the project's root; empty if the method needs only flags
    command: str = ""
    omitted: str = ""  # the parts of the paper that are not implemented
    other_problems: list[str] = field(default_factory=list)
    title: str = ""  # of a diff, whose name is its file's
    departures: str = ""  # from a diff's header

    @property
    def names(self) -> str:
        return f"{self.name} {self.title} {self.source} {Path(self.file).stem}"


@dataclass
class Catalogue:
    methods: list[Method]
    recommendations: dict[str, Method]  # the methods to try first, by the problem that each solves

    def group_by_problem(self) -> dict[str, list[Method]]:
        problems = sorted({method.problem for method in self.methods})
        methods = sorted(self.methods, key=lambda method: method.name.lower())
        return {problem: [method for method in methods if method.problem == problem] for problem in problems}

    def search(self, query: str) -> list[Method]:
        """The methods that match `query`. Those with that name come first, and then those whose names contain it."""
        if arxiv_id := ARXIV_ID.search(query):  # also in a URL
            return [method for method in self.methods if arxiv_id[0] in f"{method.source} {method.command}"]
        words = list(map(normalize_search_text, query.split()))

        def compute_rank(method: Method) -> int | None:
            if "".join(words) in map(normalize_search_text, [method.name, method.title or method.name]):
                return 0
            description = " ".join([method.names, method.problem, *method.other_problems, method.idea])
            texts = [list(map(normalize_search_text, text.split())) for text in (method.names, description)]
            matches = [all(any(word in term for term in terms) for word in words) for terms in texts]
            return 1 + matches.index(True) if any(matches) else None

        ranks = [(rank, method) for method in self.methods if any(words) and (rank := compute_rank(method)) is not None]
        return [method for _, method in sorted(ranks, key=lambda pair: pair[0])]


def normalize_search_text(text: str) -> str:
    """Ignore case and punctuation, so that `KL-Cov`, `kl_cov` and `klcov` are equal."""
    return re.sub(r"[^\w+]|_", "", text.casefold())


def read_diff_method(path: Path, checked: str) -> Method:
    header = Paper.read(path).fields
    fields = {name: " ".join(value.split()) for name, value in header.items()}
    return Method(
        name=path.stem,
        source=fields["Paper"].removeprefix("arXiv "),
        problem=fields["Problem"],
        idea=fields["Idea"],
        checked=checked,
        file=f"papers/{path.name}",
        command=header["Commands"].splitlines()[0],
        title=fields["Title"],
        departures=fields["Departures"],
    )


def load_catalogue(root: Path) -> Catalogue:
    document = tomllib.loads((root / CATALOGUE_FILE).read_text(encoding="utf-8"))
    methods = [Method(**entry) for entry in document["methods"]]
    diffs = sorted(root.glob("papers/*.diff"))
    methods += [read_diff_method(path, document["diffs"].get(path.stem, "unchecked")) for path in diffs]
    methods_by_name = {method.name: method for method in methods}
    return Catalogue(methods, {problem: methods_by_name[name] for problem, name in document["try_first"].items()})
