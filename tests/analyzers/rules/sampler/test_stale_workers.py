import torch
from harness.expect import finds, passes
from harness.models import fit, trainable
from torch.utils.data import DataLoader, Dataset

RULE = "sampler/stale-workers"


class Scale:
    factor = 1.0

    def __call__(self, row):
        return row * self.factor


class Rows(Dataset):
    def __init__(self):
        self.transform, self.reads, self.label = Scale(), 0, "first"
        self.transform.factor = 1.0

    def __len__(self):
        return 16

    def __getitem__(self, index):
        self.reads += 1
        return self.transform(torch.full((4,), index / 16)), torch.ones(1)


@finds(RULE, "dataset.transform.factor", count=2)
def test_a_transform_is_changed_each_epoch():
    (model, optimizer), dataset = trainable(), Rows()
    loader = DataLoader(dataset, 4, num_workers=1, persistent_workers=True)  # here
    for epoch in range(3):
        dataset.transform.factor = 1 + epoch / 4
        fit(model, optimizer, loader)


@passes(RULE)
def test_attributes_that_the_workers_do_not_need():
    (model, optimizer), dataset = trainable(), Rows()
    loader = DataLoader(dataset, 4, num_workers=1, persistent_workers=True)
    for epoch in range(3):
        dataset.label = f"epoch {epoch}"
        dataset[0]
        fit(model, optimizer, loader)
