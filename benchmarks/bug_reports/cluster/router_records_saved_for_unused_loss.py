# /// case
# family = "memory"
# fault = "Routers save scores for a balance loss that is switched off, so nothing clears them."
# source = "https://github.com/databricks/megablocks/pull/119"
# symptom = "silent"
# ranks = 1
# needs = []
# ///
import sys

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

FIXED = "--fixed" in sys.argv
torch.manual_seed(53)
BALANCE_WEIGHT = 0.0
ROUTING: list[torch.Tensor] = []


class Routed(nn.Module):
    def __init__(self, width: int, experts: int) -> None:
        super().__init__()
        self.router = nn.Linear(width, experts)
        self.gains = nn.Parameter(torch.randn(experts, width) * 0.1)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        scores = self.router(x).softmax(-1)  # culprit
        if self.training and (BALANCE_WEIGHT > 0 or not FIXED):
            ROUTING.append(scores)  # culprit
        return x + torch.tanh(x) * (scores @ self.gains)


def take_balance_loss() -> torch.Tensor:
    loss = sum(scores.mean((0, 1)).square().sum() for scores in ROUTING)
    ROUTING.clear()
    return loss


sequences = torch.randn(320, 128, 8)
loader = DataLoader(TensorDataset(sequences, sequences.sin()), batch_size=16, shuffle=True)
net = nn.Sequential(nn.Linear(8, 16), Routed(16, 64), Routed(16, 64), nn.Linear(16, 8))
opt = torch.optim.Adam(net.parameters(), lr=0.005)
for _ in range(4):
    for x, y in loader:
        opt.zero_grad()
        loss = nn.functional.mse_loss(net(x), y)
        if BALANCE_WEIGHT > 0:  # culprit
            loss = loss + BALANCE_WEIGHT * take_balance_loss()
        loss.backward()
        opt.step()
print("result:", sum(scores.nbytes for scores in ROUTING) // 2**20, "MB of routing scores held")
