"""Tells a rank that waited for another from one that was merely stopped."""

from ....replayer import torch_errors
from ....replayer.engine.run import Process
from ....replayer.state.collectives import GroupHistory
from ....replayer.state.exit_status import SIGABRT
from ...engine import endings

# No watchdog gives up sooner. A rank that aborts within this time did so of its own accord.
_MIN_WATCHDOG_SECONDS = 1


def is_missed(missing: Process, waiters: list[tuple[Process, GroupHistory]]) -> bool:
    """Return whether a call that `missing` never made is a fault, and not where the job was cut.

    When a job is stopped from outside or one rank crashes, some ranks have always issued a few more
    calls than others. So it is a fault only if that rank finished its script, or was still alive
    while another rank waited.
    """
    ending = missing.ending
    if not missing.stream.closed and not ending.stalled:
        return False  # the call may be in the lost end of its trace
    if ending.failure is not None and not torch_errors.is_external(ending.failure):
        return False  # it crashed, and that is the finding
    return endings.finished(ending) or any(_waited_for(missing, *each) for each in waiters)


def _waited_for(missing: Process, waiter: Process, group: GroupHistory) -> bool:
    """Return whether `waiter` timed out or stalled while `missing` was still alive."""
    if waiter.ending.stalled and missing.ending.stalled:
        return True
    gave_up_at = _time_of_timeout(waiter, group)
    died_at = missing.ending.ended_at if missing.ending.failed else None
    # A rank that died before the wait timed out has crashed, and is not merely late.
    return gave_up_at is not None and not (died_at and died_at < gave_up_at)


def _time_of_timeout(process: Process, group: GroupHistory) -> int | None:
    """Return when the process gave up waiting for its peers, or None if it did not.

    gloo raises an exception. NCCL raises nothing in Python: its watchdog aborts the process, which
    by then may have gone on to block at any later use of the device.
    """
    ending = process.ending
    if ending.failure is not None:
        failures = ending.failure.chain()
        return failures[-1].time if any(map(torch_errors.waited_for_peer, failures)) else None
    # The job may have shortened the group's timeout, and ran on for a part of it.
    least = 0 if group.recent[-1] is ending.last_seen else group.timeout / 2
    has_waited = ending.quiet / 1e6 >= max(least, _MIN_WATCHDOG_SECONDS)
    return ending.ended_at if ending.signal == SIGABRT and has_waited else None


def seconds_waited(process: Process) -> float | None:
    """Return the time from the last call of a rank that failed or stalled, to when it gave up."""
    ending = process.ending
    if ending.failure is not None:
        until = ending.failure.chain()[-1].time
    elif ending.failed or ending.stalled:
        until = ending.ended_at or max(process.recording.silences, default=0)
    else:
        return None
    return (until - ending.last_call_time) / 1e6 if until > ending.last_call_time else None
