"""Picks the user's line out of a stack."""

import sys
from collections.abc import Sequence

from ..traces.records.definitions import Site
from .state.definitions import Stack

UNKNOWN = Site(0, "<unknown>", 1, "", "", installed=False, source="")

# Frames in these packages only pass a call on, so they never explain it.
_PASS_THROUGH_PACKAGES = frozenset({"torch", "typing_extensions", *sys.stdlib_module_names})


class Locator:
    """Finds the line to show for a stack.

    `user_code` names installed packages that count as the user's own.
    """

    def __init__(self, user_code: Sequence[str] = ()) -> None:
        self._user_code = tuple(user_code)

    def is_user_code(self, site: Site) -> bool:
        # A module that is run with `python -m` is named `__main__`, so try its path too.
        path = site.file.removesuffix(".py").replace("/", ".")
        names = (site.module, path)
        return not site.installed or any(_is_in(name, self._user_code) for name in names)

    def line(self, stack: Stack) -> Site:
        """Return the innermost frame of user code, or else the innermost outside torch."""
        for wanted in (self.is_user_code, _is_library):
            if found := next(filter(wanted, stack), None):
                return found
        return stack[0] if stack else UNKNOWN

    def library(self, stack: Stack) -> Site | None:
        """Return the library frame that made the call on behalf of the user's line, if any."""
        line = self.line(stack)
        inside = stack[: stack.index(line)] if line in stack else ()
        return next(filter(_is_library, inside), None)


def is_called_by_library(stack: Stack) -> bool:
    """Whether an installed package, and not the user, chose to make a call or build a layer."""
    caller = next((site for site in stack if _is_library(site)), None)
    return caller is not None and caller.installed


def _is_in(module: str, packages: Sequence[str]) -> bool:
    return any(module == package or module.startswith(f"{package}.") for package in packages)


def _is_library(site: Site) -> bool:
    """Whether a frame is outside torch, the standard library and generated code."""
    # A module of the user's may share its name with one of the standard library's.
    passes_through = site.installed and site.module.partition(".")[0] in _PASS_THROUGH_PACKAGES
    return not passes_through and not site.file.startswith("<")
