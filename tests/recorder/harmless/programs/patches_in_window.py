"""A job that looks at Tensor's methods, or replaces them, while an op window is open."""

import pickle
import threading

import torch
from torch import nn

x, model = torch.ones(2), nn.Sequential(nn.LazyLinear(2), nn.LazyBatchNorm1d())
output = model(torch.ones(3, 2))
print(x.detach.__name__, x.detach.__doc__[:30], pickle.loads(pickle.dumps(x.detach))())
print(pickle.loads(pickle.dumps(nn.Module.__call__)) is nn.Module.__call__)
print((output * 2).grad_fn._saved_other)
torch.Tensor.numpy = lambda tensor: "the job's own"


def compiles():
    print(torch.compile(lambda t: t.detach() + t.data, backend="eager", fullgraph=True)(x))


(thread := threading.Thread(target=compiles)).start()
thread.join()
for _ in range(5):
    model(torch.ones(3, 2)).sum().backward()
print(x.numpy())
