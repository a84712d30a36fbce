"""Completes a trace from the ring buffers that a killed supervisor left behind."""

import shutil
import tempfile
from pathlib import Path
from typing import NamedTuple

from ...traces.errors import TracerecError
from ...traces.format.clock import TimedEncoder
from ...traces.format.frames import SUPERVISOR_STREAM
from ...traces.format.writer import StreamWriter, TraceWriter, recordings_in
from ...traces.records.events import Gap, ProcessEnd
from ..core import ring_buffer
from ..core.event_writer import DROPPED
from ..process.rss import is_running
from . import buffer_folder, nesting


class Recovered(NamedTuple):
    buffers: int
    running: int  # processes that are still writing to their buffers


def recover(path: Path, parent: Path | None) -> Recovered:
    """Append what the ring buffers under `parent` still hold to the trace at `path`.

    This only appends, and may be repeated while the job still runs.
    """
    parent = parent or Path(tempfile.gettempdir())
    try:
        content = path.read_bytes()
        found = buffer_folder.find(parent, recordings_in(content))
        if found is None:
            raise TracerecError(
                f"no ring buffers of {path} are in {parent}; they remain only if the supervisor "
                "was killed, on the host that recorded it, and under the --journal-dir that it had"
            )
        recording, folder = found
        with buffer_folder.locked(folder), path.open("ab") as file:
            recovered = _drain(folder, TraceWriter.resume(file, content, recording))
            if not recovered.running:
                nesting.append_inner_traces(str(folder), file)
    except OSError as error:
        raise TracerecError(f"cannot recover {path}: {error.strerror} ({error.filename})") from None
    if not recovered.running:
        shutil.rmtree(folder, ignore_errors=True)
    return recovered


def _drain(folder: Path, writer: TraceWriter) -> Recovered:
    own, encoder = writer.stream(SUPERVISOR_STREAM), TimedEncoder()
    buffers = [
        ring_buffer.RingBuffer(path) for path in sorted(folder.glob(f"*{ring_buffer.SUFFIX}"))
    ]
    # A stream may have been given out with none of its frames written yet.
    writer.streams = max([writer.streams, *(source.stream + 1 for source in buffers)])
    running = 0
    for source in buffers:
        stream = writer.stream(source.stream) if source.stream else writer.open_stream()
        # After a reboot no process is local, and none is running either.
        source.stream, process = stream.id, source.process
        is_alive = process.is_local and is_running(process.pid)
        if stream.is_closed:
            continue
        _copy(source, stream)
        if is_alive:
            running += 1
        else:
            stream.append(events=encoder.encode(Gap(DROPPED)) if source.dropping else b"")
            stream.close()
            end = ProcessEnd(stream.id, buffer_folder.status_of(str(folder), process))
            own.append(events=encoder.stamp(end))
    (own.flush if running else own.close)()
    return Recovered(len(buffers), running)


def _copy(source: ring_buffer.RingBuffer, stream: StreamWriter) -> None:
    # The supervisor may have died between writing a frame and releasing its rows.
    events = source.events.read().removeprefix(stream.last_events)
    stream.append(source.definitions.read(), events)
    stream.flush()
    source.release()
