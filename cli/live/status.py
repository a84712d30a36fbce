"""Shows what each rank is doing: as a live table on a terminal, and otherwise as plain lines."""

import contextlib
import sys
import time
from collections import deque
from collections.abc import Callable, Iterator

from ...analyzers.engine import messages
from ...replayer import formatting
from ...replayer.locations import Locator
from ...replayer.state.training_state import State
from ...traces.untrusted_text import printable

_HEADINGS = ("rank", "step", "speed", "loss", "memory", "doing")
_SECONDS_BETWEEN_LINES = 10.0
_MAX_ROWS = 16
_POLLS_FOR_SPEED = 20

_Row = tuple[str, ...]


class Status:
    """Makes the rows. A rank's speed is that since some polls ago, by its own clock."""

    def __init__(self, locator: Locator) -> None:
        self._locator = locator
        self._progress: dict[State, deque[tuple[int, int]]] = {}

    def rows(self, states: list[State]) -> list[_Row]:
        latest = {state.rank or 0: state for state in sorted(states, key=lambda s: s.time)}
        # Of many ranks, those that are furthest behind tell most.
        shown = sorted(latest.items(), key=lambda item: item[1].step)[:_MAX_ROWS]
        return [self._row(rank, state) for rank, state in sorted(shown, key=lambda item: item[0])]

    def _row(self, rank: int, state: State) -> _Row:
        progress = self._progress.setdefault(state, deque(maxlen=_POLLS_FOR_SPEED))
        progress.append((state.step, state.time))
        steps, microseconds = state.step - progress[0][0], state.time - progress[0][1]
        if not microseconds and len(progress) == 1:
            steps, microseconds = state.timing.kept.steps, state.timing.kept.total
        speed = f"{steps / microseconds * 1e6:,.1f}/s" if microseconds > 0 else "-"
        backward, device = state.last_backward, state.memory.fullest_device
        loss = "-" if backward is None or backward.loss is None else f"{backward.loss:.4g}"
        memory = formatting.size(device.allocated if device else state.memory.resident)
        return str(rank), f"{state.step:,}", speed, loss, memory, printable(self._doing(state))

    def _doing(self, state: State) -> str:
        ending, calls = state.ending, state.calls.still_open()
        if ending.ended_at is not None or ending.has_known_cause:
            return ending.describe()
        if (at := ending.stall or (calls[-1] if calls else ending.last_seen)) is None:
            return "starting"
        where = formatting.place(self._locator.line(at.stack))
        what = f"in {messages.phase(calls[-1])} at" if calls else "at" if ending.stall else "after"
        return f"{'stalled ' * (ending.stall is not None)}{what} {where}"


@contextlib.contextmanager
def display() -> Iterator[tuple[Callable[[list[_Row]], None], Callable[[str], None]]]:
    """Yield a function that shows the rows, and one that prints text above them."""
    if not sys.stdout.isatty():
        yield _Lines().show, lambda text: print(text, flush=True)
        return
    from rich.console import Console
    from rich.live import Live
    from rich.table import Table
    from rich.text import Text

    def show(rows: list[_Row]) -> None:
        table = Table(*_HEADINGS, box=None)
        for row in rows:
            table.add_row(*map(Text, row))
        live.update(table if rows else Text("Waiting for the job to train."), refresh=True)

    # Use no refresh thread, because the analysis forks.
    with Live(console=Console(), auto_refresh=False) as live:
        yield show, lambda text: live.console.print(Text.from_ansi(text), soft_wrap=True)


class _Lines:
    def __init__(self) -> None:
        self._due = 0.0

    def show(self, rows: list[_Row]) -> None:
        if rows and time.monotonic() >= self._due:
            self._due = time.monotonic() + _SECONDS_BETWEEN_LINES
            for *figures, doing in rows:
                named = map(" ".join, zip(_HEADINGS, figures, strict=False))
                print(", ".join([*named, doing]), flush=True)
