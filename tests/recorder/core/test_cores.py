"""The C core is built, can be declined, and appends the same bytes as its twin."""

import pytest
from harness.commands import as_json, tracerec, write
from hypothesis import given
from hypothesis import strategies as st
from tracerec.recorder.core import _core, python_core
from tracerec.recorder.core.choice import new_core
from tracerec.recorder.core.interface import core_settings
from tracerec.recorder.core.plans import NO_ARGUMENT, Guard, Plan, Reader, ScanGradients
from tracerec.recorder.core.ring_buffer import Ring
from tracerec.traces.format import codec
from tracerec.traces.records import events

EVENTS = st.one_of(
    st.builds(events.ProbeOff, st.text(max_size=30), st.just("")),
    st.builds(events.Checkpoint, st.integers(0, 2**40), st.just(0), st.booleans()),  # a long kind
    st.just(events.Return()),
)


def test_the_c_core_is_the_default(monkeypatch):
    monkeypatch.delenv("TRACEREC_CORE", raising=False)
    assert new_core().name == "c"


@pytest.mark.parametrize("core", ["c", "python"])
def test_info_names_the_core(tmp_path, core):
    write(tmp_path, "raise ValueError")
    tracerec(tmp_path, "run", "--", "python", "train.py", env={"TRACEREC_CORE": core})
    assert as_json(tmp_path, "info")["core"] == core


def test_an_unknown_core_is_refused(tmp_path):
    result = tracerec(tmp_path, "run", "--", "python", "-c", "1", env={"TRACEREC_CORE": "rust"})
    assert result.returncode == 2
    assert "TRACEREC_CORE is 'rust'; set it to c or python" in result.stderr


@pytest.mark.parametrize("implementation", [_core, python_core], ids=["c", "python"])
@given(st.lists(st.tuples(EVENTS, st.booleans()) | st.none(), max_size=40))
def test_a_small_ring_gives_back_the_rows_that_it_accepted(implementation, actions):
    core = implementation.Core(core_settings())
    core.attach(ring := Ring(memoryview(bytearray(97)), memoryview(bytearray(16)).cast("Q"), 0, 1))
    accepted = []
    for action in [*actions, None]:
        if action is None:
            rows = [record for _, record in codec.decode(ring.read())]
            assert [row for row in rows if not isinstance(row, events.Clock)] == accepted
            ring.release()
            accepted = []
        elif core.append(codec.Encoder().encode(action[0]), action[1]):
            accepted.append(action[0])


@pytest.mark.parametrize(
    "plan",
    [
        None,
        (),
        Plan(before=[]),
        Plan(row=3),
        Plan(receiver=object()),
        Plan(flags=8),
        Plan(guards=(Guard(Reader(NO_ARGUMENT, "", ()), 1),)),
        Plan(returned=(ScanGradients(((Reader(0, "", ()), bytes(16), bytes(4)),), True),)),
    ],
)
def test_a_malformed_plan_is_an_exception_and_no_crash(plan):
    with pytest.raises((TypeError, SystemError)):
        _core.Core(core_settings()).compile(plan)
