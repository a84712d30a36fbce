"""Faults whose evidence comes from the device, its allocator or autograd's device thread."""

import torch
from harness.expect import finds, passes
from harness.models import adam, batches, mlp, mse, sgd
from torch import nn


def on_device(count=20):
    return [(x.cuda(), y.cuda()) for x, y in batches(count)]


@finds("optimizer/stale-gradient", severity="error")
def test_late_readings_confirm_a_stale_gradient():
    model = mlp().cuda()
    optimizer = adam(model, fused=True)
    for x, y in on_device():
        mse(model(x), y).backward()
        optimizer.step()  # here


@passes("optimizer/stale-gradient")
def test_late_readings_show_gradients_zeroed_through_data():
    model = mlp().cuda()
    optimizer = sgd(model)
    for x, y in on_device():
        mse(model(x), y).backward()
        optimizer.step()
        for parameter in model.parameters():
            parameter.grad.data.zero_()


@finds("autograd/step-before-backward", "head.weight")
def test_a_fused_step_between_two_backwards():
    model = mlp().cuda()
    optimizer = adam(model, fused=True)
    for x, y in on_device():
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
    model, (pair,) = mlp().cuda(), on_device(1)
    optimizer, size, kept = sgd(model), torch.cuda.mem_get_info()[1] // 4000, []
    while True:
        kept.append(torch.ones(size, device="cuda"))  # here
        optimizer.zero_grad()
        mse(model(pair[0]), pair[1]).backward()
        optimizer.step()


@finds("memory/out-of-memory", "GiB", crashes=True)
def test_one_allocation_is_too_large():
    model = mlp().cuda()
    optimizer = sgd(model)
    for step, (x, y) in enumerate(on_device()):
        optimizer.zero_grad()
        mse(model(x), y).backward()
        optimizer.step()
        if step == 9:
            torch.empty(1 << 40, device="cuda")  # here


@finds("run/crashed", "device-side assert", crashes=True)
def test_a_device_side_assert_breaks_no_probe():
    model = nn.Embedding(4, 4).cuda()
    optimizer = sgd(model)
    for index in range(5):
        optimizer.zero_grad()
        (loss := model(torch.tensor([index], device="cuda")).sum()).item()  # here
        loss.backward()
        optimizer.step()
