# /// case
# family = "optimizer"
# fault = "The decayed rate is written into optimizer.state_dict(), a copy, and never applies."
# source = "https://github.com/pytorch/examples/issues/64"
# symptom = "silent"
# ranks = 1
# needs = []
# invariant = 3
# ///
import sys

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

FIXED = "--fixed" in sys.argv
torch.manual_seed(26)


def set_rate(optimizer: torch.optim.Optimizer, epoch: int) -> None:
    groups = optimizer.param_groups if FIXED else optimizer.state_dict()["param_groups"]  # culprit
    for group in groups:
        group["lr"] = 0.1 * 0.2 ** (epoch // 3)  # culprit


tiles = torch.randn(96, 1, 5, 5)
kinds = (tiles[:, 0, :2].sum((1, 2)) + torch.randn(96) > 0).long()
loader = DataLoader(TensorDataset(tiles, kinds), batch_size=16, shuffle=True)
cnn = nn.Sequential(nn.Conv2d(1, 4, 3), nn.ReLU(), nn.Flatten(), nn.Linear(36, 2))
criterion = nn.CrossEntropyLoss()
optimizer = torch.optim.SGD(cnn.parameters(), lr=0.1, momentum=0.9, weight_decay=1e-4)
for epoch in range(9):
    set_rate(optimizer, epoch)  # culprit
    for images, labels in loader:
        loss = criterion(cnn(images), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

print("result:", round(optimizer.param_groups[0]["lr"], 5))
