"""Lets a package name its public parts without importing them.

The recorder imports `traces` inside every job, and `tracerec run` must start at once.
"""

import importlib
from collections.abc import Callable


def lazily(package: str, homes: dict[str, str]) -> Callable[[str], object]:
    """A `__getattr__` for the package. `homes` gives the module of each name."""

    def find(name: str) -> object:
        if name not in homes:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        return getattr(importlib.import_module(homes[name], package), name)

    return find
