import stat

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tracerec.recorder.core.choice import new_core
from tracerec.recorder.core.event_writer import EventWriter
from tracerec.recorder.core.ring_buffer import Ring, RingBuffer
from tracerec.traces.format import codec
from tracerec.traces.records import events


@pytest.fixture(params=["c", "python"])
def core(request, monkeypatch):
    monkeypatch.setenv("TRACEREC_CORE", request.param)
    return new_core()


@given(st.lists(st.binary(min_size=1, max_size=20) | st.none()))
def test_a_ring_gives_back_exactly_what_it_accepted(actions):
    ring = Ring(memoryview(bytearray(32)), memoryview(bytearray(16)).cast("Q"), 0, 1)
    waiting = b""
    for rows in [*actions, None]:
        if rows is None:
            assert ring.read() == waiting
            ring.release()
            waiting = b""
        else:
            fits = len(waiting) + len(rows) <= 32
            assert ring.append(rows) == fits
            waiting += rows if fits else b""


def test_a_full_ring_buffer_drops_events_and_records_one_gap(tmp_path, core):
    writer = EventWriter(core, str(tmp_path))
    for _ in range(100):
        writer.emit(events.ProbeOff("probe", "x" * 100_000))
    buffer = RingBuffer(next(tmp_path.glob("*.journal")))
    assert buffer.dropping
    assert len(buffer.events.read()) < 100 * 100_000
    buffer.release()
    writer.emit(events.StepEnd(1))
    kinds = [type(record) for _, record in codec.decode(buffer.events.read())]
    assert [kind for kind in kinds if kind in (events.Gap, events.StepEnd)] == [
        events.Gap,
        events.StepEnd,
    ]


def test_a_ring_buffer_is_private(tmp_path):
    assert stat.S_IMODE(RingBuffer.create(str(tmp_path)).path.stat().st_mode) == 0o600
