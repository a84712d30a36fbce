"""Picks the user's line out of a stack."""

import sys
from collections.abc import Sequence

from ..traces.records.definitions import Site
from .state.definitions import Stack

UNKNOWN = Site(0, "<unknown>", 1, "", "", installed=False, source="")

# Frames that only pass a call on.
_PLUMBING = frozenset({"torch", *sys.stdlib_module_names})


class Locator:
    """`user_code` names installed packages that count as the user's own."""

    def __init__(self, user_code: Sequence[str] = ()) -> None:
        self._user_code = tuple(user_code)

    def is_user_code(self, site: Site) -> bool:
        # Run with `python -m`, a module is called `__main__`, and only its path tells.
        path = site.file.removesuffix(".py").replace("/", ".")
        names = (site.module, path)
        return not site.installed or any(_is_in(name, self._user_code) for name in names)

    def line(self, stack: Stack) -> Site:
        """The innermost frame of the user's, or else the innermost outside torch."""
        for wanted in (self.is_user_code, _is_library):
            if found := next(filter(wanted, stack), None):
                return found
        return stack[0] if stack else UNKNOWN

    def library(self, stack: Stack) -> Site | None:
        """The library frame that did on the user's behalf what their line does not show."""
        line = self.line(stack)
        inside = stack[: stack.index(line)] if line in stack else ()
        return next(filter(_is_library, inside), None)


def is_built_by_library(stack: Stack) -> bool:
    """Whether an installed package, and not the user, chose to build a layer."""
    chooser = next((site for site in stack if _is_library(site)), None)
    return chooser is not None and chooser.installed


def _is_in(module: str, packages: Sequence[str]) -> bool:
    return any(module == package or module.startswith(f"{package}.") for package in packages)


def _is_library(site: Site) -> bool:
    # A module of the user's may share its name with one of the standard library's.
    is_plumbing = site.installed and site.module.partition(".")[0] in _PLUMBING
    return not is_plumbing and not site.file.startswith("<")
