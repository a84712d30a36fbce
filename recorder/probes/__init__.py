"""The probes: the only recorder code that imports torch. Each keeps its own private torch names."""

import functools
import importlib

import torch

from ...traces.definitions import ProbeOn
from ..recorder import LEDGER, Recorder
from .job import Job

# Each is a module here with an `install(job, probe)`. Their names appear in traces.
PROBES = (
    "compilation",
    "modules",
    "optimizers",
    "backward",
    "clipping",
    "scalers",
    "schedulers",
    "loaders",
    "samplers",
    "collectives",
    "memory",
    "samples",
    "windows",
)


def install(recorder: Recorder) -> None:
    recorder.isolation = torch._C.DisableTorchFunction
    job = Job(recorder)
    for name in PROBES:
        recorder.guard(name, functools.partial(_install_probe, job, name))
    recorder.guard(LEDGER, recorder.ledger.define, ProbeOn(LEDGER))


def _install_probe(job: Job, name: str) -> None:
    if name != "windows" or job.recorder.settings.windows:
        importlib.import_module(f"{__name__}.{name}").install(job, job.hooks.probe(name))
        job.ledger.define(ProbeOn(name))
