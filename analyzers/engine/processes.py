"""Sets the rules to watch each process of a run, here or on an executor's workers."""

from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, Future
from dataclasses import dataclass
from typing import NamedTuple

from ...replayer.engine.run import Process, Recording, Run, replay_process
from ...replayer.state.calls import Location
from ...replayer.state.training_state import State
from ...traces.format.reader import Stream
from .. import rules
from .rule import RawFinding
from .runner import RuleRunner

# A stream travels to its worker as bytes, so only so many are under way for each worker.
_STREAMS_PER_WORKER = 2


class Workers(NamedTuple):
    executor: Executor
    number: int


@dataclass
class ProcessResult:
    """All that is kept of one process. `blind` and `idle` say why a rule did not check it."""

    process: Process
    diagnoses: list[tuple[str, RawFinding]]
    blind: dict[str, str]
    idle: dict[str, str | None]


def verdicts(
    run: Run, workers: Workers | None, on_read: Callable[[int], None] | None
) -> Iterator[ProcessResult]:
    """In the order of the streams, whichever finishes first. `on_read` is told of bytes judged."""
    if workers is None:
        for recording, stream in run.streams():
            stream.on_read = on_read
            verdict = _judge(recording, stream)
            stream.on_read = None
            run.add(verdict.process)
            yield verdict
        return
    waiting = deque(run.streams())
    pending: deque[tuple[Recording, Stream, Future[ProcessResult]]] = deque()
    while waiting or pending:
        while waiting and len(pending) < _STREAMS_PER_WORKER * workers.number:
            recording, stream = waiting.popleft()
            future = workers.executor.submit(_judge_afar, recording.for_stream(stream), stream)
            pending.append((recording, stream, future))
        recording, stream, future = pending.popleft()
        verdict = future.result()
        stream.missing_data = verdict.process.stream.missing_data
        verdict.process.recording, verdict.process.stream = recording, stream
        run.add(verdict.process)
        if on_read is not None:
            on_read(stream.size)
        yield verdict


def _judge(recording: Recording, stream: Stream) -> ProcessResult:
    panels: list[RuleRunner] = []

    def watch(state: State) -> RuleRunner:
        panels.append(RuleRunner(rules.PROCESS_RULES, state))
        return panels[0]

    process, _ = replay_process(recording, stream, watch)
    panel = panels.pop()
    blind, idle = (panel.blindness(), panel.idleness()) if process.rank is not None else ({}, {})
    return ProcessResult(
        process, [(rule.id, found) for rule, found in panel.diagnoses()], blind, idle
    )


def _judge_afar(recording: Recording, stream: Stream) -> ProcessResult:
    """Leaves out what would be sent back for nothing: the frames, and the graph behind each op."""
    verdict = _judge(recording, stream)
    verdict.process.stream = Stream(stream.recording, stream.number)
    verdict.process.stream.missing_data = stream.missing_data
    for _, diagnosis in verdict.diagnoses:
        diagnosis.at = _bare(diagnosis.at)
        diagnosis.evidence = [clue._replace(at=_bare(clue.at)) for clue in diagnosis.evidence]
    return verdict


def _bare(moment: Location) -> Location:
    return Location(moment.stack, moment.step, moment.order)
