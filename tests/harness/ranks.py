"""Runs a test's program on several ranks, each a fork."""

import functools
import importlib
import multiprocessing
import os
import sys
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from harness import devices
from harness.commands import free_port

# The seconds after which a collective gives up, in a program that hangs.
# In torch 2.6, gloo keeps the limit that it began with, which must allow for a slow start.
TIME_LIMIT = 20 if torch.__version__ < "2.9" else 4

fsdp_on_cpu = pytest.mark.skipif(
    not hasattr(torch.cpu.Stream, "record_event"), reason="this torch's FSDP2 needs a GPU"
)


def on_ranks(count=2, hangs=False, start=None, environment=lambda rank: {}):
    """The program is called with its rank. Models start alike, since every rank has seed 0.

    `start(count)` replaces `init_process_group`, and finds its settings in the environment.
    """

    def decorate(program):
        def rank_main(rank, port):
            os.environ.update(GLOO_SOCKET_IFNAME="lo", RANK=str(rank), WORLD_SIZE=str(count))
            os.environ.update(environment(rank), MASTER_ADDR="127.0.0.1", MASTER_PORT=port)
            store = f"file://{os.path.abspath('store')}"
            backend = take_device(rank)
            limit = timedelta(seconds=20 if hangs else 300)
            stdout = os.dup(1)
            os.dup2(2, 1)  # some versions of gloo greet on stdout
            if start is None:
                dist.init_process_group(backend, store, limit, rank=rank, world_size=count)
            else:
                start(count)
            os.dup2(stdout, 1)
            if hangs:
                dist.barrier()  # so that a slow start is not taken for the hang
                dist.distributed_c10d._set_pg_timeout(timedelta(seconds=TIME_LIMIT))
            program(rank)
            if not hangs:
                dist.barrier()

        @functools.wraps(program)
        def launch():
            fork = multiprocessing.get_context("fork")
            port = str(free_port())
            ranks = [fork.Process(target=rank_main, args=(rank, port)) for rank in range(count)]
            for process in ranks:
                process.start()
            for process in ranks:
                process.join()
            sys.exit(any(process.exitcode for process in ranks))

        return launch

    return decorate


def take_device(rank):
    """Prepare a rank for the tests' device, and return the backend that it should use."""
    if devices.IS_STAND_IN:
        importlib.import_module("standin.collectives").install()
    if devices.DEVICE != "cuda":
        return "gloo"
    # NCCL lets ranks share a GPU if it takes them for different hosts.
    os.environ.update(NCCL_HOSTID=f"host-{rank}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
    torch.cuda.set_device(rank % torch.cuda.device_count())
    return "nccl"


def replicate(model, **options):
    """From here on, each rank draws its own data."""
    wrapper = torch.nn.parallel.DistributedDataParallel(model, **options)
    torch.manual_seed(1 + dist.get_rank())
    return wrapper
