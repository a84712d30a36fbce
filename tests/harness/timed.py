"""Writes the streams of ranks whose steps take given times, which no real process could promise."""

from tracerec.traces.format.codec import TICK_MICROSECONDS
from tracerec.traces.records import definitions, events
from tracerec.traces.sources.trace import Trace

from harness.streams import line, trace_bytes

# The line of each call.
BATCH, FORWARD, BACKWARD, STEP = 10, 11, 12, 13
USUAL = {"data": 1, "forward": 4, "other": 1, "backward": 8, "update": 2}

_PROBES = ("ledger", "loaders", "modules", "backward", "optimizers", "collectives")


def timed_trace(folder, steps, changes, ranks=1, skew=0, device="cpu"):
    """`changes(rank, step)` gives the milliseconds that differ from `USUAL`.

    The ranks reduce at the end of each backward. Each is on a host whose clock is `skew` ms ahead
    of the last one's.
    """
    streams = [_start(rank, ranks, rank if skew else 0, device) for rank in range(ranks)]
    clocks = [1e6] * ranks

    def add(rank, milliseconds, *records):
        clocks[rank] += milliseconds
        time = round((clocks[rank] + skew * rank) * 1000 / TICK_MICROSECONDS) * TICK_MICROSECONDS
        streams[rank] += [events.Clock(time), *records]

    for step in range(steps):
        times = [USUAL | (changes(rank, step) or {}) for rank in range(ranks)]
        for rank, took in enumerate(times):
            add(rank, 0, events.Batch(BATCH, 1))
            add(rank, took["data"], events.Return(), events.Forward(FORWARD, 2, True, True, 0))
            add(rank, took["forward"], events.Return())
            add(rank, took["other"], events.Backward(BACKWARD, True, False, False, False, True))
            for _ in range(2):  # buckets
                reduction = events.Collective(BACKWARD, 4, "allreduce", ((9,),), "f", None, True)
                add(rank, took["backward"] / 2, *[reduction, events.Return()] * (ranks > 1))
        last = max(clocks)
        for rank, took in enumerate(times):
            add(rank, last - clocks[rank], events.Return(), events.Step(STEP, 3, False))
            add(rank, took["update"], events.Return(), events.StepEnd(step + 1))
    path = folder / "trace.zst"
    path.write_bytes(trace_bytes(*[[*each, events.Exit()] for each in streams], per_frame=10**6))
    return Trace([path])


def _start(rank, ranks, host, device):
    records = [
        definitions.Process(rank, 0, f"host-{host}", (), "3", 0, ()),
        *map(definitions.ProbeOn, _PROBES),
        *(record for number in (BATCH, FORWARD, BACKWARD, STEP) for record in line(number)),
        definitions.Loader(1, BATCH, "DataLoader", "Images", 0, 8, 0, False),
        definitions.Parameter(0, 0, (9,), "float32", device, "Parameter"),
        definitions.ParameterSet(5, ((0, 1),)),
        events.Clock(1),
    ]
    if ranks > 1:
        records += [
            definitions.ProcessGroup(4, "0", "gloo", tuple(range(ranks))),
            *(events.InitProcessGroup(BATCH), events.Rank(rank, ranks), events.Return()),
            events.Replicated(FORWARD, 2, 5, 4, False),
        ]
    return records
