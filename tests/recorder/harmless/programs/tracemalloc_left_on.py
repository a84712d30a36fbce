"""Memory climbs during a short training phase, and what follows never calls torch."""

import _tracemalloc
import time

import torch

model, kept = torch.nn.Linear(2, 2), []
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for _ in range(10):
    model(torch.ones(2)).sum().backward()
    optimizer.step()
    optimizer.zero_grad()
    kept.append(torch.ones(2**20))  # a replay buffer or a feature cache
deadline = time.process_time() + 30  # only stops a hang
while _tracemalloc.is_tracing() and time.process_time() < deadline:
    pass
print("tracemalloc is on:", _tracemalloc.is_tracing())
