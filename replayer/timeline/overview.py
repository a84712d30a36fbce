"""The lanes and curves of a whole run, in a size that does not grow with its steps."""

from collections import defaultdict
from collections.abc import Sequence

from ...traces.format.reader import Stream
from ...traces.sources.trace import Trace
from ..engine.ranks import identify
from ..engine.recording import Recording
from ..engine.run import Run
from ..state.definitions import DefinitionTable
from ..state.exit_status import Ending
from .curves import Curve
from .lanes import Focus, Lane, Spans, StepRanges
from .summary_pass import Group, Quantity, SummaryPass

# Featured ranks have curves of their own. A chart cannot tell more of them apart.
_MAX_FEATURED = 4

# A rank has another lane for each restart.
_MAX_LARGE_LANES = 2 * _MAX_FEATURED

# The limits on spans and step ranges: for each featured rank, and for all the others together.
_FEATURED_SPANS, _OTHER_SPANS = 6_000, 52_000
_FEATURED_STEP_RANGES, _OTHER_STEP_RANGES = 1_024, 12_500

# The other ranks are replayed until their compressed events add up to this many bytes, which bounds
# the time that a page of a thousand ranks takes.
_MAX_BYTES_OF_OTHERS = 16 << 20


class Overview:
    """The data behind the HTML page's timeline and charts.

    The first few ranks in `featured`, and then the lowest ranks, are shown in most detail. `curves`
    is keyed by featured rank, and all other ranks share the curves under None. `learning_rates` are
    those of one featured rank.
    """

    def __init__(self, trace: Trace, featured: Sequence[int], focus: Focus) -> None:
        run = Run(trace)
        self.headers = [recording.header for recording in run.recordings if recording.header]
        self.lanes: list[Lane] = []
        self.curves: dict[int | None, dict[Quantity, Curve]] = defaultdict(
            lambda: defaultdict(Curve)
        )
        self.learning_rates: dict[Group, Curve] = {}
        self._featured = list(dict.fromkeys([*featured, *range(_MAX_FEATURED)]))[:_MAX_FEATURED]
        self._focus = focus
        self._bytes_left = _MAX_BYTES_OF_OTHERS
        self._large_lanes = 0
        streams = run.streams()
        self._processes = len(streams)
        for recording, stream in streams:
            self._add(recording, stream)
        self.lanes.sort(key=lambda lane: (lane.rank, lane.start))

    def _add(self, recording: Recording, stream: Stream) -> None:
        """Add a process's lane, and replay the process unless the budget of bytes is used up."""
        table = DefinitionTable(stream.definitions())
        process = identify(recording, stream, table)
        if process is None:
            return
        rank, start = process.rank, process.first_event_time
        ending = recording.endings.get(stream.number) or Ending()
        end = max(start, ending.ended_at or 0)
        lane = Lane(rank, table, start, end, ending.describe(), ending.failed)
        self.lanes.append(lane)

        is_featured = rank in self._featured
        if not is_featured:
            if stream.size > self._bytes_left:
                return
            self._bytes_left -= stream.size
        spans = min(_FEATURED_SPANS, _OTHER_SPANS // self._processes)
        step_ranges = min(_FEATURED_STEP_RANGES, _OTHER_STEP_RANGES // self._processes)
        if is_featured and self._large_lanes < _MAX_LARGE_LANES:
            self._large_lanes += 1
            spans, step_ranges = _FEATURED_SPANS, _FEATURED_STEP_RANGES
        curves = self.curves[rank if is_featured else None]
        state = process.new_state(table)
        summary = SummaryPass(
            state, lane, curves, Spans(spans, self._focus, table), StepRanges(step_ranges)
        )
        for _ in process.play(state, summary):
            pass
        summary.finish()
        if is_featured and (not self.learning_rates or rank == self._featured[0]):
            self.learning_rates = summary.learning_rates or self.learning_rates
