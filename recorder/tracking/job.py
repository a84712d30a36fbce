"""What the probes of one process share."""

import math
from collections.abc import Callable
from typing import Any

from ...traces.records.events import Backward, Forward, ScalerCall, Step
from ..core.guard import LEDGER, Recorder
from .autograd_sequence import Lineage
from .gradients import GradientWatch
from .learning_rates import RateWatch
from .live_storages import Allocations
from .model_registry import Census, KnownOptimizer
from .op_log import OpLog
from .patching import Hooks
from .routines import Routines
from .safe_inspect import Registry
from .sampler_registry import SamplerRegistry
from .step_counter import StepCounter
from .tensor_reader import Readings
from .window_policy import WindowPolicy


class Job:
    def __init__(self, recorder: Recorder) -> None:
        self.recorder = recorder
        self.ledger = recorder.ledger
        self.thread = recorder.thread
        self.here = recorder.stacks.here
        self.routines = Routines()
        self.policy = WindowPolicy()
        self.hooks = Hooks(self)
        self.census = Census(recorder)
        self.readings = Readings(recorder, self.routines)
        self.gradients = GradientWatch(recorder, self.census, self.readings)
        self.rates = RateWatch(recorder.ledger)
        self.samplers = SamplerRegistry(recorder.ledger)
        self.iterators: Registry[int] = Registry()  # to their loaders
        self.loader_ids: Registry[int] = Registry()
        self.allocations = Allocations()
        self.lineage = Lineage()
        self.steps = StepCounter(recorder, self.routines)
        self.window: OpLog | None = None
        # Closes the window, for the given reason. The windows probe sets it.
        self.step_aside: Callable[[str], None] = lambda reason: None
        # Opens or closes a window that covers data loading too.
        self.watch_allocations: Callable[[bool], None] = lambda wanted: None
        self.forwarded: list[tuple[str, Callable[[Forward, Any], None]]] = []  # with its result
        self.forwarding: list[tuple[str, Callable[[Forward, Any], None]]] = []  # with its arguments
        self.backward_begins: list[
            tuple[str, Callable[[Backward, Any], None]]
        ] = []  # with its roots
        self.climbing: list[tuple[str, Callable[[], None]]] = []
        self.fetched: list[tuple[str, Callable[[int], None]]] = []  # by this loader worker
        self.optimizer_built: list[tuple[str, Callable[[KnownOptimizer], None]]] = []
        self.ordinary_input = math.inf  # a forward given more elements is looked at
        self.compiles = False  # whether the job has asked for torch.compile
        self.backward_passes = 0  # open now, on any thread

        ledger = self.hooks.probe(LEDGER)
        ledger.after_calls(self.steps.after_call, Step, ScalerCall)
        ledger.at_fork(self._restart)

    def _restart(self) -> None:
        self.backward_passes = 0
        self.routines.known.clear()
        self.census.restate()
        self.readings.forget()
        self.gradients.forget()
        self.rates.forget()
