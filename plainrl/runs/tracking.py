"""Log a run to Weights & Biases."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from plainrl.data.messages import get_prompt_text
from plainrl.errors import InputError
from plainrl.runs.config import Config
from plainrl.runs.error_handling import CLEANUP_STACK
from plainrl.runs.logs import Record
from plainrl.runs.signals import STOP_SIGNAL_HANDLER

COLUMNS: list[str | int] = ["prompt", "completion", "answer", "reward", "advantage"]


def check_wandb_login() -> None:
    import wandb

    try:
        if wandb.setup().settings.mode not in ("offline", "disabled", "dryrun"):
            wandb.login(verify=True)
    except wandb.Error as error:
        raise InputError(f"--track can't log in ({error}). Run `wandb login`, or set WANDB_MODE=offline.") from None


@contextmanager
def ignore_errors_while_stopping() -> Iterator[None]:
    """A SIGTERM to the whole job also ends wandb's service process, which must not prevent the run's last save."""
    try:
        yield
    except Exception:  # the exception type depends on what wandb was doing
        if not STOP_SIGNAL_HANDLER.is_stop_requested:
            raise


class Tracker:
    """Send a run's metrics and samples to Weights & Biases."""

    def __init__(self, run_directory: Path, config: Config, step: int) -> None:
        import wandb

        flags = config["args"]
        self.run = wandb.init(
            project=flags["wandb_project_name"],
            entity=flags["wandb_entity"],
            dir=run_directory,
            name=run_directory.name,
            id=config["wandb_id"],
            resume="allow",
            reinit="finish_previous",
            config=flags,
            allow_val_change=True,
            settings={"quiet": True, "finish_timeout": 60},
        )
        CLEANUP_STACK.push(self.finish_run)
        for script in run_directory.glob("*.py"):
            self.run.save(script, base_path=run_directory)
        # wandb drops rows whose step decreases, as after a resume. So its step is offset, and "step" is the x-axis.
        self.offset = max(0, self.run.step - step)
        self.run.define_metric("*", step_metric="step")

    @ignore_errors_while_stopping()
    def finish_run(self, error_type: type[BaseException] | None, *_: object) -> None:
        import wandb

        try:
            self.run.finish(exit_code=1 if error_type else 0)
        finally:
            if STOP_SIGNAL_HANDLER.is_stop_requested:
                wandb.teardown()  # otherwise its atexit handler prints a traceback

    @ignore_errors_while_stopping()
    def log(self, step: int, metrics: Record, samples: list[Record], name: str) -> None:
        import wandb

        table = {name: wandb.Table(COLUMNS, list(map(build_table_row, samples)))} if samples else {}
        self.run.log({"step": step} | metrics | table, step=step + self.offset)


def build_table_row(sample: Record) -> list[Any]:
    """A wandb column needs a single type, so prompts and ground truths are converted to strings."""
    answer = "" if sample["answer"] is None else str(sample["answer"])
    return [get_prompt_text(sample["prompt"]), sample["completion"], answer, sample["reward"], sample.get("advantage")]
