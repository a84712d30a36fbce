"""Who is to blame where ranks parted, and how to tell it."""

from ....replayer import formatting
from ....replayer.state.calls import Location
from ....replayer.state.definitions import Stack
from ....traces.records.definitions import Site
from ...engine.rule import RawEvidence
from ._divergence import Parting, Side, where

_SIDES_SHOWN = 4


def who(side: Side) -> str:
    return formatting.ranks(process.rank for process in side.processes)


def did(side: Side) -> str:
    """As in "all_reduce of float32 [4, 8]"."""
    assert side.standing.call is not None
    event = side.standing.call.event
    name = formatting.collective(event.operation)
    if "barrier" in name or not event.shapes:
        return name
    root = f" with root {event.peer}" if event.peer is not None else ""
    return f"{name} of {event.dtype} {list(event.shapes[0])}{root}"


def clues(parting: Parting) -> list[RawEvidence]:
    found = []
    fewest_skips = min(side.standing.skips for side in parting.sides)
    for side in parting.sides[:_SIDES_SHOWN]:
        skipped, extra = side.standing.skipped, side.standing.skips - fewest_skips
        if skipped is not None and extra:
            note = f"on {who(side)}, no backward followed this forward"
            found.append(RawEvidence(skipped, note, side.speaker))
    number = f"as collective {parting.position + 1:,} of the group"
    for side in parting.sides[:_SIDES_SHOWN]:
        call, process = side.standing.call, side.speaker
        if call is not None:
            if call.handling is not None:
                found.append(
                    RawEvidence(
                        call.handling,
                        f"{who(side)} raised {formatting.quote(call.handling)}",
                        process,
                    )
                )
            found.append(RawEvidence(call, f"{who(side)} issued {did(side)} {number}", process))
            stall = process.ending.stall
            if stall is not None and _own_sites(stall.stack)[-1:] != _own_sites(call.stack)[-1:]:
                found.append(RawEvidence(stall, f"{who(side)} then stood here, waiting", process))
        elif (place := where(process)) is not None:
            ending = process.ending
            what = (
                "made its last call here, and finished"
                if ending.script_ended and not ending.failed
                else "stood here"
            )
            found.append(RawEvidence(place, f"{who(side)} {what}, without issuing it", process))
    return found


def shorter_and_longer(parting: Parting) -> tuple[Side, Side] | None:
    """If one side is still training where the other has left its loop."""
    if len(parting.sides) != 2:
        return None
    for longer, shorter in (parting.sides, parting.sides[::-1]):
        if longer.standing.is_training and not shorter.standing.is_training:
            return (shorter, longer) if _has_left(shorter, longer) else None
    return None


def culprit(parting: Parting) -> tuple[Side, Location]:
    """The call that one side made and another skipped, or where the one that never came stands."""
    present = [side for side in parting.sides if side.standing.call is not None]
    for side in present:
        assert side.standing.call is not None
        if side.standing.call.handling is not None:
            return side, side.standing.call.handling
    absent = parting.absent
    if absent is not None and len(present) == 1:
        ending, place = absent.speaker.ending, where(absent.speaker)
        if place is not None and not (ending.script_ended and not ending.failed):
            return absent, place

    def suspicion(side: Side) -> tuple[bool, bool, int, bool, bool]:
        others = [other for other in present if other is not side]
        lines = {(site.file, site.line) for site in _sites(side)}
        is_unshared = any(not lines <= other.speaker.collectives.lines for other in others)
        is_deeper = any(_is_in_another_loop(side, other) for other in others)
        # All else being equal, a rank at a barrier is only waiting for the other.
        acts = "barrier" not in did(side)
        return not side.standing.is_training, is_unshared, -len(side.processes), is_deeper, acts

    side = max(present, key=suspicion)
    assert side.standing.call is not None
    return side, side.standing.call


def _has_left(shorter: Side, longer: Side) -> bool:
    standing, call = shorter.standing, shorter.standing.call
    if call is None:
        return shorter.speaker.ending.script_ended and not shorter.speaker.ending.failed
    if call.handling is not None:
        return False
    if standing.epoch is not None and longer.standing.epoch is not None:
        if longer.standing.epoch > standing.epoch:
            return False
        return standing.is_exhausted or _is_in_another_loop(longer, shorter)
    is_usual = {(s.file, s.line) for s in _sites(shorter)} <= longer.speaker.collectives.lines
    is_last = not any(site.loops for site in _sites(shorter))
    waits_for_all = is_usual or is_last or "barrier" in call.event.operation
    return waits_for_all and _is_in_another_loop(longer, shorter)


def _is_in_another_loop(side: Side, other: Side) -> bool:
    def loops(of: Side) -> set[tuple[str, int]]:
        return {(site.file, line) for site in _sites(of) for line in site.loops}

    return bool(loops(side) - loops(other))


def _sites(side: Side) -> list[Site]:
    return (
        [site for site in side.standing.call.stack if not site.installed]
        if side.standing.call
        else []
    )


def _own_sites(stack: Stack) -> list[tuple[str, int]]:
    return [(site.file, site.line) for site in reversed(stack) if not site.installed]
