"""Records how many collectives each process group has enqueued and completed, in a stall.

NCCL returns as soon as a collective is enqueued, so the line at which a rank blocks does not show
which collective it waits for. This probe also starts the stall listener.
"""

import pickle

import torch.distributed as dist

from ....traces.records.events import GroupProgress, InitProcessGroup, LoaderPass
from ...schedule import is_due
from ...torch_compat import FLIGHT_RECORDER_DUMPS
from ...tracking.job import Job
from ...tracking.patching import Probe


def install(job: Job, probe: Probe) -> None:
    def record_progress() -> None:
        if not dist.is_available() or not dist.is_initialized():
            return
        for backend, dump in FLIGHT_RECORDER_DUMPS.items():
            # The flight recorder's counters alone, without its entries or their stacks.
            for group, counts in pickle.loads(dump(False, False, False))["pg_status"].items():
                enqueued = int(counts["last_enqueued_collective"])
                completed = int(counts["last_completed_collective"])
                # A backend's number for a group matches its name only if there is one group.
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
