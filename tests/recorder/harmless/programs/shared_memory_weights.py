"""Weights in multiprocessing.shared_memory, closed after their last use. The job must exit 0."""

from multiprocessing import shared_memory

import numpy
import torch

block = shared_memory.SharedMemory(create=True, size=4 * 256 * 256)
model = torch.nn.Linear(256, 256)
model.weight.data = torch.from_numpy(numpy.ndarray((256, 256), numpy.float32, block.buf))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for _ in range(3):
    model(torch.ones(256)).sum().backward()
    optimizer.step()
    optimizer.zero_grad()
block.close()
block.unlink()
print("finished", flush=True)
