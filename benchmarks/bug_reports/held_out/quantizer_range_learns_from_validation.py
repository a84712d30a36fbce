# /// case
# family = "optimizer"
# fault = "Quantization observers stay on in eval mode, so validation data moves their ranges."
# source = "https://github.com/Lightning-AI/pytorch-lightning/issues/8507"
# symptom = "silent"
# ranks = 1
# needs = []
# invariant = 7
# ///
import sys

import torch
from torch import nn
from torch.nn import functional as F

FIXED = "--fixed" in sys.argv
torch.manual_seed(38)


def quantizer() -> nn.Module:
    return torch.ao.quantization.FakeQuantize(averaging_constant=0.1)  # culprit


def readings(count: int, spread: float = 1.0) -> tuple[torch.Tensor, torch.Tensor]:
    x = spread * torch.randn(count, 6)
    return x, x[:, :2].sum(1, keepdim=True)


sensor = nn.Sequential(quantizer(), nn.Linear(6, 16), nn.ReLU(), quantizer(), nn.Linear(16, 1))
optimizer = torch.optim.SGD(sensor.parameters(), lr=0.05)
validation = [readings(32, spread=3.0) for _ in range(4)]
for _ in range(4):
    sensor.train()
    sensor.apply(torch.ao.quantization.enable_observer)
    for _ in range(12):
        x, y = readings(32)
        F.mse_loss(sensor(x), y).backward()
        optimizer.step()
        optimizer.zero_grad()
    sensor.eval()  # culprit
    if FIXED:
        sensor.apply(torch.ao.quantization.disable_observer)
    with torch.no_grad():
        errors = [F.mse_loss(sensor(x), y).item() for x, y in validation]  # culprit

print("result:", round(sensor[0].scale.item(), 5), round(sum(errors) / 4, 3))
