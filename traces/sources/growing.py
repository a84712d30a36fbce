"""Follows trace files while they are being written."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import BinaryIO

from ..errors import TracerecError
from ..format import frames
from .files import SUFFIX
from .trace import Trace


class GrowingTrace(Trace):
    """A trace that gains streams and frames with each `poll`. Its files need not exist yet."""

    def __init__(self, paths: Sequence[Path]) -> None:
        super().__init__([])
        self._paths = paths
        self._open: dict[Path, BinaryIO] = {}
        self._tails: dict[Path, bytes] = {}  # the start of a frame that is being written

    def poll(self) -> None:
        for path in self._find():
            try:
                if path not in self._open:
                    self._open[path], self._tails[path] = path.open("rb"), b""
                    self.files.append(path)
            except FileNotFoundError:
                continue
            except OSError as error:
                raise TracerecError(f"{path} cannot be read: {error.strerror}") from None
        for path, file in self._open.items():
            self._add(path, file.read())

    @property
    def is_replaced(self) -> bool:
        """Whether another file has taken the name of one, as after `--max-size` trimmed it."""
        for path, file in self._open.items():
            try:
                if not os.path.samestat(path.stat(), os.fstat(file.fileno())):
                    return True
            except OSError:
                continue
        return False

    def close(self) -> None:
        for path, file in self._open.items():
            file.close()
            if tail := self._tails[path]:
                self.missing_data.append(f"{path}: {len(tail):,} bytes are cut short or damaged")

    def _find(self) -> list[Path]:
        found = (sorted(p.glob(f"**/[!.]*{SUFFIX}")) if p.is_dir() else [p] for p in self._paths)
        return [path for paths in found for path in paths]

    def _add(self, path: Path, new: bytes) -> None:
        data = self._tails[path] + new
        is_first = self._open[path].tell() == len(data)
        if is_first and not frames.SYNC.startswith(data[: len(frames.SYNC)]):
            raise TracerecError(f"{path} is not a tracerec trace; pass the file of `tracerec run`")
        pieces = list(frames.scan(data)) if new else []
        end = pieces[-1].start if pieces and isinstance(pieces[-1], frames.DamagedBytes) else None
        if new:
            self._tails[path] = b"" if end is None else data[end:]
        if new and end != 0:
            self._index(path, data[:end])
