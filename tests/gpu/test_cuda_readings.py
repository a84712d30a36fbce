"""Values come from a device late or never, and a rule then still finds its fault or says so."""

import os
import signal
import sys

import pytest
import torch
from harness import devices
from harness.commands import tracerec
from harness.expect import does_not_check, finds, passes
from harness.models import adam, clip, device_batches, fit, mlp, mse, sgd
from harness.recorder_internals import set_limit
from harness.runner import ProgramRunner
from torch import nn
from tracerec.traces.records.events import LearningRates

NON_FINITE = "autograd/non-finite"
LONG_KERNEL = 4_000_000_000  # some two seconds of a GPU's clock

inside_the_stand_in = pytest.mark.skipif(not devices.IS_STAND_IN, reason="uses its internals")


def nan_at(step, steps, then=lambda loss: None):
    model = mlp().cuda()
    optimizer = sgd(model)
    for number, (x, y) in enumerate(device_batches(steps)):
        optimizer.zero_grad()
        (loss := mse(model(x.log() if number == step else x), y)).backward()
        optimizer.step()
        then(loss)


def nan_in_step_21():
    nan_at(21, 40)


def test_a_nan_that_ends_the_job(recorder, tmp_path):
    report = recorder.call(stops_on_nan, tmp_path).report
    assert [(f.rule, f.step) for f in report.findings] == [(NON_FINITE, 21), ("run/crashed", 22)]
    assert "--capture" in report.findings[0].fix


def stops_on_nan():
    def stop(loss):
        if loss.isnan().item():
            raise ValueError("the loss is NaN")

    nan_at(21, 40, stop)


@finds(NON_FINITE, "may have reached the weights", severity="warning", step=39)
def test_a_nan_in_the_last_step_of_a_model_that_is_then_freed():
    model = mlp().cuda()
    optimizer = sgd(model)
    for step, (x, y) in enumerate(device_batches(40)):
        optimizer.zero_grad()
        if step == 39:
            torch.cuda._sleep(LONG_KERNEL // 8)
        mse(model(x), y.log() if step == 39 else y).backward()  # here
        optimizer.step()


@passes(NON_FINITE)
def test_a_nan_in_the_last_step_that_the_job_replaces():
    model = mlp().cuda()
    optimizer = sgd(model)
    for step, (x, y) in enumerate(device_batches(40)):
        optimizer.zero_grad()
        mse(model(x), y.log() if step == 39 else y).backward()
        for parameter in model.parameters():
            parameter.grad.nan_to_num_()
        optimizer.step()


def test_the_first_op_is_named_in_the_steps_of_the_ops_option(tmp_path):
    (tmp_path / "journals").mkdir()
    with ProgramRunner(tmp_path / "journals", full_window=(21, 22)) as recorder:
        (finding,) = recorder.call(nan_in_step_21, tmp_path).report.findings
    assert "addmm in body was given NaN" in finding.evidence[0].note
    assert "--ops" not in finding.fix


def nan_in_the_second_tower():
    towers = nn.ModuleList([mlp(), mlp()]).cuda()
    optimizer = sgd(towers)
    for step, (x, y) in enumerate(device_batches(30)):
        optimizer.zero_grad()
        loss = mse(towers[0](x), y) + mse(towers[1](x.log() if step == 20 else x), y)
        loss.backward()
        optimizer.step()
        loss.item()


def test_a_nan_that_spares_the_watched_weight(recorder, tmp_path):
    report = recorder.call(nan_in_the_second_tower, tmp_path).report
    assert [(finding.rule, finding.step) for finding in report.findings] == [(NON_FINITE, 20)]


def test_a_rate_that_is_written_through_data(recorder, tmp_path):
    run = recorder.call(decays_through_data, tmp_path)
    assert len({event.rates for event in run.events(LearningRates)}) == 20


def decays_through_data():
    model, rate = mlp().cuda(), torch.tensor(0.01, device="cuda")
    optimizer = adam(model, lr=rate, fused=True)
    for pair in device_batches(20):
        fit(model, optimizer, [pair])
        rate.data.mul_(0.9)


def killed_while_the_device_is_busy():
    model, data = mlp().cuda(), device_batches(20)
    fit(model, optimizer := sgd(model), data)
    torch.cuda._sleep(LONG_KERNEL)
    fit(model, optimizer, data[:2])
    os.kill(os.getpid(), signal.SIGKILL)


def test_a_loss_that_never_arrives(recorder, tmp_path):
    report = recorder.call(killed_while_the_device_is_busy, tmp_path).report
    assert "never arrived from the device" in report.not_checked[NON_FINITE]
    assert "optimizer/stale-gradient" in report.passed


@does_not_check(NON_FINITE, "the device was too far behind")
def test_the_cap_on_pending_copies():
    model, data = mlp().cuda(), device_batches(12)
    fit(model, optimizer := sgd(model), data)
    set_limit("MAX_PENDING_COPIES", 2)
    torch.cuda._sleep(LONG_KERNEL // 2)
    fit(model, optimizer, data)


@does_not_check(NON_FINITE, "the last losses were not read")
def test_a_profiler_that_runs_to_the_end():
    model, data = mlp().cuda(), device_batches(12)
    fit(model, optimizer := sgd(model), data)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]):
        fit(model, optimizer, data)


