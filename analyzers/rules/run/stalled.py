from collections.abc import Iterator

from ....replayer import formatting, torch_errors
from ....replayer.engine.run import Process
from ....replayer.state.calls import Location
from ....traces.records import events
from ...engine import messages
from ...engine.findings import Severity
from ...engine.rule import RawEvidence, RawFinding, RunRule
from ..distributed import _divergence

_PLACES_SHOWN = 6


class Stalled(RunRule):
    """Nothing moved for a long time, the run never recovered, and no other rule knows why.

    When no process records anything for `--stall-after` seconds, each one writes down its stacks.
    This lists where every rank and loader worker stood, with those that were only waiting for
    another last. If they all issued the same collectives and the backend never completed one,
    suspect the network or a device.

    ## What to do

    Start from the first line. In CI, `tracerec run --timeout SECONDS` also ends such a job.

    ## Limits

    A process that holds the interpreter lock in native code cannot answer, nor by default can one
    that has only a single thread. Those are shown at their last call. A job that was merely slow
    and then stopped by hand looks the same, and gets a warning.
    """

    probes = ("stalls",)

    def why_not_applicable(self) -> str | None:
        return None if self.run.ranks else "no process trained"

    def check(self) -> Iterator[tuple[Process, RawFinding]]:
        stuck = [process for process in self.run.processes if _is_stuck(process)]
        trainers = [process for process in stuck if process.rank is not None]
        if not trainers or any(process in self.explained for process in self.run.processes):
            return
        failed = [p for p in self.run.processes if p.rank is not None and p.ending.failed]
        if any(process not in stuck for process in failed):
            return  # the others were left waiting by a crash
        places: dict[tuple[object, ...], list[Process]] = {}
        for process in sorted(stuck, key=_is_waiting):
            if (place := _divergence.where(process)) is not None and place.stack:
                key = tuple((site.file, site.line) for site in place.stack if not site.installed)
                places.setdefault((process.rank is None, *key), []).append(process)
        if places:
            yield self._describe(list(places.values()), stuck)

    @staticmethod
    def _describe(places: list[list[Process]], stuck: list[Process]) -> tuple[Process, RawFinding]:
        clues = [_clue(processes) for processes in places[:_PLACES_SHOWN]]
        first, silence = places[0][0], places[0][0].recording.silence
        for name, progress in first.collectives.progress.items():
            if (pending := progress.enqueued - progress.completed) > 0:
                note = f"group {name} had {pending} enqueued and not completed"
                clues.append(RawEvidence(clues[0].at, note, first))
        how_long = f"{silence.seconds:.0f} s" if silence else "a long time"
        is_by_hand = first.recording.signals and not (silence and silence.ends_job)
        return first, RawFinding(
            Severity.WARNING if is_by_hand else Severity.ERROR,
            f"nothing moved for {how_long}, and the run never recovered",
            clues[0].at,
            clues,
            "find what this line is waiting for",
            explains_death=True,
            involves=stuck,
        )


def _is_stuck(process: Process) -> bool:
    ending, silence = process.ending, process.recording.silence
    if ending.status == 0 or (ending.script_ended and not ending.failed):
        return False
    if ending.failure is not None and not torch_errors.is_external(ending.failure):
        return False  # it moved again, and failed of its own accord
    return ending.stall is not None or (silence is not None and ending.stalled)


def _is_waiting(process: Process) -> bool:
    """For a peer, a worker, or (if it is a worker) for work."""
    place = _divergence.where(process)
    stack = place.stack if place else ()
    if process.data.worker is not None:
        return not any(site.module.endswith("_utils.fetch") for site in stack)
    in_backward = any(isinstance(c.event, events.Backward) for c in process.ending.open_calls)
    waits = ("torch.distributed", "multiprocessing", "torch.nn.parallel", "selectors", "queue")
    return (
        process.rank is None
        or any(s.module.startswith(waits) for s in stack[:3])
        or (in_backward and process.world_size > 1)
    )


def _clue(processes: list[Process]) -> RawEvidence:
    first = processes[0]
    place = _divergence.where(first) or Location((), 0, 0)
    who = formatting.ranks(p.rank for p in processes) if first.rank is not None else first.name
    who += f" and {len(processes) - 1} more" if first.rank is None and len(processes) > 1 else ""
    call = max(first.ending.open_calls, key=lambda call: call.order, default=None)
    during = f", in {phase}" if (phase := messages.phase(call)) else ""
    what = "stood here" if place is first.ending.stall else "made its last call here"
    return RawEvidence(place, f"{who} {what}{during}", first)
