# /// case
# family = "optimizer"
# fault = "Per-task dropout layers sit in a plain list, so eval() never reaches them."
# source = "https://github.com/namisan/mt-dnn/issues/45"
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
torch.manual_seed(36)


class MultiTask(nn.Module):
    def __init__(self, tasks: int) -> None:
        super().__init__()
        self.shared = nn.Sequential(nn.Linear(10, 32), nn.Tanh())
        self.scorers = nn.ModuleList(nn.Linear(32, 2) for _ in range(tasks))
        self.drops = [nn.Dropout(0.3 + 0.2 * task) for task in range(tasks)]  # culprit
        if FIXED:
            self.drops = nn.ModuleList(self.drops)

    def forward(self, x: torch.Tensor, task: int) -> torch.Tensor:
        return self.scorers[task](self.drops[task](self.shared(x)))  # culprit


def loss_for(x: torch.Tensor, task: int) -> torch.Tensor:
    return F.cross_entropy(model(x, task), (x[:, task] > 0).long())


model = MultiTask(2)
optimizer = torch.optim.Adamax(model.parameters(), lr=0.03)
dev = torch.randn(100, 10)
for _ in range(4):
    model.train()
    for turn in range(14):
        optimizer.zero_grad()
        loss_for(torch.randn(16, 10), turn % 2).backward()
        optimizer.step()
    model.eval()  # culprit
    with torch.no_grad():
        report = [round(loss_for(dev, task).item(), 4) for task in range(2)]

print("result:", report)
