"""Text environments for agents."""

from typing import TYPE_CHECKING

from plainrl.lazy import create_lazy_getattr

if TYPE_CHECKING:
    from plainrl.environments.driver import StepResult
    from plainrl.environments.environment import Environment

__all__ = ["Environment", "StepResult"]

if not TYPE_CHECKING:
    __getattr__ = create_lazy_getattr(__name__)
