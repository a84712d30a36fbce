# /// case
# family = "sampler"
# fault = "Rollouts on rank 0 advance the generator that orders the data, so later shards overlap."
# source = "https://github.com/huggingface/lerobot/pull/3768"
# symptom = "silent"
# ranks = 2
# needs = []
# ///
import sys
import time
from collections.abc import Iterator

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, Sampler, TensorDataset

FIXED = "--fixed" in sys.argv
dist.init_process_group("gloo")
rank = dist.get_rank()

torch.manual_seed(47)


class FrameSampler(Sampler[int]):
    def __init__(self, size: int) -> None:
        self.size = size
        self.stream = torch.Generator().manual_seed(6) if FIXED else None

    def __len__(self) -> int:
        return self.size // 2

    def __iter__(self) -> Iterator[int]:
        order = torch.randperm(self.size, generator=self.stream)  # culprit
        return iter(order[rank::2].tolist())  # culprit


@torch.no_grad()
def rollout(policy: nn.Module) -> float:
    policy.eval()
    state = torch.randn(8, 6)  # culprit
    for _ in range(5):
        state = state + 0.2 * policy(state)
    policy.train()
    return state.norm(dim=1).mean().item()


states = torch.randn(192, 6)
data = TensorDataset(states, -states, torch.arange(192))
loader = DataLoader(data, batch_size=12, sampler=FrameSampler(len(data)))  # culprit
net = nn.Sequential(nn.Linear(6, 24), nn.Tanh(), nn.Linear(24, 6))
model = DistributedDataParallel(net)
opt = torch.optim.Adam(model.parameters(), lr=0.01)
visits = torch.zeros(4, len(data))
distances = []
for epoch in range(4):
    for x, y, rows in loader:
        opt.zero_grad()
        nn.functional.mse_loss(model(x), y).backward()
        opt.step()
        visits[epoch, rows] += 1
    if rank == 0:
        distances.append(rollout(net))
dist.all_reduce(visits)
if rank == 0:
    print("result: frames missed in each epoch", (visits == 0).sum(1).tolist())
dist.destroy_process_group()
time.sleep(0.3)  # let gloo's threads finish before the interpreter exits
