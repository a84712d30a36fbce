"""A correct job whose steps never repeat: each trains other experts, on a batch of another size."""

import random
import sys

import torch
from torch import nn

torch.set_num_threads(1)
torch.manual_seed(0)
random.seed(0)
experts = nn.ModuleList(nn.Linear(32, 2) for _ in range(16))
optimizer = torch.optim.AdamW(experts.parameters(), foreach=True)
for _ in range(int(sys.argv[1])):
    rows = torch.randn(random.randint(2, 32), 32)
    optimizer.zero_grad()
    scores = sum(expert(rows) for expert in random.sample(list(experts), 3))
    nn.functional.cross_entropy(scores, (rows[:, 0] > 0).long()).backward()
    nn.utils.clip_grad_norm_(experts.parameters(), 1.0)
    optimizer.step()
