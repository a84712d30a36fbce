# /// case
# family = "sampler"
# fault = "The sampler drops the remainder before it shuffles, so the same rows are never used."
# source = "https://github.com/NVlabs/VILA/pull/123"
# symptom = "silent"
# ranks = 1
# needs = []
# ///
import sys
from collections.abc import Iterator

import torch
from torch import nn
from torch.utils.data import DataLoader, Sampler, TensorDataset

FIXED = "--fixed" in sys.argv
torch.manual_seed(43)
BATCH, ACCUMULATE = 16, 4


class WholeUpdates(Sampler[int]):
    def __init__(self, size: int, multiple: int) -> None:
        self.size = size
        self.usable = size - size % multiple
        self.epoch = 0

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def __len__(self) -> int:
        return self.usable

    def __iter__(self) -> Iterator[int]:
        stream = torch.Generator().manual_seed(900 + self.epoch)
        rows = torch.arange(self.size)
        if not FIXED:
            rows = rows[: self.usable]  # culprit
        rows = rows[torch.randperm(len(rows), generator=stream)]
        return iter(rows[: self.usable].tolist())


captions = torch.randn(300, 12)
data = TensorDataset(captions, captions[:, :6].argmax(1), torch.arange(300))
sampler = WholeUpdates(len(data), BATCH * ACCUMULATE)  # culprit
loader = DataLoader(data, batch_size=BATCH, sampler=sampler)  # culprit
net = nn.Sequential(nn.Linear(12, 32), nn.GELU(), nn.Linear(32, 6))
opt = torch.optim.AdamW(net.parameters(), lr=0.02)
seen = set()
for epoch in range(8):
    sampler.set_epoch(epoch)
    for number, (x, y, rows) in enumerate(loader, start=1):
        (nn.functional.cross_entropy(net(x), y) / ACCUMULATE).backward()
        seen.update(rows.tolist())
        if number % ACCUMULATE == 0:
            opt.step()
            opt.zero_grad()
print("result:", len(data) - len(seen), "rows were never trained on")
