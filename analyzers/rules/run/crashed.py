import enum
from collections.abc import Container, Iterator

from ....replayer import formatting, torch_errors
from ....replayer.engine.run import Process, Run
from ....replayer.state.calls import Failure, Location
from ....replayer.state.exit_status import INTERRUPTS, SIGKILL, Ending
from ....traces.signals import signal_name
from ...engine import endings, messages
from ...engine.facts import Fact
from ...engine.findings import Severity
from ...engine.merge import Crash
from ...engine.rule import RawEvidence, RawFinding, RuleBase

# The supervisor polls, so it can timestamp a process's death this much too late.
_MAX_POLL_DELAY_MICROSECONDS = 300_000


class _Cause(enum.IntEnum):
    """Why a process failed. Among processes that failed together, the lowest is the root cause.

    Timestamps alone cannot say who failed first. The clocks of hosts differ, the supervisor sees a
    death by signal only when it next polls, and a peer can raise "connection closed" before then.
    So each failure is classified by what kind it is, and times only settle the unclear cases.
    """

    OWN_FAULT = 0  # an exception or a death that no other process brought about
    INTERRUPTED = 1  # Ctrl-C or preemption, which reaches all ranks at about the same time
    PEER_FAILED = 2  # it lost its connection, timed out, or was stopped after a peer had failed
    CHILD_FAILED = 3  # it is a launcher or a parent, and only passed the failure on


class Crashed(RuleBase):
    """A process raised an exception or died, and no other rule explains why.

    When one rank fails, the others soon lose their connection to it or are stopped by the
    launcher, so the last traceback on the screen is seldom the first failure. This rule names the
    process that failed first, with the line and the phase of the step. It lists the other processes
    as consequences.

    Ctrl-C, preemption, and a crash after the script's last line are reported as notes.

    ## What to do

    Start from the line shown. After a death by signal, that is the last recorded call, and the
    fault may be in the code after it. `SIGKILL` usually comes from the kernel's out-of-memory
    killer (see `dmesg`) or from a job scheduler. For `SIGSEGV` or `SIGABRT`, run again with
    `PYTHONFAULTHANDLER=1` to get the exact line.

    ## Limits

    The exit status of a process that a shell script started is known only if it was the script's
    last command.
    """

    needs = (Fact.ENDING,)

    # This is neither a `Rule` nor a `RunRule`. It runs after both, and also yields the crashes that
    # they explain, so that the engine can attach the consequences to those findings.

    def __init__(self, run: Run, explained: Container[Process]) -> None:
        self._run = run
        self._explained = explained

    def crashes(self) -> Iterator[Crash]:
        """Yield the failures that are root causes, whether or not another rule explains them.

        Every process that failed by its own fault is a root cause. If there is none, the earliest
        process with the lowest `_Cause` is. The other failures become consequences of the first
        root cause, except those of launchers, which say nothing new.
        """
        for job in self._jobs():
            failed = sorted(filter(_counts_as_failed, job), key=_failure_time)
            if not failed:
                yield from _failed_command(job)
                continue
            causes = {process: self._cause(process, failed) for process in failed}
            lowest = min(causes.values())
            roots = [process for process in failed if causes[process] is lowest]
            if lowest is not _Cause.OWN_FAULT:
                roots = roots[:1]
            consequences = [
                (process, _describe_consequence(process))
                for process in failed
                if process not in roots and causes[process] is not _Cause.CHILD_FAILED
            ]
            for process in roots:
                who = process.name if len(job) > 1 and process.rank is not None else "the job"
                finding = _describe(process, who)
                yield Crash(process, finding, consequences if process is roots[0] else [])

    def _jobs(self) -> list[list[Process]]:
        """Group the processes that can bring one another down.

        Those are the processes of one recording, or of all recordings of a distributed job, unless
        the recordings look like separate runs.
        """
        distributed = {p.recording for p in self._run.processes if p.world_size > 1}
        if self._run.caveats():
            distributed = set()
        jobs: dict[object, list[Process]] = {}
        for process in self._run.processes:
            key = None if process.recording in distributed else process.recording
            jobs.setdefault(key, []).append(process)
        return list(jobs.values())

    def _cause(self, process: Process, failed: list[Process]) -> _Cause:
        if process in self._explained:
            return _Cause.OWN_FAULT
        others = [other for other in failed if other is not process]
        if process.rank is None and any(_may_have_started(process, other) for other in others):
            return _Cause.CHILD_FAILED
        time = _failure_time(process)
        if _was_interrupted(process):
            # A launcher sends SIGTERM to the remaining ranks once one has failed.
            cutoff = time - _MAX_POLL_DELAY_MICROSECONDS
            came_later = any(_failure_time(other) < cutoff for other in others)
            return _Cause.PEER_FAILED if came_later else _Cause.INTERRUPTED
        earlier_ranks = [o for o in others if o.rank is not None and _failure_time(o) < time]
        if process.ending.failure is not None:
            failure = _original_failure(process.ending.failure)
            waited_for_failed_rank = earlier_ranks and torch_errors.waited_for_peer(failure)
            if waited_for_failed_rank or torch_errors.lost_peer(failure):
                return _Cause.PEER_FAILED
        elif process.world_size > 1 and not all(map(_lost_peer, earlier_ranks)):
            # Launchers and watchdogs kill the remaining ranks. An earlier rank that only lost its
            # connection does not count, since it may have been the first to notice this death.
            return _Cause.PEER_FAILED
        return _Cause.OWN_FAULT


