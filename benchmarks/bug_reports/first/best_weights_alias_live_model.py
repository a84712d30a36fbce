# /// case
# family = "optimizer"
# fault = "Early stopping keeps an uncopied state dict, so restoring the best weights does nothing."
# source = "https://github.com/jrzaurin/pytorch-widedeep/issues/175"
# symptom = "silent"
# ranks = 1
# needs = []
# invariant = 3
# ///
import copy
import sys

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

FIXED = "--fixed" in sys.argv
torch.manual_seed(24)


class Patience:
    def __init__(self, limit: int) -> None:
        self.limit, self.waited, self.lowest, self.kept = limit, 0, float("inf"), None

    def exhausted(self, score: float, model: nn.Module) -> bool:
        self.waited += 1
        if score < self.lowest:
            self.lowest, self.waited = score, 0
            self.kept = model.state_dict()  # culprit
            if FIXED:
                self.kept = copy.deepcopy(self.kept)
        return self.waited >= self.limit


rows = torch.randn(148, 12)
price = rows[:, :1] + torch.randn(148, 1)
train = DataLoader(TensorDataset(rows[:48], price[:48]), batch_size=12, shuffle=True)
model = nn.Sequential(nn.Linear(12, 64), nn.ReLU(), nn.Linear(64, 1))
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)


@torch.no_grad()
def validate() -> float:
    model.eval()
    return F.mse_loss(model(rows[48:]), price[48:]).item()


patience = Patience(8)
for _ in range(30):
    model.train()
    for x, y in train:
        optimizer.zero_grad()
        F.mse_loss(model(x), y).backward()
        optimizer.step()
    if patience.exhausted(validate(), model):
        break

model.load_state_dict(patience.kept)  # culprit
print("result:", round(validate(), 4))
