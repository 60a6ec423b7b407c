"""Assemble the page: one HTML document with its styles, scripts, chart library and data inlined."""

import base64
import hashlib
import html
import json
import math
from collections.abc import Sequence
from importlib.resources import files
from pathlib import Path
from string import Template

from plainrl.errors import InputError, log_message
from plainrl.experiments.experiments import IGNORED_FLAGS
from plainrl.experiments.metrics import select_default_metrics
from plainrl.runs.logs import Record, to_json_line
from plainrl.viewer.blocks import format_value
from plainrl.viewer.selection import measure_groups, select_groups
from plainrl.viewer.sources import Analysis, RunSource, has_common_lineage, read_sources
from plainrl.viewer.store import SampleStore

PAGE_DIRECTORY = Path(__file__).with_name("page")
SCRIPTS = ("dom", "store", "query", "tokens", "groups", "charts", "controls", "main")  # in order of execution
GENERATOR_TAG = '<meta name="generator" content="plainrl view">'  # as in page/index.html
MAX_MEGABYTES = 300.0  # of log lines
MAX_REWARD_CHARTS = 3


def build_curves(rows: list[Record]) -> dict[str, Record]:
    """The steps and values of each numeric metric. A non-finite value is None, which leaves a gap in the curve."""
    curves: dict[str, Record] = {}
    for row in rows:
        for name, value in row.items():
            if name != "step" and isinstance(value, int | float | None):
                curve = curves.setdefault(name, {"x": [], "y": []})
                curve["x"].append(row["step"])
                curve["y"].append(value)
    return curves


def describe_run(run: RunSource) -> Record:
    flags = {name: format_value(value) for name, value in run.config["args"].items() if name not in IGNORED_FLAGS}
    flags |= {"script": run.config["script"], "seed": format_value(run.config["args"].get("seed"))}
    fork_step = run.config.get("fork", {}).get("step")
    return {"label": run.label, "flags": flags, "fork_step": fork_step, "curves": build_curves(run.metrics)}


def select_chart_metrics(runs: list[Record]) -> list[str]:
    """The metrics of `plainrl plot`. The parts of the reward follow the total, unless they equal it."""
    names = list(dict.fromkeys(name for run in runs for name in run["curves"]))
    metrics = select_default_metrics(set(names))
    if "reward" in metrics:
        rewards = [
            name
            for name in names
            if name.startswith("reward/")
            and any(run["curves"].get(name) != run["curves"].get("reward") for run in runs)
        ]
        end = metrics.index("reward") + 1
        metrics[end:end] = rewards[:MAX_REWARD_CHARTS]
    return metrics


def build_overview(sources: list[RunSource], analysis: Analysis | None, omission: str) -> Record:
    runs = list(map(describe_run, sources))
    overview = {"runs": runs, "metrics": select_chart_metrics(runs), "omission": omission}
    overview |= {
        "analysis": analysis and analysis.summary,
        "is_fork": len(runs) > 1 and has_common_lineage(*sources[:2]),
    }
    return json.loads(to_json_line(overview))  # replaces non-finite numbers


def render_document(title: str, payloads: dict[str, str]) -> str:
    """The content security policy allows only these scripts, and no request."""
    scripts = [(files("plotly") / "package_data" / "plotly.min.js").read_text(encoding="utf-8")]
    scripts += [(PAGE_DIRECTORY / f"{name}.js").read_text(encoding="utf-8") for name in SCRIPTS]
    digests = [base64.b64encode(hashlib.sha256(script.encode()).digest()).decode() for script in scripts]
    elements = [f'<script type="text/plain" id="payload-{name}">{text}</script>' for name, text in payloads.items()]
    # The scripts follow the index, so the page opens while the browser still parses the other payloads.
    elements[1:1] = [f"<script>{script}</script>" for script in scripts]
    return Template((PAGE_DIRECTORY / "index.html").read_text(encoding="utf-8")).substitute(
        title=html.escape(title).encode("ascii", "xmlcharrefreplace").decode(),
        script_sources=" ".join(f"'sha256-{digest}'" for digest in digests),
        style=(PAGE_DIRECTORY / "style.css").read_text(encoding="utf-8"),
        scripts="\n".join(elements),
    )


def build_document(
    directories: Sequence[Path], steps: Sequence[int] | None = None, max_megabytes: float = MAX_MEGABYTES
) -> str:
    """The page of the runs in `directories`. `steps` is the first and the last step whose samples it holds."""
    sources, analysis = read_sources(directories)
    first_step, last_step = (steps[0], steps[1]) if steps else (0, math.inf)
    sizes = measure_groups([log for run in sources for log in run.logs.values()], first_step, last_step)
    if steps and not sizes:
        raise InputError(f"no sample was logged from step {first_step} to step {last_step}. Widen --steps.")
    fork_steps = [run.config["fork"]["step"] for run in sources if "fork" in run.config]
    selection = select_groups(sizes, max_megabytes * 1e6, {step + offset for step in fork_steps for offset in (1, 2)})
    if selection.description:
        hint = "Narrow --steps or raise --max-megabytes to see the others."
        log_message(f"note: the logs exceed {max_megabytes:g} MB, so the page has {selection.description}. {hint}")
    store = SampleStore(selection, analysis)
    for run_index, run in enumerate(sources):
        for split, log in run.logs.items():
            store.add_log(log, run_index, split)
    payloads = store.encode_payloads(build_overview(sources, analysis, selection.description))
    return render_document(", ".join(run.label for run in sources), payloads)
