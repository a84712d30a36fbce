# /// case
# family = "sampler"
# fault = "A small source is repeated before the split, so validation rows are also trained on."
# source = "https://github.com/MakazhanAlpamys/Soup/issues/680"
# symptom = "silent"
# ranks = 1
# needs = []
# ///
import sys

import torch
from torch import nn
from torch.utils.data import ConcatDataset, DataLoader, Dataset, Subset, TensorDataset

FIXED = "--fixed" in sys.argv
torch.manual_seed(41)


def source(size: int, first_id: int) -> Dataset:
    x = torch.randn(size, 20)
    y = (x[:, 0] + 1.5 * torch.randn(size) > 0).long()
    return TensorDataset(x, y, torch.arange(first_id, first_id + size))


def balance(parts: list[Dataset]) -> Dataset:
    longest = max(len(part) for part in parts)
    return ConcatDataset([Subset(p, [i % len(p) for i in range(longest)]) for p in parts])


def hold_out(data: Dataset) -> tuple[Dataset, Dataset]:
    cut = len(data) * 9 // 10
    return Subset(data, range(cut)), Subset(data, range(cut, len(data)))  # culprit


sources = [source(240, 0), source(60, 1000)]
if FIXED:
    kept, held = zip(*map(hold_out, sources), strict=True)
    train, valid = balance(list(kept)), ConcatDataset(held)
else:
    train, valid = hold_out(balance(sources))  # culprit
train_loader = DataLoader(train, batch_size=24, shuffle=True)  # culprit
valid_loader = DataLoader(valid, batch_size=24)  # culprit
net = nn.Sequential(nn.Linear(20, 64), nn.ReLU(), nn.Linear(64, 2))
opt = torch.optim.Adam(net.parameters(), lr=0.01)
trained, scored = set(), set()
for _ in range(6):
    net.train()
    for x, y, ids in train_loader:
        opt.zero_grad()
        nn.functional.cross_entropy(net(x), y).backward()
        opt.step()
        trained.update(ids.tolist())
    net.eval()
    right = 0
    with torch.no_grad():
        for x, y, ids in valid_loader:
            right += int((net(x).argmax(1) == y).sum())
            scored.update(ids.tolist())
print(f"result: accuracy {right / len(valid):.2f}, {len(trained & scored)} validation rows leaked")
