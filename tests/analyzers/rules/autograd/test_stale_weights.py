import torch
from harness.devices import DEVICE_TYPE
from harness.expect import finds, passes
from harness.models import adam, batches, mse, trainable
from torch import nn

RULE = "autograd/stale-weights"


@finds(RULE, "leave torch.autocast")
def test_one_autocast_region_around_the_loop():
    model, optimizer = trainable()
    with torch.autocast(DEVICE_TYPE, torch.bfloat16):
        for x, y in batches():
            optimizer.zero_grad()
            mse(model(x).float(), y).backward()  # here
            optimizer.step()


@finds(RULE, "cat copied")
def test_a_fused_matrix_that_is_cached():
    class Fused(nn.Module):
        def __init__(self):
            super().__init__()
            self.parts = nn.ParameterList(torch.randn(2, 1) for _ in range(2))
            self.whole = None

        def forward(self, x):
            self.whole = torch.cat([*self.parts]) if self.whole is None else self.whole
            return x @ self.whole  # here

    optimizer = adam(model := Fused())
    for x, y in batches():
        optimizer.zero_grad()
        mse(model(x), y).backward()
        optimizer.step()


@passes(RULE)
def test_a_region_for_each_accumulated_step():
    model, optimizer = trainable()
    for x, y in batches():
        optimizer.zero_grad()
        with torch.autocast(DEVICE_TYPE, torch.bfloat16):
            for rows in (slice(4), slice(4, 8)):
                mse(model(x[rows]).float(), y[rows]).backward()
        optimizer.step()


@passes(RULE)
def test_a_cached_view_and_a_detached_anchor():
    class Anchored(nn.Linear):
        view = anchor = None

        def forward(self, x):
            if self.view is None:
                self.view, self.anchor = self.weight.t(), self.weight.clone().detach()
            return x @ self.view + self.bias + 0.1 * x @ self.anchor.t()

    optimizer = adam(model := Anchored(4, 1))
    for x, y in batches():
        optimizer.zero_grad()
        mse(model(x), y).backward()
        optimizer.step()
