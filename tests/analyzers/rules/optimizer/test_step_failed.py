import pytest
import torch
from harness.expect import finds, notes, passes
from harness.models import batch, fit, mlp, mse
from torch import nn

RULE = "optimizer/step-failed"


@finds(RULE, "0.weight [2, 1, 3]", "group 0", crashes=True)
def test_matrix_optimizer_meets_a_convolution():
    class Whitening(torch.optim.Optimizer):
        @torch.no_grad()
        def step(self):
            for parameter in self.param_groups[0]["params"]:
                if parameter.dim() > 1:
                    parameter -= parameter.grad.mm(parameter.grad.mT).mean()  # here

    model = nn.Sequential(nn.Conv1d(1, 2, 3), nn.Flatten(), nn.Linear(4, 1))
    optimizer = Whitening(list(model.parameters())[::-1], {})
    model(torch.randn(8, 1, 4)).sum().backward()
    optimizer.step()


@finds(RULE, "1.weight [9, 4]", "sparse", crashes=True)
def test_adam_meets_a_sparse_gradient():
    model = nn.ModuleList([nn.Linear(4, 1), nn.Embedding(9, 4, sparse=True)])
    optimizer = torch.optim.Adam(model.parameters())
    model[0](model[1](torch.arange(3))).sum().backward()
    optimizer.step()  # here


@finds("run/crashed", "ZeroDivisionError", crashes=True)
def test_an_error_in_the_closure_is_not_the_optimizers():
    model = mlp()
    torch.optim.LBFGS(model.parameters()).step(lambda: 1 / 0)  # here


@notes(RULE, "caught")
def test_the_job_falls_back_on_another_optimizer():
    model, (x, y) = mlp(), batch()
    mse(model(x), y).backward()
    with pytest.raises(RuntimeError):
        torch.optim.SparseAdam(model.parameters()).step()  # here
    fit(model, torch.optim.Adam(model.parameters()))


@passes(RULE)
def test_steps_that_succeed():
    model = mlp()
    fit(model, torch.optim.Adafactor(model.parameters()))
