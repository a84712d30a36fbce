# /// case
# family = "distributed"
# fault = "A batch with no object omits one loss key, so its rank skips one logging all_reduce."
# source = "https://github.com/open-mmlab/mmdetection/issues/3563"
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
log_group = dist.new_group(timeout=timedelta(seconds=8))

torch.manual_seed(31)
regions = torch.randn(256, 12)
data = TensorDataset(regions, regions[:, 0] > 0.5, regions[:, 1:5] * 0.5)
sampler = DistributedSampler(data, seed=7)
loader = DataLoader(data, batch_size=8, sampler=sampler)
model = DistributedDataParallel(nn.Sequential(nn.Linear(12, 24), nn.ReLU(), nn.Linear(24, 5)))
opt = torch.optim.Adam(model.parameters(), lr=0.01)


def loss_terms(out: torch.Tensor, hit: torch.Tensor, box: torch.Tensor) -> dict[str, torch.Tensor]:
    terms = {"object": nn.functional.binary_cross_entropy_with_logits(out[:, 0], hit.float())}
    if not FIXED and not hit.any():  # culprit
        return terms  # culprit
    terms["box"] = (out[hit, 1:] - box[hit]).abs().sum() / hit.sum().clamp(min=1)
    return terms


def mean_over_ranks(terms: dict[str, torch.Tensor]) -> dict[str, float]:
    means = {}
    for name, term in terms.items():  # culprit
        total = term.detach().clone()
        dist.all_reduce(total, group=log_group)  # culprit
        means[name] = total.item() / dist.get_world_size()
    return means


history = []
for epoch in range(3):
    sampler.set_epoch(epoch)
    for x, hit, box in loader:
        opt.zero_grad()
        terms = loss_terms(model(x), hit, box)
        sum(terms.values()).backward()
        opt.step()
        history.append(mean_over_ranks(terms))

if rank == 0:
    print("result: finished", len(history), "steps")
dist.destroy_process_group()
time.sleep(0.3)  # let gloo's threads finish before the interpreter exits
