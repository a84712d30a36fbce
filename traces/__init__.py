"""The vocabulary of a trace, and its file. The format and `__all__` are public, and no more."""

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
