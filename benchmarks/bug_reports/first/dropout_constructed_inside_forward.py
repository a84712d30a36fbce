# /// case
# family = "optimizer"
# fault = "A Dropout built inside each forward starts in train mode and stays on for the test."
# source = "https://github.com/yangze0930/NTS-Net/issues/14"
# symptom = "silent"
# ranks = 1
# needs = []
# invariant = 7
# ///
import sys

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

FIXED = "--fixed" in sys.argv
torch.manual_seed(40)


class BirdNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.features = nn.Sequential(
            nn.Conv2d(3, 12, 3, bias=False), nn.BatchNorm2d(12), nn.ReLU()
        )
        self.thin = nn.Dropout(0.5) if FIXED else None
        self.species = nn.Linear(12, 3)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        pooled = self.features(images).mean((2, 3))
        thin = self.thin if FIXED else nn.Dropout(0.5)  # culprit
        return self.species(thin(pooled))  # culprit


def flock(count: int) -> TensorDataset:
    labels = torch.randint(3, (count,))
    images = torch.randn(count, 3, 6, 6) + F.one_hot(labels, 3)[:, :, None, None]
    return TensorDataset(images, labels)


net = BirdNet()
optimizer = torch.optim.SGD(net.parameters(), lr=0.1, momentum=0.9)
train, test = DataLoader(flock(128), 16, shuffle=True), DataLoader(flock(64), 32)
for _ in range(5):
    for images, labels in train:
        optimizer.zero_grad()
        F.cross_entropy(net(images), labels).backward()
        optimizer.step()

net.eval()
with torch.no_grad():
    losses = [F.cross_entropy(net(images), labels).item() for images, labels in test]  # culprit
print("result:", round(sum(losses) / len(losses), 4))
