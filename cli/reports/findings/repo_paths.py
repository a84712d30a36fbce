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
    """The repository around the working folder, or else that folder. It may well be empty."""

    def __init__(self) -> None:
        here = Path.cwd()
        self._root = next((f for f in (here, *here.parents) if os.path.exists(f / ".git")), here)
        self._found: dict[Site, str | None] = {}

    def find(self, site: Site) -> str | None:
        """The site's path from the repository's root, or None if it is elsewhere."""
        if site not in self._found:
            self._found[site] = self._search(site)
        return self._found[site]

    def path(self, site: Site) -> str:
        """Always relative. What is elsewhere gets a prefix, lest it pass for another file."""
        if found := self.find(site):
            return found
        if _is_no_file(site):
            return site.file or "<unknown>"
        return "/".join(["site-packages" if site.installed else "external", *_parts(site)])

    def place(self, site: Site) -> str:
        """For people, who are better served by the recorded path than by a prefix."""
        return f"{self.find(site) or site.file}:{site.line}"

    def _search(self, site: Site) -> str | None:
        if _is_no_file(site):
            return None
        path = PurePosixPath(site.file)
        if not (site.installed or path.is_absolute() or ".." in path.parts):
            return str(path)
        # The job ran a copy: installed, or mounted somewhere else. A name alone proves nothing.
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


def _is_no_file(site: Site) -> bool:
    return site.file.startswith("<") or not _parts(site)


def _parts(site: Site) -> list[str]:
    return [part for part in site.file.split("/") if part not in ("", ".", "..")]


def _candidates(site: Site) -> Iterator[str]:
    parts = _parts(site)
    if site.installed:
        return (str(PurePosixPath(root, *parts)) for root in _SOURCE_ROOTS)
    return ("/".join(parts[depth:]) for depth in range(len(parts)))
