# /// case
# family = "optimizer"
# fault = "Embedding rows are frozen by zeroing their gradient, but weight decay shrinks them."
# source = "https://github.com/huggingface/diffusers/issues/1009"
# symptom = "silent"
# ranks = 1
# needs = []
# invariant = 1
# ///
import sys

import torch
from torch import nn
from torch.nn import functional as F

FIXED = "--fixed" in sys.argv
torch.manual_seed(12)

KNOWN = 40
table = nn.Embedding(KNOWN + 1, 12)
decoder = nn.Sequential(nn.Linear(12, 24), nn.SiLU(), nn.Linear(24, 5)).requires_grad_(False)
original = table.weight[:KNOWN].detach().clone()
concept = torch.randn(12)

decay = 0.0 if FIXED else 0.1  # culprit
optimizer = torch.optim.AdamW(table.parameters(), lr=0.05, weight_decay=decay)  # culprit
for _ in range(80):
    context = torch.randint(KNOWN, (16, 3))
    prompt = F.pad(context, (0, 1), value=KNOWN)
    wanted = decoder(original[context].sum(1) + concept)
    F.mse_loss(decoder(table(prompt).sum(1)), wanted).backward()
    table.weight.grad[:KNOWN] = 0  # culprit
    optimizer.step()  # culprit
    optimizer.zero_grad()

print("result:", round((table.weight[:KNOWN].norm() / original.norm()).item(), 4))
