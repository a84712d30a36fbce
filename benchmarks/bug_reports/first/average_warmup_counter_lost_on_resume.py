# /// case
# family = "optimizer"
# fault = "The moving average's update count is not saved, so a resume restarts its warm-up."
# source = "https://github.com/lightly-ai/lightly-train/pull/892"
# symptom = "silent"
# ranks = 1
# needs = []
# invariant = 4
# ///
import copy
import math
import sys
import tempfile
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional as F

FIXED = "--fixed" in sys.argv
torch.manual_seed(29)


class Smoothed(nn.Module):
    def __init__(self, source: nn.Module) -> None:
        super().__init__()
        self.twin = copy.deepcopy(source).requires_grad_(False)
        if FIXED:
            self.register_buffer("seen", torch.tensor(0))
        else:
            self.seen = 0  # culprit

    @torch.no_grad()
    def absorb(self, source: nn.Module) -> None:
        self.seen += 1
        keep = 0.98 * (1 - math.exp(-int(self.seen) / 10))  # culprit
        for slow, fast in zip(self.twin.parameters(), source.parameters(), strict=True):
            slow.lerp_(fast, 1 - keep)  # culprit


def launch(path: Path, steps: int) -> nn.Module:
    boxes = nn.Sequential(nn.Linear(8, 16), nn.Hardswish(), nn.Linear(16, 4))
    optimizer = torch.optim.SGD(boxes.parameters(), lr=0.1, momentum=0.9)
    smoothed = Smoothed(boxes)
    if path.exists():
        stored = torch.load(path)
        boxes.load_state_dict(stored["boxes"])
        optimizer.load_state_dict(stored["optimizer"])
        smoothed.load_state_dict(stored["smoothed"])  # culprit
    for _ in range(steps):
        x = torch.randn(8, 8)
        optimizer.zero_grad()
        F.smooth_l1_loss(boxes(x), x[:, :4] + torch.randn(8, 4)).backward()
        optimizer.step()
        smoothed.absorb(boxes)  # culprit
    parts = {"boxes": boxes, "optimizer": optimizer, "smoothed": smoothed}
    torch.save({name: part.state_dict() for name, part in parts.items()}, path)  # culprit
    return smoothed.twin


with tempfile.TemporaryDirectory() as folder:
    launch(Path(folder) / "last.pt", 70)
    final = launch(Path(folder) / "last.pt", 12)

probe = torch.randn(256, 8)
print("result:", round(F.mse_loss(final(probe), probe[:, :4]).item(), 4))
