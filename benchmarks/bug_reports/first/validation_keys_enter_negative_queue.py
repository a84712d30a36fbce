# /// case
# family = "optimizer"
# fault = "Keys are queued in eval mode too, so validation samples become training negatives."
# source = "https://github.com/Lightning-Universe/lightning-bolts/issues/419"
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
torch.manual_seed(37)


class Contrast(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.encode = nn.Sequential(nn.Linear(12, 24), nn.ReLU(), nn.Linear(24, 8))
        self.register_buffer("bank", F.normalize(torch.randn(64, 8)))
        self.register_buffer("cursor", torch.tensor(0))

    def remember(self, keys: torch.Tensor) -> None:
        slots = (self.cursor + torch.arange(len(keys))) % len(self.bank)
        self.bank[slots] = keys  # culprit
        self.cursor += len(keys)  # culprit

    def forward(self, left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
        query = F.normalize(self.encode(left))
        with torch.no_grad():
            keys = F.normalize(self.encode(right))
        logits = torch.cat([(query * keys).sum(1, keepdim=True), query @ self.bank.clone().T], 1)
        if self.training or not FIXED:  # culprit
            self.remember(keys)  # culprit
        return -F.log_softmax(logits / 0.2, 1)[:, 0].mean()


def views(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    return x + 0.2 * torch.randn_like(x), x + 0.2 * torch.randn_like(x)


model = Contrast()
optimizer = torch.optim.SGD(model.parameters(), lr=0.03, momentum=0.9)
validation = [views(torch.randn(16, 12) + 1) for _ in range(3)]
for _ in range(5):
    model.train()
    for _ in range(10):
        optimizer.zero_grad()
        model(*views(torch.randn(16, 12))).backward()
        optimizer.step()
    model.eval()
    with torch.no_grad():
        score = sum(model(*pair).item() for pair in validation) / 3  # culprit

print("result:", int(model.cursor), round(score, 4))
