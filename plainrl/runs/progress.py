"""Report a run's progress: a bar in a terminal or a notebook, and one line per step in a log file."""

import sys
import time
from typing import Any

import torch
from tqdm import tqdm

from plainrl.errors import log_message
from plainrl.runs.logs import Record

# The label and the format of each metric in a step's line, if the run logs it.
LINE_FORMATS = {
    "reward": "reward {:.4g}",
    "loss": "loss {:.4g}",
    "entropy": "entropy {:.3g}",
    "completion_length": "length {:.1f}",
    "grad_norm": "grad_norm {:.3g}",
    "learning_rate": "lr {:.3g}",
    "system/tokens_per_second": "{:.0f} tokens/s",
    "system/peak_memory_gb": "{:.2f} GB",
    "time/step": "{:.1f} s",
}


def get_peak_memory_bytes() -> int:
    """The peak since this process started: of torch's allocations on its GPU, or else of its resident set size."""
    if torch.cuda.is_available():
        return torch.cuda.max_memory_allocated()
    if sys.platform != "win32":
        try:
            import resource
        except ImportError:
            pass
        else:
            return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    import psutil

    memory = psutil.Process().memory_info()
    return getattr(memory, "peak_wset", memory.rss)


def record_learning_rate(metrics: Record, optimizer: torch.optim.Optimizer, *_: object) -> None:
    """An optimiser's step hook. It keeps the first update's rate, since a script may have several optimisers."""
    metrics.setdefault("learning_rate", optimizer.param_groups[0]["lr"])


class ProgressReporter:
    """Only the main process reports."""

    def __init__(self, completed_steps: int, total_steps: int, is_main_process: bool) -> None:
        self.first_step = completed_steps + 1
        self.total_steps = total_steps
        self.start_time = time.monotonic()
        self.is_interactive = sys.stderr.isatty() or "ipykernel" in sys.modules
        has_bar = self.is_interactive and is_main_process and completed_steps < total_steps
        bar_options: dict[str, Any] = {} if has_bar else {"disable": True}  # without it, tqdm reads TQDM_DISABLE
        self.bar = tqdm(initial=completed_steps, total=total_steps, unit="step", **bar_options)

    def report_step(self, step: int, metrics: Record) -> None:
        if self.is_interactive:
            displayed_metric = "reward" if "reward" in metrics else "loss"
            self.bar.set_postfix({displayed_metric: metrics.get(displayed_metric)}, refresh=False)
            return
        values = {name: metrics[name] for name in LINE_FORMATS if isinstance(metrics.get(name), int | float)}
        fields = [LINE_FORMATS[name].format(value) for name, value in values.items()]
        seconds_per_step = (time.monotonic() - self.start_time) / max(1, step - self.first_step + 1)
        remaining_time = tqdm.format_interval(seconds_per_step * (self.total_steps - step))
        log_message(", ".join([f"[{step}/{self.total_steps}] " + ", ".join(fields), f"{remaining_time} left"]))
