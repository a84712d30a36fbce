"""A trip through `detach` cuts the encoder off from the loss, so that only the head learns."""

import torch
from torch import nn


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(8, 16), nn.ReLU())
        self.head = nn.Linear(16, 3)

    def forward(self, x):
        features = self.encoder(x)
        features = features.detach().clamp(max=6)
        return self.head(features)


torch.manual_seed(0)
model = Classifier()
optimizer = torch.optim.Adam(model.parameters())

for _ in range(20):
    x = torch.randn(32, 8)
    optimizer.zero_grad()
    nn.functional.cross_entropy(model(x), x[:, :3].argmax(1)).backward()
    optimizer.step()
