# /// case
# family = "optimizer"
# fault = "Clipping runs between zero_grad and backward, when there is no gradient to clip."
# source = "https://github.com/Cranial-XIX/FAMO/issues/4"
# symptom = "silent"
# ranks = 1
# needs = []
# invariant = 3
# ///
import sys
from collections.abc import Iterable

import torch
from torch import nn
from torch.nn import functional as F

FIXED = "--fixed" in sys.argv
torch.manual_seed(25)


class TaskBalancer:
    def __init__(self, shared: Iterable[nn.Parameter], limit: float) -> None:
        self.shared, self.limit = list(shared), limit

    def backward(self, losses: torch.Tensor) -> None:
        total = losses.log().mean()
        if not FIXED:
            nn.utils.clip_grad_norm_(self.shared, self.limit)  # culprit
        total.backward()  # culprit
        if FIXED:
            nn.utils.clip_grad_norm_(self.shared, self.limit)


trunk = nn.Sequential(nn.Linear(9, 18), nn.Softplus())
heads = nn.ModuleList(nn.Linear(18, 1) for _ in range(3))
optimizer = torch.optim.SGD([*trunk.parameters(), *heads.parameters()], lr=0.03)
balancer = TaskBalancer(trunk.parameters(), 0.2)
for _ in range(70):
    x = torch.randn(20, 9)
    hidden = trunk(x)
    losses = torch.stack([F.mse_loss(head(hidden)[:, 0], x[:, k]) for k, head in enumerate(heads)])
    optimizer.zero_grad()
    balancer.backward(losses)  # culprit
    optimizer.step()

print("result:", round(losses.sum().item(), 4))
