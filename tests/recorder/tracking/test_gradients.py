"""The recorded changes to gradients, against what really happened to `.grad`."""

import json
import random
import threading

import pytest
import torch
from harness.effort import THOROUGH
from harness.models import batch, clip, deep, fit, mse, sgd, trainable
from harness.recorder_internals import call_with
from tracerec.replayer.state.definitions import DefinitionTable, members
from tracerec.traces.records import definitions, events
from tracerec.traces.sources.trace import Trace

STEPS = 120


def layers_come_and_go(seed):
    """Before each step, print which parameters have a gradient, and which the backward wrote.

    Most steps are alike, so that the changes come while plans are cached.
    """
    chance = random.Random(seed)
    model = deep(chance.randint(33, 60))
    parameters, skipped = dict(model.named_parameters()), set()
    # The last few parameters are in no optimizer.
    optimizer = torch.optim.SGD(list(parameters.values())[: chance.choice([None, -3])], lr=1e-3)

    def happens():
        return chance.random() < 0.06

    def versions():
        return {name: p.grad._version for name, p in parameters.items() if p.grad is not None}

    for _ in range(STEPS):
        if happens():
            skipped ^= {chance.choice(model[:-1])}
            for layer in model[:-1]:
                vars(layer).pop("forward", None)
                vars(layer).update({"forward": torch.clone} if layer in skipped else {})
        if happens():
            (layer := chance.choice(model[:-1])).requires_grad_(not layer.bias.requires_grad)
        if not happens():
            optimizer.zero_grad(set_to_none=not happens())
        victim = chance.choice(list(parameters.values()))
        if happens():
            victim.grad = torch.ones_like(victim)
        x, y = batch()
        before = versions()
        mse(model(x), y).backward()
        written = [name for name, version in versions().items() if version != before.get(name)]
        if happens():
            victim.grad = None
        clip(model)
        print(json.dumps([sorted(versions()), sorted(written)]))
        optimizer.step()


def recorded_gradients(run):
    """Return the same pairs of lists, from the trace."""
    stream = Trace([run.path]).streams[-1]
    table = DefinitionTable(stream.definitions())
    layout = max(table.all(definitions.Layout), key=lambda layout: len(layout.paths))
    names = dict(zip(layout.parameters, layout.paths, strict=True))
    present, written, call, steps = 0, 0, None, []
    for event in run.events(events.Gradients, events.CallEvent):
        if isinstance(event, events.Gradients):
            present = (present | table.mask(event.written)) & ~table.mask(event.removed)
            if event.by_call and isinstance(call, events.Backward):
                written = table.mask(event.written)
            continue
        call = event
        if isinstance(event, events.Step):
            steps.append([sorted(names[p] for p in members(mask)) for mask in (present, written)])
            written = 0
    return steps


@pytest.mark.parametrize("seed", range(40 if THOROUGH else 4))
def test_the_trace_matches_the_real_gradients(either_recorder, tmp_path, seed):
    run = call_with(either_recorder, layers_come_and_go, tmp_path, seed)
    assert run.stderr == ""
    real = list(map(json.loads, run.stdout.splitlines()))
    assert len(real) == STEPS
    assert len(real[0][0]) > 64
    assert len({str(step) for step in real[40:]}) > 2
    assert recorded_gradients(run) == real


def a_backward_overlaps_another_threads_training():
    (model, _), other = trainable(), deep(2)
    thread = threading.Thread(target=fit, args=(other, sgd(other)))
    loss = model(batch()[0]).sum()
    trained, may_end = threading.Event(), threading.Event()
    thread.run = lambda run=thread.run: (run(), trained.set(), may_end.wait())

    def train_meanwhile(gradient):
        thread.start()
        trained.wait()
        other[0].weight.grad.add_(1)

    loss.register_hook(train_meanwhile)
    loss.backward()
    may_end.set()


def test_a_scan_leaves_another_threads_gradients_alone(either_recorder, tmp_path):
    run = either_recorder.call(a_backward_overlaps_another_threads_training, tmp_path)
    assert run.stderr == ""
    stream = Trace([run.path]).streams[-1]
    written = DefinitionTable(stream.definitions()).mask(run.events(events.Gradients)[-1].written)
    assert list(members(written)) == [0, 1, 2, 3]
