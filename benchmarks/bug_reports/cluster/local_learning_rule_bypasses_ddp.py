# /// case
# family = "distributed"
# fault = "A layer updates its weight from the local batch inside forward, which DDP never syncs."
# source = "https://github.com/iCog-Labs-Dev/PC-Transformers/pull/135"
# symptom = "silent"
# ranks = 2
# needs = []
# ///
import sys
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

FIXED = "--fixed" in sys.argv
dist.init_process_group("gloo")
rank = dist.get_rank()

torch.manual_seed(19)
readings = torch.randn(256, 12)
data = TensorDataset(readings, readings[:, :4].argmax(1))
sampler = DistributedSampler(data, seed=3)
loader = DataLoader(data, batch_size=16, sampler=sampler)


class Decorrelate(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.lateral = nn.Parameter(torch.zeros(width, width), requires_grad=False)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if self.training:
            with torch.no_grad():
                settled = x - x @ self.lateral
                change = (settled.T @ settled / len(x)).fill_diagonal_(0)
                if FIXED:
                    dist.all_reduce(change)
                    change /= dist.get_world_size()
                self.lateral.add_(change, alpha=0.02)  # culprit
        return x - x @ self.lateral


net = nn.Sequential(nn.Linear(12, 16), nn.Tanh(), Decorrelate(16), nn.Linear(16, 4))
model = DistributedDataParallel(net)
opt = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], lr=0.01)
for epoch in range(4):
    sampler.set_epoch(epoch)
    for x, y in loader:
        opt.zero_grad()
        nn.functional.cross_entropy(model(x), y).backward()
        opt.step()

mine = nn.utils.parameters_to_vector(net.parameters()).detach()
copies = [torch.empty_like(mine) for _ in range(2)]
dist.all_gather(copies, mine)
if rank == 0:
    print("result: replica gap", round((copies[0] - copies[1]).abs().max().item(), 4))
dist.destroy_process_group()
time.sleep(0.3)  # let gloo's threads finish before the interpreter exits
