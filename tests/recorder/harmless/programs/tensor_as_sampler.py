"""A tensor of indices is a legal sampler. Using one must not patch torch.Tensor.__iter__."""

import weakref

import torch
from torch.utils.data import DataLoader

own, order = torch.Tensor.__iter__, torch.randperm(8)
list(DataLoader(range(8), sampler=order))
print("Tensor.__iter__ untouched:", torch.Tensor.__iter__ is own)
x = torch.ones(2)
[value.item() for value in x]
print("weak references:", weakref.getweakrefcount(x), weakref.getweakrefcount(order))
torch.utils.swap_tensors(x, torch.zeros(2))
print("swapped")
