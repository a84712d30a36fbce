# /// case
# family = "optimizer"
# fault = "The resumed model orders its heads differently, so each gets the other's Adam moments."
# source = "https://github.com/pytorch/pytorch/issues/1489"
# symptom = "silent"
# ranks = 1
# needs = []
# invariant = 4
# ///
import io
import sys

import torch
from torch import nn
from torch.nn import functional as F

FIXED = "--fixed" in sys.argv
torch.manual_seed(33)

UNITS = {"width": 30.0, "offset": 0.1}


class Heads(nn.Module):
    def __init__(self, names: list[str]) -> None:
        super().__init__()
        self.heads = nn.ModuleDict()
        for name in sorted(names) if FIXED else names:  # culprit
            self.heads[name] = nn.Linear(6, 2)  # culprit

    def forward(self, x: torch.Tensor) -> dict[str, torch.Tensor]:
        return {name: head(x) for name, head in self.heads.items()}


def work(names: list[str], steps: int, source: bytes | None = None) -> tuple[bytes, float]:
    model = Heads(names)  # culprit
    adam = torch.optim.Adam(model.parameters(), lr=0.02)  # culprit
    if source:
        weights, moments = torch.load(io.BytesIO(source))
        model.load_state_dict(weights)
        adam.load_state_dict(moments)  # culprit
    for _ in range(steps):
        x = torch.randn(16, 6)
        errors = {k: F.mse_loss(v, UNITS[k] * x[:, :2]) for k, v in model(x).items()}
        adam.zero_grad()
        sum(errors.values()).backward()
        adam.step()
    sink = io.BytesIO()
    torch.save((model.state_dict(), adam.state_dict()), sink)
    return sink.getvalue(), errors["offset"].item()


saved, _ = work(["width", "offset"], 40)
_, error = work(["offset", "width"], 25, saved)  # culprit
print("result:", round(error, 5))
