import itertools
import os
import random

import numpy as np
import torch
from harness.models import adam, batch, fit, loader, mlp, sgd, trainable
from harness.ranks import fsdp_on_cpu, on_ranks, replicate
from harness.verdicts import does_not_check, finds, notes, passes
from torch.utils import data
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

SAME_ORDER = "sampler/same-order"
OVERLAP = "sampler/ranks-overlap"
SKIPPED = "sampler/samples-skipped"
WORKERS = "sampler/workers-duplicate"
RESUME = "sampler/resume-repeats"


def rows(count=96):
    return TensorDataset(*batch(count))


class Shard(data.Sampler):
    def __init__(self, count, rank, seed):
        self.count, self.rank, self.seed, self.epoch = count, rank, seed, 0

    def __iter__(self):
        order = random.Random(self.seed + self.epoch).sample(range(self.count), self.count)
        return iter(order[self.rank :: 2])


@finds(SAME_ORDER, "set_epoch")
def test_custom_sampler_is_never_told_the_epoch():
    model, optimizer = trainable()
    batches = DataLoader(rows(), 8, sampler=Shard(96, 0, 5))
    for _ in range(3):
        for pair in batches:  # here
            fit(model, optimizer, [pair])


@finds(SAME_ORDER, "same state")
def test_seeded_anew_for_each_epochs_loader():
    model, optimizer = trainable()
    dataset = rows()
    for _ in range(3):
        torch.manual_seed(7)
        for pair in DataLoader(dataset, 8, shuffle=True):  # here
            fit(model, optimizer, [pair])


@passes(SAME_ORDER)
def test_unshuffled_and_fixed_orders():
    model, optimizer = trainable()
    dataset = rows()
    unshuffled = DistributedSampler(dataset, 2, 0, shuffle=False)
    for sampler in (None, unshuffled, torch.randperm(96).tolist()):
        batches = DataLoader(dataset, 8, sampler=sampler)
        for _ in range(3):
            fit(model, optimizer, batches)


@passes(SAME_ORDER)
def test_each_run_of_a_sweep_has_the_same_seed():
    batches = loader(shuffle=True)
    for rate in (0.1, 0.01, 0.001):
        torch.manual_seed(3)
        model = mlp()
        fit(model, adam(model, rate), batches)


@finds(OVERLAP, "ranks 0-1 train on the same batches")
@on_ranks()
def test_no_distributed_sampler(rank):
    batches = DataLoader(rows(), 8)  # here
    model = replicate(mlp(dropout=0.2))
    fit(model, sgd(model), batches)


@fsdp_on_cpu
@finds(OVERLAP, "same batches")
@on_ranks()
def test_stream_is_not_sharded_under_fsdp(rank):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    model = fully_shard(mlp(outputs=1), mesh=init_device_mesh("cpu", (2,)))
    fit(model, sgd(model), DataLoader(Stream(64), 8))  # here


@finds(OVERLAP, "seed is 0 on one rank and 1")
@on_ranks()
def test_custom_shards_from_per_rank_seeds(rank):
    dataset, sampler = rows(4000), Shard(4000, rank, seed=rank)  # here
    model = replicate(mlp())
    fit(model, sgd(model), DataLoader(dataset, 250, sampler=sampler))


@notes(OVERLAP, "by itself")
@on_ranks()
def test_independent_shuffles(rank):
    batches = DataLoader(rows(), 8, shuffle=True)  # here
    model = replicate(mlp())
    fit(model, sgd(model), batches)


@passes(OVERLAP)
@on_ranks(3)
def test_padding(rank):
    dataset, model = rows(13), replicate(mlp())
    fit(model, sgd(model), DataLoader(dataset, 1, sampler=DistributedSampler(dataset)))


@passes(OVERLAP)
@on_ranks()
def test_replacement(rank):
    dataset, model = rows(), replicate(mlp())
    sampler = data.WeightedRandomSampler([1.0] * 96, 48)
    fit(model, sgd(model), DataLoader(dataset, 8, sampler=sampler))


@passes(OVERLAP)
@on_ranks()
def test_each_rank_has_a_dataset_of_its_own(rank):
    model = replicate(mlp())
    fit(model, sgd(model), loader(shuffle=True, generator=torch.Generator().manual_seed(0)))


@passes(OVERLAP)
@on_ranks()
def test_datasets_of_their_own_with_different_lengths(rank):
    model = replicate(mlp())
    fit(model, sgd(model), DataLoader(rows(48 << rank), 8 << rank, shuffle=True))


@passes(OVERLAP)
@on_ranks()
def test_each_rank_takes_its_part_of_one_batch(rank):
    batches, model = loader(), replicate(mlp())
    fit(model, sgd(model), ((x[rank::2], y[rank::2]) for x, y in batches))


