# /// case
# family = "optimizer"
# fault = "The moving average is copied before the checkpoint loads, so it restarts from noise."
# source = "https://github.com/BangLiu/QANet-PyTorch/issues/4"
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
torch.manual_seed(31)


def build() -> tuple[nn.Module, torch.optim.Optimizer]:
    reader = nn.Sequential(nn.EmbeddingBag(24, 16), nn.ReLU(), nn.Linear(16, 4))
    return reader, torch.optim.Adam(reader.parameters(), lr=0.03, betas=(0.8, 0.999))


def questions(count: int) -> tuple[torch.Tensor, torch.Tensor]:
    words = torch.randint(6, (count, 5))
    topic = torch.randint(4, (count,))
    return words + 6 * topic[:, None], topic


def snapshot(reader: nn.Module) -> dict[str, torch.Tensor]:
    return {name: p.detach().clone() for name, p in reader.named_parameters()}


def practise(
    reader: nn.Module, optimizer: torch.optim.Optimizer, shadow: dict[str, torch.Tensor], steps: int
) -> None:
    for _ in range(steps):
        words, topic = questions(16)
        optimizer.zero_grad()
        F.cross_entropy(reader(words), topic).backward()
        optimizer.step()
        for name, p in reader.named_parameters():
            shadow[name].mul_(0.97).add_(p.detach(), alpha=0.03)  # culprit


reader, optimizer = build()
shadow = snapshot(reader)
practise(reader, optimizer, shadow, 60)
disk = io.BytesIO()
contents = {"reader": reader.state_dict(), "optimizer": optimizer.state_dict()}
if FIXED:
    contents["shadow"] = shadow
torch.save(contents, disk)  # culprit

disk.seek(0)
reader, optimizer = build()
shadow = snapshot(reader)  # culprit
contents = torch.load(disk)
reader.load_state_dict(contents["reader"])  # culprit
optimizer.load_state_dict(contents["optimizer"])
if FIXED:
    shadow = contents["shadow"]
practise(reader, optimizer, shadow, 12)

reader.eval()
with torch.no_grad():
    words, topic = questions(200)
    logits = torch.func.functional_call(reader, shadow, (words,))
    print("result:", round(F.cross_entropy(logits, topic).item(), 4))
