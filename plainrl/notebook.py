"""The Python interface: `from plainrl.grpo import Args, train`, and `curves` and `view_runs` for a notebook."""

import html
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.machinery import ModuleSpec
from importlib.util import find_spec, spec_from_file_location
from pathlib import Path
from tempfile import TemporaryDirectory

from plainrl.errors import InputError
from plainrl.paths import NAMES, ROOT, find_script


def make_utils_importable() -> None:
    """Add ROOT to sys.path, since the scripts import `utils`. Raise if another `utils` shadows PlainRL's."""
    if str(ROOT) not in sys.path:
        sys.path.append(str(ROOT))
    spec = find_spec("utils")
    origin = Path(spec.origin if spec and spec.origin else "utils")
    if not (origin.parent / "kv_cache.py").exists():
        raise ImportError(f"{origin} shadows PlainRL's own `utils`. Rename it, and restart Python.")


class ScriptFinder:
    """A meta path finder that imports the script of `plainrl NAME` as the module `plainrl.NAME`."""

    def find_spec(self, module: str, path: object, target: object = None) -> ModuleSpec | None:
        package, _, name = module.partition(".")
        if package != "plainrl" or name not in NAMES:
            return None
        make_utils_importable()
        return spec_from_file_location(module, find_script(name))


@dataclass(repr=False)
class PngImage:
    png: bytes

    def _repr_png_(self) -> bytes:
        """IPython calls this method to display the object."""
        return self.png


def curves(*runs: str | Path, metrics: Sequence[str] = (), labels: Sequence[str] = ()) -> PngImage:
    """Plot each run's `metrics`, which are names from metrics.jsonl, against the step. `labels` name the runs."""
    from plainrl.experiments.experiments import find_experiments
    from plainrl.experiments.figures import write_figure
    from plainrl.experiments.metrics import get_logged_metrics, select_default_metrics

    # Read each run separately, so that the seeds of one experiment get a curve each.
    experiments_by_run = [find_experiments([Path(run)])[0] for run in runs]
    if (
        not experiments_by_run
        or any(len(experiments) != 1 for experiments in experiments_by_run)
        or len(labels) not in (0, len(runs))
    ):
        raise InputError("curves requires run directories that `train` returned, and either no labels or one per run.")
    experiments = [experiment for [experiment] in experiments_by_run]
    for experiment, label in zip(experiments, labels or [Path(run).name for run in runs]):
        experiment.label = label
    logged_metrics = get_logged_metrics(experiments)
    panels = list(metrics) or select_default_metrics(logged_metrics)
    if not panels or not logged_metrics.issuperset(panels):
        raise InputError(f"`metrics` must be a list of logged metrics: {', '.join(sorted(logged_metrics))}.")
    with TemporaryDirectory() as directory:
        file = Path(directory, "curves.png")
        write_figure([file], experiments, panels, "steps")
        return PngImage(file.read_bytes())


@dataclass(repr=False)
class HtmlPage:
    document: str
    height: int

    def _repr_html_(self) -> str:
        """IPython calls this method. The sandboxed frame isolates the page from the notebook."""
        attributes = f'title="PlainRL runs" sandbox="allow-scripts" style="width:100%;height:{self.height}px;border:0"'
        return f'<iframe {attributes} srcdoc="{html.escape(self.document)}"></iframe>'


def view_runs(
    *runs: str | Path, steps: tuple[int, int] | None = None, max_megabytes: float = 50, height: int = 800
) -> HtmlPage:
    """The page of `plainrl view`, `height` pixels high. The notebook stores it, so the size limit is lower."""
    from plainrl.viewer.document import build_document

    if not runs:
        raise InputError("view_runs requires a run directory, such as one that `train` returned.")
    return HtmlPage(build_document(list(map(Path, runs)), steps, max_megabytes), height)
