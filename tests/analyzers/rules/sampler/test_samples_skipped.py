import itertools

import pytest
import torch
from harness.expect import finds, passes
from harness.models import batch, fit, loader, trainable
from torch.utils import data
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

RULE = "sampler/samples-skipped"


def rows(count=96):
    return TensorDataset(*batch(count))


@pytest.mark.libraries
@finds(RULE, "sharded twice", "50%")
def test_accelerates_shard_of_a_shard():
    from accelerate.data_loader import prepare_data_loader

    dataset = rows(192)
    sampler = DistributedSampler(dataset, 2, 0)  # here
    batches = DataLoader(dataset, 8, sampler=sampler)
    fit(*trainable(), prepare_data_loader(batches, num_processes=2, process_index=0, rng_types=[]))


@pytest.mark.libraries
@finds(RULE, "sharded twice")
def test_lightnings_wrapper_around_a_shard():
    from lightning.fabric.utilities.distributed import DistributedSamplerWrapper

    dataset = rows(192)
    sampler = DistributedSampler(dataset, 2, 0)  # here
    wrapper = DistributedSamplerWrapper(sampler, num_replicas=2, rank=0)
    fit(*trainable(), DataLoader(dataset, 8, sampler=wrapper))


@finds(RULE, "new iterator")
def test_new_iterator_for_every_step():
    (model, optimizer), batches = trainable(), loader()
    for _ in range(12):
        fit(model, optimizer, [next(iter(batches))])  # here


@finds(RULE, "new iterator")
def test_new_iterator_over_a_stream():
    (model, optimizer), batches = trainable(), DataLoader(Stream(64), 8)
    for _ in range(12):
        for pair in batches:  # here
            fit(model, optimizer, [pair])
            break


@passes(RULE)
def test_less_than_the_whole_dataset_on_purpose():
    model, optimizer = trainable()
    dataset = rows(100)
    shuffled, plain = DataLoader(dataset, 8, shuffle=True), DataLoader(dataset, 8)
    for _ in range(10):
        fit(model, optimizer, [next(iter(shuffled))])
        fit(model, optimizer, itertools.islice(plain, 3))
    for sampler in (data.SubsetRandomSampler(range(20)), data.RandomSampler(dataset, True, 16)):
        fit(model, optimizer, DataLoader(dataset, 8, sampler=sampler))
    sampler = DistributedSampler(dataset, 2, 0)
    fit(model, optimizer, DataLoader(dataset, 32, sampler=sampler, drop_last=True))


@passes(RULE)
def test_a_billion_rows_leave_a_small_trace():
    class Huge(data.Dataset):
        def __len__(self):
            return 10**9

        def __getitem__(self, index):
            return torch.full((4,), index / 1e9), torch.zeros(1)

    sampler = data.RandomSampler(Huge(), replacement=True)
    fit(*trainable(), itertools.islice(DataLoader(Huge(), 512, sampler=sampler), 40))


class Stream(data.IterableDataset):
    def __init__(self, count, is_sharded=False, distinct=10**9):
        self.count, self.is_sharded, self.distinct = count, is_sharded, distinct

    def __iter__(self):
        worker = data.get_worker_info()
        start, stride = (worker.id, worker.num_workers) if self.is_sharded else (0, 1)
        for index in range(start, self.count, stride):
            yield torch.full((4,), index % self.distinct / 50), torch.ones(1)