def _counts_as_failed(process: Process) -> bool:
    """Return whether the process failed in a way that matters to the job."""
    if process.data.worker is not None and process.ending.signal in INTERRUPTS:
        return False  # this is how a DataLoader stops its workers
    end = process.recording.end
    command_succeeded = end is not None and end.status == 0
    if process.rank is None and command_succeeded:
        return False  # the job tolerated the failure of a helper process
    return process.ending.failed


def _failure_time(process: Process) -> int:
    ending = process.ending
    return _original_failure(ending.failure).time if ending.failure else ending.ended_at or 0


def _may_have_started(launcher: Process, other: Process) -> bool:
    if launcher.definition is None or other.definition is None:
        return True
    return other.rank is not None or other.definition.parent == launcher.definition.pid


def _original_failure(failure: Failure) -> Failure:
    """Return the exception to report, skipping connection errors raised while handling it.

    Cleanup code often issues a collective, which fails because the peers are gone by then.
    """
    return next((each for each in failure.chain() if not torch_errors.lost_peer(each)), failure)


def _lost_peer(process: Process) -> bool:
    failure = process.ending.failure
    return failure is not None and torch_errors.lost_peer(_original_failure(failure))


def _was_interrupted(process: Process) -> bool:
    """Return whether the process was told to stop, by Ctrl-C or a signal such as SIGTERM."""
    ending = process.ending
    if ending.failure is not None:
        return any(map(torch_errors.interrupted, ending.failure.chain()))
    if ending.signal in INTERRUPTS:
        return True
    if ending.script_ended and ending.signal is not None:
        return False
    # A job that is told to stop may exit by itself, or be killed when it is slow to.
    told_to_stop = any(number in INTERRUPTS for number in process.recording.signals)
    return told_to_stop and ending.signal in (None, SIGKILL)


def _last_location(ending: Ending) -> Location:
    if ending.failure is not None and ending.failure.stack:
        return _original_failure(ending.failure)
    return ending.exit_call or ending.last_seen or messages.UNKNOWN_LOCATION


def _when(process: Process) -> str:
    """Say when the process failed, as in "in backward of step 6"."""
    ending = process.ending
    if process.rank is None:
        return "before training began"
    if ending.failure is not None:
        call = _original_failure(ending.failure).raised_in
    else:
        call = endings.last_open_call(ending)
    return messages.in_phase_of_step(call, process.steps)


