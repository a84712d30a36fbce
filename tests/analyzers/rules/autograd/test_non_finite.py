import copy

import torch
from harness.devices import DEVICE_TYPE
from harness.expect import does_not_check, finds, notes, passes
from harness.models import adam, batches, clip, fit, mlp, mse, sgd, trainable

RULE = "autograd/non-finite"


@finds(RULE, "a loss of nan", "body.weight", step=21)
def test_one_bad_sample():
    model, optimizer = trainable(adam)
    for step, (x, y) in enumerate(batches(30)):
        if step == 21:
            x[0, 0] = float("nan")
        optimizer.zero_grad()
        mse(model(x), y).backward()  # here
        optimizer.step()


@finds(RULE, "finite loss", "sqrt", step=10)
def test_gradient_of_sqrt_at_zero():
    model, optimizer = trainable()
    for step, (x, y) in enumerate(batches(20)):
        output = model(x)
        target = output.detach() if step == 10 else y
        optimizer.zero_grad()
        (output - target).square().sum().sqrt().backward()  # here
        optimizer.step()


@finds(RULE, step=11)
def test_clipping_spreads_it_at_the_last_step():
    model, optimizer = trainable()
    for step, (x, y) in enumerate(batches(12)):
        optimizer.zero_grad()
        output = model(x)
        (mse(output, y) + (output - output.detach() + (step != 11)).sqrt().sum()).backward()  # here
        clip(model)
        optimizer.step()


@passes(RULE)
def test_scaler_skips_the_overflow():
    model, optimizer = trainable(lambda model: adam(model, fused=True))
    scaler = torch.amp.GradScaler(DEVICE_TYPE)
    for step, (x, y) in enumerate(batches()):
        optimizer.zero_grad()
        scaler.scale(mse(model(x), y / (step != 5))).backward()
        scaler.step(optimizer)
        scaler.update()


@passes(RULE)
def test_guard_skips_the_step():
    model, optimizer = trainable()
    for step, (x, y) in enumerate(batches()):
        optimizer.zero_grad()
        mse(model(x), y / (step % 2)).backward()
        if clip(model).isfinite():
            optimizer.step()


@notes(RULE, "went back")
def test_learning_rate_search_diverges_and_restores():
    model, optimizer = trainable()
    saved = copy.deepcopy(model.state_dict())
    for power, (x, y) in enumerate(batches(20)):
        optimizer.param_groups[0]["lr"] = 10.0**power
        optimizer.zero_grad()
        mse(model(x), y).backward()  # here
        optimizer.step()
    model.load_state_dict(saved)
    fit(model, adam(model))


@does_not_check(RULE, "the last losses were not read")
def test_a_loss_that_is_no_scalar_and_a_model_that_is_freed():
    model = mlp()
    optimizer = sgd(model)
    for x, y in batches(20):
        optimizer.zero_grad()
        (model(x) - y).square().backward(torch.full_like(y, 0.1))
        optimizer.step()
