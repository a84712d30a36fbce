# /// case
# family = "distributed"
# fault = "Hybrid shards are filled from a seed per global rank, so replicas never start equal."
# source = "https://github.com/allenai/OLMo-core/pull/319"
# symptom = "silent"
# ranks = 4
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

mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicate", "shard"))
torch.manual_seed(11)
signals = torch.randn(256, 12)
data = TensorDataset(signals, torch.tanh(signals @ torch.randn(12, 4)))
sampler = DistributedSampler(data, seed=2)
loader = DataLoader(data, batch_size=8, sampler=sampler)


@torch.no_grad()
def fill_shards(module: nn.Module, seed: int) -> None:
    stream = torch.Generator().manual_seed(seed)
    for weight in module.parameters():
        weight.to_local().normal_(0.0, 0.15, generator=stream)  # culprit


with torch.device("meta"):
    net = nn.Sequential(nn.Linear(12, 32), nn.SiLU(), nn.Linear(32, 4))
fully_shard(net[0], mesh=mesh)
fully_shard(net, mesh=mesh)
net.to_empty(device="cpu")
fill_shards(net, 500 + (mesh.get_local_rank("shard") if FIXED else rank))  # culprit
opt = torch.optim.AdamW(net.parameters(), lr=0.01)
for epoch in range(3):
    sampler.set_epoch(epoch)
    for x, y in loader:
        opt.zero_grad()
        nn.functional.mse_loss(net(x), y).backward()
        opt.step()

mine = torch.cat([p.detach().to_local().flatten() for p in net.parameters()])
copies = [torch.empty_like(mine) for _ in range(4)]
dist.all_gather(copies, mine)
if rank == 0:
    print("result: replica gap", round((copies[0] - copies[2]).abs().max().item(), 4))
dist.destroy_process_group()
time.sleep(0.3)  # let gloo's threads finish before the interpreter exits
