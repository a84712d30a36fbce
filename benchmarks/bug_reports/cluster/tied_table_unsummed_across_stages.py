# /// case
# family = "distributed"
# fault = "Two pipeline stages each step a tied table on their own gradient, so it comes untied."
# source = "https://github.com/uw-syfi/piper/issues/13"
# symptom = "silent"
# ranks = 2
# needs = []
# ///
import sys
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

FIXED = "--fixed" in sys.argv
dist.init_process_group("gloo")
rank = dist.get_rank()

torch.manual_seed(8)
VOCAB, WIDTH, BATCH = 40, 16, 16
tokens = torch.randint(VOCAB, (256,))
data = TensorDataset(tokens, (tokens * 3 + 1) % VOCAB)
loader = DataLoader(data, BATCH, shuffle=True, generator=torch.Generator().manual_seed(1))


class Stage(nn.Module):
    def __init__(self, first: bool) -> None:
        super().__init__()
        self.first = first
        self.table = nn.Embedding(VOCAB, WIDTH)
        self.block = nn.Sequential(nn.Linear(WIDTH, 32), nn.GELU(), nn.Linear(32, WIDTH))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if self.first:
            x = self.table(x)
            return x + self.block(x)
        return (x + self.block(x)) @ self.table.weight.T / 4


torch.manual_seed(20 + rank)
stage = Stage(first=rank == 0)
dist.broadcast(stage.table.weight.detach(), src=0)  # culprit
opt = torch.optim.Adam(stage.parameters(), lr=0.01)
for _ in range(3):
    for token, following in loader:
        opt.zero_grad()
        incoming = torch.empty(BATCH, WIDTH)
        if rank == 0:
            hidden = stage(token)
            dist.send(hidden.detach(), dst=1)
            dist.recv(incoming, src=1)
            hidden.backward(incoming)  # culprit
        else:
            dist.recv(incoming, src=0)
            incoming.requires_grad_()
            nn.functional.cross_entropy(stage(incoming), following).backward()  # culprit
            dist.send(incoming.grad, dst=0)
        if FIXED:
            dist.all_reduce(stage.table.weight.grad)
        opt.step()  # culprit
mine = stage.table.weight.detach()
copies = [torch.empty_like(mine) for _ in range(2)]
dist.all_gather(copies, mine)
if rank == 0:
    print("result: replica gap", round((copies[0] - copies[1]).abs().max().item(), 4))
dist.destroy_process_group()
time.sleep(0.3)  # let gloo's threads finish before the interpreter exits
