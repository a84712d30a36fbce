# /// case
# family = "optimizer"
# fault = "Joined parameter lists name a tied matrix twice, so each step updates it twice."
# source = "https://github.com/pytorch/pytorch/issues/40967"
# symptom = "silent"
# ranks = 1
# needs = []
# invariant = 2
# ///
import sys

import torch
from torch import nn
from torch.nn import functional as F

FIXED = "--fixed" in sys.argv
torch.manual_seed(18)

lookup = nn.Embedding(30, 10)
nn.init.normal_(lookup.weight, std=0.3)
mixer = nn.Sequential(nn.Flatten(), nn.Linear(20, 10), nn.Tanh())
project = nn.Linear(10, 30)
project.weight = lookup.weight

weights = [*lookup.parameters(), *mixer.parameters(), *project.parameters()]  # culprit
if FIXED:
    weights = list(dict.fromkeys(weights))
optimizer = torch.optim.Adagrad(weights, lr=0.1)  # culprit

for _ in range(70):
    centre = torch.randint(30, (32,))
    around = torch.stack([centre - 1, centre + 1], 1) % 30
    loss = F.cross_entropy(project(mixer(lookup(around))), centre)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()  # culprit

print("result:", round(loss.item(), 4))
