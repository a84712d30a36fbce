# /// case
# family = "optimizer"
# fault = "Layer-wise decay goes under a group key that nothing reads, so all layers share a rate."
# source = "https://github.com/huggingface/pytorch-image-models/pull/2532"
# symptom = "silent"
# ranks = 1
# needs = []
# invariant = 3
# ///
import sys

import torch
from torch import nn
from torch.nn import functional as F

FIXED = "--fixed" in sys.argv
torch.manual_seed(28)


def layered_groups(blocks: list[nn.Module], rate: float, decay: float) -> list[dict]:
    groups = []
    for height, block in enumerate(reversed(blocks)):
        group = {"params": list(block.parameters())}
        if FIXED:
            group["lr"] = rate * decay**height
        else:
            group["lr_scale"] = decay**height  # culprit
        groups.append(group)
    return groups


blocks = [nn.Sequential(nn.Linear(12, 12), nn.LayerNorm(12), nn.GELU()) for _ in range(3)]
blocks.append(nn.Linear(12, 4))
model = nn.Sequential(*blocks)
stem = blocks[0][0].weight.detach().clone()
optimizer = torch.optim.AdamW(layered_groups(blocks, 0.02, 0.5), lr=0.02)  # culprit
schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 60)  # culprit
for _ in range(60):
    tokens = torch.randn(32, 12)
    F.cross_entropy(model(tokens), tokens[:, :4].argmax(1), label_smoothing=0.1).backward()
    optimizer.step()
    schedule.step()
    optimizer.zero_grad()

print("result:", round((blocks[0][0].weight - stem).norm().item(), 4))
