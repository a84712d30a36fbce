"""Gaps, exceptions, bounded memory and callbacks."""

from harness.replays import BACKWARD, BOTH, RETURN, Replayed, backward, step, zero_grad
from tracerec.replayer.engine.observer import Broadcast, Observer
from tracerec.replayer.engine.replay import Replay
from tracerec.replayer.state.definitions import DefinitionTable
from tracerec.replayer.state.training_state import State
from tracerec.traces.records import events, ops

GAP = events.Gap("a frame was lost")


def failure(id, cause=0):
    return events.Failure(id, 10, f"Error{id}", "", cause)


def test_no_gradient_is_carried_across_a_gap():
    replayed = Replayed(backward(), step(), GAP, step())
    assert replayed.updates[1].contributions == []
    assert (replayed.state.gaps, replayed.state.gradients.ever_written) == (1, BOTH)


def test_a_gap_closes_open_calls_and_the_window():
    replayed = Replayed(ops.WindowOpen("start", False), BACKWARD, GAP, RETURN, backward())
    (after_gap,) = replayed.passes
    assert (after_gap.call.parent, after_gap.window) == (None, None)
    assert replayed.state.ending.open_calls == []


def test_observers_hear_of_a_gap_before_the_state_is_reset():
    class Watcher(Replayed):
        def on_gap(self, probe):
            self.live_at_gap = len(self.state.gradients.live)

    assert Watcher(backward(), GAP).live_at_gap == 1


def test_an_exception_belongs_to_the_innermost_call_that_it_ended():
    raised = [failure(1), failure(2, cause=1), events.Raise(2), events.Raise(2)]
    replayed = Replayed(events.Step(20, 1, True), BACKWARD, raised, events.Uncaught(2))
    uncaught = replayed.state.ending.uncaught
    assert [link.name for link in uncaught.chain()] == ["Error2", "Error1"]
    assert uncaught.raised_in.event == BACKWARD
    assert [call.failure for call in replayed.calls] == [uncaught, uncaught]
    assert replayed.updates == []


def test_a_job_that_trains_on_has_caught_its_exit():
    exit_call = events.ExitCall(10, 1, 0)
    assert Replayed(exit_call).state.ending.exit_call is not None
    assert Replayed(exit_call, backward()).state.ending.exit_call is None


def test_only_recent_exceptions_are_kept():
    failures = [failure(id) for id in range(1, 200)]
    assert Replayed(failures, events.Uncaught(1)).state.ending.uncaught is None
    assert Replayed(failures, events.Uncaught(190)).state.ending.uncaught.name == "Error190"


def test_only_recent_clears_and_checkpoints_are_kept():
    loads = [events.Checkpoint(10, file, False) for file in range(200)]
    state = Replayed(zero_grad() * 200, loads).state
    assert len(state.clears) < 100
    assert len(state.checkpoints.resumptions) < 100
    assert state.checkpoints.resumptions[-1].file == 199


def test_an_observer_gets_the_events_that_it_asks_for_after_they_are_applied():
    class Watcher(Observer):
        def __init__(self, *event_types):
            self.event_types, self.seen = event_types, []

        def on_event(self, event):
            self.seen.append((event, state.step))

    state, end, unhandled = State(DefinitionTable([])), events.StepEnd(1), events.RandomState(0, 0)
    one, other = Watcher(events.StepEnd), Watcher(events.RandomState)
    Replay(state, Broadcast([one, other])).advance(enumerate([unhandled, GAP, end]))
    assert (one.seen, other.seen) == ([(end, 1)], [(unhandled, 0)])
