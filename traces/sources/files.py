"""Holds the bytes of one trace file, whether it lies on disk or in a zip."""

import mmap
import os
import stat
from pathlib import Path
from typing import BinaryIO, NamedTuple

from ..format.frames import Buffer

ZIP_MAGIC = b"PK\x03\x04"
SUFFIX = ".zst"

# How every other .zst file begins, such as a dataset's shard or a packed log. No trace does.
FOREIGN_MAGIC = b"\x28\xb5\x2f\xfd"

# A mapping holds a descriptor open, and a run may have more files than a process has descriptors.
LARGEST_READ = 1 << 20


class TraceFile(NamedTuple):
    """`path` is for people: that of a zip's member is nowhere on disk. `archive` is its zip."""

    path: Path
    contents: Buffer
    archive: "Archive | None" = None


class Archive(NamedTuple):
    path: Path
    size: int


def contents_of(file: BinaryIO) -> Buffer:
    status = os.fstat(file.fileno())
    if stat.S_ISREG(status.st_mode) and status.st_size > LARGEST_READ:
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    return file.read() if stat.S_ISREG(status.st_mode) or stat.S_ISFIFO(status.st_mode) else b""


def is_metadata(name: str) -> bool:
    """macOS leaves one such file beside each that it copies or zips."""
    return name.startswith("._")
