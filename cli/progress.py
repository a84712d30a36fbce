"""A progress bar on stderr for the reading of a large trace."""

import contextlib
import os
import sys
from collections.abc import Callable, Iterator

from ..traces.sources.trace import Trace

# A trace with fewer compressed bytes takes about two seconds at most.
_MIN_BYTES_FOR_BAR = 400_000


@contextlib.contextmanager
def progress_bar(*traces: Trace) -> Iterator[Callable[[int], None] | None]:
    """Yield a callback that advances the bar by a number of bytes, or None if there is no bar."""
    total = sum(stream.size for trace in traces for stream in trace.streams if stream.number)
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


@contextlib.contextmanager
def reading(*traces: Trace) -> Iterator[None]:
    """Show how much of these traces this process has read."""
    streams = [stream for trace in traces for stream in trace.streams if stream.number]
    with progress_bar(*traces) as on_read:
        for stream in streams:
            stream.on_read = on_read
        yield
    for stream in streams:
        stream.on_read = None
