import enum
from collections.abc import Iterator
from dataclasses import dataclass

from ....replayer import formatting, torch_errors
from ....replayer.engine.run import Process, Run
from ....replayer.state.calls import Failure, Location
from ....replayer.state.exit_status import INTERRUPTS, SIGKILL, Ending
from ....traces.signals import signal_name
from ...engine import messages
from ...engine.findings import Severity
from ...engine.rule import Documented, RawEvidence, RawFinding

# The supervisor notices a death up to this many microseconds late.
_NOTICE_DELAY = 300_000

_NOWHERE = Location((), 0, 0)


class _Blame(enum.IntEnum):
    """Of the processes that failed together, one with the lowest went first."""

    OWN = 0
    INTERRUPTED = 1
    LOST_PEER = 2
    LAUNCHER = 3


@dataclass
class Crash:
    process: Process
    diagnosis: RawFinding
    consequences: list[tuple[Process, RawEvidence]]


class Crashed(Documented):
    """A process raised or died, and no other rule knows why.

    When one rank fails, the others soon lose their connection to it or are stopped by the
    launcher, and the last traceback on the screen is seldom the first failure. This rule names the
    process that went first, the line and the phase of the step, and lists the rest as consequences.

    Ctrl-C, preemption and a death after the script's last line are notes.

    ## What to do

    Start from the line shown. For a death by signal it is the last call on record. `SIGKILL`
    usually comes from the kernel's out-of-memory killer (see `dmesg`) or from a scheduler. For
    `SIGSEGV` or `SIGABRT`, run again with `PYTHONFAULTHANDLER=1` to get the exact line.

    ## Limits

    A process started by a shell has a known exit status only if it is the shell's last command.
    """

    def __init__(self, run: Run, explained: set[Process]) -> None:
        self._run = run
        self._explained = explained

    def crashes(self) -> Iterator[Crash]:
        """The processes that failed of their own accord, whether or not a rule explains them."""
        for group in self._groups():
            failed = sorted(filter(_counts, group), key=_time)
            blame = {process: self._blame(process, failed) for process in failed}
            least = min(blame.values(), default=_Blame.OWN)
            first = [process for process in failed if blame[process] == least]
            if least is not _Blame.OWN:
                first = first[:1]
            rest = [p for p in failed if p not in first and blame[p] is not _Blame.LAUNCHER]
            for process in first:
                consequences = [(other, _consequence(other)) for other in rest]
                yield Crash(process, _diagnose(process, several=len(group) > 1), consequences)
                rest = []
            if not failed:
                yield from _failed_command(group)

    def _groups(self) -> list[list[Process]]:
        """The ranks of a distributed job fail together, on whichever host they are."""
        distributed = {p.recording for p in self._run.processes if p.world_size > 1}
        if self._run.caveats():
            distributed = set()
        groups: dict[object, list[Process]] = {}
        for process in self._run.processes:
            key = None if process.recording in distributed else process.recording
            groups.setdefault(key, []).append(process)
        return list(groups.values())

    def _blame(self, process: Process, failed: list[Process]) -> _Blame:
        ending = process.ending
        others = [other for other in failed if other is not process]
        if process in self._explained:
            return _Blame.OWN
        if process.rank is None and any(_started(process, other) for other in others):
            return _Blame.LAUNCHER
        if _was_interrupted(process):
            late = any(_time(other) < _time(process) - _NOTICE_DELAY for other in others)
            return _Blame.LOST_PEER if late else _Blame.INTERRUPTED
        earlier = [o for o in others if o.rank is not None and _time(o) < _time(process)]
        if ending.failure is not None:
            original = _original(ending.failure)
            waited = torch_errors.waited_for_peer(original) and earlier
            return _Blame.LOST_PEER if torch_errors.lost_peer(original) or waited else _Blame.OWN
        # Launchers and watchdogs kill the ranks that are left.
        peers = (
            [other for other in earlier if not _lost_peer(other)] if process.world_size > 1 else []
        )
        return _Blame.LOST_PEER if peers else _Blame.OWN


def _counts(process: Process) -> bool:
    """A helper that fails while the command succeeds was allowed to."""
    end = process.recording.end
    if process.data.worker is not None and process.ending.signal in INTERRUPTS:
        return False  # as its loader ends it
    return process.ending.failed and (process.rank is not None or end is None or end.status != 0)


def _time(process: Process) -> int:
    ending = process.ending
    return _original(ending.failure).time if ending.failure else ending.ended_at or 0


def _started(launcher: Process, other: Process) -> bool:
    if launcher.definition is None or other.definition is None:
        return True
    return other.rank is not None or other.definition.parent == launcher.definition.pid


def _original(failure: Failure) -> Failure:
    """Cleaning up after one error often raises another. The first that ended a call counts."""
    chain = failure.chain()
    lost_in_cleanup = len(chain) > 1 and torch_errors.lost_peer(failure)
    if lost_in_cleanup:
        return next((earlier for earlier in chain if not torch_errors.lost_peer(earlier)), failure)
    return failure


