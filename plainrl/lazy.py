"""Lazy exports, so that importing one light module of a package does not import torch."""

import ast
import sys
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import Any


def create_lazy_getattr(package_name: str) -> Callable[[str], Any]:
    """A module-level `__getattr__` that runs an import of the package's `if TYPE_CHECKING:` block on first use."""
    package = sys.modules[package_name]
    nodes = ast.walk(ast.parse(Path(str(package.__file__)).read_bytes()))
    modules = {alias.name: node.module for node in nodes if isinstance(node, ast.ImportFrom) for alias in node.names}

    def get_export(name: str) -> Any:
        if name not in package.__all__:
            raise AttributeError(f"module {package_name!r} has no attribute {name!r}")
        return getattr(import_module(str(modules[name])), name)

    return get_export
