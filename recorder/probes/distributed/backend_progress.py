"""In a stall, how far each process group's backend has got.

NCCL returns as soon as a collective is enqueued, so where a rank blocks does not show that.
"""

import pickle

import torch
import torch.distributed as dist

from ....traces.records.events import GroupProgress, InitProcessGroup, LoaderPass
from ...schedule import is_due
from ...tracking.job import Job
from ...tracking.patching import Probe

_DUMPS = {"gloo": "_dump_fr_trace", "nccl": "_dump_nccl_trace"}


def install(job: Job, probe: Probe) -> None:
    def record_progress() -> None:
        if not dist.is_available() or not dist.is_initialized():
            return
        for backend, name in _DUMPS.items():
            if dump := getattr(torch._C._distributed_c10d, name, None):
                # The flight recorder's counters alone, without its entries or their stacks.
                for group, counts in pickle.loads(dump(False, False, False))["pg_status"].items():
                    enqueued = int(counts["last_enqueued_collective"])
                    completed = int(counts["last_completed_collective"])
                    # Each backend numbers its own groups, which matches their names only for one.
                    label = str(group) if dist.get_pg_count() == 1 else f"{backend} {group}"
                    job.writer.emit(GroupProgress(label, enqueued, completed))

    def listen_if_due() -> None:
        if is_due(job.steps.step):
            listener.start()

    listener = job.stall_listener
    probe.after_calls(lambda call: listener.start(), InitProcessGroup, LoaderPass)
    job.steps.listeners.append((probe.name, listen_if_due))
    job.after_fetch.append(
        (probe.name, lambda batches: listener.start(even_if_single_threaded=True))
    )
    listener.on_stall.append((probe.name, record_progress))
