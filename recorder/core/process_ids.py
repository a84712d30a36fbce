"""Says where a process id is valid. The ring buffers' folder may be shared with other places.

A process of another host or container can have the id of any process here, or of none. So the
files in that folder are named by both, and the supervisor looks up and signals only its own.
"""

import functools
import os
import zlib
from typing import NamedTuple


class ProcessId(NamedTuple):
    """A pid, and the pid namespace and boot of the kernel that gave it out."""

    pid: int
    namespace: str

    @classmethod
    def of(cls, pid: int) -> "ProcessId":
        """Return the id of this process or of one of its children."""
        return cls(pid, _namespace())

    @classmethod
    def from_file_name(cls, name: str) -> "ProcessId":
        pid, namespace, *rest = name.split("-")
        # Release 0.1.0 wrote no namespace.
        return cls(int(pid), namespace if rest else _namespace())

    @property
    def is_local(self) -> bool:
        return self.namespace == _namespace()

    def __str__(self) -> str:
        return f"{self.pid}-{self.namespace}"


@functools.cache
def this_kernel() -> str:
    """Return a name that the processes which share memory with this one have in common."""
    try:
        with open("/proc/sys/kernel/random/boot_id") as file:
            return file.read().strip()
    except OSError:
        return ""


def _namespace() -> str:
    try:
        number = os.stat("/proc/self/ns/pid").st_ino
    except OSError:
        number = 0
    return f"{zlib.crc32(f'{this_kernel()} {number}'.encode()):08x}"
