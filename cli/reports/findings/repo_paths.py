"""Finds a trace's files in the repository, since CI servers attach a finding to a file there."""

import os
import tokenize
from collections.abc import Iterator
from itertools import islice
from pathlib import Path, PurePosixPath

from ....traces.records.definitions import Site

# Where a package that is installed from the repository has its sources.
_SOURCE_ROOTS = ("", "src")


class Checkout:
    """The repository around the working folder, or else that folder. It may have no sources."""

    def __init__(self) -> None:
        here = Path.cwd()
        self._root = next((f for f in (here, *here.parents) if os.path.exists(f / ".git")), here)
        self._found: dict[Site, str | None] = {}

    def find(self, site: Site) -> str | None:
        """Return the site's path from the repository's root, or None if it is outside."""
        if site not in self._found:
            self._found[site] = self._search(site)
        return self._found[site]

    def path(self, site: Site) -> str:
        """Return a relative path for the site.

        A file outside the repository gets a prefix, so that it is not mistaken for one inside.
        """
        if found := self.find(site):
            return found
        if _is_pseudo_file(site):
            return site.file or "<unknown>"
        return "/".join(["site-packages" if site.installed else "external", *_parts(site)])

    def place(self, site: Site) -> str:
        """Return `file:line` for a message. A file outside the repository keeps its own path."""
        return f"{self.find(site) or site.file}:{site.line}"

    def _search(self, site: Site) -> str | None:
        if _is_pseudo_file(site):
            return None
        path = PurePosixPath(site.file)
        if not (site.installed or path.is_absolute() or ".." in path.parts):
            return str(path)
        # The job may have run a copy of the file, installed or mounted elsewhere. A matching name
        # is not enough to conclude that, so the line's text must match too.
        return next((name for name in _candidates(site) if self._has_line(name, site)), None)

    def _has_line(self, name: str, site: Site) -> bool:
        source = site.source.strip()
        if not source or site.line < 1 or not os.path.isfile(self._root / name):
            return False
        try:
            with tokenize.open(self._root / name) as file:
                return next(islice(file, site.line - 1, None), "").strip() == source
        except (OSError, SyntaxError, ValueError):
            return False


def _is_pseudo_file(site: Site) -> bool:
    return site.file.startswith("<") or not _parts(site)


def _parts(site: Site) -> list[str]:
    return [part for part in site.file.split("/") if part not in ("", ".", "..")]


def _candidates(site: Site) -> Iterator[str]:
    parts = _parts(site)
    if site.installed:
        return (str(PurePosixPath(root, *parts)) for root in _SOURCE_ROOTS)
    return ("/".join(parts[depth:]) for depth in range(len(parts)))
