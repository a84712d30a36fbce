"""The probes. Each patches one part of torch, and can be disabled or fail without the others.

A probe is a module listed in `settings.PROBES`, with a class or function named `install`. Its
parameters name the services that it needs: `probe`, or any in `_services`.
"""

import importlib
import inspect
from typing import Any

from ...traces.records.definitions import ProbeOn
from ..core import python_core
from ..core.event_writer import EventWriter
from ..core.guard import WRITER_PROBE, Recorder
from ..core.stand_ins import BuiltinStandIn
from ..process.stall_listener import StallListener
from ..schedule import Schedule
from ..settings import CAPTURE_PROBE, PROBES
from ..torch_compat import TENSOR_ACCESS, isolation, never_compile
from ..tracking.autograd_sequence import AutogradSequence
from ..tracking.forward_inputs import ForwardInputs
from ..tracking.gradients import GradientTracker
from ..tracking.input_sizes import InputSizes
from ..tracking.learning_rates import RateReader
from ..tracking.live_storages import AllocationTracker
from ..tracking.model_registry import ModelRegistry
from ..tracking.op_log import CurrentWindow
from ..tracking.patching import Probe
from ..tracking.planner import Planner
from ..tracking.process_groups import ProcessGroups
from ..tracking.sampler_registry import SamplerRegistry
from ..tracking.step_counter import StepCounter
from ..tracking.tensor_reader import TensorReader

# Every way from the job's code, or from the C core, into the recorder's Python code.
_ENTRY_POINTS = (
    *python_core.ENTRY_POINTS,
    Recorder.guard,
    Recorder.locked,
    Recorder.fail,
    EventWriter.start_dropping,
)


def install(recorder: Recorder, stall_listener: StallListener) -> None:
    for function in _ENTRY_POINTS:
        never_compile(function, skip_callees=True)
    never_compile(BuiltinStandIn.__call__, skip_callees=False)
    recorder.use_torch(TENSOR_ACCESS, isolation)
    services = _services(recorder, stall_listener)
    planner = Planner(recorder, services["schedule"], services["models"])
    for name, module in (PROBES | CAPTURE_PROBE if recorder.settings.capture else PROBES).items():
        recorder.guard(name, _install_probe, module, Probe(name, recorder, planner), services)
    recorder.guard(WRITER_PROBE, recorder.writer.define, ProbeOn(WRITER_PROBE))


def _services(recorder: Recorder, stall_listener: StallListener) -> dict[str, Any]:
    groups = ProcessGroups(recorder.writer)
    schedule, models = Schedule(recorder), ModelRegistry(recorder, groups)
    tensor_reader = TensorReader(recorder, schedule)
    return {
        "recorder": recorder,
        "stall_listener": stall_listener,
        "schedule": schedule,
        "groups": groups,
        "models": models,
        "tensor_reader": tensor_reader,
        "rates": RateReader(recorder, tensor_reader),
        "gradients": GradientTracker(recorder, schedule, models, tensor_reader),
        "steps": StepCounter(recorder.core, models),
        "sequences": AutogradSequence(),
        "samplers": SamplerRegistry(recorder.writer),
        "allocations": AllocationTracker(),
        "input_sizes": InputSizes(),
        "forward_inputs": ForwardInputs(),
        "window": CurrentWindow(),
    }


def _install_probe(module: str, probe: Probe, services: dict[str, Any]) -> None:
    install = importlib.import_module(f"{__name__}.{module}").install
    available = {**services, "probe": probe}
    install(**{wanted: available[wanted] for wanted in inspect.signature(install).parameters})
    services["recorder"].writer.define(ProbeOn(probe.name))
