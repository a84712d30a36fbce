# /// case
# family = "optimizer"
# fault = "Layer-wise rate factors are multiplied in at each step, so the weights soon stop."
# source = "https://github.com/jaehyunnn/ViTPose_pytorch/issues/20"
# symptom = "silent"
# ranks = 1
# needs = []
# invariant = 1
# ///
import sys

import torch
from torch import nn
from torch.nn import functional as F

FIXED = "--fixed" in sys.argv
torch.manual_seed(15)


class DepthScaled:
    def __init__(self, inner: torch.optim.Optimizer, factor: float) -> None:
        self.inner, self.factor = inner, factor
        if FIXED:
            self.rescale()

    def rescale(self) -> None:
        for depth, group in enumerate(reversed(self.inner.param_groups), start=1):
            group["lr"] *= self.factor**depth  # culprit

    def step(self) -> None:
        if not FIXED:
            self.rescale()  # culprit
        self.inner.step()  # culprit
        self.inner.zero_grad()


stages = [nn.Sequential(nn.Linear(16, 16), nn.GELU()) for _ in range(2)] + [nn.Linear(16, 4)]
pose = nn.Sequential(*stages)
groups = [{"params": stage.parameters()} for stage in stages]
stepper = DepthScaled(torch.optim.AdamW(groups, lr=0.02), 0.7)
for _ in range(100):
    patches = torch.randn(32, 16)
    joints = patches.view(32, 4, 4).mean(2)
    loss = F.smooth_l1_loss(pose(patches), joints)
    loss.backward()
    stepper.step()  # culprit

print("result:", round(loss.item(), 4))
