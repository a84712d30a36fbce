"""Every change that a recorder makes to torch and to Python, so that it can take them back."""

import functools
from collections.abc import Callable
from typing import Any

_ABSENT = object()


class Patches:
    def __init__(self) -> None:
        self._undo: list[Callable[[], Any]] = []

    def set(self, owner: Any, name: str, value: Any) -> None:
        """Set an attribute of a class, a module or another object."""
        original = vars(owner).get(name, _ABSENT)
        setattr(owner, name, value)
        self._undo.append(functools.partial(_restore, owner, name, value, original))

    def on_removal(self, action: Callable[[], Any]) -> None:
        self._undo.append(action)

    def remove(self) -> None:
        while self._undo:
            self._undo.pop()()


def _restore(owner: Any, name: str, value: Any, original: Any) -> None:
    if vars(owner).get(name) is value:  # the job may have set its own since
        delattr(owner, name) if original is _ABSENT else setattr(owner, name, original)
