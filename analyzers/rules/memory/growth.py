from collections.abc import Iterator

from ....replayer import formatting
from ....replayer.state.calls import Location
from ....replayer.state.memory import CUDA, HOST, LeakSite, MemoryGrowth
from ....traces.records import events
from ...engine.findings import Severity
from ...engine.rule import RawFinding, Rule
from . import _messages

# Resident memory also grows by fragmentation and by pages touched for the first time. It counts as
# a leak if allocations that stay alive make up this share of the rate.
_SHARE_EXPLAINED = 0.25

_SITES_SHOWN = 2
_SHARE_SHOWN = 0.05


class Growth(Rule):
    """Live memory grows with every step and does not level off.

    Something keeps a little of each step: a cache with no bound, a hook that is registered again,
    `itertools.cycle` over a loader, a reference cycle. The job dies hours later at an innocent
    line. When memory climbs, the recorder watches two steps' allocations and searches for what
    holds those that survive.

    ## Example

    ```python
    for batch in itertools.cycle(loader):
        ...
    ```

    Use instead:

    ```python
    while True:
        for batch in loader:
            ...
    ```

    ## Limits

    A buffer that is still filling when the run ends looks the same, so this is a warning unless the
    run died of it. One that has a maximum length or has begun to drop items gets a note, and so
    does host memory that no live allocation accounts for. Under torch.compile, tensors cannot be
    traced to their line.
    """

    probes = ("memory",)
    reads_gradients = False
    explains = ("memory/out-of-memory",)

    def why_not_applicable(self) -> str | None:
        if not self.state.memory.series:
            return "memory was not sampled"
        return None if self.state.step else "no optimizer stepped"

    def conclude(self) -> Iterator[RawFinding]:
        for device in (CUDA, HOST):
            if (found := self.state.memory.growth(device)) is not None:
                yield self._describe(device, *found)

    def _describe(self, device: str, climb: MemoryGrowth, sites: list[LeakSite]) -> RawFinding:
        state = self.state
        is_explained = sum(site.leak.size for site in sites) >= _SHARE_EXPLAINED * climb.rate
        sites = [s for s in sites if s.at.stack and s.leak.size >= _SHARE_SHOWN * climb.rate]
        sites = sites[:_SITES_SHOWN] if is_explained else []
        fallback = state.last.get(events.Forward) or state.ending.last_seen or Location((), 0, 0)
        at = Location((sites[0].at if sites else fallback).stack, climb.start, 0)
        clues = [_messages.site_clue(state, site) for site in sites]
        clues.append(_messages.climb_clue(state, device, climb, at))
        whose, unit = ("a loader worker's ", "batch") if state.data.worker else ("", "step")
        message = (
            f"{whose}{_messages.NAMES[device]} grows by {formatting.size(climb.rate)} a {unit}"
        )
        holder = sites[0].leak.holder if sites else ""
        message += f", held by {holder}" if holder else ""
        is_sure = (bool(sites) and not sites[0].leak.bounded) or (device == CUDA and not sites)
        fix = "let go of it when the step is over, or bound what holds it"
        if not sites:
            fix = "look for what each step keeps, in Python or in a native library"
        diagnosis = RawFinding(
            Severity.WARNING if is_sure else Severity.NOTE, message, at, clues, fix
        )
        is_fatal = _messages.exhausted(state) == device
        return _messages.mark_fatal(state, diagnosis) if is_fatal else diagnosis
