"""Tabular training: a sampler yields large tensors of indices. Each must cost little Python."""

import sys

import torch
from torch.utils.data import DataLoader, TensorDataset


def python_calls(batch_size):
    data = TensorDataset(torch.randn(64 * batch_size, 1))
    batches = torch.randperm(len(data)).split(batch_size)
    calls = []
    sys.setprofile(lambda *event: calls.append(None))
    for _ in DataLoader(data, sampler=batches, batch_size=None):
        pass
    sys.setprofile(None)
    return len(calls)


print("as many calls for larger batches:", python_calls(2**9) * 1.5 > python_calls(2**14))
