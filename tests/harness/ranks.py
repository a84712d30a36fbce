"""Runs a test's program on several gloo ranks, each a fork."""

import functools
import multiprocessing
import os
import sys
from datetime import timedelta

import torch
import torch.distributed as dist


def on_ranks(count=2, hangs=False):
    """The program is called with its rank. Models start alike, since every rank has seed 0."""

    def decorate(program):
        def rank_main(rank):
            os.environ.update(GLOO_SOCKET_IFNAME="lo", RANK=str(rank), WORLD_SIZE=str(count))
            store = f"file://{os.path.abspath('store')}"
            dist.init_process_group("gloo", store, rank=rank, world_size=count)
            if hangs:
                dist.barrier()  # so that a slow start is not taken for the hang
                dist.distributed_c10d._set_pg_timeout(timedelta(seconds=4))
            program(rank)
            if not hangs:
                dist.barrier()

        @functools.wraps(program)
        def launch():
            fork = multiprocessing.get_context("fork")
            ranks = [fork.Process(target=rank_main, args=(rank,)) for rank in range(count)]
            for process in ranks:
                process.start()
            for process in ranks:
                process.join()
            sys.exit(any(process.exitcode for process in ranks))

        return launch

    return decorate


def replicate(model, **options):
    """From here on, each rank draws its own data."""
    wrapper = torch.nn.parallel.DistributedDataParallel(model, **options)
    torch.manual_seed(1 + dist.get_rank())
    return wrapper
