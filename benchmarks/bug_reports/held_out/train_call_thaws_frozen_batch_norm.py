# /// case
# family = "optimizer"
# fault = "Each epoch's train() undoes a frozen encoder's eval mode, and its statistics drift."
# source = "https://github.com/pgniewko/gt-pyg/issues/112"
# symptom = "silent"
# ranks = 1
# needs = []
# invariant = 1
# ///
import sys

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

FIXED = "--fixed" in sys.argv
torch.manual_seed(13)


class PropertyModel(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(10, 24), nn.BatchNorm1d(24), nn.ReLU())
        self.head = nn.Linear(24, 1)

    def freeze_encoder(self) -> None:
        self.encoder.requires_grad_(False)  # culprit
        self.encoder.eval()  # culprit

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.head(self.encoder(x)).squeeze(1)  # culprit


descriptors = torch.randn(128, 10) * 0.5 + 1.5
solubility = descriptors[:, 0] - descriptors[:, 3]
loader = DataLoader(TensorDataset(descriptors, solubility), batch_size=16, shuffle=True)

model = PropertyModel()
model.freeze_encoder()
optimizer = torch.optim.RMSprop(model.head.parameters(), lr=5e-3)
for _ in range(6):
    model.train()  # culprit
    if FIXED:
        model.encoder.eval()
    for x, y in loader:
        optimizer.zero_grad()
        F.l1_loss(model(x), y).backward()  # culprit
        optimizer.step()

print("result:", round(model.encoder[1].running_mean.norm().item(), 4))
