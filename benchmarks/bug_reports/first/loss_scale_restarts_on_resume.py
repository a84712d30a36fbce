# /// case
# family = "optimizer"
# fault = "The checkpoint omits the gradient scaler, so a resume skips steps while it backs off."
# source = "https://github.com/allenai/tango/issues/154"
# symptom = "silent"
# ranks = 1
# needs = []
# invariant = 4
# ///
import sys
import tempfile
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional as F

FIXED = "--fixed" in sys.argv
torch.manual_seed(34)


class Job:
    def __init__(self) -> None:
        self.net = nn.Sequential(nn.Linear(10, 16), nn.ReLU(), nn.Linear(16, 1))
        self.optimizer = torch.optim.RAdam(self.net.parameters(), lr=0.01)
        self.scaler = torch.amp.GradScaler("cpu")  # culprit
        self.stateful = ["net", "optimizer"]  # culprit
        if FIXED:
            self.stateful.append("scaler")

    def train(self, steps: int) -> int:
        skipped = 0
        for _ in range(steps):
            x = torch.randn(16, 10)
            with torch.autocast("cpu", dtype=torch.float16):
                loss = F.mse_loss(self.net(x), 40 * x[:, :1])
            self.optimizer.zero_grad()
            self.scaler.scale(loss).backward()
            before = self.scaler.get_scale()
            self.scaler.step(self.optimizer)  # culprit
            self.scaler.update()
            skipped += self.scaler.get_scale() < before
        return skipped

    def save(self, path: Path) -> None:
        torch.save({key: getattr(self, key).state_dict() for key in self.stateful}, path)  # culprit

    def restore(self, path: Path) -> None:
        for key, state in torch.load(path).items():  # culprit
            getattr(self, key).load_state_dict(state)  # culprit


with tempfile.TemporaryDirectory() as folder:
    first = Job()
    first.train(50)
    first.save(Path(folder) / "state.pt")
    second = Job()
    second.restore(Path(folder) / "state.pt")  # culprit

print("result:", second.train(30))
