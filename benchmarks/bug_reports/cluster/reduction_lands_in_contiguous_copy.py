# /// case
# family = "distributed"
# fault = "A channels-last gradient is summed in a contiguous copy that is then thrown away."
# source = "https://github.com/NVIDIA/Megatron-LM/issues/5337"
# symptom = "silent"
# ranks = 2
# needs = []
# ///
import sys
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

FIXED = "--fixed" in sys.argv
dist.init_process_group("gloo")
rank = dist.get_rank()

torch.manual_seed(17)
tiles = torch.randn(192, 3, 6, 6)
data = TensorDataset(tiles, tiles.mean((2, 3)).argmax(1))
sampler = DistributedSampler(data, seed=9)
loader = DataLoader(data, batch_size=8, sampler=sampler)


def average(gradient: torch.Tensor) -> None:
    gradient /= dist.get_world_size()
    dense = gradient.contiguous()  # culprit
    dist.all_reduce(dense)  # culprit
    if FIXED:
        gradient.copy_(dense)


net = nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Flatten(), nn.Linear(128, 3))
for weight in net.parameters():
    dist.broadcast(weight.detach(), src=0)
net.to(memory_format=torch.channels_last)
opt = torch.optim.SGD(net.parameters(), lr=0.05, momentum=0.9)
for epoch in range(3):
    sampler.set_epoch(epoch)
    for x, y in loader:
        opt.zero_grad()
        scores = net(x.to(memory_format=torch.channels_last))
        nn.functional.cross_entropy(scores, y).backward()
        for weight in net.parameters():
            average(weight.grad)  # culprit
        opt.step()

mine = torch.cat([p.detach().flatten() for p in net.parameters()])
copies = [torch.empty_like(mine) for _ in range(2)]
dist.all_gather(copies, mine)
if rank == 0:
    print("result: replica gap", round((copies[0] - copies[1]).abs().max().item(), 4))
dist.destroy_process_group()
time.sleep(0.3)  # let gloo's threads finish before the interpreter exits
