import copy

import torch
from harness.models import adam, batches, fit, loader, mlp, mse, sgd, trainable
from harness.verdicts import finds, passes
from torch.optim import lr_scheduler as schedules

ORDER = "optimizer/scheduler-order"
CADENCE = "optimizer/scheduler-cadence"


@finds(ORDER, "one step ahead")
def test_stepped_at_the_start_of_each_epoch():
    model, optimizer = trainable()
    scheduler = schedules.StepLR(optimizer, 2, 0.5)
    for _ in range(4):
        scheduler.step()  # here
        fit(model, optimizer)


@finds(ORDER)
def test_stepped_before_the_optimizer_in_each_batch():
    model, optimizer = trainable(adam)
    scheduler = schedules.OneCycleLR(optimizer, 0.01, total_steps=13)
    for x, y in batches(12):
        optimizer.zero_grad()
        mse(model(x), y).backward()
        scheduler.step()  # here
        optimizer.step()


@finds(ORDER, "does not step")
def test_optimizer_was_rebuilt_under_it():
    model, optimizer = trainable()
    scheduler = schedules.ExponentialLR(optimizer, 0.5)
    for epoch in range(6):
        if epoch == 2:
            optimizer = sgd(model, momentum=0.9)
        fit(model, optimizer)
        scheduler.step()  # here


@finds(ORDER, "copied")
def test_copy_drives_a_copy():
    model, optimizer = trainable()
    scheduler = copy.deepcopy(schedules.ExponentialLR(optimizer, 0.5))
    for _ in range(4):
        fit(model, optimizer)
        scheduler.step()  # here


@passes(ORDER)
def test_fast_forward_on_resume():
    model, optimizer = trainable()
    scheduler = schedules.ExponentialLR(optimizer, 0.9)
    scheduler.step()
    for _ in range(4):
        fit(model, optimizer)
        scheduler.step()


@passes(ORDER)
def test_fast_forward_through_the_training_loop():
    model, optimizer = trainable()
    scheduler = schedules.ExponentialLR(optimizer, 0.9)
    for epoch in range(5):
        if epoch >= 1:
            fit(model, optimizer)
        scheduler.step()


@passes(ORDER)
def test_scaler_skips_the_first_step():
    model, optimizer = trainable()
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**127)
    scheduler = schedules.ExponentialLR(optimizer, 0.99)
    for x, y in batches():
        optimizer.zero_grad()
        scaler.scale(mse(model(x), 10 * y)).backward()
        scaler.step(optimizer)
        scaler.update()
        scheduler.step()


@passes(ORDER)
def test_second_optimizer_starts_late():
    (first, one), (second, other) = trainable(), trainable()
    schedulers = [schedules.ExponentialLR(optimizer, 0.9) for optimizer in (one, other)]
    for epoch in range(6):
        fit(first, one)
        if epoch >= 3:
            fit(second, other)
        for scheduler in schedulers:
            scheduler.step()


@passes(ORDER)
def test_told_its_epoch():
    model, optimizer = trainable()
    scheduler = schedules.CosineAnnealingWarmRestarts(optimizer, 4)
    for epoch in range(4):
        scheduler.step(epoch)
        fit(model, optimizer)


@finds(CADENCE, "ran out")
def test_decay_per_epoch_stepped_per_batch():
    model, optimizer = trainable()
    scheduler = schedules.ExponentialLR(optimizer, 0.5)
    for x, y in batches(60):
        fit(model, optimizer, [(x, y)])
        scheduler.step()  # here


@finds(CADENCE, "sized in epochs")
def test_cosine_over_epochs_stepped_per_batch():
    model, optimizer = trainable()
    scheduler, data = schedules.CosineAnnealingLR(optimizer, 4), loader(7)
    for _ in range(4):
        for x, y in data:
            fit(model, optimizer, [(x, y)])
            scheduler.step()  # here


@finds(CADENCE, "36 times in 12 updates")
def test_stepped_per_micro_batch():
    model, optimizer = trainable()
    scheduler = schedules.CosineAnnealingLR(optimizer, 12)
    for i, (x, y) in enumerate(batches(36), 1):
        mse(model(x), y).backward()
        if i % 3 == 0:
            optimizer.step()
            optimizer.zero_grad()
        scheduler.step()  # here


@finds(CADENCE, "lags")
def test_one_cycle_stepped_per_epoch():
    model, optimizer = trainable(adam)
    scheduler = schedules.OneCycleLR(optimizer, 0.01, total_steps=24)
    for _ in range(4):
        fit(model, optimizer)
        scheduler.step()  # here


@finds(CADENCE, "past its end", crashes=True)
def test_one_cycle_runs_over():
    model, optimizer = trainable(adam)
    scheduler = schedules.OneCycleLR(optimizer, 0.01, total_steps=4)
    for x, y in batches():
        fit(model, optimizer, [(x, y)])
        scheduler.step()  # here


@finds(CADENCE, "two places")
def test_stepped_from_two_places():
    model, optimizer = trainable()
    scheduler = schedules.ExponentialLR(optimizer, 0.9)
    for _ in range(4):
        fit(model, optimizer)
        scheduler.step()
        scheduler.step()  # here


@passes(CADENCE)
def test_cyclic_schedules():
    data = loader(5)
    for make in (
        lambda optimizer: schedules.CyclicLR(optimizer, 1e-6, 0.05, 3),
        lambda optimizer: schedules.CosineAnnealingWarmRestarts(optimizer, 4),
        lambda optimizer: schedules.CosineAnnealingLR(optimizer, len(data)),
    ):
        model, optimizer = trainable()
        scheduler = make(optimizer)
        for _ in range(4):
            for x, y in data:
                fit(model, optimizer, [(x, y)])
                scheduler.step()


@passes(CADENCE)
def test_warm_up_then_decay_to_zero():
    model = mlp()
    optimizer, data = adam(model), loader(8)
    parts = [schedules.LinearLR(optimizer, 0.1, 1, 4), schedules.CosineAnnealingLR(optimizer, 28)]
    scheduler = schedules.SequentialLR(optimizer, parts, [4])
    for _ in range(4):
        for x, y in data:
            fit(model, optimizer, [(x, y)])
            scheduler.step()


@passes(CADENCE)
def test_sized_in_micro_batches():
    model, optimizer = trainable()
    scheduler = schedules.CosineAnnealingLR(optimizer, 24)
    for i, (x, y) in enumerate(batches(24), 1):
        mse(model(x), y).backward()
        if i % 2 == 0:
            optimizer.step()
            optimizer.zero_grad()
        scheduler.step()


@finds(CADENCE, "sized in epochs")
def test_cosine_stepped_per_batch_with_no_loader():
    model, optimizer = trainable()
    scheduler = schedules.CosineAnnealingLR(optimizer, 5)
    for pair in batches(40):
        fit(model, optimizer, [pair])
        scheduler.step()  # here


@passes(CADENCE)
def test_plateau_on_a_model_that_has_converged():
    model, optimizer = trainable()
    scheduler = schedules.ReduceLROnPlateau(optimizer, patience=0)
    for pair in batches(40):
        fit(model, optimizer, [pair])
        scheduler.step(1.0)
