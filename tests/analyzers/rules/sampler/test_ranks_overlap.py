import random

import torch
from harness.devices import DEVICE_TYPE
from harness.expect import does_not_check, finds, notes, passes
from harness.models import batch, fit, loader, mlp, sgd, trainable
from harness.ranks import fsdp_on_cpu, on_ranks, replicate
from torch.utils import data
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

RULE = "sampler/ranks-overlap"


def rows(count=96):
    return TensorDataset(*batch(count))


class Shard(data.Sampler):
    def __init__(self, count, rank, seed):
        self.count, self.rank, self.seed, self.epoch = count, rank, seed, 0

    def __iter__(self):
        order = random.Random(self.seed + self.epoch).sample(range(self.count), self.count)
        return iter(order[self.rank :: 2])


@finds(RULE, "ranks 0-1 train on the same batches")
@on_ranks()
def test_no_distributed_sampler(rank):
    batches = DataLoader(rows(), 8)  # here
    model = replicate(mlp(dropout=0.2))
    fit(model, sgd(model), batches)


@fsdp_on_cpu
@finds(RULE, "same batches")
@on_ranks()
def test_stream_is_not_sharded_under_fsdp(rank):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    model = fully_shard(mlp(outputs=1), mesh=init_device_mesh(DEVICE_TYPE, (2,)))
    fit(model, sgd(model), DataLoader(Stream(64), 8))  # here


@finds(RULE, "seed is 0 on one rank and 1")
@on_ranks()
def test_custom_shards_from_per_rank_seeds(rank):
    dataset, sampler = rows(4000), Shard(4000, rank, seed=rank)  # here
    model = replicate(mlp())
    fit(model, sgd(model), DataLoader(dataset, 250, sampler=sampler))


@notes(RULE, "all of its dataset")
@on_ranks()
def test_independent_shuffles(rank):
    batches = DataLoader(rows(), 8, shuffle=True)  # here
    model = replicate(mlp())
    fit(model, sgd(model), batches)


@passes(RULE)
@on_ranks(3)
def test_padding(rank):
    dataset, model = rows(13), replicate(mlp())
    fit(model, sgd(model), DataLoader(dataset, 1, sampler=DistributedSampler(dataset)))


@passes(RULE)
@on_ranks()
def test_replacement(rank):
    dataset, model = rows(), replicate(mlp())
    sampler = data.WeightedRandomSampler([1.0] * 96, 48)
    fit(model, sgd(model), DataLoader(dataset, 8, sampler=sampler))


@passes(RULE)
@on_ranks()
def test_each_rank_has_a_dataset_of_its_own(rank):
    model = replicate(mlp())
    fit(model, sgd(model), loader(shuffle=True, generator=torch.Generator().manual_seed(0)))


@passes(RULE)
@on_ranks()
def test_datasets_of_their_own_with_different_lengths(rank):
    model = replicate(mlp())
    fit(model, sgd(model), DataLoader(rows(48 << rank), 8 << rank, shuffle=True))


@passes(RULE)
@on_ranks()
def test_each_rank_takes_its_part_of_one_batch(rank):
    batches, model = loader(), replicate(mlp())
    fit(model, sgd(model), ((x[rank::2], y[rank::2]) for x, y in batches))


class Stream(data.IterableDataset):
    def __init__(self, count, is_sharded=False, distinct=10**9):
        self.count, self.is_sharded, self.distinct = count, is_sharded, distinct

    def __iter__(self):
        worker = data.get_worker_info()
        start, stride = (worker.id, worker.num_workers) if self.is_sharded else (0, 1)
        for index in range(start, self.count, stride):
            yield torch.full((4,), index % self.distinct / 50), torch.ones(1)


@does_not_check(RULE, "no ranks are data-parallel")
@on_ranks()
def test_pipeline_stages_read_the_same_batches(rank):
    fit(*trainable(), loader())


@finds(RULE, "datasets that already differ")
@on_ranks()
def test_a_sampler_over_each_ranks_own_subset(rank):
    part, model = data.Subset(rows(), range(rank, 96, 2)), replicate(mlp())
    sampler = DistributedSampler(part)  # here
    fit(model, sgd(model), DataLoader(part, 8, sampler=sampler))


@passes(RULE)
@on_ranks()
def test_each_rank_shuffles_its_own_subset(rank):
    part, model = data.Subset(rows(), range(rank, 96, 2)), replicate(mlp())
    fit(model, sgd(model), DataLoader(part, 8, shuffle=True))


@passes(RULE)
@on_ranks()
def test_weighted_draws_with_replacement(rank):
    draws, model = random.Random(0).choices(range(96), k=96), replicate(mlp())
    fit(model, sgd(model), DataLoader(rows(), 8, sampler=draws[rank::2]))
