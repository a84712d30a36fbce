# /// case
# family = "distributed"
# fault = "Updates are rounded to bfloat16 with each rank's own noise, so DDP replicas drift."
# source = "https://github.com/Koratahiu/Advanced_Optimizers/issues/7"
# symptom = "silent"
# ranks = 2
# needs = []
# ///
import sys
import time
from collections.abc import Iterable

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

FIXED = "--fixed" in sys.argv
dist.init_process_group("gloo")
rank = dist.get_rank()

torch.manual_seed(5)
latents = torch.randn(256, 16)
data = TensorDataset(latents.bfloat16(), latents @ torch.randn(16, 3) / 4)
sampler = DistributedSampler(data, seed=4)
loader = DataLoader(data, batch_size=8, sampler=sampler)


class DitheredSGD(torch.optim.Optimizer):
    def __init__(self, params: Iterable[nn.Parameter], lr: float) -> None:
        super().__init__(params, {"lr": lr})
        self.stream = torch.Generator().manual_seed(77) if FIXED else None

    @torch.no_grad()
    def step(self, closure: None = None) -> None:
        for group in self.param_groups:
            for p in group["params"]:
                exact = p.float() - group["lr"] * p.grad.float()
                dither = torch.randint(65536, p.shape, generator=self.stream)  # culprit
                bits = (exact.view(torch.int32) + dither.int()) & -65536
                p.copy_(bits.view(torch.float32))  # culprit


net = nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Dropout(0.1), nn.Linear(32, 3)).bfloat16()
model = DistributedDataParallel(net)
opt = DitheredSGD(model.parameters(), lr=0.05)
torch.manual_seed(100 + rank)
for epoch in range(4):
    sampler.set_epoch(epoch)
    for x, y in loader:
        opt.zero_grad()
        nn.functional.mse_loss(model(x).float(), y).backward()
        opt.step()  # culprit

mine = nn.utils.parameters_to_vector(net.parameters()).detach().float()
copies = [torch.empty_like(mine) for _ in range(2)]
dist.all_gather(copies, mine)
if rank == 0:
    print("result: replica gap", round((copies[0] - copies[1]).abs().max().item(), 4))
dist.destroy_process_group()
time.sleep(0.3)  # let gloo's threads finish before the interpreter exits
