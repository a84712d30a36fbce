"""The probes: the only recorder code that imports torch. Each keeps its own private torch names."""

import functools
import importlib

import torch

from ...traces.records.definitions import ProbeOn
from ..core.guard import LEDGER, Recorder
from ..settings import PROBES
from ..torch_compat import SKIPS_CALLEES, WithoutDynamo
from ..tracking.job import Job


def install(recorder: Recorder) -> None:
    recorder.isolation = torch._C.DisableTorchFunction if SKIPS_CALLEES else WithoutDynamo
    job = Job(recorder)
    for name in PROBES:
        recorder.guard(name, functools.partial(_install_probe, job, name))
    recorder.guard(LEDGER, recorder.ledger.define, ProbeOn(LEDGER))


def _install_probe(job: Job, name: str) -> None:
    importlib.import_module(f"{__name__}.{PROBES[name]}").install(job, job.hooks.probe(name))
    job.ledger.define(ProbeOn(name))
