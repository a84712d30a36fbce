"""The probes. Each patches one part of torch, and can be disabled or fail without the others.

A probe is a module with an `install(job, probe)` function, listed in `settings.PROBES`.
"""

import functools
import importlib

from ...traces.records.definitions import ProbeOn
from ..core.guard import WRITER_PROBE, Recorder
from ..process.stall_listener import StallListener
from ..settings import PROBES
from ..torch_compat import isolation
from ..tracking.job import Job
from ..tracking.patching import Probe


def install(recorder: Recorder, stall_listener: StallListener) -> None:
    recorder.isolation = isolation
    job = Job(recorder, stall_listener)
    for name in PROBES:
        recorder.guard(name, functools.partial(_install_probe, job, name))
    recorder.guard(WRITER_PROBE, recorder.writer.define, ProbeOn(WRITER_PROBE))


def _install_probe(job: Job, name: str) -> None:
    importlib.import_module(f"{__name__}.{PROBES[name]}").install(job, Probe(job.hooks, name))
    job.writer.define(ProbeOn(name))
