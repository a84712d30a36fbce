"""On CUDA, autograd runs hooks and reductions on threads of its own. These stand in for them."""

import _thread
import os
import threading

import torch.distributed as dist
from harness.models import batches, mse, trainable
from tracerec.replayer.engine.observer import Observer
from tracerec.replayer.engine.run import Run
from tracerec.replayer.locations import Locator
from tracerec.traces.records import events
from tracerec.traces.sources.trace import Trace


def reduces_on_another_thread():
    dist.init_process_group("gloo", f"file://{os.path.abspath('store')}", rank=0, world_size=1)
    model, optimizer = trainable()

    def reduce(gradient):
        copy = gradient.clone().zero_()
        # Started bare, so that its stack holds none of the job's frames.
        _thread.start_new_thread(dist.all_reduce, (copy,))
        while dist.group.WORLD._get_sequence_number_for_group() <= len(reduced):
            threading.Event().wait(0.01)
        reduced.append(copy)

    reduced = []
    model.head.bias.register_hook(reduce)
    for x, y in batches(3):
        optimizer.zero_grad()
        mse(model(x), y).backward()
        optimizer.step()
    dist.destroy_process_group()


class Collectives(Observer):
    def __init__(self):
        self.calls = []

    def on_call(self, call):
        if isinstance(call.event, events.Collective):
            self.calls.append(call)


def test_a_second_threads_events_land_in_the_backward(recorder, tmp_path):
    run = recorder.call(reduces_on_another_thread, tmp_path)
    assert run.status == 0, run.stderr
    assert len({thread.id for thread in run.events(events.Thread)}) > 1
    seen = Collectives()
    list(Run(Trace([run.path])).replay(lambda state: seen))
    assert [call.enclosing(events.Backward).step for call in seen.calls] == [0, 1, 2]
    lines = {Locator().line(call.stack).source.strip() for call in seen.calls}
    assert lines == {"mse(model(x), y).backward()"}
    assert not run.errors_and_warnings
