"""What the memory rules have in common: whether memory killed the process, and how to say it."""

from ....replayer import formatting, torch_errors
from ....replayer.state.calls import Location
from ....replayer.state.exit_status import SIGKILL
from ....replayer.state.memory import CUDA, HOST, LeakSite, MemoryGrowth
from ....replayer.state.training_state import State
from ....replayer.torch_errors import Phrase
from ...engine.findings import Severity
from ...engine.rule import RawEvidence, RawFinding

# A kill is put down to memory if the process was this close to its limit, or had just grown by so
# much: less once it is in its loop, where memory should be level.
_NEAR_LIMIT = 0.9
_SUDDEN_RISE = 128 << 20
_SUDDEN_RISE_AT_START = 1 << 30

NAMES = {HOST: "host memory", CUDA: "CUDA memory"}


def exhausted(state: State) -> str | None:
    """The kind of device whose memory the process died of, if there is evidence of that."""
    ending = state.ending
    if ending.failure is not None:
        found = next(filter(torch_errors.out_of_memory, ending.failure.chain()), None)
        return None if found is None else CUDA if Phrase.CUDA.search(found.message) else HOST
    return HOST if (ending.signal == SIGKILL or ending.vanished) and pressure(state) else None


def pressure(state: State) -> str | None:
    """The evidence that a kill was for memory."""
    ending, limit = state.ending, state.ending.memory_limit
    if ending.kernel_killed:
        return "the kernel reported an out-of-memory kill in its cgroup"
    if limit is not None and ending.last_resident >= _NEAR_LIMIT * limit.limit:
        return f"it held {formatting.size(ending.last_resident)} of the {formatting.size(limit.limit)} allowed"
    series = state.memory.series.get(HOST)
    settled = [size for trip, size in series.points.items() if trip >= 1] if series else []
    rise = min(ending.last_rise, ending.last_resident - settled[0]) if settled else ending.last_rise
    if rise >= (_SUDDEN_RISE if settled else _SUDDEN_RISE_AT_START):
        return f"its memory rose by {formatting.size(rise)} in its last seconds"
    return "its memory was climbing" if state.memory.growth(HOST) else None


def mark_fatal(state: State, diagnosis: RawFinding) -> RawFinding:
    """The process died of what this describes."""
    ending = state.ending
    death = f"raised {formatting.quote(ending.failure)}" if ending.failure else ending.describe()
    place = ending.failure or ending.last_seen or diagnosis.at
    diagnosis.evidence.append(RawEvidence(place, f"the process {death}"))
    diagnosis.severity = Severity.ERROR
    diagnosis.failure, diagnosis.explains_death = ending.failure, True
    return diagnosis


def climb_clue(state: State, device: str, climb: MemoryGrowth, at: Location) -> RawEvidence:
    unit = "batch" if state.data.worker else "step"
    note = (
        f"{NAMES[device]} grew by {formatting.size(climb.rate)} a {unit} from {unit} {climb.start:,} "
        f"to {climb.end:,}, reaching {formatting.size(climb.size)}"
    )
    fullest, allowed = state.memory.fullest_device, state.ending.memory_limit
    limit = (fullest.capacity if fullest else 0) if device == CUDA else allowed and allowed.limit
    if limit and limit > climb.size and exhausted(state) != device:
        last = climb.end + int((limit - climb.size) / climb.rate)
        note += f"; the {formatting.size(limit)} available run out near {unit} {last:,}"
    return RawEvidence(at, note)


def site_clue(state: State, site: LeakSite) -> RawEvidence:
    survivors, unit = site.leak, "batch" if state.data.worker else "step"
    holder = f", held by {survivors.holder}" if survivors.holder else ""
    return RawEvidence(
        site.at, f"{formatting.size(survivors.size)} allocated here each {unit} stays alive{holder}"
    )
