"""Records how many collectives each process group has enqueued and completed, in a stall.

NCCL returns as soon as a collective is enqueued, so the line at which a rank blocks does not show
which collective it waits for. This probe also starts the stall listener.
"""

import pickle

import torch.distributed as dist

from ....traces.records.events import GroupProgress, InitProcessGroup, LoaderPass
from ...core import notices
from ...core.guard import Recorder
from ...process.stall_listener import StallListener
from ...schedule import is_due
from ...torch_compat import FLIGHT_RECORDER_DUMPS
from ...tracking.patching import Probe
from ...tracking.planner import Phase


def install(probe: Probe, recorder: Recorder, stall_listener: StallListener) -> None:
    def record_progress(notice: notices.Stalled) -> None:
        if not dist.is_available() or not dist.is_initialized():
            return
        for backend, dump in FLIGHT_RECORDER_DUMPS.items():
            # The flight recorder's counters alone, without its entries or their stacks.
            for group, counts in pickle.loads(dump(False, False, False))["pg_status"].items():
                enqueued = int(counts["last_enqueued_collective"])
                completed = int(counts["last_completed_collective"])
                # A backend's number for a group matches its name only if there is one group.
                label = str(group) if dist.get_pg_count() == 1 else f"{backend} {group}"
                recorder.writer.emit(GroupProgress(label, enqueued, completed))

    def listen_if_due(notice: notices.StepEnded) -> None:
        if is_due(notice.step):
            stall_listener.start()

    probe.listen(Phase.ENDED, lambda call: stall_listener.start(), InitProcessGroup, LoaderPass)
    probe.subscribe(notices.StepEnded, listen_if_due)
    probe.subscribe(
        notices.BatchesFetched, lambda notice: stall_listener.start(even_if_single_threaded=True)
    )
    probe.subscribe(notices.Stalled, record_progress)
