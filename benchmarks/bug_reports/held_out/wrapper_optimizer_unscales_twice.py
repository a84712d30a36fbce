# /// case
# family = "optimizer"
# fault = "Gradients are unscaled through a wrapper, then again when the inner optimizer steps."
# source = "https://github.com/huggingface/accelerate/pull/115"
# symptom = "silent"
# ranks = 1
# needs = []
# invariant = 2
# ///
import sys

import torch
from torch import nn
from torch.nn import functional as F

FIXED = "--fixed" in sys.argv
torch.manual_seed(19)


class ManagedOptimizer:
    def __init__(self, inner: torch.optim.Optimizer, scaler: torch.amp.GradScaler) -> None:
        self.inner, self.scaler = inner, scaler

    @property
    def param_groups(self) -> list[dict]:
        return self.inner.param_groups

    def advance(self) -> None:
        self.scaler.step(self.inner)  # culprit
        self.scaler.update()
        self.inner.zero_grad()


tagger = nn.Sequential(nn.Linear(14, 28), nn.ReLU(), nn.Linear(28, 3))
scaler = torch.amp.GradScaler("cpu", init_scale=1024.0)
managed = ManagedOptimizer(torch.optim.SGD(tagger.parameters(), lr=0.3), scaler)
for _ in range(60):
    features = torch.randn(32, 14)
    with torch.autocast("cpu", dtype=torch.float16):
        loss = F.cross_entropy(tagger(features), features[:, :3].argmax(1))
    scaler.scale(loss).backward()
    scaler.unscale_(managed.inner if FIXED else managed)  # culprit
    nn.utils.clip_grad_norm_(tagger.parameters(), 2.0)
    managed.advance()  # culprit

print("result:", round(loss.item(), 3))
