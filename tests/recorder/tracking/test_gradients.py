"""The recorded changes to gradients, against what really happened to `.grad`."""

import json

import pytest
import torch
from harness.models import batch, deep, mse, sgd
from harness.recorder_internals import call_with
from tracerec.recorder.tracking.gradient_changes import Change, ChangeFinder
from tracerec.recorder.tracking.parameters import Parameters
from tracerec.traces.records import definitions, events
from tracerec.traces.sources.trace import Trace

IDS = tuple(range(200))


class Loop:
    def __init__(self):
        self.tensors = [torch.zeros(1, requires_grad=True) for _ in IDS]
        self.finder = ChangeFinder()

    def scan(self, place):
        return self.finder.find(
            Parameters(list(IDS), [self.tensors[:50], self.tensors[50:]]), place
        )

    def write(self, ids=IDS):
        for parameter in ids:
            self.tensors[parameter].grad = torch.ones(1)
        return self.scan("backward")

    def clear(self):
        for tensor in self.tensors:
            tensor.grad = None
        return self.scan("zero_grad")


def test_a_habit_reports_what_a_full_scan_would():
    loop = Loop()
    for _ in range(100):
        assert loop.write() == Change(IDS, ())
        assert loop.scan("step") == Change((), ())
        assert loop.clear() == Change((), IDS)


def test_a_change_that_a_witness_shares_is_seen_at_once():
    loop = Loop()
    for _ in range(100):
        loop.write()
        loop.clear()
    assert loop.write(IDS[:100]) == Change(IDS[:100], ())


def test_an_audit_finds_what_no_witness_showed():
    loop, others = Loop(), IDS[:5] + IDS[6:]
    for _ in range(100):
        loop.write()
        loop.clear()
    changes = [(loop.write(others), loop.clear())[0] for _ in range(600)]
    assert changes[-1] == Change(others, ())


def skips_a_layer_for_a_while(layers):
    """Print the names of the parameters that have a gradient, before each optimizer step."""
    model = deep(layers)
    optimizer, forward = sgd(model, lr=1e-3), model[2].forward
    for step in range(90):
        # The layer stays in the model, and its parameters stay trainable.
        model[2].forward = torch.clone if 70 <= step < 80 else forward
        x, y = batch()
        optimizer.zero_grad()
        mse(model(x), y).backward()
        print(json.dumps(sorted(n for n, p in model.named_parameters() if p.grad is not None)))
        optimizer.step()


def gradients_at_each_step(run):
    """Return the same lists of names, from the trace."""
    sets, names = {0: set()}, {}
    for stream in Trace([run.path]).streams:
        for record in stream.definitions():
            if isinstance(record, definitions.ParameterSet):
                sets[record.id] = {p for start, end in record.ranges for p in range(start, end)}
            elif isinstance(record, definitions.Layout):
                names.update(zip(record.parameters, record.paths, strict=True))
    present, steps = set(), []
    for event in run.events(events.Gradients, events.Step):
        if isinstance(event, events.Step):
            steps.append(sorted(names[parameter] for parameter in present))
        else:
            present = (present | sets[event.written]) - sets[event.removed]
    return steps


SAMPLED = pytest.mark.xfail(
    strict=True,
    raises=AssertionError,
    reason="with 64 or more parameter tensors the recorder reads only some gradients in most "
    "steps, and reports the others as written even when they were not",
)


@pytest.mark.parametrize("layers", [19, pytest.param(39, marks=SAMPLED)])
def test_the_trace_matches_the_real_gradients(recorder, tmp_path, layers):
    run = call_with(recorder, skips_a_layer_for_a_while, tmp_path, layers)
    real = list(map(json.loads, run.stdout.splitlines()))
    if len(real) != 90 or len(real[69]) - len(real[70]) != 2:
        pytest.fail(f"the program did not skip its layer: {run.stderr}")
    assert gradients_at_each_step(run) == real
