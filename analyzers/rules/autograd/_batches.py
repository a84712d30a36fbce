"""Says which records a backward pass trained on."""

from collections.abc import Iterator, Sequence

from ....replayer.state.batches import Batch
from ....replayer.state.op_window import BackwardPass
from ....replayer.state.training_state import State
from ...engine.rule import RawEvidence

_MAX_INDICES_LISTED = 64


def on_rank(state: State) -> str:
    """Return " on rank 1", or nothing for a process that has no peers."""
    return f" on rank {state.rank}" if (state.world_size or 1) > 1 else ""


def evidence(
    state: State, backward: BackwardPass, shape: Sequence[int] = (), rows: Sequence[int] = ()
) -> Iterator[RawEvidence]:
    """Yield the batch from each loader, and the records in these `rows` of a tensor."""
    for batch in state.batches.of(backward.batches):
        first, last = batch.positions[0], batch.positions[-1]
        which = f"batch {first}" if first == last else f"batches {first} to {last}"
        verb = "came from" if not batch.is_certain else "was"
        note = f"the data{on_rank(state)} {verb} {which} of epoch {batch.epoch}"
        if batch.parts:
            note += f", with the dataset indices {_listed(batch)}"
            loader = state.data.loader(batch.call.event.loader).definition
            note += " of its Subset" if loader and loader.split else ""
        if affected := batch.indices_in(shape, rows):
            note += f"; affected, if the rows keep that order: {', '.join(map(str, affected))}"
        yield RawEvidence(batch.call, note)


def _listed(batch: Batch) -> str:
    indices = [index for part in batch.parts for index in part.indices][:_MAX_INDICES_LISTED]
    more = sum(part.length for part in batch.parts) - len(indices)
    return ", ".join(map(str, indices)) + (f" and {more:,} more" if more > 0 else "")
