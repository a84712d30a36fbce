import math

from harness.expect import finds, passes
from harness.models import adam, batches, fit, loader, mlp, mse, trainable
from torch.optim import lr_scheduler as schedules

RULE = "optimizer/scheduler-cadence"


@finds(RULE, "decayed to almost 0")
def test_decay_per_epoch_stepped_per_batch():
    model, optimizer = trainable()
    scheduler = schedules.ExponentialLR(optimizer, 0.5)
    for x, y in batches(60):
        fit(model, optimizer, [(x, y)])
        scheduler.step()  # here


@finds(RULE, "sized in epochs")
def test_cosine_over_epochs_stepped_per_batch():
    model, optimizer = trainable()
    scheduler, data = schedules.CosineAnnealingLR(optimizer, 4), loader(7)
    for _ in range(4):
        for x, y in data:
            fit(model, optimizer, [(x, y)])
            scheduler.step()  # here


@finds(RULE, "36 times in 12 updates")
def test_stepped_per_micro_batch():
    model, optimizer = trainable()
    scheduler = schedules.CosineAnnealingLR(optimizer, 12)
    for i, (x, y) in enumerate(batches(36), 1):
        mse(model(x), y).backward()
        if i % 3 == 0:
            optimizer.step()
            optimizer.zero_grad()
        scheduler.step()  # here


@finds(RULE, "far less often")
def test_one_cycle_stepped_per_epoch():
    model, optimizer = trainable(adam)
    scheduler = schedules.OneCycleLR(optimizer, 0.01, total_steps=24)
    for _ in range(4):
        fit(model, optimizer)
        scheduler.step()  # here


@finds(RULE, "past its end", crashes=True)
def test_one_cycle_stepped_past_its_end():
    model, optimizer = trainable(adam)
    scheduler = schedules.OneCycleLR(optimizer, 0.01, total_steps=4)
    for x, y in batches():
        fit(model, optimizer, [(x, y)])
        scheduler.step()  # here


@finds(RULE, "two places")
def test_stepped_from_two_places():
    model, optimizer = trainable()
    scheduler = schedules.ExponentialLR(optimizer, 0.9)
    for _ in range(4):
        fit(model, optimizer)
        scheduler.step()
        scheduler.step()  # here


@passes(RULE)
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


@passes(RULE)
def test_warm_up_then_decay_to_zero():
    model = mlp()
    optimizer, data = adam(model), loader(8)
    parts = [schedules.LinearLR(optimizer, 0.1, 1, 4), schedules.CosineAnnealingLR(optimizer, 28)]
    scheduler = schedules.SequentialLR(optimizer, parts, [4])
    for _ in range(4):
        for x, y in data:
            fit(model, optimizer, [(x, y)])
            scheduler.step()


@passes(RULE)
def test_sized_in_micro_batches():
    model, optimizer = trainable()
    scheduler = schedules.CosineAnnealingLR(optimizer, 24)
    for i, (x, y) in enumerate(batches(24), 1):
        mse(model(x), y).backward()
        if i % 2 == 0:
            optimizer.step()
            optimizer.zero_grad()
        scheduler.step()


@finds(RULE, "sized in epochs")
def test_cosine_stepped_per_batch_with_no_loader():
    model, optimizer = trainable()
    scheduler = schedules.CosineAnnealingLR(optimizer, 5)
    for pair in batches(40):
        fit(model, optimizer, [pair])
        scheduler.step()  # here


@passes(RULE)
def test_plateau_on_a_model_that_has_converged():
    model, optimizer = trainable()
    scheduler = schedules.ReduceLROnPlateau(optimizer, patience=0)
    for pair in batches(40):
        fit(model, optimizer, [pair])
        scheduler.step(1.0)


def stepped_per_batch(make_schedule, epochs=6):
    (model, optimizer), data = trainable(), loader(9)
    schedule = make_schedule(optimizer)
    for _ in range(epochs):
        for pair in data:
            fit(model, optimizer, [pair])
            yield schedule


def cosine(length):
    return lambda step: (1 + math.cos(math.pi * step / length)) / 2


@finds(RULE, "sized in epochs")
def test_a_cosine_of_the_jobs_own():
    for schedule in stepped_per_batch(lambda optimizer: schedules.LambdaLR(optimizer, cosine(6))):
        schedule.step()  # here


@finds(RULE, "sized in epochs")
def test_a_cosine_behind_a_warm_up():
    def make(optimizer):
        parts = [
            schedules.LinearLR(optimizer, 0.1, 1, 2),
            schedules.CosineAnnealingLR(optimizer, 6),
        ]
        return schedules.SequentialLR(optimizer, parts, [2])

    for schedule in stepped_per_batch(make, epochs=8):
        schedule.step()  # here


@finds(RULE, "sized in epochs")
def test_drops_of_the_jobs_own():
    def make(optimizer):
        return schedules.LambdaLR(optimizer, lambda epoch: 0.3 ** ((epoch >= 2) + (epoch >= 4)))

    for schedule in stepped_per_batch(make):
        schedule.step()  # here


@passes(RULE)
def test_a_cosine_of_the_jobs_own_over_the_whole_run():
    for schedule in stepped_per_batch(lambda optimizer: schedules.LambdaLR(optimizer, cosine(54))):
        schedule.step()


@passes(RULE)
def test_cycles_that_happen_to_be_as_long_as_the_run_has_epochs():
    def sawtooth(optimizer):
        return schedules.LambdaLR(optimizer, lambda step: cosine(7)(step % 7))

    def triangles(optimizer):
        return schedules.LambdaLR(optimizer, lambda step: 1 - abs(step % 6 - 3) / 3.5)

    def fading(optimizer):
        return schedules.LambdaLR(optimizer, lambda step: cosine(7)(step % 7) / 3 ** (step // 7))

    for make in (sawtooth, triangles, fading):
        for schedule in stepped_per_batch(make):
            schedule.step()
