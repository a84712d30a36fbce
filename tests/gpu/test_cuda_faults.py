"""Faults whose evidence comes from the device, its allocator or autograd's device thread."""

import torch
from harness.expect import finds, passes
from harness.models import adam, device_batches, mlp, mse, sgd
from torch import nn


@finds("optimizer/stale-gradient", severity="error")
def test_late_readings_confirm_a_stale_gradient():
    model = mlp().cuda()
    optimizer = adam(model, fused=True)
    for x, y in device_batches(20):
        mse(model(x), y).backward()
        optimizer.step()  # here


@passes("optimizer/stale-gradient")
def test_late_readings_show_gradients_zeroed_through_data():
    model = mlp().cuda()
    optimizer = sgd(model)
    for x, y in device_batches(20):
        mse(model(x), y).backward()
        optimizer.step()
        for parameter in model.parameters():
            parameter.grad.data.zero_()


@finds("autograd/step-before-backward", "head.weight")
def test_a_fused_step_between_two_backwards():
    model = mlp().cuda()
    optimizer = adam(model, fused=True)
    for x, y in device_batches(20):
        output = model(x)
        optimizer.zero_grad()
        mse(output, y).backward(retain_graph=True)
        optimizer.step()  # here
        optimizer.zero_grad()
        output.abs().mean().backward()
        optimizer.step()


@finds("memory/growth", "CUDA", severity="error", crashes=True)
def test_a_leak_runs_the_device_out_of_memory():
    torch.cuda.set_per_process_memory_fraction(0.05)
    model, (pair,) = mlp().cuda(), device_batches(1)
    optimizer, size, kept = sgd(model), torch.cuda.mem_get_info()[1] // 4000, []
    while True:
        kept.append(torch.ones(size, device="cuda"))  # here
        optimizer.zero_grad()
        mse(model(pair[0]), pair[1]).backward()
        optimizer.step()


@finds("memory/out-of-memory", "a request for", crashes=True)
def test_one_allocation_is_too_large():
    model = mlp().cuda()
    optimizer = sgd(model)
    for step, (x, y) in enumerate(device_batches(20)):
        optimizer.zero_grad()
        mse(model(x), y).backward()
        optimizer.step()
        if step == 9:
            torch.empty(1 << 40, device="cuda")  # here


@finds("run/crashed", "device-side assert", "CUDA_LAUNCH_BLOCKING=1", crashes=True)
def test_a_device_side_assert_breaks_no_probe():
    model = nn.Embedding(4, 4).cuda()
    optimizer = sgd(model)
    for index in range(5):
        optimizer.zero_grad()
        (loss := model(torch.tensor([index], device="cuda")).sum()).item()  # here
        loss.backward()
        optimizer.step()


def runs_out_in_backward():
    model, rows = nn.Linear(4, 4096).cuda(), 8000
    target = torch.zeros(rows, dtype=torch.long, device="cuda")
    logits = model(torch.ones(rows, 4, device="cuda"))
    loss = nn.functional.cross_entropy(logits, target, label_smoothing=0.1)
    room = torch.cuda.memory_allocated() + 1.5 * logits.nbytes
    torch.cuda.set_per_process_memory_fraction(room / torch.cuda.mem_get_info()[1])
    loss.backward()


def test_memory_that_backward_freed_as_it_failed_is_no_fragmentation(recorder, tmp_path):
    (finding,) = recorder.call(runs_out_in_backward, tmp_path).report.findings
    assert finding.message == "the job ran out of CUDA memory in backward of step 0"
    assert "fragmented" not in finding.fix
