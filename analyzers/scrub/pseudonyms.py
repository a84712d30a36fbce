"""Stands numbers in for the names of people, hosts and places, so that equal names stay equal.

A digest would not do: user and host names are easy to guess.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator

from ...traces.records import definitions
from ...traces.records.kinds import Record

_HOME = re.compile(r"(?:^|[/=\s])(?:home\d*|[Uu]sers?)/([^/\s]+)/")
_GENERATED = re.compile(r"<[\w .-]*>(\.\d+)?")  # such as <string> or <frozen runpy>
_OUTSIDE = ("/", "~", "../")

# What a path or an address has, and a name in code does not.
_NOT_CODE = re.compile(r"[/\\@]")


class Pseudonyms:
    """The hosts and home folders that `records` mention are also hidden in relative paths."""

    def __init__(self, records: Iterable[Record], users: Iterable[str] = ()) -> None:
        self._private = {*users, *(name for record in records for name in _names_in(record))} - {""}
        self._numbers: dict[str, dict[str, int]] = defaultdict(dict)

    def of(self, kind: str, name: str) -> str:
        """Such as `host-2`."""
        if not name:
            return ""
        numbers = self._numbers[kind]
        return f"{kind}-{numbers.setdefault(name, len(numbers) + 1)}"

    def file(self, path: str, installed: bool) -> str:
        """Outside the project and its packages, a file keeps only its own name."""
        if path.startswith("<"):
            return path if _GENERATED.fullmatch(path) else f"<{self.of('generated', path)}>"
        folder, _, name = path.replace("\\", "/").rpartition("/")
        if path.startswith(_OUTSIDE) or "\\" in path:
            return f"{self.of('folder', folder or '/')}/{name}"
        if installed or not folder:
            return path
        return "/".join([*map(self._unless_private, folder.split("/")), name])

    def name(self, dotted: str) -> str:
        """A name from the code. Some are made of paths, such as the keys of a `ModuleDict`."""
        if not _NOT_CODE.search(dotted):
            return dotted
        parts = dotted.split(".")
        return ".".join(self.of("name", p) if _NOT_CODE.search(p) else p for p in parts)

    def qualified(self, dotted: str) -> str:
        """A module or a class, whose packages are folders."""
        *packages, last = self.name(dotted).split(".")
        if packages[:1] == ["torch"]:
            return dotted
        return ".".join([*map(self._unless_private, packages), last])

    def _unless_private(self, folder: str) -> str:
        return self.of("folder", folder) if folder in self._private else folder


def _names_in(record: Record) -> Iterator[str]:
    paths: tuple[str, ...] = ()
    if isinstance(record, definitions.Recording | definitions.Process):
        yield from (record.host, record.host.partition(".")[0])
        paths = record.command if isinstance(record, definitions.Recording) else record.arguments
    elif isinstance(record, definitions.Site) and not record.installed:
        paths = (record.file,)
    for path in paths:
        yield from _HOME.findall(path)
