"""Programs and event streams whose HTML reports the tests read."""

import math
from datetime import timedelta

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, TensorDataset
from tracerec.traces.records import definitions, events

from harness.models import adam, batch, batches, clip, mlp, mse, trainable
from harness.ranks import on_ranks, replicate
from harness.streams import line

FORWARD, BACKWARD, STEP, REDUCE = 10, 11, 12, 13
START = 1_700_000_000_000_000


def training(
    steps,
    rank=None,
    ranks=1024,
    loss=lambda step: 1.0,
    micro_batches=1,
    slow=None,
    drifting=None,
    start=START,
):
    """Each call takes a millisecond. The `slow` rank's forward takes four, and the others wait."""
    yield from (*line(FORWARD, "model(x)"), *line(BACKWARD, "loss.backward()"))
    yield from (*line(STEP, "optimizer.step()"), definitions.Optimizer(1, 0, "SGD"))
    yield definitions.Process(100 + (rank or 0), 1, "host", (), "3.11", start, ())
    yield events.Clock(now := start)
    if rank is not None:
        yield from (
            definitions.ProcessGroup(1, "0", "gloo", tuple(range(ranks))),
            events.Rank(rank, ranks),
        )
    reduce = [
        events.Collective(BACKWARD, 1, "allreduce", ((4,),), "float32", None, True),
        events.Return(),
    ]
    for step in range(steps):
        for _ in range(micro_batches):
            yield events.Forward(FORWARD, 0, True, True, 0)
            yield from (
                events.Clock(now := now + (4000 if rank == slow is not None else 1000)),
                events.Return(),
            )
            yield events.Backward(BACKWARD, True, False, False, False, True)
            yield from (events.Scalar(0, events.LOSS, loss(step)), *reduce * (rank is not None))
            yield from (
                events.Clock(now := now + (1000 if slow in (None, rank) else 4000)),
                events.Return(),
            )
        yield from (events.Step(STEP, 1, False), events.LearningRates(1, (1 / (1 + step),)))
        yield from (events.Clock(now := now + 1000), events.Return(), events.StepEnd(step + 1))
        if events.is_scheduled(step + 1):
            digest = -step if rank == drifting and step > 60 else step
            yield events.Values(0, events.WEIGHTS, (0,), (digest,), (), ())


def with_nan(step):
    return math.nan if 70 <= step < 80 else 1 / (1 + step)


@on_ranks(2)
def two_faults(rank):
    model, optimizer = trainable()
    model = replicate(model)
    for step, (x, y) in enumerate(batches(60)):
        if step != 20:
            optimizer.zero_grad()
        loss = mse(model(x), y) * (torch.inf if step == 45 else 1)
        loss.backward()
        optimizer.step()


def scheduler_stepped_per_batch():
    optimizer = adam(model := mlp())
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 3)
    loader = DataLoader(TensorDataset(*batch(160)), 8, shuffle=True)
    for _ in range(6):
        for x, y in loader:
            optimizer.zero_grad()
            mse(model(x), y).backward()
            clip(model, 1.0)
            optimizer.step()
            scheduler.step()


def two_losses():
    model, optimizer = trainable()
    for x, y in batches(3):
        output = model(x)
        first, second = mse(output, y), output.abs().mean()
        optimizer.zero_grad()
        first.backward(retain_graph=True)
        optimizer.step()
        second.backward()


def a_line_for_each_loss():
    (one, first), (other, second) = trainable(), trainable()
    other.requires_grad_(False)
    list(other.parameters())[-1].requires_grad_()
    for x, y in batches(30):
        first.zero_grad()
        mse(one(x), y).backward()
        first.step()
        second.zero_grad()
        (100 + mse(other(x), y)).backward()
        second.step()


def running_total():
    """`tests/cli/reports/stand-in.zst` is a scrubbed recording of this on the GPU stand-in."""
    model, optimizer = trainable()
    total = 0
    for x, y in batches(40):
        optimizer.zero_grad()
        output = model(x)
        mse(output, y).backward()
        total += (output.mean() * torch.rand(1 << 20)).exp().mean()
        optimizer.step()


@on_ranks(2, start=lambda count: dist.init_process_group("gloo", timeout=timedelta(seconds=3)))
def one_rank_skips(rank):
    model, optimizer = trainable()
    model = replicate(model)
    for step, (x, y) in enumerate(batches(10)):
        optimizer.zero_grad()
        loss = mse(model(x), y)
        if (rank, step) == (1, 2):
            continue
        loss.backward()
        optimizer.step()
    dist.barrier()
