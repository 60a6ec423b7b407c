"""Run management: flag validation, the run directory, logs, checkpoints and error handling."""

from typing import TYPE_CHECKING

from plainrl.lazy import create_lazy_getattr

if TYPE_CHECKING:
    from plainrl.runs.error_handling import handle_cli_errors, training_context
    from plainrl.runs.run_directory import RunDirectory
    from plainrl.runs.validation import resolve_sampler, validate_args

__all__ = ["RunDirectory", "handle_cli_errors", "resolve_sampler", "training_context", "validate_args"]

if not TYPE_CHECKING:
    __getattr__ = create_lazy_getattr(__name__)
