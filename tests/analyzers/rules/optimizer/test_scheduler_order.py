import copy

import torch
from harness.devices import DEVICE_TYPE
from harness.expect import finds, passes
from harness.models import adam, batches, fit, mse, sgd, trainable
from torch.optim import lr_scheduler as schedules

RULE = "optimizer/scheduler-order"


@finds(RULE, "one step ahead")
def test_stepped_at_the_start_of_each_epoch():
    model, optimizer = trainable()
    scheduler = schedules.StepLR(optimizer, 2, 0.5)
    for _ in range(4):
        scheduler.step()  # here
        fit(model, optimizer)


@finds(RULE)
def test_stepped_before_the_optimizer_in_each_batch():
    model, optimizer = trainable(adam)
    scheduler = schedules.OneCycleLR(optimizer, 0.01, total_steps=13)
    for x, y in batches(12):
        optimizer.zero_grad()
        mse(model(x), y).backward()
        scheduler.step()  # here
        optimizer.step()


@finds(RULE, "does not step")
def test_optimizer_was_rebuilt_without_its_scheduler():
    model, optimizer = trainable()
    scheduler = schedules.ExponentialLR(optimizer, 0.5)
    for epoch in range(6):
        if epoch == 2:
            optimizer = sgd(model, momentum=0.9)
        fit(model, optimizer)
        scheduler.step()  # here


@finds(RULE, "copied")
def test_copied_scheduler_is_attached_to_a_copied_optimizer():
    model, optimizer = trainable()
    scheduler = copy.deepcopy(schedules.ExponentialLR(optimizer, 0.5))
    for _ in range(4):
        fit(model, optimizer)
        scheduler.step()  # here


@passes(RULE)
def test_fast_forward_on_resume():
    model, optimizer = trainable()
    scheduler = schedules.ExponentialLR(optimizer, 0.9)
    scheduler.step()
    for _ in range(4):
        fit(model, optimizer)
        scheduler.step()


@passes(RULE)
def test_fast_forward_through_the_training_loop():
    model, optimizer = trainable()
    scheduler = schedules.ExponentialLR(optimizer, 0.9)
    for epoch in range(5):
        if epoch >= 1:
            fit(model, optimizer)
        scheduler.step()


@passes(RULE)
def test_scaler_skips_the_first_step():
    model, optimizer = trainable()
    scaler = torch.amp.GradScaler(DEVICE_TYPE, init_scale=2.0**127)
    scheduler = schedules.ExponentialLR(optimizer, 0.99)
    for x, y in batches():
        optimizer.zero_grad()
        scaler.scale(mse(model(x), 10 * y)).backward()
        scaler.step(optimizer)
        scaler.update()
        scheduler.step()


@passes(RULE)
def test_second_optimizer_starts_late():
    (first, one), (second, other) = trainable(), trainable()
    schedulers = [schedules.ExponentialLR(optimizer, 0.9) for optimizer in (one, other)]
    for epoch in range(6):
        fit(first, one)
        if epoch >= 3:
            fit(second, other)
        for scheduler in schedulers:
            scheduler.step()


@passes(RULE)
def test_step_with_an_explicit_epoch():
    model, optimizer = trainable()
    scheduler = schedules.CosineAnnealingWarmRestarts(optimizer, 4)
    for epoch in range(4):
        scheduler.step(epoch)
        fit(model, optimizer)
