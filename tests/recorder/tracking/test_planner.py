"""A cached plan writes what a fresh description would, in either core, and runs no probe code."""

import json
import signal
import sys

import pytest
import torch
from harness.expect import finds
from harness.loops import LOOPS, steady_loops
from harness.models import batch, fit, mlp, mse, sgd
from harness.recorder_internals import call_with, disable_plan_cache, recorder_frames
from harness.traces import comparable_facts
from tracerec.traces.records import events

LATE = 60


def run_loop(name, is_cached):
    # Under AddressSanitizer memory keeps growing, and a leak search inspects every call.
    for module_name, module in list(sys.modules.items()):
        if module_name.endswith(".memory.leak_search"):
            module._MAX_SEARCHES = 0
    if not is_cached:
        disable_plan_cache()
    frames = recorder_frames(LOOPS[name])
    print(frames.count("_plan"))


@pytest.mark.parametrize("loop", LOOPS)
def test_the_cache_and_the_core_change_no_fact(recorder, python_recorder, tmp_path, loop):
    fresh = call_with(recorder, run_loop, tmp_path / "fresh", loop, False)
    in_c = call_with(recorder, run_loop, tmp_path / "c", loop, True)
    in_python = call_with(python_recorder, run_loop, tmp_path / "python", loop, True)
    assert (fresh.stderr, in_c.stderr, in_python.stderr) == ("", "", "")
    described = [int(run.stdout) for run in (fresh, in_c, in_python)]
    assert max(described[1:]) < described[0] - 100
    assert comparable_facts(in_c) == comparable_facts(fresh)
    assert comparable_facts(in_python) == comparable_facts(fresh)


def count_steady_frames():
    counts = {}
    for name, step in steady_loops():
        # The first steps are inspected, and a few in each second are followed by samples.
        counts[name] = min((recorder_frames(step) for _ in range(LATE)), key=len)
    print(json.dumps(counts))


def test_a_steady_step_runs_only_the_wrappers(recorder, tmp_path):
    run = recorder.call(count_steady_frames, tmp_path)
    assert run.stderr == ""
    frames = json.loads(run.stdout)
    # A batch and its indices, zero_grad, the model and its three layers, and then four more calls.
    assert frames.pop("plain") == [
        "wrapper",
        "watched",
        "wrapper",
        *["__call__"] * 4,
        *["wrapper"] * 4,
    ]
    assert {name: set(names) - {"kernel"} for name, names in frames.items()} == {
        name: {"wrapper", "__call__"}
        for name in ("scaler", "closure", "wrapped", "two optimizers", "distributed")
    }


@finds("autograd/freed-graph-reused", crashes=True)
def test_a_cached_backward_fails():
    model = torch.nn.Linear(4, 4)
    optimizer, state = sgd(model), torch.zeros(4)
    for step in range(LATE + 5):
        state = model(state.detach() if step < LATE else state).tanh()  # here
        optimizer.zero_grad()
        state.sum().backward()  # here
        optimizer.step()


@finds("autograd/non-finite", step=LATE)
def test_a_cached_loss_is_not_finite():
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


def test_recording_goes_on_after_interrupts(either_recorder, tmp_path):
    run = either_recorder.call(interrupted_again_and_again, tmp_path)
    assert (run.status, run.stderr) == (0, "")
    iteration = [events.ZeroGrad, events.Forward, events.Backward, events.Step, events.StepEnd]
    assert list(map(type, run.events(*iteration)))[-50:] == iteration * 10
