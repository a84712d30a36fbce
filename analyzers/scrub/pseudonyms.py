"""Replaces the names of users, hosts and folders with numbered pseudonyms.

Equal names get equal pseudonyms. A hash would not be safe, because user and host names are easy to
guess.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator

from ...traces.records import definitions
from ...traces.records.kinds import Record

_USER_IN_HOME_PATH = re.compile(r"(?:^|[/=\s])(?:home\d*|[Uu]sers?)/([^/\s]+)/")
_GENERATED_FILE = re.compile(r"<[\w .-]*>(\.\d+)?")  # such as <string> or <frozen runpy>
_OUTSIDE_PROJECT_PREFIXES = ("/", "~", "../")

# These characters occur in paths and addresses, and never in identifiers.
_PATH_CHARACTER = re.compile(r"[/\\@]")


class Pseudonyms:
    """Assigns the pseudonyms for one trace.

    The given `users`, and the host and user names found in `records`, are private. They are also
    replaced where they appear as a folder of a relative path, or as a package.
    """

    def __init__(self, records: Iterable[Record], users: Iterable[str] = ()) -> None:
        self._private = {
            *users,
            *(name for record in records for name in _private_names_in(record)),
        } - {""}
        self._numbers: dict[str, dict[str, int]] = defaultdict(dict)

    def of(self, kind: str, name: str) -> str:
        """Return the pseudonym for a name of this kind, such as `host-2`."""
        if not name:
            return ""
        numbers = self._numbers[kind]
        return f"{kind}-{numbers.setdefault(name, len(numbers) + 1)}"

    def file(self, path: str, installed: bool) -> str:
        """Scrub a source path. A file outside the project and its packages loses its folder."""
        if path.startswith("<"):
            return path if _GENERATED_FILE.fullmatch(path) else f"<{self.of('generated', path)}>"
        folder, _, name = path.replace("\\", "/").rpartition("/")
        if path.startswith(_OUTSIDE_PROJECT_PREFIXES) or "\\" in path:
            return f"{self.of('folder', folder or '/')}/{name}"
        if installed or not folder:
            return path
        return "/".join([*map(self._folder, folder.split("/")), name])

    def name(self, dotted: str) -> str:
        """Scrub a dotted name from the code, whose parts (`ModuleDict` keys) may be paths."""
        if not _PATH_CHARACTER.search(dotted):
            return dotted
        parts = dotted.split(".")
        return ".".join(self.of("name", p) if _PATH_CHARACTER.search(p) else p for p in parts)

    def qualified(self, dotted: str) -> str:
        """Scrub the qualified name of a module or class, treating its packages as folders."""
        *packages, last = self.name(dotted).split(".")
        if packages[:1] == ["torch"]:
            return dotted
        return ".".join([*map(self._folder, packages), last])

    def _folder(self, folder: str) -> str:
        return self.of("folder", folder) if folder in self._private else folder


def _private_names_in(record: Record) -> Iterator[str]:
    paths: tuple[str, ...] = ()
    if isinstance(record, definitions.Recording | definitions.Process):
        yield from (record.host, record.host.partition(".")[0])
        paths = record.command if isinstance(record, definitions.Recording) else record.arguments
    elif isinstance(record, definitions.Site) and not record.installed:
        paths = (record.file,)
    for path in paths:
        yield from _USER_IN_HOME_PATH.findall(path)
