import torch
from harness.devices import DEVICE_TYPE
from harness.expect import finds, passes
from harness.models import adam, batches, clip, mlp, mse, sgd

RULE = "optimizer/scaler-order"


def mixed(scale=256.0, make_optimizer=adam):
    model = mlp()
    return model, make_optimizer(model), torch.amp.GradScaler(DEVICE_TYPE, init_scale=scale)


@finds(RULE, "update()", crashes=True)
def test_update_is_missing():
    model, optimizer, scaler = mixed()
    for x, y in batches():
        optimizer.zero_grad()
        scaler.scale(mse(model(x), y)).backward()
        scaler.step(optimizer)  # here


@finds(RULE, "bypassed the scaler")
def test_plain_step_on_scaled_gradients():
    model, optimizer, scaler = mixed()
    for x, y in batches():
        optimizer.zero_grad()
        scaler.scale(mse(model(x), y)).backward()
        optimizer.step()  # here


@finds(RULE, "never scaled")
def test_second_loss_is_not_scaled():
    model, optimizer, scaler = mixed()
    for x, y in batches():
        optimizer.zero_grad()
        scaler.scale(mse(model(x), y)).backward()
        model(x).square().mean().backward()  # here
        scaler.step(optimizer)
        scaler.update()


@finds(RULE, "before the last backward")
def test_backward_after_unscale():
    model, optimizer, scaler = mixed()
    for x, y in batches():
        optimizer.zero_grad()
        scaler.scale(mse(model(x), y)).backward()
        scaler.unscale_(optimizer)  # here
        scaler.scale(model(x).square().mean()).backward()
        scaler.step(optimizer)
        scaler.update()


@finds(RULE, "twice", crashes=True)
def test_unscale_on_every_micro_batch():
    model, optimizer, scaler = mixed()
    for i, (x, y) in enumerate(batches(), 1):
        scaler.scale(mse(model(x), y)).backward()
        scaler.unscale_(optimizer)  # here
        if i % 2 == 0:
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()


@passes(RULE)
def test_overflows_are_skipped():
    model, optimizer, scaler = mixed(2.0**22, sgd)
    for x, y in batches(20):
        optimizer.zero_grad()
        with torch.autocast(DEVICE_TYPE, dtype=torch.float16):
            output = model(x)
        scaler.scale(mse(output.float(), y)).backward()
        scaler.step(optimizer)
        scaler.update()
    assert scaler.get_scale() < 2.0**22


@passes(RULE)
def test_skipped_batch_still_updates():
    model, optimizer, scaler = mixed()
    for i, (x, y) in enumerate(batches(20)):
        optimizer.zero_grad()
        scaler.scale(mse(model(x), y)).backward()
        scaler.unscale_(optimizer)
        clip(model)
        if i % 4:
            scaler.step(optimizer)
        scaler.update()


@passes(RULE)
def test_two_optimizers_and_a_gradient_penalty():
    model, optimizer, scaler = mixed()
    other = mlp()
    second = adam(other, fused=True)
    for x, y in batches():
        loss = mse(model(x), y)
        slopes = torch.autograd.grad(scaler.scale(loss), model.parameters(), create_graph=True)
        penalty = sum((slope / scaler.get_scale()).square().sum() for slope in slopes)
        scaler.scale(loss + 0.01 * penalty).backward()
        scaler.unscale_(optimizer)
        scaler.step(optimizer)
        scaler.scale(mse(other(x), y)).backward()
        scaler.step(second)
        scaler.update()
        optimizer.zero_grad()
        second.zero_grad()


@passes(RULE)
def test_only_one_of_two_models_uses_the_scaler():
    model, optimizer, scaler = mixed()
    other = mlp()
    second = adam(other)
    for x, y in batches():
        second.zero_grad()
        mse(other(x), y).backward()
        second.step()
        optimizer.zero_grad()
        scaler.scale(mse(model(x), y)).backward()
        scaler.step(optimizer)
        scaler.update()
