"""The bytes of one trace file, whether it is on disk or inside a zip."""

import mmap
import os
import stat
from pathlib import Path
from typing import BinaryIO, NamedTuple

from ..format.frames import Buffer

ZIP_MAGIC = b"PK\x03\x04"
SUFFIX = ".zst"
_ZSTD_MAGIC = b"\x28\xb5\x2f\xfd"

# Smaller files are read into memory. Each mapping keeps a file descriptor open, and a run may have
# more files than a process may have descriptors.
MMAP_THRESHOLD = 1 << 20


class TraceFile(NamedTuple):
    """A trace file's contents, and the zip that it came from, if any.

    `path` is only for display: the path of a zip member does not exist on disk.
    """

    path: Path
    contents: Buffer
    archive: "Archive | None" = None


class Archive(NamedTuple):
    """A zip file, with its size in bytes."""

    path: Path
    size: int


def contents_of(file: BinaryIO) -> Buffer:
    """Read or memory-map a regular file or a pipe. Anything else, such as a device, is empty."""
    status = os.fstat(file.fileno())
    if stat.S_ISREG(status.st_mode) and status.st_size > MMAP_THRESHOLD:
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    return file.read() if stat.S_ISREG(status.st_mode) or stat.S_ISFIFO(status.st_mode) else b""


def is_plain_zstd(contents: Buffer) -> bool:
    """Return whether this is an ordinary .zst file, such as a dataset shard or a compressed log.

    A trace never starts with zstd's usual magic number, because its first frame is skippable.
    """
    return contents[: len(_ZSTD_MAGIC)] == _ZSTD_MAGIC


def is_macos_metadata(name: str) -> bool:
    """Return whether this is one of the `._*` files that macOS adds when it copies or zips."""
    return name.startswith("._")
