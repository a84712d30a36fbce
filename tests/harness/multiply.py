"""Makes a trace of many ranks out of a real recording of two, or a long one out of a shorter."""

from itertools import chain, pairwise

from tracerec.traces.format import codec
from tracerec.traces.format.writer import TraceWriter
from tracerec.traces.records import definitions, events
from tracerec.traces.sources.trace import Trace

# The first losses tell whether ranks train on the same data, so each copy gets its own.
_FIRST_LOSSES = 8


def multiply(source, destination, ranks, odd_rank):
    """`odd_rank` is a copy of the recording's rank 1, and every other of its rank 0."""
    supervisor, *streams = sorted(Trace([source]).streams, key=lambda stream: stream.number)
    originals = {
        event.rank: _Original(stream)
        for stream in streams
        for _, event in stream.events()
        if isinstance(event, events.Rank)
    }
    encode = codec.Encoder().encode
    with destination.open("wb") as file:
        writer = TraceWriter(file)
        own, copies = writer.open_stream(), {}
        for rank in range(ranks):
            original, stream = originals[rank == odd_rank], writer.open_stream()
            stream.append(*original.as_rank(rank, ranks))
            stream.close()
            copies.setdefault(original.number, []).append(stream.id)
        own.append(definitions=b"".join(map(encode, supervisor.definitions())))
        for time, event in supervisor.events():
            if isinstance(event, events.RecordingEnd):
                event = event._replace(streams=ranks)
            numbers = copies.get(event.stream, []) if hasattr(event, "stream") else None
            repeated = [event] if numbers is None else [event._replace(stream=n) for n in numbers]
            own.append(events=b"".join(map(encode, [events.Clock(time), *repeated])))
        own.close()


def repeat_steps(source, destination, times):
    """Play the steps of a run of one process again and again, apart from its first and last."""
    encode = codec.Encoder().encode
    with destination.open("wb") as file:
        writer = TraceWriter(file)
        for stream in sorted(Trace([source]).streams, key=lambda stream: stream.number):
            copy, timed = writer.open_stream(), list(stream.events())
            copy.append(definitions=b"".join(map(encode, stream.definitions())))
            ends = [n + 1 for n, (_, event) in enumerate(timed) if type(event) is events.StepEnd]
            start, stop = (ends[len(ends) // 500], ends[-1]) if ends else (0, 0)
            lengths = [b[0] - a[0] for a, b in pairwise([(0, None), *timed])]
            positions = chain(range(start), *[range(start, stop)] * times, range(stop, len(timed)))
            step = 0
            for position in positions:
                if type(event := timed[position][1]) is events.StepEnd:
                    event = events.StepEnd(step := step + 1)
                copy.append(events=encode(event, lengths[position] // codec.TICK_MICROSECONDS))
            copy.close()


class _Original:
    """Only the few records that name the rank are encoded for each copy."""

    def __init__(self, stream):
        self.number = stream.number
        self._encode = codec.Encoder().encode
        self._definitions = list(stream.definitions())
        self._events = []  # encoded chunks, with those records between them
        chunk, previous, losses = bytearray(), 0, 0
        for time, event in stream.events():
            is_loss = isinstance(event, events.Scalar) and event.subject == events.LOSS
            losses += is_loss
            if isinstance(event, events.Rank) or (is_loss and losses <= _FIRST_LOSSES):
                self._events += [bytes(chunk), event]
                chunk.clear()
            else:
                chunk += self._encode(event, (time - previous) // codec.TICK_MICROSECONDS)
                previous = time
        self._events.append(bytes(chunk))

    def as_rank(self, rank, ranks):
        def encoded(record):
            if isinstance(record, events.Rank):
                record = events.Rank(rank, ranks)
            elif isinstance(record, events.Scalar):
                record = record._replace(value=record.value + rank / ranks)
            elif isinstance(record, definitions.ProcessGroup):
                record = record._replace(ranks=tuple(range(ranks)))
            elif isinstance(record, definitions.Process):
                variables = dict(record.environment, RANK=str(rank), WORLD_SIZE=str(ranks))
                record = record._replace(pid=10_000 + rank, environment=tuple(variables.items()))
            return record if isinstance(record, bytes) else self._encode(record)

        return b"".join(map(encoded, self._definitions)), b"".join(map(encoded, self._events))
