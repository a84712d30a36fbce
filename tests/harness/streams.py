"""Writes traces from lists of records."""

import io

from tracerec.traces.format.codec import Encoder
from tracerec.traces.format.writer import TraceWriter
from tracerec.traces.records import definitions, events


def trace_bytes(*streams, per_frame=1000, status=0, statuses=()):
    """A whole recording. Each stream is a list of definitions and events, mixed.

    `statuses` maps the positions of the streams whose status is not that of the whole to theirs.
    """
    file, encoder = io.BytesIO(), Encoder()
    writer = TraceWriter(file)
    supervisor = writer.open_stream()
    header = definitions.Recording(("python", "train.py"), "host", 0, "test", "", ())
    supervisor.append(definitions=encoder.encode(header))
    supervisor.flush()
    for position, records in enumerate(streams):
        stream = writer.open_stream()
        for number, record in enumerate(records, 1):
            is_definition = type(record).__module__ == definitions.__name__
            stream.append(**{"definitions" if is_definition else "events": encoder.encode(record)})
            if number % per_frame == 0:
                stream.flush()
        stream.close()
        end = events.ProcessEnd(stream.id, dict(statuses).get(position, status))
        supervisor.append(events=encoder.encode(end))
    supervisor.append(events=encoder.encode(events.RecordingEnd(status, len(streams), True, True)))
    supervisor.close()
    return file.getvalue()


def line(number, source="", file="train.py", installed=False):
    """The definitions of a stack of one frame, whose id is its line number."""
    module = file.removesuffix(".py").replace("/", ".")
    site = definitions.Site(1000 + number, file, number, "main", module, installed, source)
    return [site, definitions.Stack(number, (site.id,))]
