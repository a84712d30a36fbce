"""Rules over the replayed state, and the findings that they lead to. Only `__all__` is public."""

from typing import TYPE_CHECKING

from ..traces._lazy import lazily

__all__ = ["Evidence", "Finding", "Report", "Severity", "analyze"]

if TYPE_CHECKING:
    from .analysis import analyze
    from .engine.findings import Evidence, Finding, Report, Severity
else:
    __getattr__ = lazily(
        __name__, dict.fromkeys(__all__, ".engine.findings") | {"analyze": ".analysis"}
    )
