import torch
from harness.expect import finds, passes
from harness.models import batches, fit, mlp, mse, sgd, trainable
from torch import nn

RULE = "autograd/saved-tensor-overwritten"


@finds(RULE, "sigmoid saved", "copy_", crashes=True)
def test_indexed_assignment():
    model = mlp(outputs=2)
    for x, _ in batches():
        boxes = model(x).sigmoid()
        boxes[:, 0] = boxes[:, 1] * 2  # here
        boxes.sum().backward()


@finds(RULE, "relu_", crashes=True)
def test_in_place_activation():
    model = nn.Sequential(nn.Linear(4, 1), nn.Tanh(), nn.ReLU(inplace=True))
    for x, y in batches():
        output = model(x)  # here
        mse(output, y).backward()


@finds(RULE, "head.weight", crashes=True)
def test_weights_clamped_between_forward_and_backward():
    model = mlp()
    for x, y in batches():
        loss = mse(model(x), y)
        with torch.no_grad():
            model.head.weight.clamp_(-0.1, 0.1)  # here
        loss.backward()


@finds(RULE, ".data", "wrong")
def test_silent_write_to_an_activation():
    model, optimizer = trainable()
    for x, y in batches():
        optimizer.zero_grad()
        output = model(x).exp()
        output.data /= 3  # here
        mse(output, y).backward()
        optimizer.step()


@finds(RULE, "head.weight")
def test_silent_write_to_a_weight():
    model, optimizer = trainable()
    for x, y in batches():
        optimizer.zero_grad()
        loss = mse(model(x), y)
        model.head.weight.data.mul_(0.5)  # here
        loss.backward()
        optimizer.step()


@finds(RULE, "--ops 40:41", crashes=True)
def test_outside_any_window_the_forward_is_named():
    model, optimizer = trainable()
    for step, (x, y) in enumerate(batches(50)):
        optimizer.zero_grad()
        output = model(x).exp()  # here
        if step == 40:
            output += 1
        mse(output, y).backward()
        optimizer.step()


@passes(RULE)
def test_writes_after_the_last_backward():
    model, optimizer = trainable()
    for x, y in batches():
        optimizer.zero_grad()
        output = model(x).exp()
        mse(output, y).backward()
        output.data.zero_()
        optimizer.step()
        for parameter in model.parameters():
            parameter.data.clamp_(-0.1, 0.1)


@passes(RULE)
def test_running_statistics():
    class Normalise(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("spread", torch.ones(8))

        def forward(self, x):
            result = x / self.spread
            self.spread.data.lerp_(x.detach().std(0), 0.1)
            return result

    model = nn.Sequential(mlp(outputs=8, norm=True), Normalise(), nn.Linear(8, 1))
    optimizer = sgd(model)
    for x, y in batches():
        optimizer.zero_grad()
        (mse(model(x), y) + mse(model(-x), -y)).backward()
        optimizer.step()


@passes(RULE)
def test_weights_are_constrained_before_each_use():
    model, optimizer = trainable()
    model.register_forward_pre_hook(lambda m, _: (m.head.weight.data.clamp_(-0.2, 0.2), None)[1])
    for x, y in batches():
        optimizer.zero_grad()
        (mse(model(x), y) + mse(model(-x), -y)).backward()
        optimizer.step()
    fit(model, optimizer)
