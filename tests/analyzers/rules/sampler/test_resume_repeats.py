import itertools
import os

import torch
from harness.expect import finds, passes
from harness.models import batch, fit, trainable
from torch.utils.data import DataLoader, TensorDataset

RULE = "sampler/resume-repeats"


def rows(count=96):
    return TensorDataset(*batch(count))


def resumed(dataset):
    model, optimizer = trainable()
    position = 0
    if os.path.exists("last.pt"):
        saved = torch.load("last.pt")
        model.load_state_dict(saved["model"])
        position = saved["position"]
    generator = torch.Generator().manual_seed(0)
    return model, optimizer, DataLoader(dataset, 8, True, generator=generator), position


@finds(RULE, "5 batches")
def test_epoch_starts_over():
    dataset = rows()
    for _ in range(2):
        model, optimizer, batches, _ = resumed(dataset)
        for position, pair in enumerate(batches, 1):  # here
            fit(model, optimizer, [pair])
            if position == 5:
                torch.save({"model": model.state_dict(), "position": position}, "last.pt")
                break


@finds(RULE)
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


@passes(RULE)
def test_batches_are_skipped_on_resuming():
    dataset = rows()
    for _ in range(2):
        model, optimizer, batches, done = resumed(dataset)
        fit(model, optimizer, itertools.islice(batches, done, done + 5))
        torch.save({"model": model.state_dict(), "position": done + 5}, "last.pt")


@passes(RULE)
def test_resuming_at_an_epoch_boundary():
    dataset = rows()
    for _ in range(2):
        model, optimizer, batches, _ = resumed(dataset)
        fit(model, optimizer, batches)
        torch.save({"model": model.state_dict(), "position": 0}, "last.pt")
