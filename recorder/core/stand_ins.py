"""Replacements for functions that are written in C."""

import functools
from collections.abc import Callable
from typing import Any


class BuiltinStandIn:
    """Calls `function` in a builtin's place.

    Like the builtin, and unlike a Python function, it does not become a method when it is stored on
    a class, and it is pickled by name.
    """

    __name__: str

    def __init__(
        self, builtin: Callable[..., Any], function: Callable[..., Any], module: str
    ) -> None:
        functools.update_wrapper(self, builtin)
        self.__module__ = module
        self._function = function

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._function(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__dict__["__wrapped__"], name)

    def __reduce__(self) -> str:
        return self.__name__
