"""torch.func and the tracer, each begun while an op window is open."""

import warnings

import torch
from torch import func

warnings.simplefilter("ignore")
model, x = torch.nn.Linear(2, 2), torch.tensor([0.5, 2.0])
convolution = torch.nn.Conv1d(1, 1, 1)


def loss(z):
    return (1 - z * 2 + 1).square().sum() / 2


CASES = {
    "grad": lambda: func.grad(loss)(x),
    "jvp": lambda: func.jvp(loss, (x,), (x,)),
    "hessian": lambda: func.hessian(loss)(x),
    "per sample": lambda: func.vmap(func.grad(loss))(x),
    "functionalize": lambda: func.functionalize(loss)(x),
}
if hasattr(torch.jit, "trace"):
    CASES["function"] = lambda: torch.jit.trace(lambda z: z.tanh(), x).code
    CASES["module"] = lambda: torch.jit.trace(convolution, x[None]).code
for name in CASES:
    exec(f"model(x); print({name!r}, CASES[{name!r}]())")  # a new call site, so a new window
