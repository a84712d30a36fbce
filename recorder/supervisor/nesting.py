"""One `tracerec run` under another. The inner one records the job, and both traces hold it."""

import contextlib
import os
import shutil
from pathlib import Path
from typing import BinaryIO

from .. import settings

_SUFFIX = ".nested"


def offer_to_outer(trace: Path) -> None:
    """As a copy, since the script that started this recording may delete its trace."""
    if settings.VARIABLE in os.environ:
        with contextlib.suppress(OSError, ValueError, TypeError):
            draft = Path(settings.Settings.from_environment().buffer_dir, os.urandom(8).hex())
            shutil.copyfile(trace, draft)
            draft.rename(draft.with_suffix(_SUFFIX))


def append_inner_traces(buffer_dir: str, file: BinaryIO) -> int:
    """Returns how many there were."""
    traces = sorted(Path(buffer_dir).glob(f"*{_SUFFIX}"), key=os.path.getmtime)
    for trace in traces:
        with trace.open("rb") as inner:
            shutil.copyfileobj(inner, file)
    return len(traces)
