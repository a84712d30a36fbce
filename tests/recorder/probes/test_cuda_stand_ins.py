"""The CUDA paths, against stand-ins with the structure of torch's own. See also tests/gpu."""

import os
import types

import torch
from harness.expect import finds, passes
from harness.models import batch, batches, fit, loader, mse, trainable
from harness.recorder_internals import read_as_if_on_a_device

GIB = 1 << 30


class Allocator:
    """Answers as `torch.cuda.memory_stats_as_nested_dict` does."""

    def __init__(self, backend="native"):
        self.allocated, self.reserved = GIB, 2 * GIB
        torch.cuda.get_allocator_backend = lambda: backend
        torch.cuda.is_initialized = lambda: True
        torch.cuda.is_current_stream_capturing = lambda: False
        torch.cuda.device_count = lambda: 1
        torch.cuda.get_device_properties = lambda _: types.SimpleNamespace(total_memory=80 * GIB)
        torch.cuda.memory_stats_as_nested_dict = self.counters

    def counters(self, device):
        def pools(size):
            stat = {"current": size, "peak": size, "allocated": size, "freed": 0}
            return dict.fromkeys(("all", "small_pool", "large_pool"), stat)

        sizes = {"allocated_bytes": pools(self.allocated), "reserved_bytes": pools(self.reserved)}
        return {"num_alloc_retries": 0, "num_ooms": 0, **sizes}


@finds(
    "memory/out-of-memory",
    "a request for 20.00 GiB failed",
    "50 GiB were allocated and 78 GiB reserved, of 80 GiB",
    "expandable_segments",
    crashes=True,
)
def test_out_of_memory_through_fragmentation():
    allocator = Allocator()
    fit(*trainable())
    allocator.allocated, allocator.reserved = 50 * GIB, 78 * GIB
    raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 20.00 GiB. GPU 0")  # here


@finds("memory/growth", "CUDA memory grows by 1.0 GiB a step", "run out near step 79")
def test_device_memory_climbs():
    allocator, (model, optimizer) = Allocator(), trainable()
    for x, y in batches(30):
        allocator.allocated += GIB
        optimizer.zero_grad()
        mse(model(x), y).backward()  # here
        optimizer.step()


@passes("memory/growth")
def test_the_allocator_only_caches_more():
    allocator, (model, optimizer) = Allocator(), trainable()
    for pair in batches(30):
        allocator.reserved += GIB
        fit(model, optimizer, [pair])


@passes("memory/growth")
def test_a_pluggable_allocator_has_no_counters():
    def refuse(device):
        raise RuntimeError("this allocator keeps no statistics")

    Allocator("pluggable")
    torch.cuda.memory_stats_as_nested_dict = refuse
    fit(*trainable(), batches(30))


@finds("memory/growth", "CUDA memory grows by 1.0 GiB a step")
def test_the_drivers_allocator_is_not_asked_during_a_capture():
    allocator, (model, optimizer) = Allocator("cudaMallocAsync"), trainable()
    for step, (x, y) in enumerate(batches(30)):
        capturing = step == 3
        torch.cuda.is_current_stream_capturing = lambda capturing=capturing: capturing
        torch.cuda.memory_stats_as_nested_dict = None if capturing else allocator.counters
        allocator.allocated += GIB
        optimizer.zero_grad()
        mse(model(x), y).backward()  # here
        optimizer.step()


@finds("optimizer/stale-gradient")
def test_readings_that_arrive_late():
    class Event:
        def __init__(self):
            self.waits = 2

        def query(self):
            self.waits -= 1
            return self.waits < 0

    read_as_if_on_a_device(Event)
    model, optimizer = trainable(lambda model: torch.optim.SGD(model.parameters(), lr=1e-3))
    x, y = batch()
    for _ in range(60):
        mse(model(x), y).backward()
        optimizer.step()  # here


@passes("optimizer/discarded-gradient")
def test_a_forked_worker_frees_no_event():
    parent = os.getpid()

    class Event:
        def query(self):
            return False

        def __del__(self):
            if os.getpid() != parent:
                os.abort()

    read_as_if_on_a_device(Event)
    model, optimizer = trainable()
    for _ in range(2):
        fit(model, optimizer, loader(num_workers=1))


@passes("optimizer/discarded-gradient")
def test_a_failed_kernel_switches_no_probe_off():
    class Event:
        def query(self):
            if failed:
                raise RuntimeError("CUDA error: device-side assert triggered")
            return True

    read_as_if_on_a_device(Event)
    model, optimizer = trainable()
    for failed in [False] * 40 + [True]:  # noqa: B007
        fit(model, optimizer, batches(1))
