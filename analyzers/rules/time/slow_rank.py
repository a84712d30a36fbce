"""Finds a rank that the others wait for in step after step."""

from collections import defaultdict
from collections.abc import Iterator

from ....replayer import formatting
from ....replayer.engine.run import Process
from ....replayer.state.timing import Phase, Place
from ....replayer.step_times import RankTimes, median
from ...engine.facts import Fact
from ...engine.rule import RawEvidence, RawFinding, RunRule
from . import _loss

# A rank is slow if it comes last by this share of the step, in this share of the steps.
_LATENESS, _FREQUENCY = 0.2, 0.75
_WARNING_LATENESS, _WARNING_FREQUENCY = 0.5, 0.9

_MAX_PEERS_COMPARED = 16


class SlowRank(RunRule):
    """One rank is slower than the others, which wait for it in nearly every step.

    Ranks that reduce their gradients move at the pace of the slowest. The finding names that rank,
    and the phase and line in which it loses the time. `tracerec time` shows every rank's split.

    It is a warning if the others wait for half of nine steps in ten, and for a minute in all.

    ## Example

    ```python
    if rank == 0:
        write_images(batch)  # in every step
    ```

    Use instead:

    ```python
    if rank == 0 and step % 500 == 0:
        write_images(batch)
    ```

    ## Limits

    - Only ranks that share a data-parallel group are compared. Two that are equally slow, or a
      different one in each step, show only in `tracerec time`.
    - Times are the host's. On a device, only a rank with slow data loading is reported, as a note,
      and a slow device cannot be seen.
    """

    needs = (Fact.COLLECTIVES, Fact.UPDATES)
    explains = ("time/slow-loader",)

    def why_not_applicable(self) -> str | None:
        members = [process for group in self.data_parallel_groups() for process in group]
        if not members:
            return super().why_not_applicable() or "no ranks reduced their gradients together"
        return _loss.why_too_short(members)

    def check(self) -> Iterator[tuple[Process, RawFinding]]:
        for group in self.data_parallel_groups():
            if any(process.uses_device for process in group):
                self.cannot_tell(_loss.HOST_TIME)
            slow, peers = None, list[RankTimes]()
            for times in _loss.timed(self, group):
                if _is_late(times, _LATENESS, _FREQUENCY):
                    slow = times
                elif len(peers) < _MAX_PEERS_COMPARED:
                    peers.append(times)
            if slow and peers and (finding := _describe(slow, peers)):
                finding.involves = group
                yield slow.process, finding


def _is_late(times: RankTimes, lateness: float, frequency: float) -> bool:
    late = sum(each.lateness >= lateness * each.duration > 0 for each in times.samples)
    return late >= frequency * len(times.samples)


def _describe(slow: RankTimes, peers: list[RankTimes]) -> RawFinding | None:
    process, lateness = slow.process, median(each.lateness for each in slow.samples)
    own, usual = _by_line(slow), [_by_line(peer) for peer in peers]
    typical = {key: median(each[key][0] for each in usual) for key in own}
    key = max(own, key=lambda key: own[key][0] - typical[key])
    seconds, place = own[key]
    if place is None or not _loss.counts(lateness, process):
        return None
    if process.uses_device and place.phase is not Phase.DATA:
        return None  # the host may only be waiting for its device, while the others run ahead
    at, peer, time = _loss.locate(place, slow.samples[0].step), peers[0], formatting.seconds
    is_steady = _is_late(slow, _WARNING_LATENESS, _WARNING_FREQUENCY)
    waiting = f"{peer.process.name} waits {time(peer.median(Phase.PEERS))} for its peers"
    return RawFinding(
        _loss.severity(lateness, process, is_steady),
        f"{process.name} comes {time(lateness)} late in a step of {time(slow.median())}"
        f"{_loss.clock_of(process)}, because of {_loss.describe(place)}",
        at,
        [
            RawEvidence(at, f"this takes {time(seconds)}, and {time(typical[key])} on the others"),
            RawEvidence(
                _loss.locate(peer.main_place(Phase.BACKWARD), at.step), waiting, peer.process
            ),
        ][: 1 if process.uses_device else 2],
        "find what only this rank does there, or what differs on its host: storage, load or data",
    )


def _by_line(times: RankTimes) -> dict[object, tuple[float, Place | None]]:
    """Return the median time at each place, under a key that is the same on every rank."""
    found: dict[object, tuple[float, Place | None]] = defaultdict(lambda: (0, None))
    for place in dict.fromkeys(place for each in times.samples for place in each.places):
        if place.phase is not Phase.PEERS:
            key = (place.phase, *[(site.file, site.line) for site in place.stack])
            found[key] = (found[key][0] + times.at(place), place)
    return found
