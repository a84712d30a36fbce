"""A picture of a whole run, whose size depends on neither its steps nor its ranks."""

from collections import defaultdict
from collections.abc import Sequence

from ...traces.format.reader import Stream
from ...traces.sources.trace import Trace
from ..engine.ranks import identify
from ..engine.run import Recording, Run
from ..state.definitions import DefinitionTable
from ..state.exit_status import Ending
from .curves import Curve
from .lanes import Focus, Lane, Spans, StepRanges
from .summary_pass import Group, Quantity, SummaryPass

# Featured ranks have curves of their own, and as many as a chart can tell apart.
_MAX_FEATURED = 4

# A rank has another lane for each restart.
_MAX_LARGE_LANES = 2 * _MAX_FEATURED

# Spans and stretches: for each featured rank, and for all the others together.
_FEATURED_SPANS, _OTHER_SPANS = 6_000, 52_000
_FEATURED_STRETCHES, _OTHER_STRETCHES = 1_024, 12_500

# The other ranks are read until their compressed events add up to this: some 40 seconds of work.
_MAX_BYTES_OF_OTHERS = 32 << 20


class Overview:
    """The first few of the ranks in `featured`, and then the lowest, are shown in most detail.

    `curves` are by featured rank, and all other ranks share those under None. `rates` are those of
    one featured rank.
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
        catalog = DefinitionTable(stream.definitions())
        process = identify(recording, stream, catalog)
        if process is None:
            return
        rank, start = process.rank, process.first_event_time
        ending = recording.endings.get(stream.number) or Ending()
        end = max(start, ending.ended_at or 0)
        lane = Lane(rank, catalog, start, end, ending.describe(), ending.failed)
        self.lanes.append(lane)

        is_featured = rank in self._featured
        if not is_featured:
            if stream.size > self._bytes_left:
                return
            self._bytes_left -= stream.size
        spans = min(_FEATURED_SPANS, _OTHER_SPANS // self._processes)
        stretches = min(_FEATURED_STRETCHES, _OTHER_STRETCHES // self._processes)
        if is_featured and self._large_lanes < _MAX_LARGE_LANES:
            self._large_lanes += 1
            spans, stretches = _FEATURED_SPANS, _FEATURED_STRETCHES
        curves = self.curves[rank if is_featured else None]
        state = process.new_state(catalog)
        summary = SummaryPass(
            state, lane, curves, Spans(spans, self._focus, catalog), StepRanges(stretches)
        )
        for _ in process.play(state, summary):
            pass
        summary.finish()
        if is_featured and (not self.learning_rates or rank == self._featured[0]):
            self.learning_rates = summary.learning_rates or self.learning_rates
