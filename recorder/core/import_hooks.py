"""Runs a function just before or just after a module is imported."""

import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


def when_imported(name: str, action: Callable[[], None]) -> Callable[[], None]:
    """Run `action` once this module is imported. Return a function that calls that off."""
    if name in sys.modules:
        action()
        return lambda: None
    return _install(_PostImportFinder(name, action))


def before_import(name: str, action: Callable[[], None]) -> Callable[[], None]:
    """Likewise whenever Python looks for this module, which it does before importing it."""
    return (lambda: None) if name in sys.modules else _install(_PreImportFinder(name, action))


def _install(finder: Any) -> Callable[[], None]:
    def remove() -> None:
        # A new list, since another thread may be iterating over the old one.
        sys.meta_path = [other for other in sys.meta_path if other is not finder]
        finder._action = lambda: None  # the interpreter keeps its first list

    sys.meta_path.insert(0, finder)
    return remove


class _PreImportFinder:
    def __init__(self, name: str, action: Callable[[], None]) -> None:
        self._name = name
        self._action = action

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        if name == self._name:
            self._action()


class _PostImportFinder:
    """Lets the other finders locate a module, then wraps their loader's `exec_module`."""

    def __init__(self, name: str, action: Callable[[], None]) -> None:
        self._name: str | None = name
        self._action = action

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != self._name:
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            spec = finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None
            if spec is not None:
                if hasattr(spec.loader, "exec_module") and hasattr(spec.loader, "__dict__"):
                    self._wrap_loader(spec.loader)
                return spec
        return None

    def _wrap_loader(self, loader: Any) -> None:
        execute = loader.exec_module

        def exec_module(module: ModuleType) -> None:
            execute(module)
            # Some loaders serve many modules.
            if module.__name__ == self._name:
                # Remain in `sys.meta_path`, since another thread may be iterating over it.
                self._name = None
                del loader.exec_module
                self._action()

        loader.exec_module = exec_module
