import torch
import torch.distributed as dist
from harness.expect import finds, passes
from harness.models import batches, mse, trainable
from harness.ranks import on_ranks

RULE = "distributed/used-before-wait"


@finds(RULE, "all_reduce", "wait()")
@on_ranks()
def test_the_step_follows_at_once(rank):
    model, optimizer = trainable()
    for x, y in batches(6):
        optimizer.zero_grad()
        mse(model(x + rank), y).backward()
        for parameter in model.parameters():
            dist.all_reduce(parameter.grad, async_op=True)
        optimizer.step()  # here


@finds(RULE, "all_gather")
@on_ranks()
def test_a_metric_is_read_and_only_then_waited_for(rank):
    model, optimizer = trainable()
    for x, y in batches(6):
        optimizer.zero_grad()
        (loss := mse(model(x), y)).backward()
        optimizer.step()
        losses = [torch.zeros(()), torch.zeros(())]
        work = dist.all_gather(losses, loss.detach(), async_op=True)
        torch.stack(losses).mean()  # here
        work.wait()


@passes(RULE)
@on_ranks()
def test_slices_of_one_buffer_and_other_ways_to_wait(rank):
    model, optimizer = trainable()
    buffer = torch.zeros(8)
    for x, y in batches(6):
        optimizer.zero_grad()
        mse(model(x), y).backward()
        optimizer.step()
        first = dist.all_reduce(buffer[:4], async_op=True)
        buffer[4:].fill_(1)
        torch.empty_like(buffer.view(2, 4))
        first.get_future().wait()
        buffer.sum()
        dist.all_reduce(buffer, async_op=True)
        dist.barrier()
        buffer.zero_()
