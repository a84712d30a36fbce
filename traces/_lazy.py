"""Lazy imports for the names that a package exports.

The recorder imports `traces` inside every job, and `tracerec run` must start quickly, so importing
a package must not import all of its modules.
"""

import importlib
from collections.abc import Callable


def lazily(package: str, modules: dict[str, str]) -> Callable[[str], object]:
    """Return a module `__getattr__` for `package`. `modules` maps each name to its module."""

    def import_name(name: str) -> object:
        if name not in modules:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        return getattr(importlib.import_module(modules[name], package), name)

    return import_name
