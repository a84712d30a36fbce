import random

import numpy as np
import torch
from harness.expect import finds, passes
from harness.models import fit, trainable
from torch.utils import data
from torch.utils.data import DataLoader

RULE = "sampler/workers-duplicate"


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


@finds(RULE, "all 3 workers")
def test_stream_is_read_by_every_worker():
    fit(*trainable(), DataLoader(Stream(32), 8, num_workers=3))  # here


@finds(RULE, "dataset.generator")
def test_datasets_own_generator():
    dataset = Noisy(lambda self, _: torch.rand((), generator=self.generator).item())
    fit(*trainable(), DataLoader(dataset, 8, num_workers=2))  # here


@finds(RULE, "numpy.random")
def test_constant_seed_for_every_worker():
    dataset = Noisy(lambda *_: np.random.rand())
    options = {"num_workers": 2, "worker_init_fn": lambda _: np.random.seed(0)}
    fit(*trainable(), DataLoader(dataset, 8, **options))  # here


@passes(RULE)
def test_real_duplicates_and_sound_seeds():
    model, optimizer = trainable()
    for dataset in (
        Stream(64, is_sharded=True),
        Stream(64, is_sharded=True, distinct=1),
        Noisy(lambda *_: np.random.rand() + random.random()),
        Noisy(lambda self, i: torch.rand((), generator=self.generator.manual_seed(i)).item()),
    ):
        fit(model, optimizer, DataLoader(dataset, 8, num_workers=2))


@finds(RULE, "numpy.random in every epoch")
def test_workers_are_seeded_by_their_id_alone():
    class Noisy(torch.utils.data.Dataset):
        def __len__(self):
            return 16

        def __getitem__(self, index):
            return torch.full((4,), np.random.rand()), torch.ones(1)

    model, optimizer = trainable()
    noisy = DataLoader(Noisy(), 4, num_workers=1, worker_init_fn=np.random.seed)  # here
    for _ in range(2):
        fit(model, optimizer, noisy)