def nan_after_a_caught_error():
    class TooLarge(nn.Linear):
        def forward(self, x):
            raise RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling cublasCreate")

    with pytest.raises(RuntimeError):
        TooLarge(4, 4).cuda()(None)
    nan_at(21, 40, torch.Tensor.item)


def test_readings_go_on_after_a_caught_device_error(recorder, tmp_path):
    report = recorder.call(nan_after_a_caught_error, tmp_path).report
    assert [(finding.rule, finding.step) for finding in report.findings] == [(NON_FINITE, 21)]


@inside_the_stand_in
@does_not_check(NON_FINITE, "never arrived")
def test_a_failed_kernel_switches_no_probe_off():
    model = mlp().cuda()
    fit(model, optimizer := sgd(model), device_batches(40))
    sys.modules["standin.device"].state.error = "CUDA error: device-side assert triggered"
    fit(model, optimizer, device_batches(1))


@inside_the_stand_in
@passes("optimizer/scheduler-order")
def test_one_pinned_buffer_serves_a_long_run_that_never_waits():
    set_limit("PINNED_BYTES", 1 << 15)  # so that the ring wraps
    model, data, shared = mlp().cuda(), device_batches(600), sys.modules["standin.device"].shared
    optimizer = adam(model, lr=torch.tensor(0.01, device="cuda"), fused=True)
    shared.waits = 0  # the constructor read the rate
    for x, y in data:
        optimizer.zero_grad()
        mse(model(x), y).backward()
        clip(model)
        optimizer.step()
    assert (shared.pinned_allocations, shared.waits) == (1, 0)
    torch.optim.lr_scheduler.StepLR(optimizer, 1).step()


@finds("optimizer/scheduler-order")
def test_a_learning_rate_on_the_device():
    model = mlp().cuda()
    optimizer = adam(model, lr=torch.tensor(0.01, device="cuda"), fused=True)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
    for _ in range(5):
        scheduler.step()  # here
        fit(model, optimizer, device_batches(3))


def penalized(model, x, y):
    output = model(x.requires_grad_())
    (slope,) = torch.autograd.grad(output.sum(), x, create_graph=True)
    return output, mse(output, y) + slope.square().mean()


@finds("autograd/step-before-backward", "a fused step")
def test_a_step_between_two_backwards_after_a_penalty():
    model = mlp().cuda()
    optimizer = adam(model, fused=True)
    for x, y in device_batches(12):
        output, loss = penalized(model, x, y)
        optimizer.zero_grad()
        loss.backward(retain_graph=True)
        optimizer.step()  # here
        optimizer.zero_grad()
        output.abs().mean().backward()
        optimizer.step()


@does_not_check("autograd/step-before-backward", "create_graph=True on a device")
def test_a_correct_penalty():
    model = mlp().cuda()
    optimizer = adam(model, fused=True)
    for x, y in device_batches(12):
        optimizer.zero_grad()
        for _ in range(20):  # so that the main thread's numbers run ahead of the device's
            model(x)
        penalized(model, x, y)[1].backward()
        optimizer.step()


def seeded_on_the_device():
    model = mlp(dropout=0.5).cuda()
    data = device_batches(4)
    torch.cuda.manual_seed(os.getpid())
    fit(model, sgd(model), [(x + os.getpid() % 1000 / 1000, y) for x, y in data])


def test_diff_sees_the_devices_seed(recorder, tmp_path):
    runs = [recorder.call(seeded_on_the_device, tmp_path / name) for name in "ab"]
    result = tracerec(tmp_path, "diff", *(run.path for run in runs))
    assert "the device's random generator was in different states" in result.stdout
