"""Finds faults in a trace: `analyze` runs the rules and returns a `Report` of findings.

Only the names in `__all__` are public.
"""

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
