import pytest
import torch
from harness.devices import DEVICE_TYPE
from harness.expect import does_not_check, finds, notes, passes
from harness.models import adam, batches, fit, mlp, mse, sgd, trainable
from torch import nn

RULE = "optimizer/weights-stuck"


@finds(RULE, "1.weight", "bfloat16 rounds each update away")
def test_gains_in_bfloat16():
    model = nn.Sequential(nn.Linear(4, 8), nn.LayerNorm(8), nn.Linear(8, 1)).bfloat16()
    optimizer = adam(model, lr=1e-3)
    for x, y in batches(20):
        optimizer.zero_grad()
        mse(model(x.bfloat16()).float(), y).backward()
        optimizer.step()  # here


@finds(RULE, "the learning rate is always 0")
def test_a_warm_up_that_is_never_stepped():
    model, optimizer = trainable()
    torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min(1, step / 100))
    for x, y in batches():
        optimizer.zero_grad()
        mse(model(x), y).backward()
        optimizer.step()  # here


@finds(RULE, "step() has no effect")
def test_a_step_that_changes_a_copy_in_two_steps():
    class Descent(torch.optim.Optimizer):
        @torch.no_grad()
        def step(self):
            for weight in self.param_groups[0]["params"]:
                weight = weight - 0.1 * weight.grad

    model = mlp()
    optimizer = Descent(model.parameters(), {})
    for x, y in batches(2):
        optimizer.zero_grad()
        mse(model(x), y).backward()
        optimizer.step()  # here


@finds(RULE, "the update makes a copy")
def test_an_update_by_hand_that_rebinds_a_name():
    model = mlp()
    for x, y in batches():
        model.zero_grad()
        mse(model(x), y).backward()
        with torch.no_grad():
            for weight in model.parameters():
                weight = weight - 0.1 * weight.grad  # here
    return model


@finds(RULE, "the GradScaler skipped every step")
def test_gradients_that_are_infinite_at_any_scale():
    (model, optimizer), scaler = trainable(), torch.amp.GradScaler(DEVICE_TYPE)
    for x, _ in batches(40):
        optimizer.zero_grad()
        output = model(x)
        scaler.scale((output - output.detach()).abs().sqrt().sum()).backward()
        scaler.step(optimizer)  # here
        scaler.update()


@notes(RULE, "stopped changing")
def test_weights_that_stop_late():
    model, optimizer = trainable()
    for step, (x, y) in enumerate(batches(500)):
        optimizer.param_groups[0]["lr"] = 0.05 if step < 100 else 1e-20
        optimizer.zero_grad()
        mse(model(x), y).backward()
        optimizer.step()  # here


@passes(RULE)
def test_an_update_by_hand_in_place():
    model = mlp()
    for x, y in batches():
        model.zero_grad()
        mse(model(x), y).backward()
        for weight in model.parameters():
            weight.data = weight.data - 0.1 * weight.grad


@passes(RULE)
def test_a_group_at_a_rate_of_zero_and_rows_that_are_not_sampled():
    model, table = mlp(), nn.Embedding(5000, 4).bfloat16()
    groups = [{"params": model.body.parameters(), "lr": 0.0}, {"params": model.head.parameters()}]
    optimizer = torch.optim.SGD([*groups, {"params": table.parameters()}], lr=0.05)
    for _, y in batches(20):
        optimizer.zero_grad()
        mse(model(table(torch.arange(1, 9)).float()), y).backward()
        optimizer.step()


@passes(RULE)
def test_a_warm_up_from_zero():
    model, optimizer = trainable()
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: step >= 10)
    for pair in batches(20):
        fit(model, optimizer, [pair])
        schedule.step()


@does_not_check(RULE, "no sample showed a weight move")
def test_gradients_that_are_only_measured():
    model = mlp()
    for x, y in batches():
        model.zero_grad()
        mse(model(x), y).backward()
        print(sum(weight.grad.square().sum() for weight in model.parameters()))


def compiled_step_at_a_rate_of_zero():
    model = mlp()
    step = torch.compile((optimizer := sgd(model, lr=0.0)).step, backend="eager")
    for x, y in batches():
        optimizer.zero_grad()
        mse(model(x), y).backward()
        step()


@pytest.mark.slow
def test_a_compiled_step(recorder, tmp_path):
    run = recorder.call(compiled_step_at_a_rate_of_zero, tmp_path)
    assert [finding.rule for finding in run.errors_and_warnings] == [RULE]


def healthy():
    fit(*trainable())


def test_a_quiet_report_says_what_it_measured(recorder, tmp_path):
    measured = recorder.call(healthy, tmp_path).report.measured
    assert measured[RULE] == "all 4 trained weights moved"
    assert measured["optimizer/stale-gradient"] == "no gradient was used twice in 6 optimizer steps"
