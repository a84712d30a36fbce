# /// case
# family = "autograd"
# fault = "A cell's output is wrapped in a new Parameter in each forward, so the cell never moves."
# source = "https://github.com/benedekrozemberczki/pytorch_geometric_temporal/issues/80"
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
torch.manual_seed(11)


class EvolvingGraphLayer(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.seed = nn.Parameter(torch.randn(width, width) / width)
        self.evolve = nn.GRUCell(width, width)
        self.readout = nn.Linear(width, 1)

    def forward(self, adjacency: torch.Tensor, snapshots: torch.Tensor) -> torch.Tensor:
        kernel, outputs = self.seed, []
        for nodes in snapshots:
            kernel = self.evolve(kernel, kernel)  # culprit
            if not FIXED:
                self.kernel = nn.Parameter(kernel)  # culprit
                kernel = self.kernel
            outputs.append(self.readout(torch.tanh(adjacency @ nodes @ kernel)))
        return torch.stack(outputs)


links = (torch.rand(12, 12) < 0.2).float() + torch.eye(12)
links /= links.sum(1, keepdim=True)
layer = EvolvingGraphLayer(6)
optimizer = torch.optim.Adam(layer.parameters(), lr=0.02)
for _ in range(60):
    series = torch.randn(3, 12, 6)
    traffic = (links @ series)[..., :2].sum(-1, keepdim=True)
    loss = F.mse_loss(layer(links, series), traffic)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()  # culprit

print("result:", round(loss.item(), 4))
