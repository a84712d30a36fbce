"""A routine writes what its handler would have, and leaves anything new to the handler."""

import signal

import pytest
import torch
from harness.expect import finds
from harness.models import adam, batch, clip, deep, fit, loader, mlp, mse, sgd
from harness.recorder_internals import after_each_routine, call_with, disable_routines
from tracerec.traces.records import events

CALLS = (events.CallEvent, events.Return, events.Raise, events.StepEnd, events.LoaderEnd)
EFFECTS = (events.Gradients, events.Scalar, events.LearningRates, events.GradientSync)
LATE = 60


def count_routines(use_routines):
    """Print a dot for each call that takes its routine."""
    if not use_routines:
        disable_routines()
    after_each_routine(lambda: print(end="."))


def epochs_with_accumulation(use_routines):
    count_routines(use_routines)
    model, data = mlp(dropout=0.1), loader(20, shuffle=True)
    optimizer = adam(model)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 80)
    for _ in range(8):
        model.train()
        for number, (x, y) in enumerate(data):
            mse(model(x), y).backward()
            if number % 2:
                clip(model)
                optimizer.step()
                schedule.step()
                optimizer.zero_grad()
        with torch.no_grad():
            for x, _ in data:
                model.eval()(x)


def occasional_changes(use_routines):
    count_routines(use_routines)
    models = deep(), mlp()
    optimizers = [sgd(model, lr=1e-3) for model in models]
    for step in range(100):
        for model, optimizer in zip(models, optimizers, strict=True):
            x, y = batch()
            optimizer.zero_grad(set_to_none=step != 50)
            mse(model(x), y).backward(retain_graph=step == 55)
            clip(model, 0.5 if step == 60 else 1.0)
            if step == 65:
                optimizer.param_groups[0]["lr"] = 1e-4
            if step == 70:
                models[1].head.bias.grad = None
            optimizer.step()
        try:
            models[1](torch.ones(5 if step == 80 else 4))
        except RuntimeError:
            print("caught")


@pytest.mark.parametrize("program", [epochs_with_accumulation, occasional_changes])
def test_routines_write_the_same_events(recorder, tmp_path, program):
    fast = call_with(recorder, program, tmp_path / "routines", True)
    slow = call_with(recorder, program, tmp_path / "handlers", False)
    assert fast.stdout.count(".") > 300
    assert slow.stdout.count(".") == 0

    def comparable_events(run):
        """Ids are numbered by first use, since samples take some too."""
        ids = {0: 0}
        named = ("stack", "written", "removed", "failure", "parameters")
        return [
            (type(event), *(ids.setdefault(v, len(ids)) if k in named else v for k, v in fields))
            for event in run.events(*CALLS, *EFFECTS)
            for fields in [event._asdict().items()]
        ]

    assert comparable_events(fast) == comparable_events(slow)


@finds("autograd/freed-graph-reused", crashes=True)
def test_a_routine_backward_fails():
    model = torch.nn.Linear(4, 4)
    optimizer, state = sgd(model), torch.zeros(4)
    for step in range(LATE + 5):
        state = model(state.detach() if step < LATE else state).tanh()  # here
        optimizer.zero_grad()
        state.sum().backward()  # here
        optimizer.step()


@finds("autograd/non-finite", step=LATE)
def test_a_routine_loss_is_not_finite():
    model = mlp()
    optimizer = sgd(model)
    for step in range(LATE + 5):
        x, y = batch()
        optimizer.zero_grad()
        mse(model(x), y / (step != LATE)).backward()  # here
        optimizer.step()  # here


def interrupted_again_and_again():
    def interrupt(number, frame):
        raise KeyboardInterrupt

    model, data = mlp(), [batch()] * 10_000
    optimizer = sgd(model, lr=1e-4)
    fit(model, optimizer, data[:LATE])
    signal.signal(signal.SIGALRM, interrupt)
    for attempt in range(600):
        try:
            signal.setitimer(signal.ITIMER_REAL, 0.001 + attempt / 1e6)
            fit(model, optimizer, data)
        except KeyboardInterrupt:
            torch.set_grad_enabled(True)  # an optimizer's step may have been left halfway
    fit(model, optimizer, data[:20])


def test_recording_goes_on_after_interrupts(recorder, tmp_path):
    run = recorder.call(interrupted_again_and_again, tmp_path)
    assert (run.status, run.stderr) == (0, "")
    iteration = [events.ZeroGrad, events.Forward, events.Backward, events.Step, events.StepEnd]
    assert list(map(type, run.events(*iteration)))[-50:] == iteration * 10
