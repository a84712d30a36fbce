"""Finds memory that is not given back."""

from collections.abc import Iterator

from ....replayer import formatting
from ....replayer.state.calls import Location
from ....replayer.state.memory import HOST, MIN_LEAKED_FRACTION, LeakSite, MemoryGrowth
from ....traces.records import events
from ...engine import messages
from ...engine.facts import Fact
from ...engine.findings import Severity
from ...engine.rule import RawFinding, Rule
from . import _messages

# Few runs are longer. Growth that the memory can take for so many more steps gets a note.
_HARMLESS_STEPS = 1_000_000

# The host's allocator takes about so long to reach its working size.
_WARM_UP_ITERATIONS = 32

# The lines that leak the most are shown, if each accounts for this fraction of the growth rate.
_MAX_SITES_SHOWN = 2
_MIN_SITE_FRACTION = 0.05


class Growth(Rule):
    """Memory use keeps growing, step by step or in stairs, and does not level off.

    Something keeps a little of each step: an unbounded cache, a hook that is registered again and
    again, `itertools.cycle` over a loader, or a reference cycle. The job then dies hours later, at
    an unrelated line. When the recorder sees memory grow, it tracks the allocations of two steps,
    or looks for the container that grows. The finding says when memory will be full, and names the
    holder, the line that stores into it, and the line whose allocations stay alive.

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

    - A buffer that is still filling when the run ends looks like a leak, so this is a warning
      unless the job ran out of memory.
    - A container that has a maximum length, or has begun to drop items, is reported as a note. So
      is growth of host memory that no live allocation accounts for, and growth that leaves room for
      a million more steps.
    - Growth must exceed 8 MiB on the host, or 1 MiB on a device. What is kept only now and then,
      as in evaluation, has no allocating line.
    - The storing line is searched for in the job's source by the holder's name, and is given only
      if all that fit are in one function.
    - Under `torch.compile`, tensors cannot be traced to the line that allocated them.
    """

    needs = (Fact.MEMORY,)
    explains = ("memory/out-of-memory",)

    def why_not_applicable(self) -> str | None:
        is_long = any(series.can_show_growth for series in self.state.memory.series.values())
        return None if is_long else "the run has too few steps to show a trend"

    def conclude(self) -> Iterator[RawFinding]:
        for device in self.state.memory.device_types:
            if (found := self.state.memory.growth(device)) is None:
                continue
            growth, sites = found[0], _significant_sites(found[1], found[0])
            may_be_warming_up = device == HOST and growth.end < _WARM_UP_ITERATIONS and not sites
            if may_be_warming_up and _messages.exhausted_device(self.state) != device:
                self.cannot_tell("host memory rose, as it may in a job's first steps")
            else:
                yield self._describe(device, growth, sites)

    def _describe(self, device: str, growth: MemoryGrowth, sites: list[LeakSite]) -> RawFinding:
        state = self.state
        largest = sites[0] if sites else None
        fallback = state.last.get(events.Forward) or state.ending.last_seen
        lines = (largest.keeper, largest.at, fallback) if largest else (fallback,)
        blamed = next((each for each in lines if each and each.stack), messages.UNKNOWN_LOCATION)
        at = Location(blamed.stack, growth.start, 0)
        evidence = [each for site in sites for each in _messages.leak_evidence(state, site)]
        evidence.append(_messages.growth_evidence(state, device, growth, at))
        whose = "a loader worker's " if state.data.worker else ""
        rate = f"{formatting.size(growth.rate)} a {_messages.iteration_unit(state)}"
        message = f"{whose}{_messages.memory_name(state, device)} grows by {rate}"
        steps_left = _messages.steps_until_full(state, device, growth)
        if steps_left is not None:
            message += (
                f", and at that rate is full in about {_messages.iterations(state, steps_left)}"
            )
        if largest is None:
            # A device's counter covers only live tensors, so fragmentation cannot explain this.
            is_leak = device != HOST
            fix = "look for what each step keeps, in Python or in a native library"
        else:
            is_leak = not largest.leak.bounded
            fix = "let go of it when the step is over, or bound what holds it"
            if largest.leak.holder:
                message += f"; it is held by {largest.leak.holder}"
            if largest.leak.view_size:
                fix = "keep a clone() of the view, or a copy() of an array's, and not the view"
        is_leak &= (steps_left or 0) < _HARMLESS_STEPS
        severity = Severity.WARNING if is_leak else Severity.NOTE
        finding = RawFinding(severity, message, at, evidence, fix)
        is_fatal = _messages.exhausted_device(state) == device
        return _messages.mark_fatal(state, finding) if is_fatal else finding


def _significant_sites(sites: list[LeakSite], growth: MemoryGrowth) -> list[LeakSite]:
    """Return the largest leaks, or none if all leaks together explain too little of the growth."""
    if sum(site.leak.size for site in sites) < MIN_LEAKED_FRACTION * growth.rate:
        return []
    min_size = _MIN_SITE_FRACTION * growth.rate
    large = [
        site for site in sites if (site.at.stack or site.leak.holder) and site.leak.size >= min_size
    ]
    return large[:_MAX_SITES_SHOWN]
