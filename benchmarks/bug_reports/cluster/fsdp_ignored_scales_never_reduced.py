# /// case
# family = "distributed"
# fault = "Trainable scales are excluded from FSDP and nothing reduces their gradients."
# source = "https://github.com/BrotherHappy/OSTQuant/issues/15"
# symptom = "silent"
# ranks = 2
# needs = []
# ///
import sys
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

FIXED = "--fixed" in sys.argv
dist.init_process_group("gloo")
rank = dist.get_rank()

mesh = init_device_mesh("cpu", (2,))
torch.manual_seed(13)
features = torch.randn(192, 14)
data = TensorDataset(features, features[:, :5].argmax(1))
sampler = DistributedSampler(data, seed=6)
loader = DataLoader(data, batch_size=8, sampler=sampler)


class SmoothedLinear(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.smooth = nn.Parameter(torch.ones(inputs))
        self.linear = nn.Linear(inputs, outputs)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.linear(x * self.smooth)


net = nn.Sequential(SmoothedLinear(14, 24), nn.ReLU(), SmoothedLinear(24, 5))
scales = [net[0].smooth, net[2].smooth]
fully_shard(net, mesh=mesh, ignored_params=set(scales))  # culprit
sharded = [p for name, p in net.named_parameters() if "linear" in name]
opt = torch.optim.Adam([{"params": sharded}, {"params": scales, "lr": 0.02}], lr=0.005)
for epoch in range(3):
    sampler.set_epoch(epoch)
    for x, y in loader:
        opt.zero_grad()
        nn.functional.cross_entropy(net(x), y).backward()  # culprit
        if FIXED:
            for scale in scales:
                dist.all_reduce(scale.grad)
                scale.grad /= 2
        opt.step()  # culprit

mine = torch.cat(scales).detach()
copies = [torch.empty_like(mine) for _ in range(2)]
dist.all_gather(copies, mine)
if rank == 0:
    print("result: replica gap", round((copies[0] - copies[1]).abs().max().item(), 4))
dist.destroy_process_group()
time.sleep(0.3)  # let gloo's threads finish before the interpreter exits
