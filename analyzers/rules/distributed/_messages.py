"""Describes a divergence: the phrases and the evidence that its findings share."""

from collections.abc import Iterator

from ....replayer import formatting
from ....replayer.engine.run import Process
from ....replayer.state.calls import Location
from ....replayer.state.definitions import Stack
from ....traces.records.definitions import Site
from ...engine import endings
from ...engine.rule import RawEvidence
from . import _waiting
from ._divergence import Divergence, Side

_MAX_SIDES_SHOWN = 4
_MAX_DECISIONS_SHOWN = 3


def ranks(side: Side) -> str:
    """Name the ranks of a side, as in "ranks 0-2"."""
    return formatting.ranks(process.rank for process in side.processes)


def collective(side: Side) -> str:
    """Describe the collective that a side issued, as in "all_reduce of float32 [4, 8]"."""
    assert side.call is not None
    event = side.call.event
    name = formatting.collective(event.operation)
    if "barrier" in name or not event.shapes:
        return name
    root = f" with root {event.peer}" if event.peer is not None else ""
    return f"{name} of {event.dtype} {list(event.shapes[0])}{root}"


def evidence(divergence: Divergence) -> list[RawEvidence]:
    """List what each side did."""
    shown = divergence.sides[:_MAX_SIDES_SHOWN]
    return [each for side in shown for each in _side_evidence(side, divergence.position)]


def decisions(sites: list[Site], at: Location, process: Process) -> list[RawEvidence]:
    """List the statements at which the ranks can have parted."""
    notes = ["the ranks can part here", *["or here"] * (_MAX_DECISIONS_SHOWN - 1)]
    pairs = zip(sites, notes, strict=False)
    return [RawEvidence(Location((s,), at.step, at.order), note, process) for s, note in pairs]


def waits(processes: list[Process]) -> str:
    """Say who waited, where and for how long, as in "; rank 0 waited 8 s at train.py:12"."""
    ending = processes[0].ending
    seconds, at = (
        _waiting.seconds_waited(processes[0]),
        ending.failure or endings.blocked_at(ending),
    )
    if seconds is None or seconds < 1 or at is None or (line := _user_line(at.stack)) is None:
        return ""
    who = formatting.ranks(process.rank for process in processes)
    return f"; {who} waited {formatting.duration(seconds)} at {line[0]}:{line[1]}"


def _side_evidence(side: Side, position: int) -> Iterator[RawEvidence]:
    call, process, who = side.call, side.representative, ranks(side)
    if call is None:
        if (location := endings.blocked_at(process.ending)) is not None:
            finished = endings.finished(process.ending)
            what = "made its last call here, and finished" if finished else "was at this line"
            yield RawEvidence(location, f"{who} {what}, without issuing it", process)
        return
    if call.handling is not None:
        yield RawEvidence(call.handling, f"{who} raised {formatting.quote(call.handling)}", process)
    note = f"{who} issued {collective(side)} as collective {position + 1:,} of the group"
    yield RawEvidence(call, note, process)
    stall = process.ending.stall
    if stall is not None and _user_line(stall.stack) != _user_line(call.stack):
        yield RawEvidence(stall, f"{who} then waited here", process)


def _user_line(stack: Stack) -> tuple[str, int] | None:
    """Return the file and line of the innermost frame that is not in an installed library."""
    return next(((site.file, site.line) for site in stack if not site.installed), None)
