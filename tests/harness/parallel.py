"""One small model under each style of parallelism, behind one interface."""

import importlib
import os
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh

from harness.devices import DEVICE_TYPE
from harness.models import mlp, mse


class Job(NamedTuple):
    """`backward(x, y)` runs a forward and a backward. This rank reads `shard` of `shards`."""

    model: nn.Module
    optimizer: torch.optim.Optimizer
    backward: Callable
    shard: int
    shards: int
    step: Callable | None = None  # an engine's own, which also clears the gradients


def _adam(model, lr):
    return torch.optim.Adam(model.parameters(), lr=lr, foreach=False)


def _job(model, lr, shard, shards):
    return Job(model, _adam(model, lr), lambda x, y: mse(model(x), y).backward(), shard, shards)


def _grid(*names):
    return init_device_mesh(DEVICE_TYPE, (2,) * len(names), mesh_dim_names=names)


def shard_fully(model, mesh, **options):
    from torch.distributed.fsdp import fully_shard

    fully_shard(model.body, mesh=mesh)
    return fully_shard(model, mesh=mesh, **options)


def split_layers(model, mesh):
    from torch.distributed.tensor import parallel

    plan = {"body": parallel.ColwiseParallel(), "head": parallel.RowwiseParallel()}
    return parallel.parallelize_module(model, mesh, plan)


def ddp(lr):
    return _job(nn.parallel.DistributedDataParallel(mlp()), lr, dist.get_rank(), 2)


def by_hand(lr):
    job = _job(mlp(), lr, dist.get_rank(), 2)

    def backward(x, y):
        job.backward(x, y)
        for parameter in job.model.parameters():
            dist.all_reduce(parameter.grad)

    return job._replace(backward=backward)


def fsdp2(lr):
    return _job(shard_fully(mlp(), _grid("shard")), lr, dist.get_rank(), 2)


def hybrid(lr):
    return _job(shard_fully(mlp(), _grid("replicate", "shard")), lr, dist.get_rank(), 4)


def tensor_parallel(lr):
    return _job(split_layers(mlp(), _grid("tp")), lr, 0, 1)


def fsdp2_and_tensor_parallel(lr):
    mesh = _grid("dp", "tp")
    model = shard_fully(split_layers(mlp(), mesh["tp"]), mesh["dp"])
    return _job(model, lr, mesh["dp"].get_local_rank(), 2)


def _pipeline(lr, mesh, wrap, shard, shards):
    from torch.distributed.pipelining import PipelineStage, Schedule1F1B

    number = mesh.get_local_rank()
    model = wrap(mlp(outputs=1 if number else 4))
    stage = PipelineStage(model, number, 2, torch.device(DEVICE_TYPE), group=mesh.get_group())
    schedule = Schedule1F1B(stage, 2, loss_fn=mse)

    def backward(x, y):
        schedule.step(target=y) if number else schedule.step(x)

    return Job(model, _adam(model, lr), backward, shard, shards)


def pipeline(lr):
    return _pipeline(lr, _grid("pp"), lambda model: model, 0, 1)


def pipeline_and_fsdp2(lr):
    mesh = _grid("pp", "dp")
    shard = mesh["dp"].get_local_rank()
    return _pipeline(lr, mesh["pp"], lambda model: shard_fully(model, mesh["dp"]), shard, 2)


def fsdp1(lr, **options):
    from torch.distributed.fsdp import FullyShardedDataParallel

    model = FullyShardedDataParallel(mlp(), device_id=torch.device(DEVICE_TYPE), **options)
    return _job(model, lr, dist.get_rank(), 2)


def zero(lr, stage):
    import deepspeed

    # It would compile for over a minute. The attribute `deepspeed.comm.torch` is torch itself.
    importlib.import_module("deepspeed.comm.torch").build_shm_op = lambda: None
    os.environ["LOCAL_RANK"] = str(dist.get_rank())
    model = mlp()
    optimizer = _adam(model, lr)
    config = {
        "train_micro_batch_size_per_gpu": 8,
        "zero_optimization": {
            "stage": stage,
            "reduce_bucket_size": 1000,
            "allgather_bucket_size": 1000,
        },
    }
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)

    def backward(x, y):
        engine.backward(mse(engine(x), y))

    return Job(model, optimizer, backward, dist.get_rank(), 2, engine.step)
