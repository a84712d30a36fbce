"""A step that was captured on a device is replayed on the CPU."""

import pytest
import torch
import torch.nn.functional as F
from harness import captures, devices
from harness.models import adam, device_batches, mlp, mse, show
from torch import nn


@pytest.fixture(scope="module")
def asking(tmp_path_factory):
    yield from captures.capturer(tmp_path_factory, capture_steps=(8,))


def train(model, loss_of):
    optimizer = adam(model.cuda())
    for step, (x, y) in enumerate(device_batches(26)):
        optimizer.zero_grad()
        loss_of(step == 24, x, y).backward()
        optimizer.step()


def an_overflow_in_half_precision():
    model = mlp(norm=True)

    def loss_of(bad, x, y):
        with torch.autocast("cuda", torch.float16):
            return mse(model(x * 1e6 if bad else x), y)  # here

    train(model, loss_of)


def fused_kernels():
    model = nn.Sequential(nn.Conv2d(1, 2, 1), nn.BatchNorm2d(2), nn.Linear(2, 16))

    def loss_of(bad, x, y):
        features = model(x.view(8, 1, 2, 2))
        return F.scaled_dot_product_attention(*[features] * 3, is_causal=True).square().mean()

    train(model, loss_of)
    show(model)


def test_the_op_is_named(asking, tmp_path):
    origin = asking.replay(asking.record(an_overflow_in_half_precision, tmp_path))["origin"]
    assert (origin["op"], origin["module"]) == ("aten._to_copy.default", "body")
    assert origin["location"]["line"] == captures.marked_line(an_overflow_in_half_precision)


def test_a_healthy_step(asking, bare, tmp_path):
    run = asking.record(fused_kernels, tmp_path)
    replay = asking.replay(run)
    assert replay["result"] == "clean", replay["reason"]
    if devices.IS_STAND_IN:  # a real device's atomic additions differ from run to run
        assert run.stdout == bare.call(fused_kernels, tmp_path / "bare").stdout
