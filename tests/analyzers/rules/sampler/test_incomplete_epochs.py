import random

from harness import parallel
from harness.expect import finds, notes, passes
from harness.models import batch, fit, mlp, sgd, trainable
from harness.ranks import fsdp_on_cpu, on_ranks, replicate
from torch.utils import data
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

RULE = "sampler/incomplete-epochs"


class Part(data.Sampler):
    def __init__(self, pool, count):
        self.pool, self.count = pool, count

    def __iter__(self):
        return iter(random.sample(range(self.pool), self.count))


def epochs(model, optimizer, loader):
    for _ in range(3):
        fit(model, optimizer, loader)


@finds(RULE, "at most 2 of the data's 4 shards")
@on_ranks()
def test_more_shards_than_ranks(rank):
    dataset, model = TensorDataset(*batch(96)), replicate(mlp())
    sampler = DistributedSampler(dataset, num_replicas=4, rank=rank)  # here
    fit(model, sgd(model), DataLoader(dataset, 8, sampler=sampler))


@notes(RULE, "about 33%")
def test_the_remainder_is_cut_before_the_shuffle():
    loader = DataLoader(TensorDataset(*batch(96)), 8, sampler=Part(64, 64))  # here
    epochs(*trainable(), loader)


@passes(RULE)
def test_another_part_in_each_epoch():
    epochs(*trainable(), DataLoader(TensorDataset(*batch(96)), 8, sampler=Part(96, 64)))


@fsdp_on_cpu
@passes(RULE)
@on_ranks(4)
def test_both_dimensions_of_hybrid_sharding_read_shards(rank):
    job, dataset = parallel.hybrid(0.01), TensorDataset(*batch(128))
    fit(job.model, job.optimizer, DataLoader(dataset, 8, sampler=DistributedSampler(dataset)))
