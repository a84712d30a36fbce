import pytest
import torch
import torch.distributed as dist
from harness.devices import DEVICE_TYPE
from harness.expect import does_not_check, finds, passes
from harness.models import adam, batches, clip, fit, mlp, mse, sgd
from harness.ranks import on_ranks, replicate
from torch.distributed.device_mesh import init_device_mesh

RULE = "distributed/replica-drift"


@finds(RULE, "learning rates differ")
@on_ranks()
def test_scheduler_steps_on_one_rank(rank):
    model = replicate(mlp())
    optimizer = sgd(model)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    for _ in range(4):
        fit(model, optimizer)
        if rank == 0:
            scheduler.step()  # here


@finds(RULE, "rank 0 loaded weights", "body.weight")
@on_ranks()
def test_checkpoint_loaded_on_one_rank(rank):
    model = replicate(mlp())
    if rank == 0:
        model.module.load_state_dict(mlp().state_dict())  # here
    fit(model, sgd(model))


@finds(RULE, "head.weight")
@on_ranks()
def test_hand_written_replicas_start_apart(rank):
    torch.manual_seed(rank)
    model = mlp()
    optimizer = sgd(model)
    for x, y in batches():
        optimizer.zero_grad()
        mse(model(x), y).backward()
        for parameter in model.parameters():
            dist.all_reduce(parameter.grad)
        optimizer.step()  # here


@finds(RULE, "at step 32 they were equal", step=64)
@on_ranks()
def test_noise_from_each_ranks_own_generator_begins_late(rank):
    model = replicate(mlp())
    optimizer = sgd(model)
    for step, (x, y) in enumerate(batches(70)):
        optimizer.zero_grad()
        mse(model(x), y).backward()
        for parameter in model.parameters() if step > 40 else ():
            parameter.grad += 0.01 * torch.randn_like(parameter)
        optimizer.step()  # here


@passes(RULE)
@on_ranks()
def test_per_rank_buffers_and_a_sharded_optimizer(rank):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    model = replicate(mlp(norm=True), broadcast_buffers=False)
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam, lr=0.01)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    for _ in range(3):
        fit(model, optimizer)
        scheduler.step()


@does_not_check(RULE, "no weights are replicated")
@on_ranks()
def test_shards_of_a_hand_written_tensor_parallel_layer(rank):
    data = batches()
    torch.manual_seed(rank)
    shard = mlp()
    optimizer = adam(shard)
    for x, y in data:
        optimizer.zero_grad()
        part = shard(x)
        total = part.detach().clone()
        dist.all_reduce(total)
        mse(part + (total - part).detach(), y).backward()
        dist.all_reduce(clip(shard, float("inf")))
        optimizer.step()


def drifts(rank, count):
    model = replicate(mlp())
    fit(model, sgd(model, lr=0.05 if 2 * rank < count else 0.01), batches(10))
    dist.barrier()


@on_ranks(start=lambda count: init_device_mesh(DEVICE_TYPE, (count,)))
def started_by_a_device_mesh(rank):
    drifts(rank, 2)


@on_ranks(4, environment=lambda rank: {"TORCHELASTIC_RESTART_COUNT": str(rank // 2)})
def only_one_host_counted_the_restart(rank):
    drifts(rank, 4)


@pytest.mark.parametrize("program", [started_by_a_device_mesh, only_one_host_counted_the_restart])
def test_ranks_are_compared_however_they_were_launched(recorder, tmp_path, program):
    run = recorder.call(program, tmp_path)
    assert [finding.rule for finding in run.errors_and_warnings] == [RULE], run.stderr
