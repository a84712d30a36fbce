import io
import types
import typing

import msgpack
import pytest
import zstandard
from harness.streams import line, trace_bytes
from hypothesis import given
from hypothesis import strategies as st
from tracerec.traces.errors import DamagedFrame, TracerecError
from tracerec.traces.format import codec, frames
from tracerec.traces.records import definitions, events
from tracerec.traces.records.kinds import NUMBERS, TYPES
from tracerec.traces.sources.trace import Trace

STEPS = [events.StepEnd(step) for step in range(60)]
WHOLE = trace_bytes([*line(7), *STEPS], per_frame=10)


def values_of(hint):
    parts = typing.get_args(hint)
    if isinstance(hint, types.UnionType):
        return st.one_of(*map(values_of, parts))
    if typing.get_origin(hint) is tuple:
        if parts[-1] is Ellipsis:
            return st.lists(values_of(parts[0]), max_size=3).map(tuple)
        return st.tuples(*map(values_of, parts))
    plain = {int: st.integers(-(2**63), 2**63 - 1), float: st.floats(allow_nan=False)}
    return st.text() if hint is typing.Any else plain.get(hint, st.from_type(hint))


RECORDS = st.one_of(
    st.builds(kind, *map(values_of, typing.get_type_hints(kind).values()))
    for kind in TYPES.values()
)


def opened(tmp_path, content):
    (path := tmp_path / "trace.zst").unlink(missing_ok=True)
    path.write_bytes(content)
    return Trace([path])


def read(trace):
    """The steps that each process's stream still holds, and whether anything is missing."""
    steps = []
    for stream in trace.streams:
        list(stream.definitions())
        found = [event for _, event in stream.events() if isinstance(event, events.StepEnd)]
        steps += [found] if stream.number else []
    return steps, bool(trace.missing_data) or any(stream.missing_data for stream in trace.streams)


@given(st.lists(RECORDS))
def test_every_record_reads_back(records):
    payload = b"".join(codec.Encoder().encode(record, 3) for record in records)
    decoded = codec.decode(payload)
    assert decoded == [(3, record) for record in records]
    assert [type(record) for _, record in decoded] == list(map(type, records))


def test_a_plain_zstd_reader_accepts_the_file():
    reader = zstandard.ZstdDecompressor().stream_reader(io.BytesIO(WHOLE), read_across_frames=True)
    rows = list(msgpack.Unpacker(io.BytesIO(reader.read())))
    assert [NUMBERS[events.StepEnd], 0, 59] in rows


def test_every_cut_yields_a_prefix_and_says_so(tmp_path):
    assert read(opened(tmp_path, WHOLE)) == ([STEPS], False)
    first_frame_end = WHOLE.index(frames.SYNC, 1)
    for length in range(first_frame_end, len(WHOLE)):
        streams, incomplete = read(opened(tmp_path, WHOLE[:length]))
        assert incomplete
        assert all(steps == STEPS[: len(steps)] for steps in streams)


def test_a_flipped_byte_costs_one_frame_at_most(tmp_path):
    for position in range(len(WHOLE)):
        damaged = bytearray(WHOLE)
        damaged[position] ^= 0xFF
        (steps,), incomplete = read(opened(tmp_path, damaged))
        assert set(steps) <= set(STEPS)
        assert len(steps) >= len(STEPS) - 10
        assert incomplete or steps == STEPS


def test_a_cut_file_joined_to_a_whole_one_reads_as_both(tmp_path):
    other = trace_bytes(STEPS)
    (cut, whole), incomplete = read(opened(tmp_path, WHOLE[: len(WHOLE) // 2] + other))
    assert 0 < len(cut) < len(STEPS)
    assert whole == STEPS
    assert incomplete


def test_definitions_outlive_the_loss_of_their_first_frame(tmp_path):
    first = next(f for f in frames.scan(WHOLE) if f.header.stream == 1 and f.header.content == 1)
    damaged = WHOLE[: first.start] + b"\0" * 8 + WHOLE[first.start + 8 :]
    assert definitions.Stack(7, (1007,)) in list(opened(tmp_path, damaged).streams[1].definitions())


def test_unknown_kinds_and_fields_are_skipped():
    rows = [[9999, 0, "new"], [NUMBERS[events.StepEnd], 1, 5, {"added": "later"}]]
    assert codec.decode(b"".join(map(msgpack.packb, rows))) == [(0, None), (1, events.StepEnd(5))]


@pytest.mark.parametrize("row", [[NUMBERS[events.StepEnd], 0, "five"], [24], 7, [24, 0]])
def test_a_malformed_row_is_damage(row):
    with pytest.raises(DamagedFrame):
        codec.decode(msgpack.packb(row))


def test_a_newer_major_version_is_refused_by_name(tmp_path, monkeypatch):
    with monkeypatch.context() as future:
        future.setattr(frames, "MAJOR_VERSION", 7)
        content = trace_bytes(STEPS)
    with pytest.raises(TracerecError, match=r"format 7\.0.*upgrade"):
        opened(tmp_path, content)
