# /// case
# family = "optimizer"
# fault = "A model-wide initializer replaces the loaded and frozen backbone's weights with noise."
# source = "https://github.com/ImCharlesY/AdaInt/pull/12"
# symptom = "silent"
# ranks = 1
# needs = []
# invariant = 1
# ///
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional as F

FIXED = "--fixed" in sys.argv
torch.manual_seed(16)


def make_backbone() -> nn.Module:
    return nn.Sequential(nn.Conv2d(3, 6, 3), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten())


def photos() -> tuple[torch.Tensor, torch.Tensor]:
    tint = torch.randn(16, 3)
    return tint[:, :, None, None] + 0.2 * torch.randn(16, 3, 6, 6), tint


def fit(net: nn.Module, target: Callable[[torch.Tensor], torch.Tensor], steps: int) -> float:
    optimizer = torch.optim.Adam([p for p in net.parameters() if p.requires_grad], lr=0.02)
    for _ in range(steps):
        images, tint = photos()
        loss = F.mse_loss(net(images), target(tint))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return loss.item()


def fresh_start(module: nn.Module) -> None:
    if isinstance(module, nn.Conv2d | nn.Linear):
        nn.init.normal_(module.weight, std=0.02)  # culprit
        nn.init.zeros_(module.bias)  # culprit


class Enhancer(nn.Module):
    def __init__(self, pretrained: Path) -> None:
        super().__init__()
        self.backbone = make_backbone()
        self.backbone.load_state_dict(torch.load(pretrained))  # culprit
        self.backbone.requires_grad_(False)
        self.curve = nn.Linear(6, 2)
        (self.curve if FIXED else self).apply(fresh_start)  # culprit

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return self.curve(self.backbone(images))


donor = nn.Sequential(make_backbone(), nn.Linear(6, 3))
fit(donor, lambda tint: tint, 40)
with tempfile.TemporaryDirectory() as folder:
    path = Path(folder) / "backbone.pt"
    torch.save(donor[0].state_dict(), path)
    enhancer = Enhancer(path)

print("result:", round(fit(enhancer, lambda tint: tint[:, :2] - tint[:, 1:], 50), 4))
