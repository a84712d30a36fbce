import types

from harness.models import batches, fit, trainable
from tracerec.traces.records import events, ops


def copies_its_code_in_every_step():
    model, optimizer = trainable()
    for pair in batches(20):
        types.FunctionType(fit.__code__.replace(), fit.__globals__)(model, optimizer, [pair])


def test_a_copy_of_a_function_has_the_same_stacks(recorder, tmp_path):
    run = recorder.call(copies_its_code_in_every_step, tmp_path)
    assert len({step.stack for step in run.events(events.Step)}) == 1
    assert len(run.events(ops.WindowOpen)) == 1
