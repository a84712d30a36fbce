import torch
import torch.distributed as dist
from harness import parallel
from harness.devices import DEVICE_TYPE
from harness.expect import does_not_check, finds, passes
from harness.models import batch, fit, loader, mlp
from harness.ranks import on_ranks
from torch.distributed.device_mesh import init_device_mesh
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

RULE = "distributed/batch-not-shared"


@finds(RULE, "rank 0 and rank 1", "different batches")
@on_ranks()
def test_a_sampler_over_the_whole_world(rank):
    job, data = parallel.tensor_parallel(0.01), TensorDataset(*batch(96))
    sampler = DistributedSampler(data)  # here
    fit(job.model, job.optimizer, DataLoader(data, 8, sampler=sampler))


@passes(RULE)
@on_ranks()
def test_one_order_on_both(rank):
    job = parallel.tensor_parallel(0.01)
    fit(job.model, job.optimizer, loader(shuffle=True))


@does_not_check(RULE, "no tensor-parallel ranks had to")
@on_ranks()
def test_one_ranks_batch_is_broadcast(rank):
    def shared(pair):
        for tensor in pair:
            dist.broadcast(tensor, 0)
        return pair

    job = parallel.tensor_parallel(0.01)
    torch.manual_seed(rank)
    fit(job.model, job.optimizer, map(shared, loader()))


@does_not_check(RULE, "no tensor-parallel ranks had to")
@on_ranks()
def test_the_plan_gathers_each_ranks_batch(rank):
    from torch.distributed.tensor import Shard
    from torch.distributed.tensor.parallel import (
        ColwiseParallel,
        RowwiseParallel,
        parallelize_module,
    )

    plan = {
        "body": ColwiseParallel(input_layouts=Shard(0)),
        "head": RowwiseParallel(output_layouts=Shard(0)),
    }
    model = parallelize_module(mlp(), init_device_mesh(DEVICE_TYPE, (2,)), plan)
    torch.manual_seed(rank)
    fit(model, torch.optim.SGD(model.parameters(), 0.01, foreach=False), loader())
