"""Import a user's reward or environment file, and its sibling modules."""

import builtins
import importlib.util
import inspect
import re
import sys
import uuid
from collections.abc import Callable
from functools import cache
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from tempfile import TemporaryDirectory
from types import ModuleType
from typing import Any

from plainrl.errors import InputError
from plainrl.rewards.adapter import report_reward_errors


class UserPackage(SourceFileLoader):
    """Load a user's modules into a unique package, so they may have their own `utils`, and each run sees edits."""

    def __init__(self, name: str, entry_file: str) -> None:
        super().__init__(name, "")
        path = self.entry_file = Path(entry_file)
        root = next(directory for directory in path.parents if not (directory / "__init__.py").exists())
        directories = self.directories = [root, path.parent]
        # The underscore lets a package's __init__.py import the entry file while it is still loading.
        self.entry_name = ".".join([name, *path.parent.relative_to(root).parts, "_" + path.stem.replace(".", "_")])
        sys.modules[self.name] = ModuleType(self.name)
        sys.modules[self.name].__path__ = list(map(str, directories))
        sys.meta_path.insert(0, self)
        # importlib.import_module bypasses __import__, and searches sys.path.
        sys.path += [str(directory) for directory in directories if str(directory) not in sys.path]

    def find_spec(self, name: str, path: Any, target: object = None) -> ModuleSpec | None:
        if name == self.entry_name:
            return importlib.util.spec_from_file_location(name, self.entry_file, loader=self)
        spec = PathFinder.find_spec(name, path) if name.startswith(self.name) else None
        if spec and isinstance(spec.loader, SourceFileLoader):
            spec.loader = self
        return spec

    def exec_module(self, module: ModuleType) -> None:
        """Compile from source, since cached bytecode would miss an edit within the same second."""
        file = inspect.getfile(module)
        vars(module)["__builtins__"] = vars(builtins) | {"__import__": self.import_module}
        exec(compile(Path(file).read_bytes(), file, "exec"), vars(module))

    def import_module(
        self, name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0
    ) -> Any:
        """Replace `__import__`: resolve an absolute import of a user's module relative to this package."""
        if not level and self.has_module(name):
            globals, level = {"__package__": self.name}, 1
        return __import__(name, globals, locals, fromlist, level)

    def has_module(self, name: str) -> bool:
        """Whether the user has the module `name`. The standard library and installed packages take precedence."""
        candidates = [directory.joinpath(*name.split(".")) for directory in self.directories]
        matches = [
            candidate
            for candidate in candidates
            if candidate.with_suffix(".py").exists() or any(candidate.glob("*.py"))
        ]
        package = name.partition(".")[0]
        if not matches or package == "plainrl" or package in sys.stdlib_module_names:
            return False
        if any(map(matches[0].is_relative_to, getattr(sys.modules.get("utils"), "__path__", []))):
            return False  # the running script's own utils/
        return not PathFinder.find_spec(
            package, [directory for directory in sys.path if directory.endswith("-packages")]
        )


@cache
def get_stub_directory() -> TemporaryDirectory[str]:
    return TemporaryDirectory(prefix="reward-stubs-")


def import_file(path: Path) -> ModuleType:
    """Execute a user's file, which may import its sibling modules and those of its enclosing package."""
    package = UserPackage(f"user_files_{uuid.uuid4().hex}", str(path))
    # The workers of a user's process pool import the package by name. They inherit sys.path, and find this stub.
    stub = f"from {__name__} import UserPackage\nUserPackage(__name__, {str(path)!a})\n"
    stub_directory = get_stub_directory().name
    Path(stub_directory, f"{package.name}.py").write_text(stub)
    if stub_directory not in sys.path:  # checked each time, since the caller may have restored sys.path
        sys.path.append(stub_directory)
    name = package.entry_name
    spec = package.find_spec(name, None)
    assert spec
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    package.exec_module(module)
    return module


def split_argument(spec: str) -> tuple[str, str | None]:
    """Split FILE.py:FUNCTION:ARGUMENT into FILE.py:FUNCTION and ARGUMENT, which is None if it is absent."""
    match = re.fullmatch(r"(.*?\.py:\w+):(.*)", spec, re.DOTALL)
    return (match[1], match[2]) if match else (spec, None)


def load_function(spec: str, modules: dict[Path, ModuleType]) -> tuple[Callable[..., Any], Path]:
    """The function that FILE.py:FUNCTION names, and its file. The rewards of one run share their `modules`."""
    file, _, name = spec.rpartition(":") if ".py:" in spec else (spec, "", "")
    path = Path(file).expanduser().resolve()
    if not path.is_file():
        raise InputError(f"--reward {spec}: the file {file} does not exist")
    if path not in modules:
        with report_reward_errors(spec, path):
            modules[path] = import_file(path)
    namespace = vars(modules[path])
    if not callable(namespace.get(name)):
        function_names = [
            key for key, value in namespace.items() if inspect.isfunction(value) and value.__globals__ is namespace
        ]
        raise InputError(f"--reward {spec}: pass {file}:FUNCTION with one of: {', '.join(function_names) or '(none)'}")
    return namespace[name], path
