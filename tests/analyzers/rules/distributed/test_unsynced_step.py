import contextlib
import gc

import torch
import torch.distributed as dist
from harness.devices import DEVICE_TYPE
from harness.expect import does_not_check, finds, passes
from harness.models import adam, batches, fit, mlp, mse, sgd
from harness.ranks import on_ranks, replicate
from torch import nn

RULE = "distributed/unsynced-step"


@finds(RULE, "bypassed", count=12)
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


@finds(RULE, "no_sync")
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


@passes(RULE)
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


@does_not_check(RULE, "average its weights")
@on_ranks()
def test_local_sgd(rank):
    model = replicate(mlp())
    optimizer = sgd(model)
    for _ in range(3):
        with model.no_sync():
            fit(model, optimizer, batches(5))
        for parameter in model.parameters():
            dist.all_reduce(parameter.data.div_(2))


@passes(RULE)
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


@does_not_check("optimizer/stale-gradient", "FSDP1")
@on_ranks()
def test_fsdp1(rank):
    from torch.distributed.fsdp import FullyShardedDataParallel

    model = FullyShardedDataParallel(
        mlp(), device_id=torch.device(DEVICE_TYPE), use_orig_params=True
    )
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


@passes("distributed/replica-drift")
@on_ranks()
def test_the_wrapper_is_deleted_and_each_rank_fine_tunes(rank):
    model = mlp()
    fit(replicate(model), adam(model))
    gc.collect()
    fit(model, adam(model), batches())


@finds(RULE, "bypassed")
@on_ranks()
def test_weights_are_exchanged_only_to_compare_them(rank):
    model = replicate(mlp())
    optimizer = adam(model)
    for x, y in batches():
        optimizer.zero_grad()
        mse(model.module(x), y).backward()  # here
        optimizer.step()
    dist.broadcast(nn.utils.parameters_to_vector(model.parameters()).detach(), 1)
