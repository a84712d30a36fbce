"""Lesser differences, a line each."""

import gc
import sys
import weakref

import torch
from torch.utils.data import DataLoader


def report(name, check):
    try:
        print(name, check())
    except BaseException as error:
        print(name, type(error).__name__, str(error)[:60])


def compiled_clip():
    weight = torch.ones(2, requires_grad=True)
    weight.sum().backward()
    torch.compile(torch.nn.utils.clip_grad_value_, backend="eager", fullgraph=True)([weight], 0.1)
    return weight.grad


def indices_freed():
    order = torch.arange(12)
    storage = weakref.ref(order.untyped_storage())
    batches = iter(DataLoader(torch.ones(12), sampler=order.split(1), batch_size=None))
    for _ in range(3):
        next(batches)
    del order, batches
    gc.collect()
    return storage() is None


def length_calls():
    calls = []

    class Data:
        def __len__(self):
            calls.append(1)
            return 4

        def __getitem__(self, index):
            return index

    list(DataLoader(Data(), shuffle=True))
    return len(calls)


def exit_as_attribute():
    class App:
        stop = sys.exit

    App().stop(3)


torch.nn.Linear(2, 2)(torch.ones(2))  # opens a window
report(
    "printed grad_fn",
    lambda: type(torch.ones(2, 3, requires_grad=True).t().reshape(3, 2, 1).grad_fn).__name__,
)
report("bad quantile", lambda: torch.ones(5).quantile(torch.tensor([1.5])))
for check in (indices_freed, length_calls, exit_as_attribute, compiled_clip):
    report(check.__name__, check)
