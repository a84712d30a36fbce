"""Common ways to ask what a function takes. None follows __wrapped__."""

import inspect

import torch
from torch.optim import lr_scheduler

print("weights_only known:", "weights_only" in torch.load.__code__.co_varnames)
print("load has keyword defaults:", torch.load.__kwdefaults__ is not None)
print(
    "plateau takes metrics:",
    "metrics" in inspect.getfullargspec(lr_scheduler.ReduceLROnPlateau.step).args,
)
print(
    "loader takes num_workers:",
    "num_workers" in inspect.getfullargspec(torch.utils.data.DataLoader).args,
)

# A config is filtered down to what the class accepts.
config = {"gamma": 0.5, "total_iters": 3, "factor": 0.9, "unrelated": 1}
accepted = inspect.getfullargspec(lr_scheduler.ConstantLR.__init__).args
optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=1.0)
lr_scheduler.ConstantLR(optimizer, **{k: v for k, v in config.items() if k in accepted})
print("learning rate:", optimizer.param_groups[0]["lr"])
