"""Checks every process of a run, one after another or in parallel on an executor."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor, Future
from typing import NamedTuple

from ...replayer.engine.recording import Recording
from ...replayer.engine.run import Run
from ...replayer.state.calls import Location
from ...traces.format.reader import Stream
from .rule import RuleBase
from .runner import ProcessResult, check_process

# A stream is copied to its worker as bytes. Limiting the copies in flight bounds the memory used.
_MAX_PENDING_STREAMS_PER_WORKER = 2

_Progress = Callable[[int], None] | None


class Workers(NamedTuple):
    """An executor, and the number of tasks that it runs at once."""

    executor: Executor
    number: int


def check_processes(
    run: Run, rule_types: Sequence[type[RuleBase]], workers: Workers | None, on_read: _Progress
) -> Iterator[ProcessResult]:
    """Yield the result of each process.

    Results come in the order of the streams, whichever finishes first, so the report does not
    depend on `workers`. `on_read` is called with the number of further bytes that were checked.
    """
    if workers is None:
        return _check_serially(run, rule_types, on_read)
    return _check_in_parallel(run, rule_types, workers, on_read)


def _check_serially(
    run: Run, rule_types: Sequence[type[RuleBase]], on_read: _Progress
) -> Iterator[ProcessResult]:
    for recording, stream in run.streams():
        stream.on_read = on_read
        result = check_process(rule_types, recording, stream)
        stream.on_read = None
        yield result


def _check_in_parallel(
    run: Run, rule_types: Sequence[type[RuleBase]], workers: Workers, on_read: _Progress
) -> Iterator[ProcessResult]:
    waiting = deque(run.streams())
    pending: deque[tuple[Recording, Stream, Future[ProcessResult]]] = deque()
    while waiting or pending:
        while waiting and len(pending) < _MAX_PENDING_STREAMS_PER_WORKER * workers.number:
            recording, stream = waiting.popleft()
            future = workers.executor.submit(
                _check_on_worker, rule_types, recording.for_stream(stream), stream
            )
            pending.append((recording, stream, future))
        recording, stream, future = pending.popleft()
        result = future.result()
        # The result refers to the worker's copies. Run rules need the originals: they compare
        # recordings by identity, and may replay the stream again.
        stream.missing_data = result.process.stream.missing_data
        result.process.recording, result.process.stream = recording, stream
        if on_read is not None:
            on_read(stream.size)
        yield result


def _check_on_worker(
    rule_types: Sequence[type[RuleBase]], recording: Recording, stream: Stream
) -> ProcessResult:
    """Check one process, and strip the result of what is not worth sending back.

    That is the stream's frames, which the caller still has, and the graph behind each op.
    """
    result = check_process(rule_types, recording, stream)
    result.process.stream = Stream(stream.recording, stream.number)
    result.process.stream.missing_data = stream.missing_data
    for _, finding in result.findings:
        finding.at = _plain_location(finding.at)
        finding.evidence = [e._replace(at=_plain_location(e.at)) for e in finding.evidence]
    return result


def _plain_location(location: Location) -> Location:
    """Copy a location without the references that a `Call` or an `Op` adds to it."""
    return Location(location.stack, location.step, location.order)
