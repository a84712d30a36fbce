from collections.abc import Iterator

from ....replayer import formatting, torch_errors
from ....replayer.engine.run import Process
from ....traces.records import events
from ...engine import endings, messages
from ...engine.facts import Fact
from ...engine.findings import Severity
from ...engine.rule import RawEvidence, RawFinding, RunRule
from .crashed import Crashed

_MAX_LOCATIONS_SHOWN = 6

# A process is waiting for another if one of its innermost frames is in one of these modules.
_WAITING_MODULES = (
    "torch.distributed",
    "multiprocessing",
    "torch.nn.parallel",
    "selectors",
    "queue",
)
_INNERMOST_FRAMES = 3


class Stalled(RunRule):
    """The job hung and never recovered, and no other rule explains why.

    When no process has recorded anything for `--stall-after` seconds, each process records its
    stack. This rule lists where every rank and DataLoader worker was blocked. Processes that were
    only waiting for another process come last, so the first line is the likely cause.

    ## What to do

    Start from the first line of the evidence. If all ranks issued the same collectives and the
    backend never completed one, suspect the network or a device. In CI, use
    `tracerec run --timeout SECONDS` to end a job that hangs.

    ## Limits

    - A process that holds the GIL in native code cannot record its stack, and by default neither
      can a process with only one thread. Such a process is shown at its last recorded call.
    - A job that was merely slow, and was then stopped from outside, looks the same as a hang. That
      case is reported as a warning, not an error.
    """

    needs = (Fact.STALLS, Fact.ENDING)

    def why_not_applicable(self) -> str | None:
        return None if self.run.ranks else "no process trained"

    def check(self) -> Iterator[tuple[Process, RawFinding]]:
        processes = self.run.processes
        stuck = [process for process in processes if _is_stuck(process)]
        has_stuck_rank = any(process.rank is not None for process in stuck)
        if not has_stuck_rank:
            return
        if cause := next(iter(self.explained.values()), None):
            self.defer_to(cause.rule)
            return
        failed_ranks = [p for p in processes if p.rank is not None and p.ending.failed]
        if any(process not in stuck for process in failed_ranks):
            self.defer_to(Crashed.id)  # that rank crashed, and left the others waiting
        elif groups := _group_by_location(stuck):
            yield groups[0][0], _describe(groups, stuck)
        else:
            self.cannot_tell("the job stalled, and the trace does not show where")


def _is_stuck(process: Process) -> bool:
    """Return whether the process was caught in a stall and never made progress again."""
    ending = process.ending
    if ending.status == 0 or endings.finished(ending):
        return False
    if ending.failure is not None and not torch_errors.is_external(ending.failure):
        return False  # it resumed, and then raised an exception of its own
    return ending.stall is not None or (process.recording.silence is not None and ending.stalled)


def _group_by_location(stuck: list[Process]) -> list[list[Process]]:
    """Group the processes that are blocked at the same user code, the likely cause first."""
    groups: dict[tuple[object, ...], list[Process]] = {}
    for process in sorted(stuck, key=_is_waiting):
        if (location := endings.blocked_at(process.ending)) is not None and location.stack:
            lines = tuple((site.file, site.line) for site in location.stack if not site.installed)
            groups.setdefault((process.rank is None, lines), []).append(process)
    return list(groups.values())


def _is_waiting(process: Process) -> bool:
    """Return whether the process only waits for another: a peer, a worker, or its parent."""
    location = endings.blocked_at(process.ending)
    stack = location.stack if location else ()
    if process.data.worker is not None:
        is_fetching = any(site.module.endswith("_utils.fetch") for site in stack)
        return not is_fetching
    if process.rank is None:
        return True  # a launcher or another helper process
    in_backward = any(isinstance(c.event, events.Backward) for c in process.ending.open_calls)
    if in_backward and process.world_size > 1:
        return True  # for the reduction of its gradients
    return any(site.module.startswith(_WAITING_MODULES) for site in stack[:_INNERMOST_FRAMES])


def _describe(groups: list[list[Process]], stuck: list[Process]) -> RawFinding:
    evidence = [_describe_group(processes) for processes in groups[:_MAX_LOCATIONS_SHOWN]]
    first, at = groups[0][0], evidence[0].at
    for name, progress in first.collectives.progress.items():
        if (pending := progress.enqueued - progress.completed) > 0:
            note = f"group {name} had {pending} enqueued and not completed"
            evidence.append(RawEvidence(at, note, first))
    silence = first.recording.silence
    duration = f"{silence.seconds:.0f} s" if silence else "a long time"
    hit_timeout = silence is not None and silence.ends_job
    was_stopped_from_outside = bool(first.recording.signals) and not hit_timeout
    return RawFinding(
        Severity.WARNING if was_stopped_from_outside else Severity.ERROR,
        f"no progress for {duration}, and the run never recovered",
        at,
        evidence,
        "find what this line is waiting for",
        explains_death=True,
        involves=stuck,
    )


def _describe_group(processes: list[Process]) -> RawEvidence:
    first, ending = processes[0], processes[0].ending
    location = endings.blocked_at(ending) or messages.UNKNOWN_LOCATION
    if first.rank is not None:
        who = formatting.ranks(process.rank for process in processes)
    else:
        who = first.name + (f" and {len(processes) - 1} more" if len(processes) > 1 else "")
    phase = messages.phase(endings.last_open_call(ending))
    during = f", in {phase}" if phase else ""
    what = "was at this line" if location is ending.stall else "made its last call here"
    return RawEvidence(location, f"{who} {what}{during}", first)
