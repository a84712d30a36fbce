"""The public function that opens a trace."""

import os
from pathlib import Path

from .sources.trace import Trace


class IncompleteTraceWarning(UserWarning):
    """Part of a trace is damaged, dropped or not yet written. The result covers the rest."""


def open_trace(path: str | os.PathLike[str], *others: str | os.PathLike[str]) -> Trace:
    """Open trace files, or folders of them, as one run. Frames are decompressed on demand.

    Raises `TracerecError` if a file is missing, is not a trace, or has a newer format.
    """
    return Trace([Path(each) for each in (path, *others)])
