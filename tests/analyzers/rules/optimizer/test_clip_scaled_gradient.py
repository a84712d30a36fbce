import torch
from harness.devices import DEVICE_TYPE
from harness.expect import does_not_check, finds, passes
from harness.models import adam, batches, clip, mlp, mse, trainable
from torch.nn.utils import clip_grad_norm_, clip_grad_value_

RULE = "optimizer/clip-scaled-gradient"


@finds(RULE, "65536", severity="error")
def test_no_unscale():
    model, optimizer = trainable()
    scaler = torch.amp.GradScaler(DEVICE_TYPE)
    for x, y in batches():
        optimizer.zero_grad()
        scaler.scale(mse(model(x), y)).backward()
        clip_grad_norm_(model.parameters(), 1.0)  # here
        scaler.step(optimizer)
        scaler.update()


@finds(RULE, "clip_grad_value_")
def test_unscale_comes_after_a_value_clip():
    model = mlp()
    optimizer, scaler = (
        adam(model, fused=True),
        torch.amp.GradScaler(DEVICE_TYPE, init_scale=1024.0),
    )
    for x, y in batches():
        scaler.scale(mse(model(x), y)).backward()
        clip_grad_value_(model.parameters(), 0.5)  # here
        scaler.unscale_(optimizer)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()


@passes(RULE)
def test_unscaled_first():
    model, optimizer = trainable()
    scaler = torch.amp.GradScaler(DEVICE_TYPE)
    for x, y in batches():
        optimizer.zero_grad()
        scaler.scale(mse(model(x), y)).backward()
        scaler.unscale_(optimizer)
        clip(model)
        scaler.step(optimizer)
        scaler.update()


@passes(RULE)
def test_limit_is_scaled_too():
    model, optimizer = trainable()
    scaler = torch.amp.GradScaler(DEVICE_TYPE, init_scale=64.0)
    for x, y in batches():
        optimizer.zero_grad()
        scaler.scale(mse(model(x), y)).backward()
        clip(model, 0.5 * scaler.get_scale())
        scaler.step(optimizer)
        scaler.update()


@does_not_check(RULE, "no GradScaler was enabled")
def test_disabled_scaler():
    model, optimizer = trainable()
    scaler = torch.amp.GradScaler(DEVICE_TYPE, enabled=False)
    for x, y in batches():
        optimizer.zero_grad()
        scaler.scale(mse(model(x), y)).backward()
        clip(model)
        scaler.step(optimizer)
        scaler.update()
