"""Allocators that neither this machine nor the stand-in has, as mocks of their statistics."""

import types

import pytest
import torch
from harness.expect import finds, passes
from harness.models import batches, fit, mse, trainable
from tracerec.traces.format import codec
from tracerec.traces.records.definitions import Library

GIB = 1 << 30


class Allocator:
    """Answers as `torch.cuda.memory_stats` does."""

    def __init__(self, backend="native", module=torch.cuda):
        self.allocated, self.reserved = GIB, 2 * GIB
        module.get_allocator_backend = lambda: backend
        module.is_initialized = lambda: True
        module.is_current_stream_capturing = lambda: False
        module.device_count = lambda: 1
        module.get_device_properties = lambda _: types.SimpleNamespace(total_memory=80 * GIB)
        module.memory_stats = self.counters

    def counters(self, device):
        sizes = {"allocated": self.allocated, "reserved": self.reserved}
        kinds = ("current", "peak")
        return {f"{name}_bytes.all.{kind}": sizes[name] for name in sizes for kind in kinds}


def refusal(name, allocated, unallocated):
    return torch.OutOfMemoryError(
        f"{name} out of memory. Tried to allocate 20.00 GiB. GPU 0 has a total capacity of "
        f"80.00 GiB. Of the allocated memory {allocated} is allocated by PyTorch, and "
        f"{unallocated} is reserved by PyTorch but unallocated."
    )


@finds(
    "memory/out-of-memory",
    "a request for 20.00 GiB failed",
    "50 GiB were allocated and 78 GiB reserved, of 80 GiB",
    "_ALLOC_CONF=expandable_segments",
    crashes=True,
)
def test_out_of_memory_through_fragmentation():
    Allocator()
    fit(*trainable())
    raise refusal("CUDA", "50.00 GiB", "28.00 GiB")  # here


@pytest.mark.parametrize(
    ("version", "variable"),
    [("2.9.1", "PYTORCH_CUDA_ALLOC_CONF"), ("2.10.0", "PYTORCH_ALLOC_CONF")],
)
def test_the_variable_is_one_that_this_torch_reads(
    recorder, tmp_path, monkeypatch, version, variable
):
    program = test_out_of_memory_through_fragmentation.program
    run, decode = recorder.call(program, tmp_path), codec.Decoder().decode

    def under_that_torch(record):
        is_torch = isinstance(record, Library) and record.name == "torch"
        return record._replace(version=version) if is_torch else record

    monkeypatch.setattr(
        codec.Decoder,
        "decode",
        lambda _, rows: (decode(rows)[0], [*map(under_that_torch, decode(rows)[1])]),
    )
    assert f"set {variable}=" in run.report.findings[0].fix


@finds("memory/out-of-memory", "ran out of ROCm memory", "shrink the largest part", crashes=True)
def test_out_of_memory_under_rocm():
    Allocator()
    fit(*trainable())
    raise refusal("HIP", "70.00 GiB", "9.00 GiB")  # here


@finds("memory/growth", "XPU memory grows by 1.0 GiB a step")
def test_an_xpu():
    allocator, (model, optimizer) = Allocator(module=torch.xpu), trainable()
    for x, y in batches(30):
        allocator.allocated += GIB
        optimizer.zero_grad()
        mse(model(x), y).backward()  # here
        optimizer.step()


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
    torch.cuda.memory_stats = refuse
    fit(*trainable(), batches(30))


@finds("memory/growth", "CUDA memory grows by 1.0 GiB a step")
def test_the_drivers_allocator_is_not_asked_during_a_capture():
    allocator, (model, optimizer) = Allocator("cudaMallocAsync"), trainable()
    for step, (x, y) in enumerate(batches(30)):
        capturing = step == 3
        torch.cuda.is_current_stream_capturing = lambda capturing=capturing: capturing
        torch.cuda.memory_stats = None if capturing else allocator.counters
        allocator.allocated += GIB
        optimizer.zero_grad()
        mse(model(x), y).backward()  # here
        optimizer.step()
