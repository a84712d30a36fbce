"""Values that a device delivered late."""

from harness.replays import RETURN, Replayed, backward, reordered
from tracerec.replayer.engine.reorder_async import Reorderer
from tracerec.traces.format.block import Block
from tracerec.traces.records import events

END = events.StepEnd(1)


def loss(ticket):
    return events.Scalar(ticket, events.LOSS, ticket / 10)


def ordered(*stream):
    whole, *others = (reordered(stream, size) for size in (100, 1, 2, 3))
    assert all(each == whole for each in others)
    return whole


def test_a_late_value_takes_the_place_and_time_of_its_placeholder():
    stream = [events.Placeholder(1), RETURN, events.Placeholder(2), END, loss(2), loss(1)]
    assert ordered(*stream) == [(0, loss(1)), (1, RETURN), (2, loss(2)), (3, END)]


def test_an_unanswered_placeholder_stays_and_a_value_without_one_is_dropped():
    stream = [events.Placeholder(1), END, loss(2), loss(0)]
    assert ordered(*stream) == [(0, stream[0]), (1, END), (3, loss(0))]


def test_several_events_share_a_ticket():
    weights = events.Values(1, events.WEIGHTS, (), (), (), ())
    stream = [events.Placeholder(1), END, loss(1), weights, RETURN]
    assert ordered(*stream) == [(0, loss(1)), (0, weights), (1, END), (4, RETURN)]


def test_a_value_that_never_arrives_does_not_hold_back_the_whole_stream():
    block = Block.of(enumerate([events.Placeholder(1), *[RETURN] * 200_000]))
    assert len(Reorderer({events.Placeholder}).add(block[:1000])) == 0
    assert Reorderer({events.Placeholder}).add(block).records == block.records


def test_each_backward_gets_its_own_loss():
    passes = [backward(inside=[events.Placeholder(ticket)]) for ticket in (1, 2)]
    replayed = Replayed(*passes, loss(1), loss(2))
    assert [backward.loss for backward in replayed.passes] == [0.1, 0.2]