@finds(SKIPPED, "sharded twice", "50%")
def test_accelerates_shard_of_a_shard():
    from accelerate.data_loader import prepare_data_loader

    dataset = rows(192)
    sampler = DistributedSampler(dataset, 2, 0)  # here
    batches = DataLoader(dataset, 8, sampler=sampler)
    fit(*trainable(), prepare_data_loader(batches, num_processes=2, process_index=0, rng_types=[]))


@finds(SKIPPED, "sharded twice")
def test_lightnings_wrapper_around_a_shard():
    from lightning.fabric.utilities.distributed import DistributedSamplerWrapper

    dataset = rows(192)
    sampler = DistributedSampler(dataset, 2, 0)  # here
    wrapper = DistributedSamplerWrapper(sampler, num_replicas=2, rank=0)
    fit(*trainable(), DataLoader(dataset, 8, sampler=wrapper))


@finds(SKIPPED, "new iterator")
def test_new_iterator_for_every_step():
    (model, optimizer), batches = trainable(), loader()
    for _ in range(12):
        fit(model, optimizer, [next(iter(batches))])  # here


@finds(SKIPPED, "new iterator")
def test_new_iterator_over_a_stream():
    (model, optimizer), batches = trainable(), DataLoader(Stream(64), 8)
    for _ in range(12):
        for pair in batches:  # here
            fit(model, optimizer, [pair])
            break


@passes(SKIPPED)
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


@passes(SKIPPED)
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


class Noisy(data.Dataset):
    def __init__(self, draw):
        self.draw, self.generator = draw, torch.Generator().manual_seed(1)

    def __len__(self):
        return 32

    def __getitem__(self, index):
        return torch.full((4,), index / 32 + self.draw(self, index)), torch.ones(1)


@finds(WORKERS, "all 3 workers")
def test_stream_is_read_by_every_worker():
    fit(*trainable(), DataLoader(Stream(32), 8, num_workers=3))  # here


@finds(WORKERS, "dataset.generator")
def test_datasets_own_generator():
    dataset = Noisy(lambda self, _: torch.rand((), generator=self.generator).item())
    fit(*trainable(), DataLoader(dataset, 8, num_workers=2))  # here


@finds(WORKERS, "numpy.random")
def test_constant_seed_for_every_worker():
    dataset = Noisy(lambda *_: np.random.rand())
    options = {"num_workers": 2, "worker_init_fn": lambda _: np.random.seed(0)}
    fit(*trainable(), DataLoader(dataset, 8, **options))  # here


@passes(WORKERS)
def test_real_duplicates_and_sound_seeds():
    model, optimizer = trainable()
    for dataset in (
        Stream(64, is_sharded=True),
        Stream(64, is_sharded=True, distinct=1),
        Noisy(lambda *_: np.random.rand() + random.random()),
        Noisy(lambda self, i: torch.rand((), generator=self.generator.manual_seed(i)).item()),
    ):
        fit(model, optimizer, DataLoader(dataset, 8, num_workers=2))


def resumed(dataset):
    model, optimizer = trainable()
    position = 0
    if os.path.exists("last.pt"):
        saved = torch.load("last.pt")
        model.load_state_dict(saved["model"])
        position = saved["position"]
    generator = torch.Generator().manual_seed(0)
    return model, optimizer, DataLoader(dataset, 8, True, generator=generator), position


@finds(RESUME, "5 batches")
def test_epoch_starts_over():
    dataset = rows()
    for _ in range(2):
        model, optimizer, batches, _ = resumed(dataset)
        for position, pair in enumerate(batches, 1):  # here
            fit(model, optimizer, [pair])
            if position == 5:
                torch.save({"model": model.state_dict(), "position": position}, "last.pt")
                break


@finds(RESUME)
def test_epoch_starts_over_in_a_new_process():
    def attempt(stop):
        model, optimizer, batches, _ = resumed(dataset)
        for position, pair in zip(range(1, stop), batches, strict=False):  # here
            fit(model, optimizer, [pair])
            if position % 4 == 0:
                torch.save({"model": model.state_dict(), "position": position}, "last.pt")

    dataset = rows()
    for stop in (7, 4):
        process = torch.multiprocessing.get_context("fork").Process(target=attempt, args=(stop,))
        process.start()
        process.join()


@passes(RESUME)
def test_batches_are_skipped_on_resuming():
    dataset = rows()
    for _ in range(2):
        model, optimizer, batches, done = resumed(dataset)
        fit(model, optimizer, itertools.islice(batches, done, done + 5))
        torch.save({"model": model.state_dict(), "position": done + 5}, "last.pt")


@passes(RESUME)
def test_resuming_at_an_epoch_boundary():
    dataset = rows()
    for _ in range(2):
        model, optimizer, batches, _ = resumed(dataset)
        fit(model, optimizer, batches)
        torch.save({"model": model.state_dict(), "position": 0}, "last.pt")


@does_not_check(OVERLAP, "no ranks are data-parallel")
@on_ranks()
def test_pipeline_stages_read_the_same_batches(rank):
    fit(*trainable(), loader())
