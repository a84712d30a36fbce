"""Handles one `tracerec run` under another: the inner one records, and both traces get it."""

import contextlib
import os
import shutil
from pathlib import Path
from typing import BinaryIO

from .. import settings

_SUFFIX = ".nested"


def offer_to_outer(trace: Path) -> None:
    """Leave a copy of the trace for the outer supervisor, if there is one.

    It is a copy because the script that started this recording may delete the trace.
    """
    if settings.VARIABLE in os.environ:
        with contextlib.suppress(OSError, ValueError, TypeError):
            draft = Path(settings.Settings.from_environment().buffer_dir, os.urandom(8).hex())
            shutil.copyfile(trace, draft)
            draft.rename(draft.with_suffix(_SUFFIX))


def append_inner_traces(buffer_dir: str, file: BinaryIO) -> int:
    """Append the traces that inner supervisors have left, and return their number."""
    traces = sorted(Path(buffer_dir).glob(f"*{_SUFFIX}"), key=os.path.getmtime)
    for trace in traces:
        with trace.open("rb") as inner:
            shutil.copyfileobj(inner, file)
    return len(traces)
