import torch
import torch.distributed as dist
from harness import parallel
from harness.expect import does_not_check, finds, passes
from harness.models import batches, clip, mse
from harness.ranks import fsdp_on_cpu, on_ranks
from torch.nn.utils import clip_grad_norm_, clip_grads_with_norm_

RULE = "distributed/local-norm"


@finds(RULE, "rank 0 found a norm", "rank 1 found a norm")
@on_ranks()
def test_torchs_clip_under_fsdp1(rank):
    job = parallel.fsdp1(0.01)
    for x, y in batches(6):
        job.optimizer.zero_grad()
        mse(job.model(x + rank), y).backward()
        clip_grad_norm_(job.model.parameters(), 0.1)  # here
        job.optimizer.step()


@passes(RULE)
@on_ranks()
def test_the_norm_is_reduced_first(rank):
    job = parallel.fsdp1(0.01)
    for x, y in batches(6):
        job.optimizer.zero_grad()
        job.backward(x + rank, y)
        square = torch.stack([p.grad.square().sum() for p in job.model.parameters()]).sum()
        dist.all_reduce(square)
        clip_grads_with_norm_(list(job.model.parameters()), 0.1, square.sqrt())
        job.optimizer.step()


@fsdp_on_cpu
@does_not_check(RULE, "no plain shard")
@on_ranks()
def test_dtensors_reduce_their_own_norm(rank):
    job = parallel.fsdp2(0.01)
    for x, y in batches(6):
        job.optimizer.zero_grad()
        job.backward(x + rank, y)
        clip(job.model)
        job.optimizer.step()
