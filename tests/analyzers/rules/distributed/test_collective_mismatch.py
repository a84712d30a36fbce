import time

import torch
import torch.distributed as dist
from harness.expect import finds, passes
from harness.models import batch, batches, fit, loader, mlp, mse, sgd
from harness.ranks import TIME_LIMIT, on_ranks, replicate

RULE = "distributed/collective-mismatch"


@finds(RULE, "rank 0 issued barrier", crashes=True)
@on_ranks(hangs=True)
def test_barrier_on_one_rank(rank):
    model = replicate(mlp())
    optimizer = sgd(model)
    for step, (x, y) in enumerate(batches()):
        optimizer.zero_grad()
        mse(model(x), y).backward()
        optimizer.step()
        if rank == 0 and step == 5:
            dist.barrier()  # here


@finds(RULE, "rank 2 issued all_reduce of float64", crashes=True)
@on_ranks(3, hangs=True)
def test_one_rank_of_three_has_another_dtype(rank):
    fit(model := replicate(mlp()), sgd(model))
    dist.all_reduce(torch.ones(64, dtype=torch.float64 if rank == 2 else torch.float32))  # here


@finds(RULE, "root", crashes=True)
@on_ranks(hangs=True)
def test_roots_differ(rank):
    dist.broadcast(values := torch.ones(3), src=1 - rank)  # here
    values.tolist()


@finds(RULE, "all_reduce of float32 [5]", crashes=True)
@on_ranks(hangs=True)
def test_asynchronous_call_blocks_much_later(rank):
    pending = []
    for step in range(300):
        if rank == 1 and step == 200:
            pending.append(dist.all_reduce(torch.ones(5), async_op=True))  # here
        pending.append(dist.all_gather([torch.ones(2)] * 2, torch.ones(2), async_op=True))
    for work in pending:
        work.wait()


@finds(RULE, "rank 0", "broadcast", crashes=True)
@on_ranks(hangs=True)
def test_one_rank_validates_through_the_wrapper(rank):
    model, data = replicate(mlp(norm=True)), loader()
    optimizer = sgd(model)
    for _ in range(2):
        fit(model.train(), optimizer, data)
        if rank == 0:
            with torch.no_grad():
                model.eval()(batch()[0])  # here
        dist.barrier()


@finds(RULE, "KeyError", crashes=True)
@on_ranks(hangs=True)
def test_barrier_in_a_handler_hides_the_exception(rank):
    model = replicate(mlp())
    optimizer = sgd(model)
    try:
        for step, pair in enumerate(batches()):
            if (rank, step) == (1, 4):
                {}["label"]  # here
            fit(model, optimizer, [pair])
    finally:
        dist.barrier()


@finds(RULE, "rank 1 never arrived", crashes=True)
@on_ranks(hangs=True)
def test_one_rank_is_held_up(rank):
    model = replicate(mlp())
    fit(model, sgd(model))
    model(batch()[0])  # here
    time.sleep((TIME_LIMIT + 2) * rank)
    raise SystemExit(1) if rank else dist.barrier()


@finds("run/crashed", "rank 1 failed", "rank 0 then", crashes=True)
@on_ranks()
def test_a_crash_is_no_mismatch(rank):
    model = replicate(mlp())
    fit(model, sgd(model))
    assert rank == 0  # here
    fit(model, sgd(model))


@passes(RULE)
@on_ranks(3)
def test_sends_subgroups_and_the_same_call_from_different_lines(rank):
    pair, value = dist.new_group([0, 2]), torch.ones(4)
    for _ in range(5):
        if rank == 1:
            dist.send(value, 0)
            dist.barrier()
            continue
        dist.all_reduce(value, group=pair)
        if rank == 0:
            dist.recv(value, 1)
        dist.barrier()
    dist.all_gather_object([None] * 3, "x" * rank)
    dist.gather(value, [value.clone() for _ in range(3)] if rank == 0 else None)
    dist.scatter(value, [value.clone() for _ in range(3)] if rank == 0 else None)


@finds(RULE, "rank 0 issued all_reduce", "can part here", crashes=True)
@on_ranks(hangs=True)
def test_a_return_passes_over_the_reduction(rank):
    def validate(count):
        if not count:  # here
            return
        dist.all_reduce(total := torch.ones(2))
        total.tolist()

    fit(model := replicate(mlp()), sgd(model))
    validate(1 - rank)


@finds(RULE, "rank 0 issued all_reduce", crashes=True)
@on_ranks(hangs=True)
def test_a_jump_that_all_ranks_take_alike(rank):
    for step in range(4):
        if step % 2:
            continue
        if rank == 0:
            dist.all_reduce(torch.ones(2))  # here
