"""A progress bar on stderr for the analysis of a large trace."""

import contextlib
import os
import sys
from collections.abc import Callable, Iterator

from ..traces.sources.trace import Trace

# A trace with fewer compressed bytes takes about two seconds at most.
_MIN_BYTES_FOR_BAR = 400_000


@contextlib.contextmanager
def progress_bar(trace: Trace) -> Iterator[Callable[[int], None] | None]:
    """Yield a callback that advances the bar by a number of bytes, or None if there is no bar."""
    total = sum(stream.size for stream in trace.streams if stream.number)
    is_terminal = (
        sys.stderr is not None and sys.stderr.isatty() and os.environ.get("TERM") != "dumb"
    )
    if total < _MIN_BYTES_FOR_BAR or not is_terminal:
        yield None
        return
    from rich.console import Console
    from rich.progress import Progress

    # Use no refresh thread, because worker processes may be forked while the bar is shown.
    with Progress(console=Console(stderr=True), transient=True, auto_refresh=False) as bar:
        task = bar.add_task("Replaying", total=total)
        yield lambda size: bar.update(task, advance=size, refresh=True)
