"""Reads the job's memory limit, and how many processes the kernel has killed for exceeding it."""

import os
from pathlib import Path

from ...traces.records.events import MemoryLimit

_CGROUPS = Path("/sys/fs/cgroup")

# The files of cgroup v2, then of v1.
_LIMITS = ("memory.max", "memory.limit_in_bytes")
_EVENTS = ("memory.events", "memory.oom_control")


class Cgroup:
    """The memory controller of the supervisor's cgroup, which the job inherits."""

    def __init__(self, membership: Path = Path("/proc/self/cgroup"), root: Path = _CGROUPS) -> None:
        self._folders: list[Path] = []  # its own, then those above
        for line in _read(membership).splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or "memory" in controllers.split(","):
                own = Path(path.lstrip("/"))
                base = root / "memory" if controllers else root
                self._folders += [base / part for part in (own, *own.parents)]

    def limit(self) -> MemoryLimit:
        """Return the lowest limit of this cgroup and its ancestors, or the machine's memory."""
        machine = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        texts = (_read(folder / name).strip() for folder in self._folders for name in _LIMITS)
        lowest = min((int(text) for text in texts if text.isdecimal()), default=machine)
        return MemoryLimit(min(lowest, machine), of_cgroup=lowest < machine)

    def kills(self) -> int:
        """Return the count of out-of-memory kills, from the nearest cgroup that has one."""
        for folder in self._folders:
            for line in "".join(_read(folder / name) for name in _EVENTS).splitlines():
                if line.startswith("oom_kill "):
                    return int(line.split()[1])
        return 0


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""
