"""How calls nest, within a thread and across autograd's threads."""

import pytest
from harness.replays import BACKWARD, RETURN, Replayed, backward, step
from tracerec.replayer.locations import Locator
from tracerec.traces.records import events

MAIN, OTHER = events.Thread(0, ""), events.Thread(1, "")
ALL_REDUCE = events.Collective(0, 0, "allreduce", (), "", None, True)
BATCH = events.Batch(20, 0)


def test_the_calls_of_autograds_thread_belong_to_the_open_backward():
    recomputed = events.Forward(50, 0, True, True, 0)
    outer, *inside = Replayed(BACKWARD, OTHER, ALL_REDUCE, RETURN, recomputed, RETURN).calls
    assert [call.parent for call in inside] == [outer, outer]
    assert [Locator().line(call.stack).line for call in inside] == [10, 10]


def test_an_all_reduce_on_autograds_thread_reduces_the_backward():
    replayed = Replayed(backward(inside=[OTHER, ALL_REDUCE, RETURN, MAIN]), backward())
    assert [backward.reduced for backward in replayed.passes] == [True, False]


def test_a_thread_of_the_job_stays_independent():
    *_, during = Replayed(OTHER, BATCH, RETURN, MAIN, BACKWARD, OTHER, BATCH).calls
    assert during.parent is None
    assert [site.line for site in during.stack] == [20]


def test_a_return_ends_the_call_of_its_own_thread():
    replayed = Replayed(OTHER, BATCH, MAIN, BACKWARD, OTHER, RETURN)
    assert [call.event for call in replayed.state.ending.open_calls] == [BACKWARD]


def test_a_nested_backward_is_part_of_the_outer_pass():
    (outer,) = Replayed(BACKWARD, backward(line=11), RETURN).passes
    assert outer.call.event == BACKWARD
    assert outer.written


@pytest.mark.parametrize("overlap", [False, True])
def test_threads_are_concurrent_only_if_their_training_calls_overlap(overlap):
    begin, end = step()
    first = [begin] if overlap else [begin, end]
    assert Replayed(OTHER, first, MAIN, backward()).state.calls.concurrent is overlap
