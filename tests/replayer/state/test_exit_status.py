"""How a process ended, from its own events and its supervisor's."""

import pytest
from harness.replays import BACKWARD, DEFINITIONS, backward
from harness.streams import trace_bytes
from tracerec.replayer.engine.observer import Observer
from tracerec.replayer.engine.recording import Recording, infer_status_from_shell
from tracerec.replayer.engine.run import Run
from tracerec.replayer.overview.overview import Focus, Overview
from tracerec.replayer.state.exit_status import Ending
from tracerec.traces.records import events
from tracerec.traces.sources.trace import Trace

UNCAUGHT = [events.Failure(1, 10, "builtins.ValueError", "bad"), events.Uncaught(1)]


@pytest.mark.parametrize(
    ("last_events", "status", "description", "failed"),
    [
        ([events.Exit()], 0, "finished", False),
        (UNCAUGHT, 1, "raised ValueError", True),
        ([*UNCAUGHT, events.Exit()], 0, "finished", False),
        ([events.ExitCall(10, 3, 0)], 3, "exited with status 3", True),
        ([BACKWARD], -9, "was killed by SIGKILL", True),
        ([events.Exit()], -11, "was killed by SIGSEGV after its script had ended", True),
    ],
)
def test_the_replay_and_the_html_lane_agree(tmp_path, last_events, status, description, failed):
    path = tmp_path / "trace.zst"
    path.write_bytes(trace_bytes([*DEFINITIONS, *backward(), *last_events], status=status))
    ((process, _),) = Run(Trace([path])).replay(lambda state: Observer())
    assert (process.ending.describe(), process.ending.failed) == (description, failed)
    (lane,) = Overview(Trace([path]), Focus()).lanes
    assert (lane.process.ending.describe(), lane.process.ending.failed) == (description, failed)


def test_a_process_vanished_only_if_it_ended_without_a_cause():
    assert Ending(ended_at=1).vanished
    assert not Ending(ended_at=1, script_ended=True).vanished
    assert (Ending().describe(), Ending().failed) == ("has no recorded end", False)


@pytest.mark.parametrize(("of_shell", "inferred"), [(137, -9), (0, 0), (1, None)])
def test_a_shell_passes_on_its_childs_signal_or_success(of_shell, inferred):
    ending = Ending(ended_at=1)
    infer_status_from_shell(ending, Recording(end=events.RecordingEnd(of_shell, 1, True, True)))
    assert ending.status == inferred
