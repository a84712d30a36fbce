"""A data-parallel job in which rank 1 skips one collective, ten steps before the end."""

import sys
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import nn

steps = int(sys.argv[1])
dist.init_process_group("gloo", timeout=timedelta(seconds=20))
rank = dist.get_rank()
model = nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 1))
model = nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.AdamW(model.parameters())
torch.manual_seed(rank)
for step in range(steps):
    optimizer.zero_grad()
    loss = model(torch.randn(4, 32)).square().mean()
    loss.backward()
    optimizer.step()
    if (rank, step) != (1, steps - 10):
        dist.all_reduce(loss.detach())
