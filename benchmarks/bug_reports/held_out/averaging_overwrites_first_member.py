# /// case
# family = "optimizer"
# fault = "Averaging for a progress report accumulates into the first model and overwrites it."
# source = "https://github.com/OpenMined/PySyft/issues/3613"
# symptom = "silent"
# ranks = 1
# needs = []
# invariant = 1
# ///
import copy
import sys

import torch
from torch import nn
from torch.nn import functional as F

FIXED = "--fixed" in sys.argv
torch.manual_seed(14)


def average(models: list[nn.Module]) -> nn.Module:
    merged = copy.deepcopy(models[0]) if FIXED else models[0]  # culprit
    with torch.no_grad():
        for other in models[1:]:
            for total, part in zip(merged.parameters(), other.parameters(), strict=True):
                total.add_(part)  # culprit
        for total in merged.parameters():
            total.div_(len(models))  # culprit
    return merged


def visit(site: int, size: int = 24) -> tuple[torch.Tensor, torch.Tensor]:
    x = torch.randn(size, 5)
    return x, x[:, site : site + 1] * 2 + x[:, 4:]


start = nn.Sequential(nn.Linear(5, 12), nn.Tanh(), nn.Linear(12, 1))
sites = [copy.deepcopy(start) for _ in range(3)]
solvers = [torch.optim.SGD(site.parameters(), lr=0.05) for site in sites]
history = []
for _ in range(6):
    for index, (site, solver) in enumerate(zip(sites, solvers, strict=True)):
        for _ in range(6):
            x, y = visit(index)
            solver.zero_grad()
            F.mse_loss(site(x), y).backward()
            solver.step()
    pooled = average(sites)  # culprit
    with torch.no_grad():
        x, y = visit(3)
        history.append(F.mse_loss(pooled(x), y).item())

with torch.no_grad():
    x, y = visit(0, 256)
    print("result:", round(F.mse_loss(sites[0](x), y).item(), 4))
