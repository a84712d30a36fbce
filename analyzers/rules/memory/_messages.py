"""What the memory rules share: whether the process ran out of memory, and their evidence."""

from ....replayer import formatting, torch_errors
from ....replayer.state.calls import Failure, Location
from ....replayer.state.exit_status import SIGKILL
from ....replayer.state.memory import HOST, LeakSite, MemoryGrowth
from ....replayer.state.training_state import State
from ....replayer.torch_errors import Phrase
from ...engine.findings import Severity
from ...engine.rule import RawEvidence, RawFinding

# A SIGKILL is attributed to memory if the process had reached this fraction of its limit, or had
# just grown by this many bytes. Less growth is needed in the loop, where memory should be level.
_NEAR_LIMIT_FRACTION = 0.9
_MIN_SUDDEN_RISE_IN_LOOP = 128 << 20
_MIN_SUDDEN_RISE_AT_START = 1 << 30


def memory_name(state: State, device: str) -> str:
    if device == HOST:
        return "host memory"
    return f"{'ROCm' if device == 'cuda' and is_rocm(state) else device.upper()} memory"


def is_rocm(state: State) -> bool:
    """Return whether what torch calls a `cuda` device is AMD's."""
    failure = oom_failure(state)
    is_named = failure is not None and _device_named_by(failure) == "HIP"
    return is_named or "rocm" in state.definitions.libraries.get("torch", "")


def _device_named_by(failure: Failure) -> str | None:
    found = Phrase.DEVICE_NAME.search(failure.message)
    return found[0] if found else None


def exhausted_device(state: State) -> str | None:
    """Return the type of device, if there is evidence that the process died for lack of memory."""
    ending = state.ending
    if ending.failure is None:
        was_killed = ending.signal == SIGKILL or ending.vanished
        return HOST if was_killed and oom_kill_reason(state) else None
    if (failure := oom_failure(state)) is None:
        return None
    name = _device_named_by(failure) or HOST
    return "cuda" if name == "HIP" else name.lower()


def oom_failure(state: State) -> Failure | None:
    """Return the out-of-memory error that ended the process, or led to the error that did."""
    chain = state.ending.failure.chain() if state.ending.failure else []
    return next(filter(torch_errors.out_of_memory, chain), None)


def oom_kill_reason(state: State) -> str | None:
    """Return a reason to think that a killed process was killed for its memory use, if any."""
    ending, limit = state.ending, state.ending.memory_limit
    if ending.kernel_killed:
        return "the kernel reported an out-of-memory kill in its cgroup"
    if limit is not None and ending.last_resident >= _NEAR_LIMIT_FRACTION * limit.limit:
        used, allowed = formatting.size(ending.last_resident), formatting.size(limit.limit)
        return f"it held {used} of the {allowed} allowed"
    series = state.memory.series.get(HOST)
    points = series.points.items() if series else ()
    after_first_step = next((size for iteration, size in points if iteration >= 1), None)
    rise, min_rise = ending.last_rise, _MIN_SUDDEN_RISE_AT_START
    if after_first_step is not None:
        # In a short run the last seconds include start-up, whose growth must not count.
        rise = min(rise, ending.last_resident - after_first_step)
        min_rise = _MIN_SUDDEN_RISE_IN_LOOP
    if rise >= min_rise:
        return f"its memory rose by {formatting.size(rise)} in its last seconds"
    return "its memory was climbing" if state.memory.growth(HOST) else None


def mark_fatal(state: State, finding: RawFinding) -> RawFinding:
    """Make the finding an error that explains the death of the process, and return it."""
    ending = state.ending
    death = f"raised {formatting.quote(ending.failure)}" if ending.failure else ending.describe()
    at = ending.failure or ending.last_seen or finding.at
    finding.evidence.append(RawEvidence(at, f"the process {death}"))
    finding.severity = Severity.ERROR
    finding.failure, finding.explains_death = ending.failure, True
    return finding


def iteration_unit(state: State) -> str:
    """Return what growth is measured against. A DataLoader worker has batches, but no steps."""
    return "batch" if state.data.worker else "step"


def growth_evidence(state: State, device: str, growth: MemoryGrowth, at: Location) -> RawEvidence:
    """Describe how fast memory grew and, unless it already has, when it would run out."""
    unit = iteration_unit(state)
    note = (
        f"{memory_name(state, device)} grew by {formatting.size(growth.rate)} a {unit} "
        f"from {unit} {growth.start:,} to {growth.end:,}, reaching {formatting.size(growth.size)}"
    )
    if (left := steps_until_full(state, device, growth)) is not None:
        limit = formatting.size(_capacity(state, device) or 0)
        note += f"; the {limit} available run out near {unit} {growth.end + left:,}"
    return RawEvidence(at, note)


def steps_until_full(state: State, device: str, growth: MemoryGrowth) -> int | None:
    """Return None if the limit is not known, or has been reached."""
    limit = _capacity(state, device)
    has_room = limit and limit > growth.size and exhausted_device(state) != device
    return int((limit - growth.size) / growth.rate) if limit and has_room else None


def iterations(state: State, count: int) -> str:
    """Round a forecast to two digits, as in "1,200 steps"."""
    unit = iteration_unit(state)
    return formatting.plural(int(float(f"{count:.2g}")), unit, "batches" * (unit == "batch"))


def leak_evidence(state: State, site: LeakSite) -> list[RawEvidence]:
    """Describe the line whose allocations stay alive, and the one that keeps them."""
    leak, unit, evidence = site.leak, iteration_unit(state), []
    size = formatting.size(leak.size)
    view = f"a view of {formatting.size(leak.view_size)} keeps all of its base alive"
    if site.at.stack:
        holder = f", held by {leak.holder}" if leak.holder and not site.keeper.stack else ""
        evidence.append(
            RawEvidence(site.at, f"{size} allocated here each {unit} stays alive{holder}")
        )
    if site.keeper.stack:
        note = f"this line keeps it, held by {leak.holder}"
        evidence.append(RawEvidence(site.keeper, note))
    if leak.view_size and evidence:
        evidence.append(RawEvidence(evidence[-1].at, view))
    return evidence


def _capacity(state: State, device: str) -> int | None:
    if device != HOST:
        fullest = state.memory.fullest_device
        return fullest.capacity if fullest else None
    limit = state.ending.memory_limit
    return limit.limit if limit else None
