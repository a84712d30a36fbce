"""Works out which batches each backward pass trained on, and keeps their dataset indices.

A trace shows when batches were drawn and when backward ran, and not which went into which. Mostly
that is plain: one draw, then one backward. A loop may also draw a step's batches all at once, and
then take them in turn. And a prefetcher draws the next batch before it hands over the current one,
which looks just like a loop that skipped its first batch.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ...traces.records import events
from .. import frameworks
from ..bounded_dict import BoundedDict
from .calls import Call
from .dataloaders import LoaderEpoch

_MAX_BATCHES_KEPT = 16_384

# A loop that begins further into its data is resuming, and not prefetching.
_MAX_PREFETCH = 4

# More batches than this for one backward, or the other way round, and the two are not related.
_MAX_RATIO = 8


@dataclass(eq=False, slots=True)
class _Round:
    """An epoch's batches from `start` to before `stop`, and how many backward passes followed."""

    call: Call[events.Batch]
    epoch: LoaderEpoch
    start: int
    stop: int
    ahead: int  # the batches that a library is known to hold back
    first: "_Round | None"  # the epoch's first round, if that is another
    passes: int = 0

    @property
    def positions(self) -> range:
        return range(self.start, self.stop)


class BatchUse(NamedTuple):
    """The backward pass with this number among those of a round."""

    round: _Round
    number: int


class Batch(NamedTuple):
    """What a backward pass trained on. Unless it `is_certain`, these are only the candidates.

    `parts` is empty if the indices were not recorded.
    """

    call: Call[events.Batch]
    epoch: int
    positions: range
    is_certain: bool
    parts: list[events.BatchIndices]

    def indices_in(self, shape: Sequence[int], rows: Sequence[int]) -> list[int]:
        """Return the records behind some rows of a tensor, if its rows can only be the batch's."""
        if not self.is_certain or not self.parts:
            return []
        _, _, _, indices, length = self.parts[0]
        # A sequence's positions may come first, and be as many as the records.
        is_batch_first = list(shape[:1]) == [length] and (len(shape) < 3 or shape[1] != length)
        is_telling = is_batch_first and len(rows) < min(length, events.MAX_NON_FINITE_ROWS)
        return [indices[row] for row in rows if 0 <= row < len(indices)] if is_telling else []


class Batches:
    def __init__(self) -> None:
        self._indices: BoundedDict[tuple[int, ...], events.BatchIndices] = BoundedDict(
            _MAX_BATCHES_KEPT
        )
        # The loaders that the current work was drawn from, each with its last call and its epoch.
        self._sources: dict[int, tuple[Call[events.Batch], LoaderEpoch]] = {}
        self._rounds: dict[int, _Round] = {}
        self._is_in_use = False
        self._used = 0  # the order of the last draw before the last backward

    def on_batch(self, call: Call[events.Batch], epoch: LoaderEpoch | None) -> None:
        if self._is_in_use:
            # A batch that was drawn for training may wait while the job validates.
            waiting = [id for id, (drawn, _) in self._sources.items() if drawn.order > self._used]
            self._sources = {id: self._sources[id] for id in waiting if id in self._rounds}
            self._is_in_use = False
        if epoch is not None:
            self._sources[call.event.loader] = (call, epoch)

    def on_use(self) -> None:
        """Note a forward or a backward, after which any further draw is for other work."""
        self._is_in_use = True

    def on_indices(self, event: events.BatchIndices) -> None:
        self._indices[event[:3]] = event

    def on_backward(self) -> list[BatchUse]:
        uses = []
        for loader, (call, epoch) in self._sources.items():
            self._used = max(self._used, call.order)
            is_over = epoch.ended or len(self._sources) > 1
            if is_over and epoch.evaluates and epoch.first_trained is None:
                continue
            if epoch.ended and len(self._sources) > 1:
                continue
            last = self._rounds.get(loader)
            if last is not None and last.epoch is not epoch:
                last = None
            ahead = last.ahead if last else frameworks.batches_read_ahead(call.stack)
            stop = epoch.taken + 1 - (0 if epoch.ended else ahead)
            if last is None or stop > last.stop:
                start, first = last.stop if last else 1, last and (last.first or last)
                last = self._rounds[loader] = _Round(call, epoch, start, stop, ahead, first)
            uses.append(BatchUse(last, last.passes))
            last.passes += 1
        return uses

    def of(self, uses: list[BatchUse]) -> list[Batch]:
        """Return the batch from each loader. Ask once the replay is over."""
        return [batch for use in uses if (batch := self._batch(*use)) is not None]

    def _batch(self, round: _Round, number: int) -> Batch | None:
        positions, first = round.positions, round.first or round
        if round.passes == len(positions):
            positions = positions[number : number + 1]
        if not positions or max(len(positions), round.passes / len(round.positions)) > _MAX_RATIO:
            return None
        is_certain = len(positions) == 1
        unused = len(first.positions) - first.passes
        if 0 < unused <= _MAX_PREFETCH and len(round.positions) < len(first.positions):
            positions, is_certain = range(max(1, positions.start - unused), positions.stop), False
        epoch = round.epoch
        key = (round.call.event.loader, epoch.indices.number if epoch.indices else 0)
        parts = [part for p in positions if (part := self._indices.get((*key, p))) is not None]
        is_whole = len(parts) == len(positions)
        return Batch(round.call, epoch.number, positions, is_certain, parts if is_whole else [])
