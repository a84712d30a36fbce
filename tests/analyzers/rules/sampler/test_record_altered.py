import numpy as np
import torch
from harness.expect import finds, passes
from harness.models import fit, trainable
from torch.utils.data import DataLoader, Dataset, Subset

RULE = "sampler/record-altered"


class Rows(Dataset):
    def __init__(self, rows):
        self.rows = rows

    def __len__(self):
        return len(self.rows)


def train_on(dataset, **options):
    (model, optimizer), loader = trainable(), DataLoader(dataset, 8, **options)
    for _ in range(3):
        fit(model, optimizer, loader)


@finds(RULE, "`rows`")
def test_an_array_is_scaled_in_place():
    class Scaled(Rows):
        def __getitem__(self, index):
            row = self.rows[index]
            row *= 0.9  # here
            return torch.from_numpy(row), torch.ones(1)

    train_on(Subset(Scaled(np.ones((48, 4), np.float32)), range(8, 48)), shuffle=True)


@finds(RULE, "`rows`")
def test_a_transform_in_a_persistent_worker():
    def mask(row):
        row[int(torch.randint(4, ()))] -= 1  # here
        return row

    class Masked(Rows):
        def __getitem__(self, index):
            return mask(self.rows[index]["x"]), torch.ones(1)

    rows = [{"x": torch.randn(4, device="cpu")} for _ in range(32)]
    train_on(Masked(rows), num_workers=1, persistent_workers=True)


@passes(RULE)
def test_a_cache_fills_and_reads_are_counted():
    class Cached(Rows):
        def __getitem__(self, index):
            self.reads[index] += 1
            if not self.rows[index].any():
                self.rows[index] = index / 32 + 1
            return torch.from_numpy(self.rows[index].copy()).mul_(0.9), torch.ones(1)

    dataset = Cached(np.zeros((32, 4), np.float32))
    dataset.reads = np.zeros(32)
    train_on(dataset, shuffle=True)
