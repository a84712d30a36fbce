# /// case
# family = "sampler"
# fault = "Persistent workers never see set_epoch, so the first random draw of frames is replayed."
# source = "https://github.com/starVLA/starVLA/issues/470"
# symptom = "silent"
# ranks = 1
# needs = []
# ///
import sys

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

FIXED = "--fixed" in sys.argv
torch.manual_seed(37)


class Mixture(Dataset):
    def __init__(self, sizes: list[int]) -> None:
        self.sizes = sizes
        self.frames = torch.randn(sum(sizes), 10)
        self.actions = torch.tanh(self.frames @ torch.randn(10, 3))
        self.epoch = 0

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch  # culprit

    def __len__(self) -> int:
        return len(self.frames)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, torch.Tensor, int]:
        draw = np.random.default_rng([self.epoch, index])  # culprit
        source = int(draw.integers(len(self.sizes)))
        row = sum(self.sizes[:source]) + int(draw.integers(self.sizes[source]))
        return self.frames[row], self.actions[row], row


def main() -> None:
    data = Mixture([96, 160])
    loader = DataLoader(data, 16, num_workers=2, persistent_workers=not FIXED)  # culprit
    net = nn.Sequential(nn.Linear(10, 32), nn.ReLU(), nn.Linear(32, 3))
    opt = torch.optim.Adam(net.parameters(), lr=0.01)
    seen = set()
    for epoch in range(6):
        data.set_epoch(epoch)  # culprit
        for x, y, rows in loader:
            opt.zero_grad()
            nn.functional.mse_loss(net(x), y).backward()
            opt.step()
            seen.update(rows.tolist())
    print("result: trained on", len(seen), "of", len(data), "frames")


if __name__ == "__main__":
    main()
