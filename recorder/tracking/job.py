"""The state and services that the probes of one process share."""

import math
from collections.abc import Callable
from typing import Any

from ...traces.records.events import Backward, Forward, ScalerCall, Step
from ..core.guard import WRITER_PROBE, Recorder
from ..process.stall_listener import StallListener
from .autograd_sequence import AutogradSequence
from .call_path import Hooks
from .gradients import GradientTracker
from .learning_rates import LearningRateTracker
from .live_storages import AllocationTracker
from .model_registry import KnownOptimizer, ModelRegistry
from .op_log import OpLog
from .patching import Probe
from .routines import Routines
from .safe_inspect import IdentityMap
from .sampler_registry import SamplerRegistry
from .step_counter import StepCounter
from .tensor_reader import TensorReader
from .window_policy import WindowPolicy


class Job:
    """Passed to every probe's `install`. Each list of callbacks holds (probe, callback) pairs."""

    def __init__(self, recorder: Recorder, stall_listener: StallListener) -> None:
        self.stall_listener = stall_listener
        self.recorder = recorder
        self.writer = recorder.writer
        self.thread = recorder.thread
        self.current_stack = recorder.stacks.current_stack
        self.routines = Routines()
        self.policy = WindowPolicy()
        self.hooks = Hooks(recorder, self)
        self.models = ModelRegistry(recorder.writer, recorder.stacks)
        self.tensor_reader = TensorReader(recorder, self.routines)
        self.gradients = GradientTracker(recorder.writer, self.models, self.tensor_reader)
        self.learning_rates = LearningRateTracker(recorder.writer)
        self.samplers = SamplerRegistry(recorder.writer)
        self.iterators: IdentityMap[int] = IdentityMap()  # the id of each iterator's loader
        self.allocations = AllocationTracker()
        self.sequences = AutogradSequence()
        self.steps = StepCounter(recorder, self.routines)
        self.window: OpLog | None = None
        # Closes the op window, giving a reason. The windows probe sets this callback and the next.
        self.suspend_window: Callable[[str], None] = lambda reason: None
        # Opens or closes a window that covers data loading too.
        self.watch_allocations: Callable[[bool], None] = lambda wanted: None
        # These three get the event, and the result, arguments and root tensors respectively.
        self.after_forward: list[tuple[str, Callable[[Forward, Any], None]]] = []
        self.before_forward: list[tuple[str, Callable[[Forward, Any], None]]] = []
        self.before_backward: list[tuple[str, Callable[[Backward, Any], None]]] = []
        self.on_memory_growth: list[tuple[str, Callable[[], None]]] = []
        # Called in a DataLoader worker, with the number of batches that it has fetched.
        self.after_fetch: list[tuple[str, Callable[[int], None]]] = []
        self.after_optimizer_built: list[tuple[str, Callable[[KnownOptimizer], None]]] = []
        # A forward pass whose inputs have more elements than this does not take its routine.
        self.large_input_threshold = math.inf
        self.uses_compile = False  # whether the job has asked for torch.compile
        self.backward_passes = 0  # open now, on any thread

        probe = Probe(self.hooks, WRITER_PROBE)
        probe.after_calls(self.steps.after_call, Step, ScalerCall)
        probe.at_fork(self._after_fork)

    def _after_fork(self) -> None:
        self.backward_passes = 0
        self.routines.known.clear()
        self.models.invalidate()
        self.tensor_reader.reset()
        self.gradients.reset()
        self.learning_rates.reset()
