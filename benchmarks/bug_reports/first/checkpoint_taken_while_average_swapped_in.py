# /// case
# family = "optimizer"
# fault = "Saving with averaged weights swapped in makes a resume train on from the average."
# source = "https://github.com/atomistic-machine-learning/schnetpack/pull/785"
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
torch.manual_seed(30)


class Run:
    def __init__(self) -> None:
        self.potential = nn.Sequential(nn.Linear(6, 20), nn.SiLU(), nn.Linear(20, 1))
        self.adam = torch.optim.Adam(self.potential.parameters(), lr=0.01, amsgrad=True)
        self.mean = [p.detach().clone() for p in self.potential.parameters()]

    def error(self) -> torch.Tensor:
        offsets = torch.randn(24, 6)
        return F.mse_loss(self.potential(offsets), offsets.square().mean(1, keepdim=True))

    def epoch(self) -> None:
        self.potential.train()
        for _ in range(15):
            self.adam.zero_grad()
            self.error().backward()
            self.adam.step()
            for mean, p in zip(self.mean, self.potential.parameters(), strict=True):
                mean.lerp_(p.detach(), 0.03)

    @torch.no_grad()
    def swap(self) -> None:
        for mean, p in zip(self.mean, self.potential.parameters(), strict=True):
            held = p.clone()
            p.copy_(mean)  # culprit
            mean.copy_(held)

    def save(self, path: Path) -> None:
        state = {"weights": self.potential.state_dict(), "adam": self.adam.state_dict()}  # culprit
        torch.save({**state, "mean": self.average}, path)  # culprit

    def validate_and_save(self, path: Path) -> float:
        self.average = [mean.clone() for mean in self.mean]
        self.potential.eval()
        self.swap()  # culprit
        with torch.no_grad():
            score = self.error().item()
        if not FIXED:
            self.save(path)  # culprit
        self.swap()
        if FIXED:
            self.save(path)
        return score

    def resume(self, path: Path) -> None:
        state = torch.load(path)
        self.potential.load_state_dict(state["weights"])  # culprit
        self.adam.load_state_dict(state["adam"])
        self.mean = state["mean"]


with tempfile.TemporaryDirectory() as folder:
    file = Path(folder) / "run.pt"
    for attempt in range(2):
        run = Run()
        if attempt:
            run.resume(file)  # culprit
        for _ in range(2):
            run.epoch()
            score = run.validate_and_save(file)

print("result:", round(score, 4))
