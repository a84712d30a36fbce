"""A progress bar on stderr, for a person who would otherwise wait in silence."""

import contextlib
import os
import sys
from collections.abc import Callable, Iterator

from ..traces.sources.trace import Trace

# Fewer compressed bytes take about two seconds at most.
_LONG = 400_000


@contextlib.contextmanager
def progress_bar(trace: Trace) -> Iterator[Callable[[int], None] | None]:
    """Yields the function to tell of bytes read, if a bar is shown."""
    total = sum(stream.size for stream in trace.streams if stream.number)
    is_terminal = (
        sys.stderr is not None and sys.stderr.isatty() and os.environ.get("TERM") != "dumb"
    )
    if total < _LONG or not is_terminal:
        yield None
        return
    from rich.console import Console
    from rich.progress import Progress

    # No thread to refresh it, since worker processes may be forked meanwhile.
    with Progress(console=Console(stderr=True), transient=True, auto_refresh=False) as bar:
        task = bar.add_task("Replaying", total=total)
        yield lambda size: bar.update(task, advance=size, refresh=True)
