# /// case
# family = "distributed"
# fault = "Each rank tests its own validation loss against the goal, so one stops and one waits."
# source = "https://github.com/AMD-AGI/Primus/pull/854"
# symptom = "hang"
# ranks = 2
# needs = []
# ///
import sys
import time
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

FIXED = "--fixed" in sys.argv
dist.init_process_group("gloo", timeout=timedelta(seconds=8))
rank = dist.get_rank()

torch.manual_seed(23)
rows = torch.randn(288, 8)
rows[272:] *= 2
targets = rows @ torch.randn(8, 1)
data = TensorDataset(rows[:256], targets[:256])
sampler = DistributedSampler(data, seed=5)
loader = DataLoader(data, batch_size=16, sampler=sampler)
held_x, held_y = rows[256:].chunk(2)[rank], targets[256:].chunk(2)[rank]
GOAL = 0.05
model = DistributedDataParallel(nn.Linear(8, 1))
opt = torch.optim.SGD(model.parameters(), lr=0.01)


@torch.no_grad()
def validate() -> float:
    model.eval()
    loss = nn.functional.mse_loss(model(held_x), held_y)
    model.train()
    if FIXED:
        dist.all_reduce(loss)
        loss /= dist.get_world_size()
    return loss.item()  # culprit


for epoch in range(40):
    sampler.set_epoch(epoch)
    for x, y in loader:
        opt.zero_grad()
        nn.functional.mse_loss(model(x), y).backward()
        opt.step()
    if validate() < GOAL:  # culprit
        break  # culprit

dist.barrier()
if rank == 0:
    print("result: reached the goal after", epoch + 1, "epochs")
dist.destroy_process_group()
time.sleep(0.3)  # let gloo's threads finish before the interpreter exits
