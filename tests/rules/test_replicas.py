import contextlib

import torch
import torch.distributed as dist
from harness.models import adam, batches, clip, fit, mlp, mse, sgd
from harness.ranks import on_ranks, replicate
from harness.verdicts import does_not_check, finds, passes
from torch import nn

UNSYNCED = "distributed/unsynced-step"
DRIFT = "distributed/replica-drift"
UNUSED = "distributed/unused-parameters"


@finds(UNSYNCED, "bypassed", count=12)
@on_ranks()
def test_a_part_of_the_module_is_called(rank):
    model = replicate(mlp())
    optimizer, inner = sgd(model), model.module
    for x, y in batches(12):
        optimizer.zero_grad()
        loss = mse(inner.head(inner.body(x)), y)  # here
        loss.backward()
        dist.all_reduce(loss.detach())
        optimizer.step()


@finds(UNSYNCED, "no_sync")
@on_ranks()
def test_only_the_backward_leaves_no_sync(rank):
    model = replicate(mlp())
    optimizer = sgd(model)
    for x, y in batches():
        with model.no_sync():
            loss = mse(model(x), y)  # here
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()


@passes(UNSYNCED)
@on_ranks()
def test_accumulation_under_no_sync(rank):
    model = replicate(mlp(), gradient_as_bucket_view=True)
    optimizer = sgd(model)
    for i, (x, y) in enumerate(batches(24), 1):
        with model.no_sync() if i % 3 else contextlib.nullcontext():
            mse(model(x), y).backward()
        if i % 3 == 0:
            optimizer.step()
            optimizer.zero_grad()


@passes(UNSYNCED)
@on_ranks()
def test_local_sgd(rank):
    model = replicate(mlp())
    optimizer = sgd(model)
    for _ in range(3):
        with model.no_sync():
            fit(model, optimizer, batches(5))
        for parameter in model.parameters():
            dist.all_reduce(parameter.data.div_(2))


@passes(UNSYNCED)
@on_ranks()
def test_hand_written_all_reduce_under_the_wrapper(rank):
    model = replicate(mlp())
    optimizer = sgd(model)
    for x, y in batches():
        optimizer.zero_grad()
        mse(model.module(x), y).backward()
        for parameter in model.parameters():
            dist.all_reduce(parameter.grad)
        optimizer.step()


@finds(DRIFT, "learning rates differ")
@on_ranks()
def test_scheduler_steps_on_one_rank(rank):
    model = replicate(mlp())
    optimizer = sgd(model)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    for _ in range(4):
        fit(model, optimizer)
        if rank == 0:
            scheduler.step()  # here


@finds(DRIFT, "rank 0 loaded weights", "body.weight")
@on_ranks()
def test_checkpoint_loaded_on_one_rank(rank):
    model = replicate(mlp())
    if rank == 0:
        model.module.load_state_dict(mlp().state_dict())  # here
    fit(model, sgd(model))


@finds(DRIFT, "head.weight")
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


@finds(DRIFT, "at step 32 they were equal", step=64)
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


@passes(DRIFT)
@on_ranks()
def test_per_rank_buffers_and_a_sharded_optimizer(rank):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    model = replicate(mlp(norm=True), broadcast_buffers=False)
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam, lr=0.01)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    for _ in range(3):
        fit(model, optimizer)
        scheduler.step()


@does_not_check(DRIFT, "no weights are replicated")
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


@does_not_check("optimizer/stale-gradient", "FSDP1")
@on_ranks()
def test_fsdp1(rank):
    from torch.distributed.fsdp import FullyShardedDataParallel

    model = FullyShardedDataParallel(mlp(), device_id=torch.device("cpu"))
    torch.manual_seed(rank)
    fit(model, adam(model), batches())


@passes("optimizer/orphaned-parameters")
@on_ranks()
def test_zero_in_a_wrapper_that_is_no_optimizer(rank):
    class Engine:
        def __init__(self, model):
            self.parameters = list(model.parameters())
            flat = nn.utils.parameters_to_vector(self.parameters).detach()
            self.shard = flat.chunk(2)[rank].clone().requires_grad_()
            self.optimizer = torch.optim.Adam([self.shard], lr=0.01)

        def step(self):
            flat = torch.cat([parameter.grad.flatten() for parameter in self.parameters])
            dist.all_reduce(flat)
            self.shard.grad = flat.chunk(2)[rank]
            self.optimizer.step()
            shards = [torch.empty_like(self.shard) for _ in range(2)]
            dist.all_gather(shards, self.shard.detach())
            nn.utils.vector_to_parameters(torch.cat(shards), self.parameters)
            for parameter in self.parameters:
                parameter.grad = None

    engine = Engine(model := mlp(outputs=2))
    torch.manual_seed(rank)
    for x, y in batches(20):
        mse(model(x).sum(1, keepdim=True), y).backward()
        engine.step()


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.main, self.extra = mlp(), nn.Linear(4, 1)

    def forward(self, x, with_extra=False):
        return self.main(x) + self.extra(x) if with_extra else self.main(x)


@finds(UNUSED, "extra.weight and extra.bias", crashes=True)
@on_ranks()
def test_a_branch_is_never_used(rank):
    model = nn.parallel.DistributedDataParallel(Branches())  # here
    torch.manual_seed(rank)
    fit(model, sgd(model))


@finds(UNUSED, "extra.weight", crashes=True)
@on_ranks(hangs=True)
def test_a_branch_is_skipped_once_on_one_rank(rank):
    model = nn.parallel.DistributedDataParallel(Branches())  # here
    optimizer = sgd(model)
    torch.manual_seed(rank)
    for step, (x, y) in enumerate(batches()):
        optimizer.zero_grad()
        mse(model(x, with_extra=(rank, step) != (1, 5)), y).backward()
        optimizer.step()


@passes(UNUSED)
@on_ranks()
def test_find_unused_parameters(rank):
    model = replicate(Branches(), find_unused_parameters=True)
    optimizer = sgd(model)
    for step, (x, y) in enumerate(batches()):
        optimizer.zero_grad()
        mse(model(x, with_extra=step % 3 == rank), y).backward()
        optimizer.step()
