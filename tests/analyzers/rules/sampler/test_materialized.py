import os
import signal

import torch
from harness.expect import finds, passes
from harness.models import fit, loader, trainable
from torch.utils.data import BatchSampler, RandomSampler, Sampler, SequentialSampler

RULE = "sampler/materialized"


@finds(RULE, "SequentialSampler of 6,000,000 items", severity="warning")
def test_listed_and_survives():
    indices = list(SequentialSampler(range(6_000_000)))  # here
    fit(*trainable())
    return indices


@finds(RULE, "SIGKILL", severity="error", crashes=True)
def test_killed_while_batches_are_listed():
    class Endless(Sampler):
        def __iter__(self):
            yield from range(5_000_000)
            os.kill(os.getpid(), signal.SIGKILL)

    return [*BatchSampler(Endless(), 64, drop_last=False)]  # here


@passes(RULE)
def test_small_list_and_len():
    sampler = RandomSampler(range(10**9), replacement=True)
    assert len(sampler) == 10**9
    list(RandomSampler(range(1000)))
    fit(*trainable(), loader())


@passes(RULE)
def test_skipped_through_without_keeping():
    ballast = torch.ones(50_000_000)
    for _ in SequentialSampler(range(3_000_000)):
        pass
    fit(*trainable(), loader())
    return ballast
