# /// case
# family = "optimizer"
# fault = "requires_grad is set on a module, not its parameters, so a frozen layer is trained."
# source = "https://github.com/CSCYQJ/MICCAI23-ProtoContra-SFDA/issues/18"
# symptom = "silent"
# ranks = 1
# needs = []
# invariant = 3
# ///
import sys

import torch
from torch import nn
from torch.nn import functional as F

FIXED = "--fixed" in sys.argv
torch.manual_seed(27)


class Segmenter(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(1, 8, 3, padding=1), nn.GroupNorm(2, 8), nn.ReLU())
        self.prototypes = nn.Conv2d(8, 3, 1)

    def forward(self, scans: torch.Tensor) -> torch.Tensor:
        return self.prototypes(self.body(scans))


segmenter = Segmenter()
anchor = segmenter.prototypes.weight.detach().clone()
if FIXED:
    segmenter.prototypes.requires_grad_(False)
else:
    segmenter.prototypes.requires_grad = False  # culprit

trainable = [p for p in segmenter.parameters() if p.requires_grad]
optimizer = torch.optim.Adamax(trainable, lr=0.02)  # culprit
for _ in range(45):
    scans = torch.randn(4, 1, 8, 8)
    tissue = torch.bucketize(scans[:, 0], torch.tensor([-0.5, 0.5]))
    F.cross_entropy(segmenter(scans), tissue).backward()
    optimizer.step()  # culprit
    optimizer.zero_grad()

print("result:", round((segmenter.prototypes.weight - anchor).norm().item(), 4))
