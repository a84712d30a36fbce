import torch
from harness.expect import finds, passes
from harness.models import batches, fit, mlp, mse, sgd
from harness.ranks import on_ranks, replicate
from torch import nn

RULE = "distributed/unused-parameters"


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.main, self.extra = mlp(), nn.Linear(4, 1)

    def forward(self, x, with_extra=False):
        return self.main(x) + self.extra(x) if with_extra else self.main(x)


@finds(RULE, "extra.weight and extra.bias", crashes=True)
@on_ranks()
def test_a_branch_is_never_used(rank):
    model = nn.parallel.DistributedDataParallel(Branches())  # here
    torch.manual_seed(rank)
    fit(model, sgd(model))


@finds(RULE, "extra.weight", crashes=True)
@on_ranks(hangs=True)
def test_a_branch_is_skipped_once_on_one_rank(rank):
    model = nn.parallel.DistributedDataParallel(Branches())  # here
    optimizer = sgd(model)
    torch.manual_seed(rank)
    for step, (x, y) in enumerate(batches()):
        optimizer.zero_grad()
        mse(model(x, with_extra=(rank, step) != (1, 5)), y).backward()
        optimizer.step()


@passes(RULE)
@on_ranks()
def test_find_unused_parameters(rank):
    model = replicate(Branches(), find_unused_parameters=True)
    optimizer = sgd(model)
    for step, (x, y) in enumerate(batches()):
        optimizer.zero_grad()
        mse(model(x, with_extra=step % 3 == rank), y).backward()
        optimizer.step()
