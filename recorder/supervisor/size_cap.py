"""Holds the trace under `--max-size`."""

import contextlib

from .collector import Collector
from .output import Output

# Less leaves no room for the definitions and the first op window.
SMALLEST = 1_000_000

# Definitions are never dropped. If they fill the file, it grows by this much between tries.
_MIN_GROWTH_FACTOR = 1.1


class SizeCap:
    """Trims the middle of the run from the trace whenever the file exceeds `size` bytes."""

    def __init__(self, output: Output, collector: Collector, size: int | None) -> None:
        self._output = output
        self._collector = collector
        self._size = size
        self._trimmed_to = 0

    def enforce(self) -> None:
        output, size = self._output, self._size
        if size is not None and output.file.tell() > max(
            size, _MIN_GROWTH_FACTOR * self._trimmed_to
        ):
            # With no room for the copy, the trace grows for now, which beats losing the rest.
            with contextlib.suppress(OSError):
                event_frames = output.trim(size)
                self._collector.move_to(output.file, event_frames)
            self._trimmed_to = output.file.tell()
