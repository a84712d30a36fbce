"""NCCL ranks. Two share a GPU where there is only one."""

import contextlib
import os
import signal
import time

import pytest
import torch
import torch.distributed as dist
from harness.commands import TORCHRUN, as_json, places, tracerec, write
from harness.expect import does_not_check, finds, is_unchanged
from harness.models import adam, device_batches, fit, mlp, mse, sgd, show
from harness.ranks import TIME_LIMIT, on_ranks, replicate
from tracerec.traces.records.events import Collective, GroupProgress
from tracerec.traces.sources.trace import Trace

EVERY_DEVICE = max(2, torch.cuda.device_count())


@is_unchanged
@on_ranks(EVERY_DEVICE)
def test_data_parallel(rank):
    model = replicate(mlp(norm=True).cuda())
    fit(model, adam(model, fused=True), device_batches(8))
    if rank == 0:
        show(model)


@is_unchanged
@on_ranks()
def test_fully_sharded(rank):
    from torch.distributed.fsdp import fully_shard

    model = mlp(outputs=2).cuda()
    for part in (model.body, model.head, model):
        fully_shard(part)
    fit(model, adam(model), [(x, y.expand(8, 2)) for x, y in device_batches(8)])
    if rank == 0:
        show(model)


@is_unchanged
@on_ranks()
def test_every_kind_of_collective(rank):
    model = replicate(mlp().cuda())
    fit(model, sgd(model), device_batches(3))
    mine, gathered = torch.arange(4.0).cuda() + rank, torch.empty(8).cuda()
    dist.all_gather_into_tensor(gathered, mine)
    dist.reduce_scatter_tensor(mine, gathered)
    dist.all_to_all_single(gathered, gathered.clone())
    dist.all_reduce(mine, async_op=True).wait()
    pair = [dist.P2POp(dist.isend, mine, 1 - rank), dist.P2POp(dist.irecv, gathered[:4], 1 - rank)]
    for work in dist.batch_isend_irecv(pair):
        work.wait()
    objects = [None, None]
    dist.all_gather_object(objects, rank)
    if rank == 0:
        print(mine.tolist(), gathered.tolist(), objects)


@finds("distributed/unsynced-step")
@on_ranks(EVERY_DEVICE)
def test_the_wrapper_is_bypassed(rank):
    model = replicate(mlp().cuda())
    optimizer = sgd(model)
    for x, y in device_batches(20):
        optimizer.zero_grad()
        mse(model.module(x), y).backward()  # here
        optimizer.step()  # here


@does_not_check("optimizer/scheduler-order", "a learning rate on a device was not read")
@on_ranks()
def test_a_rate_that_one_rank_could_not_read(rank):
    model = replicate(mlp().cuda())
    optimizer = adam(model, lr=torch.tensor(0.01, device="cuda"), fused=True)
    fit(model, optimizer, device_batches(3))
    torch.optim.lr_scheduler.StepLR(optimizer, 1).step()
    profile = torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU])
    with profile if rank == 0 else contextlib.nullcontext():
        fit(model, optimizer, device_batches(3))
    fit(model, optimizer, device_batches(3))


def validates_alone(rank, wait):
    """Rank 0 stays busy, so nothing stalls, until the launcher ends it after rank 1's abort."""
    model = replicate(mlp().cuda())
    fit(model, sgd(model), device_batches(4))
    if rank == 1:
        return wait()
    for x, _ in device_batches(10 * (TIME_LIMIT + 2)):
        with torch.no_grad():
            model.module(x)
        time.sleep(0.1)
    return os.kill(os.getpid(), signal.SIGTERM)


@on_ranks(hangs=True)
def waits_at_a_barrier(rank):
    validates_alone(rank, dist.barrier)


@on_ranks(hangs=True)
def waits_at_a_later_line(rank):
    def wait():
        dist.all_reduce(value := torch.ones(4, device="cuda"))
        value.sum().item()

    validates_alone(rank, wait)


@pytest.mark.parametrize("program", [waits_at_a_barrier, waits_at_a_later_line])
def test_the_watchdog_aborts_the_rank_that_waited(recorder, tmp_path, program):
    report = recorder.call(program, tmp_path).report
    (finding,) = report.findings
    assert finding.message.startswith("rank 0 never arrived")
    assert report.explained["run/crashed"] == finding.rule == "distributed/collective-mismatch"


def test_a_hang_under_torchrun(tmp_path):
    line = write(
        tmp_path,
        """
        import contextlib
import os
        import torch

        rank = int(os.environ["RANK"])
        os.environ.update(NCCL_HOSTID=f"host-{rank}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
        torch.cuda.set_device(rank % torch.cuda.device_count())
        torch.distributed.init_process_group("nccl")
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(64, 64).cuda())
        optimizer = torch.optim.Adam(model.parameters())
        for step in range(9):
            optimizer.zero_grad()
            (loss := model(torch.randn(8, 64, device="cuda")).square().mean()).backward()
            optimizer.step()
            if step == 4 and rank == 0:
                torch.distributed.broadcast(loss.detach(), 1)  # here
            loss.item()
        """,
    )
    result = tracerec(tmp_path, "run", "--timeout=30", "--", *TORCHRUN, "train.py")
    assert result.returncode == 124, result.stderr
    report = as_json(tmp_path, "analyze")
    assert places(report) == [("distributed/collective-mismatch", "train.py", line)]
    recorded = [e for s in Trace([tmp_path / "trace.zst"]).streams for _, e in s.events()]
    assert sum(isinstance(e, Collective) and e.operation == "allreduce" for e in recorded) >= 10
    assert any(isinstance(e, GroupProgress) and e.enqueued > e.completed for e in recorded)
