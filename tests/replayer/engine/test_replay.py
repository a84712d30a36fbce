from harness.streams import line
from tracerec.replayer.engine.observer import Observer
from tracerec.replayer.engine.reorder_async import in_order
from tracerec.replayer.engine.replay import Replay
from tracerec.replayer.locations import Locator
from tracerec.replayer.state.definitions import DefinitionTable
from tracerec.replayer.state.training_state import State
from tracerec.traces.records import events

DEFINITIONS = [*line(10), *line(20), *line(30, file="torch/utils/checkpoint.py", installed=True)]
BACKWARD = events.Backward(10, True, False, False, False, True)
REDUCTION = events.Collective(0, 0, "allreduce", (), "", None, True)
RETURN, MAIN, DEVICE = events.Return(), events.Thread(0, ""), events.Thread(1, "")


class Calls(Observer):
    def __init__(self):
        self.seen = []

    def on_call(self, call):
        self.seen.append(call)


def calls_in(*stream):
    calls = Calls()
    Replay(State(DefinitionTable(DEFINITIONS)), calls).run((0, event) for event in stream)
    return calls.seen


def test_a_device_threads_calls_belong_to_the_open_backward():
    recomputed = events.Forward(30, 0, True, True, 0)
    backward, *inside = calls_in(MAIN, BACKWARD, DEVICE, REDUCTION, RETURN, recomputed, RETURN)
    assert [call.parent for call in inside] == [backward, backward]
    assert [Locator().line(call.stack).line for call in inside] == [10, 10]


def test_a_thread_of_the_jobs_own_stays_apart():
    batch = events.Batch(20, 0)
    *_, during = calls_in(DEVICE, batch, RETURN, MAIN, BACKWARD, DEVICE, batch)
    assert during.parent is None
    assert [site.line for site in during.stack] == [20]


def test_a_late_reading_goes_back_to_where_it_was_asked_for():
    loss, step = events.Scalar(1, events.LOSS, 0.5), events.StepEnd(1)
    stream = [events.Placeholder(1), RETURN, events.Placeholder(2), step, loss]
    assert [event for _, event in in_order(enumerate(stream))] == [loss, RETURN, step]