def _lost_peer(process: Process) -> bool:
    failure = process.ending.failure
    return failure is not None and torch_errors.lost_peer(_original(failure))


def _was_interrupted(process: Process) -> bool:
    ending = process.ending
    if ending.failure is not None:
        return any(map(torch_errors.interrupted, ending.failure.chain()))
    if ending.script_ended and ending.signal is not None:
        return ending.signal in INTERRUPTS
    # A job that is told to stop may exit by itself, or be killed when it is slow to.
    told_to_stop = any(number in INTERRUPTS for number in process.recording.signals)
    return ending.signal in INTERRUPTS or (told_to_stop and ending.signal in (None, SIGKILL))


def _last_place(ending: Ending) -> Location:
    if ending.failure is not None and ending.failure.stack:
        return _original(ending.failure)
    return ending.exit_call or ending.last_seen or _NOWHERE


def _when(process: Process) -> str:
    ending = process.ending
    if process.rank is None:
        return "before training began"
    if ending.failure is not None:
        call = _original(ending.failure).raised_in
    else:
        call = max(ending.open_calls, key=lambda call: call.order, default=None)
    phase = messages.phase(call)
    return f"in {phase} of step {process.steps}" if phase else f"in step {process.steps}"


def _consequence(process: Process) -> RawEvidence:
    ending = process.ending
    what = f"lost its connection {_when(process)}" if _lost_peer(process) else ending.describe()
    return RawEvidence(_last_place(ending), f"{process.name} then {what}")


def _diagnose(process: Process, several: bool) -> RawFinding:
    ending, place = process.ending, _last_place(process.ending)
    who = process.name if several and process.rank is not None else "the job"
    if _was_interrupted(process):
        cause = ending.signal or next(iter(process.recording.signals), None)
        message = f"{who} was interrupted {_when(process)}"
        clue = RawEvidence(
            place, f"it was here when {signal_name(cause) if cause else 'it'} was received"
        )
        if cause is None:
            clue = RawEvidence(place, "it was here when it was told to stop")
        return RawFinding(Severity.NOTE, message, place, [clue], "nothing, if it was meant to stop")
    if ending.failure is not None:
        return _diagnose_exception(process, who, _original(ending.failure))
    if ending.script_ended and ending.signal is not None:
        clue = RawEvidence(place, "this was its last call, and the script then ran to its end")
        fix = "training is unharmed; destroy the process group and stop other threads before exit"
        return RawFinding(Severity.NOTE, f"{who} {ending.describe()}", place, [clue], fix)
    if ending.exit_call is not None:
        clues = [RawEvidence(place, f"sys.exit({ending.exit_status}) was called")]
        fix = "see why the job chose to exit here"
    else:
        state = "never returned" if place in ending.open_calls else "is the last on record"
        clues = [RawEvidence(place, f"this call {state}")]
        fix = _fix_for_death(ending)
    if ending.signal == SIGKILL and ending.last_resident:
        clues.append(
            RawEvidence(place, f"its resident memory was {formatting.size(ending.last_resident)}")
        )
    message = f"{who} {ending.describe()} {_when(process)}"
    return RawFinding(Severity.ERROR, message, place, clues, fix)


def _diagnose_exception(process: Process, who: str, failure: Failure) -> RawFinding:
    clues = [
        RawEvidence(earlier, f"raised {formatting.quote(earlier)}")
        for earlier in failure.chain()[::-1]
    ]
    fix = "start from the exception at this line"
    if torch_errors.lost_peer(failure) or torch_errors.waited_for_peer(failure):
        fix = "look at the other ranks: one of them died, left early or never got here"
    elif torch_errors.out_of_memory(failure):
        fix = "lower the batch size, or free what the step keeps alive"
    message = f"{who} failed {_when(process)} with {formatting.quote(failure)}"
    return RawFinding(Severity.ERROR, message, failure, clues, fix, failure=failure)


def _fix_for_death(ending: Ending) -> str:
    if ending.signal == SIGKILL:
        return "look in `dmesg` or the scheduler's log for who sent it; often memory ran out"
    if ending.signal is not None or ending.vanished:
        return "run again with PYTHONFAULTHANDLER=1 to get the exact line"
    return "look at the job's own output for why it exited"


def _failed_command(group: list[Process]) -> Iterator[Crash]:
    """Every process that trained finished, and yet the command failed."""
    last = next((process for process in reversed(group) if process.rank is not None), None)
    end = last.recording.end if last is not None else None
    if last is not None and end is not None and end.status != 0 and last.ending.script_ended:
        place = _last_place(last.ending)
        message = f"training finished, but the command around it ended with status {end.status}"
        clues = [RawEvidence(place, "this was the last call of the training")]
        fix = "look at the command's own output"
        yield Crash(last, RawFinding(Severity.NOTE, message, place, clues, fix), [])
