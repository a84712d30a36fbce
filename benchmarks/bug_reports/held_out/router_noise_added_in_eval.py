# /// case
# family = "optimizer"
# fault = "Routing noise is added in eval mode too, so one input goes to different experts."
# source = "https://github.com/eduardzamfir/MoCE-IR/issues/19"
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
torch.manual_seed(39)


class Mixture(nn.Module):
    def __init__(self, width: int, count: int) -> None:
        super().__init__()
        self.router = nn.Linear(width, count)
        self.experts = nn.ModuleList(nn.Linear(width, width) for _ in range(count))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        affinity = self.router(x)
        if self.training or not FIXED:  # culprit
            affinity = affinity + 0.7 * torch.randn_like(affinity)  # culprit
        top, chosen = affinity.topk(2)
        share = torch.zeros_like(affinity).scatter(1, chosen, top.softmax(1))
        return sum(share[:, [i]] * expert(x) for i, expert in enumerate(self.experts))


@torch.inference_mode()
def assess(model: nn.Module, x: torch.Tensor) -> float:
    model.eval()
    error = F.mse_loss(model(x), x * x[:, :1].sign()).item()  # culprit
    model.train()
    return error


restorer = Mixture(5, 4)
optimizer = torch.optim.Adam(restorer.parameters(), lr=0.04)
benchmark, log = torch.randn(128, 5), []
for step in range(60):
    x = torch.randn(48, 5)
    optimizer.zero_grad()
    F.mse_loss(restorer(x), x * x[:, :1].sign()).backward()
    optimizer.step()
    if step % 20 == 19:
        log.append(assess(restorer, benchmark))

print("result:", round(log[-1], 4))
