import itertools

import torch
import torch.distributed as dist
from harness.expect import finds, passes
from harness.models import batches, fit, loader, mlp, mse, sgd
from harness.ranks import on_ranks, replicate
from torch.distributed.algorithms.join import Join

RULE = "distributed/uneven-steps"


@finds(RULE, "rank 0 ran out of batches after 5 steps", crashes=True)
@on_ranks(hangs=True)
def test_uneven_data(rank):
    model = replicate(mlp())
    optimizer = sgd(model)
    for x, y in loader(5 + rank):  # here
        optimizer.zero_grad()
        mse(model(x), y).backward()
        optimizer.step()
    dist.all_reduce(torch.ones(1))


@finds(RULE, "rank 1 left the loop", crashes=True)
@on_ranks(hangs=True)
def test_one_rank_stops_early_and_exits(rank):
    model = replicate(mlp())
    optimizer = sgd(model)
    for step, (x, y) in enumerate(batches()):
        optimizer.zero_grad()
        mse(model(x), y).backward()
        optimizer.step()
        if (rank, step) == (1, 6):  # here
            break


@finds(RULE, "skipped a backward", "no backward followed", crashes=True)
@on_ranks(hangs=True)
def test_one_rank_skips_a_batch(rank):
    model = replicate(mlp())
    optimizer = sgd(model)
    for step, (x, y) in enumerate(batches()):
        loss = mse(model(x), y)
        if (rank, step) != (0, 3):  # here
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
    dist.barrier()


@passes(RULE)
@on_ranks()
def test_join(rank):
    model = replicate(mlp(norm=True))
    with Join([model]):
        fit(model, sgd(model), batches(5 + 15 * rank))


@finds(RULE, "rank 1 skipped a backward after 2 steps", crashes=True, step=2)
@on_ranks(hangs=True)
def test_the_hang_comes_epochs_after_an_early_return(rank):
    def train_step(x, y, number):
        if x.isnan().any():
            raise ValueError
        if (rank, number) == (1, 2):  # here
            return
        optimizer.zero_grad()
        mse(model(x), y).backward()
        optimizer.step()

    model, data, numbers = replicate(mlp()), loader(), itertools.count()
    optimizer = sgd(model)
    for _ in range(3):
        for x, y in data:
            train_step(x, y, next(numbers))


@finds(RULE, "rank 0 left the loop after 12 steps", crashes=True, step=12)
@on_ranks(hangs=True)
def test_one_rank_stops_between_epochs(rank):
    model, data = replicate(mlp()), loader()
    optimizer = sgd(model)
    for epoch in range(4):
        fit(model, optimizer, data)
        if epoch == 1 + 2 * rank:  # here
            break
    dist.all_reduce(torch.ones(1))
