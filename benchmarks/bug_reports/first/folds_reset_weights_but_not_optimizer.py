# /// case
# family = "optimizer"
# fault = "Each fold restores the initial weights but keeps the old moments and the decayed rate."
# source = "https://github.com/Lightning-AI/pytorch-lightning/issues/12409"
# symptom = "silent"
# ranks = 1
# needs = []
# invariant = 4
# ///
import copy
import sys

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

FIXED = "--fixed" in sys.argv
torch.manual_seed(32)


def make_solver(
    net: nn.Module,
) -> tuple[torch.optim.Optimizer, torch.optim.lr_scheduler.LRScheduler]:
    optimizer = torch.optim.Adam(net.parameters(), lr=0.03)
    return optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.6)


samples = torch.randn(120, 7)
outcome = (samples[:, :1] - samples[:, 1:2] > 0).float()
fold_of = torch.arange(120) % 3
net = nn.Sequential(nn.Linear(7, 14), nn.Mish(), nn.Linear(14, 1))
initial = copy.deepcopy(net.state_dict())
optimizer, decay = make_solver(net)  # culprit

scores = []
for fold in range(3):
    if fold:
        net.load_state_dict(initial)  # culprit
        if FIXED:
            optimizer, decay = make_solver(net)
    inside = fold_of != fold
    loader = DataLoader(TensorDataset(samples[inside], outcome[inside]), 16, shuffle=True)
    net.train()
    for _ in range(4):
        for x, y in loader:
            optimizer.zero_grad()
            F.binary_cross_entropy_with_logits(net(x), y).backward()
            optimizer.step()  # culprit
        decay.step()
    net.eval()
    with torch.no_grad():
        held = F.binary_cross_entropy_with_logits(net(samples[~inside]), outcome[~inside])
    scores.append(round(held.item(), 3))

print("result:", scores)
