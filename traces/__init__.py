"""The trace format: its record types, and the code that reads and writes trace files.

Only the file format and the names in `__all__` are public.
"""

from typing import TYPE_CHECKING

from ._lazy import lazily

__all__ = ["IncompleteTraceWarning", "Site", "Trace", "TracerecError", "open_trace"]

if TYPE_CHECKING:
    from .api import IncompleteTraceWarning, open_trace
    from .errors import TracerecError
    from .records.definitions import Site
    from .sources.trace import Trace
else:
    __getattr__ = lazily(
        __name__,
        dict.fromkeys(__all__, ".api")
        | {"Site": ".records.definitions", "TracerecError": ".errors"},
    )