def _describe_consequence(process: Process) -> RawEvidence:
    ending = process.ending
    what = f"lost its connection {_when(process)}" if _lost_peer(process) else ending.describe()
    return RawEvidence(_last_location(ending), f"{process.name} then {what}")


def _describe(process: Process, who: str) -> RawFinding:
    ending, at = process.ending, _last_location(process.ending)
    if _was_interrupted(process):
        return _describe_interruption(process, who, at)
    if ending.failure is not None:
        return _describe_exception(process, who, _original_failure(ending.failure))
    if ending.script_ended and ending.signal is not None:
        evidence = [RawEvidence(at, "this was its last call, and the script then ran to its end")]
        fix = "training is unharmed; destroy the process group and stop other threads before exit"
        return RawFinding(Severity.NOTE, f"{who} {ending.describe()}", at, evidence, fix)
    if ending.exit_call is not None:
        evidence = [RawEvidence(at, f"sys.exit({ending.exit_status}) was called")]
        fix = "see why the job chose to exit here"
    else:
        outcome = "never returned" if at in ending.open_calls else "is the last on record"
        evidence = [RawEvidence(at, f"this call {outcome}")]
        fix = _fix_for_death(ending)
    if ending.signal == SIGKILL and ending.last_resident:
        note = f"its resident memory was {formatting.size(ending.last_resident)}"
        evidence.append(RawEvidence(at, note))
    message = f"{who} {ending.describe()} {_when(process)}"
    return RawFinding(Severity.ERROR, message, at, evidence, fix)


def _describe_interruption(process: Process, who: str, at: Location) -> RawFinding:
    signal = process.ending.signal or next(iter(process.recording.signals), None)
    event = f"{signal_name(signal)} was received" if signal else "it was told to stop"
    evidence = [RawEvidence(at, f"it was here when {event}")]
    message = f"{who} was interrupted {_when(process)}"
    return RawFinding(Severity.NOTE, message, at, evidence, "nothing, if it was meant to stop")


def _describe_exception(process: Process, who: str, failure: Failure) -> RawFinding:
    oldest_first = reversed(failure.chain())
    evidence = [RawEvidence(each, f"raised {formatting.quote(each)}") for each in oldest_first]
    fix = "start from the exception at this line"
    if torch_errors.lost_peer(failure) or torch_errors.waited_for_peer(failure):
        fix = "look at the other ranks: one of them died, left early or never got here"
    elif torch_errors.out_of_memory(failure):
        fix = "lower the batch size, or free what the step keeps alive"
    elif torch_errors.device_failed(failure) and process.variable("CUDA_LAUNCH_BLOCKING") != "1":
        fix = (
            "a device reports errors late, so an earlier line may be at fault; "
            "run again with CUDA_LAUNCH_BLOCKING=1 to get that line"
        )
    message = f"{who} failed {_when(process)} with {formatting.quote(failure)}"
    return RawFinding(Severity.ERROR, message, failure, evidence, fix, failure=failure)


def _fix_for_death(ending: Ending) -> str:
    if ending.signal == SIGKILL:
        return "look in `dmesg` or the scheduler's log for who sent it; often memory ran out"
    if ending.signal is not None or ending.vanished:
        return "run again with PYTHONFAULTHANDLER=1 to get the exact line"
    return "look at the job's own output for why it exited"


def _failed_command(job: list[Process]) -> Iterator[Crash]:
    """Yield a note if training finished but the recorded command, such as a script, failed."""
    last = next((process for process in reversed(job) if process.rank is not None), None)
    if last is None or not last.ending.script_ended:
        return
    if (end := last.recording.end) is not None and end.status != 0:
        at = _last_location(last.ending)
        message = f"training finished, but the command around it ended with status {end.status}"
        evidence = [RawEvidence(at, "this was the last call of the training")]
        fix = "look at the command's own output"
        yield Crash(last, RawFinding(Severity.NOTE, message, at, evidence, fix), [])
