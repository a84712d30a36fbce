import random

import torch
from harness.expect import finds, passes
from harness.models import adam, batch, fit, loader, mlp, trainable
from torch.utils import data
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

RULE = "sampler/same-order"


def rows(count=96):
    return TensorDataset(*batch(count))


class Shard(data.Sampler):
    def __init__(self, count, rank, seed):
        self.count, self.rank, self.seed, self.epoch = count, rank, seed, 0

    def __iter__(self):
        order = random.Random(self.seed + self.epoch).sample(range(self.count), self.count)
        return iter(order[self.rank :: 2])


@finds(RULE, "set_epoch")
def test_custom_sampler_is_never_told_the_epoch():
    model, optimizer = trainable()
    batches = DataLoader(rows(), 8, sampler=Shard(96, 0, 5))
    for _ in range(3):
        for pair in batches:  # here
            fit(model, optimizer, [pair])


@finds(RULE, "same state")
def test_seeded_anew_for_each_epochs_loader():
    model, optimizer = trainable()
    dataset = rows()
    for _ in range(3):
        torch.manual_seed(7)
        for pair in DataLoader(dataset, 8, shuffle=True):  # here
            fit(model, optimizer, [pair])


@passes(RULE)
def test_unshuffled_and_fixed_orders():
    model, optimizer = trainable()
    dataset = rows()
    unshuffled = DistributedSampler(dataset, 2, 0, shuffle=False)
    for sampler in (None, unshuffled, torch.randperm(96).tolist()):
        batches = DataLoader(dataset, 8, sampler=sampler)
        for _ in range(3):
            fit(model, optimizer, batches)


@passes(RULE)
def test_each_run_of_a_sweep_has_the_same_seed():
    batches = loader(shuffle=True)
    for rate in (0.1, 0.01, 0.001):
        torch.manual_seed(3)
        model = mlp()
        fit(model, adam(model, rate), batches)
