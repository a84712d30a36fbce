"""Records modules: their construction, outermost calls, modes, `zero_grad` and weight loading.

Patches go on `nn.Module` itself. Hooks on instances would be pickled and copied with them, and
global forward hooks are slow and make torch.compile warn.
"""

import functools
import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.compiler import is_compiling, is_dynamo_compiling
from torch.nn.modules import module as module_hooks

from ....traces.records import events
from ...torch_compat import DropoutBase, NormBase, never_compile, require
from ...tracking import model_structure, safe_inspect
from ...tracking.job import Job
from ...tracking.patching import Handling, Invocation, Probe
from ...tracking.routines import Arguments, Keywords, Routine
from ...tracking.safe_inspect import IdentityMap

# Layers in training mode are counted after each `train` or `eval`, and this often in case the job
# assigns to `training` itself.
_FORWARDS_PER_COUNT = 16

# Some training loops call `train` in every step, so it cannot always cause a model scan. The gap
# between such scans starts at this many steps, and grows.
_MIN_STEPS_BETWEEN_SCANS = 4


@dataclass
class _ModuleContents:
    """What was under a module at one model scan, and what has been recorded about it.

    `parameters` is the id of a parameter set. `mode_sensitive` holds the layers that act
    differently in training mode, and `active` counts those that are in it. `syncs` is False under
    DDP's `no_sync`.
    """

    generation: int = -1
    parameters: int = 0
    mode_sensitive: list["weakref.ref[nn.Module]"] = field(default_factory=list)
    active: int = 0
    counted_for: tuple[int, bool, int] | None = None
    forwards: int = 0
    recorded_parameters: int = 0
    syncs: bool = True
    was_routine: bool = False


class _ForwardState(threading.local):
    skip_submodules = False  # inside an outermost forward, with no window open


class _ModuleProbe:
    def __init__(self, job: Job) -> None:
        self._job = job
        self._models = job.models
        self._contents: IdentityMap[_ModuleContents] = IdentityMap()
        self.mode_changes = 0
        self._next_scan_step = _MIN_STEPS_BETWEEN_SCANS
        self.forward_state = _ForwardState()

    def reset(self) -> None:
        self._contents = IdentityMap()
        self.forward_state.skip_submodules = False

    def parameter_registered(self, module: nn.Module, name: str) -> None:
        self._models.module(module).registration_stacks[name] = self._job.current_stack()
        self._models.outdated = True

    def child_registered(self, module: nn.Module, child: nn.Module | None) -> None:
        self._models.module(module)
        if child is not None and not model_structure.has_no_parameters(child):
            self._models.outdated = True

    def on_setstate(self, invocation: Invocation) -> Handling:
        yield
        if not model_structure.has_no_parameters(invocation.args[0]):
            self._models.module(invocation.args[0], copied=True)
            self._models.outdated = True

    def on_call(self, invocation: Invocation) -> Handling:
        job, module = self._job, invocation.args[0]
        if model_structure.has_no_parameters(module):
            return
        if not job.thread.inside(events.Forward):
            self._begin_forward(invocation)
        window, call = job.window, invocation.call
        if window is not None:
            window.modules.append(self._models.module(module).path)
        self.forward_state.skip_submodules = window is None and call is not None
        yield
        self.forward_state.skip_submodules = False
        if window is not None:
            window.modules.pop()
        if call is not None:
            job.recorder.notify(job.after_forward, call, invocation.result)

    def on_train(self, invocation: Invocation) -> Handling:
        module = invocation.args[0]
        invocation.ignore_nested()
        yield
        self.mode_changes += 1
        # Layers are frozen and unfrozen between epochs, and give no notice.
        if self._job.steps.step >= self._next_scan_step:
            self._models.outdated = True
            self._next_scan_step = self._job.steps.step * 5 // 4 + _MIN_STEPS_BETWEEN_SCANS
        # Before the first event, `train` only confirms the mode that every module starts in.
        if invocation.error is None and (self._job.writer.is_open or not module.training):
            parameters = (
                0
                if model_structure.has_no_parameters(module)
                else self._contents_of(module).parameters
            )
            module_id = self._models.module_id(module)
            training = bool(module.training)
            self._job.writer.emit(
                events.SetMode(self._job.current_stack(), module_id, parameters, training)
            )

    def on_zero_grad(self, invocation: Invocation) -> Handling:
        job, module = self._job, invocation.args[0]
        self._record_parameters(module, self._contents_of(module))
        stack = job.current_stack()
        invocation.begin(events.ZeroGrad(stack, 0, self._models.module_id(module)))
        yield
        job.gradients.scan_all(stack, by_call=True)

    def on_load(self, invocation: Invocation) -> Handling:
        module = invocation.args[0]
        parameters = self._contents_of(module).parameters
        assign = invocation.argument(3, "assign") is True
        module_id = self._models.module_id(module)
        invocation.begin(
            events.LoadWeights(self._job.current_stack(), module_id, parameters, assign)
        )
        yield

    def _begin_forward(self, invocation: Invocation) -> None:
        job, module = self._job, invocation.args[0]
        contents = self._contents_of(module)
        if not contents.parameters:
            # DataParallel runs each of its replicas on a thread of its own.
            if safe_inspect.attributes(module).get("_is_replica"):
                job.sequences.record_thread()
            return
        module_id = self._record_parameters(module, contents)
        if safe_inspect.is_a(module, nn.parallel.DistributedDataParallel):
            syncs = bool(module.require_backward_grad_sync)
            if syncs != contents.syncs:
                contents.syncs = syncs
                job.writer.emit(events.GradientSync(module_id, syncs))
        stack, grad_enabled = job.current_stack(), torch.is_grad_enabled()
        if grad_enabled and not job.backward_passes:
            job.sequences.record_forward(stack, job.steps.step)
        training = bool(getattr(module, "training", False))
        active = self._count_active(contents, training)
        invocation.begin(call := events.Forward(stack, module_id, grad_enabled, training, active))
        invocation.routine = _RoutineForward(call, job, self, module, contents)
        job.recorder.notify(
            job.before_forward, invocation.call, (invocation.args[1:], invocation.kwargs)
        )

    def _count_active(self, contents: _ModuleContents, training: bool) -> int:
        """Return how many mode-sensitive layers are in training mode, recounting when due."""
        contents.forwards += 1
        mode_key = (self.mode_changes, training, contents.generation)
        is_due = contents.forwards % _FORWARDS_PER_COUNT == 0 or contents.was_routine
        contents.was_routine = False
        if mode_key != contents.counted_for or is_due:
            layers = [reference() for reference in contents.mode_sensitive]
            contents.active = sum(1 for layer in layers if layer is not None and layer.training)
            contents.counted_for = mode_key
        return contents.active

    def _record_parameters(self, module: nn.Module, contents: _ModuleContents) -> int:
        """Record a module's parameter set if it has changed, and return the module's id."""
        module_id = self._models.module_id(module)
        if contents.recorded_parameters != contents.parameters:
            contents.recorded_parameters = contents.parameters
            self._job.writer.emit(events.ModuleParameters(module_id, contents.parameters))
        return module_id

    def _contents_of(self, module: nn.Module) -> _ModuleContents:
        contents = self._contents.get(module)
        if contents is None:
            contents = self._contents.add(module, _ModuleContents())
            if self._models.modules.get(module) is None:
                self._models.module(module)
                self._models.outdated = True
        # Inside a forward or backward, sharding engines have stand-ins in the parameters' places.
        if not self._job.backward_passes and not self._job.thread.inside(events.Forward):
            self._models.update()
        if contents.generation != self._models.generation:
            contents.generation = self._models.generation
            parameters = self._models.parameters_under(module)
            contents.parameters = self._job.writer.parameter_set(parameters)
            contents.mode_sensitive = [
                weakref.ref(layer)
                for _, layer in model_structure.walk(module)
                if _is_mode_sensitive(layer)
            ]
        return contents


class _RoutineForward(Routine):
    def __init__(
        self,
        call: events.Forward,
        job: Job,
        modules: _ModuleProbe,
        module: nn.Module,
        contents: _ModuleContents,
    ) -> None:
        super().__init__(call)
        self._job, self._modules, self._contents = job, modules, contents
        self._module: Callable[[], Any] = weakref.ref(module)
        self._counted_for = contents.counted_for
        self._is_replicated = safe_inspect.is_a(module, nn.parallel.DistributedDataParallel)

    def fits(self, args: Arguments, kwargs: Keywords) -> bool:
        job, call, module, contents = self._job, self.call, args[0], self._contents
        if self._module() is not module or torch.is_grad_enabled() != call.grad_enabled:
            return False
        if self._counted_for != (
            self._modules.mode_changes,
            module.training,
            job.models.generation,
        ):
            return False
        if self._is_replicated and module.require_backward_grad_sync != contents.syncs:
            return False
        if call.grad_enabled:
            if (
                sum(map(torch.numel, safe_inspect.inputs_of(args[1:], kwargs)))
                > job.large_input_threshold
            ):
                return False
            job.sequences.record_forward(call.stack, job.steps.step)
        self._modules.forward_state.skip_submodules = contents.was_routine = True
        return True


def _is_mode_sensitive(layer: Any) -> bool:
    if safe_inspect.is_a(layer, DropoutBase):
        return safe_inspect.attributes(layer).get("p") not in (0, None)
    if safe_inspect.is_a(layer, NormBase):
        return bool(layer.track_running_stats)
    if safe_inspect.is_a(layer, nn.RNNBase):
        return bool(layer.dropout and layer.num_layers > 1)
    return safe_inspect.is_a(layer, nn.MultiheadAttention) and bool(layer.dropout)


def _module_call(
    original: Callable[..., Any], watched: Callable[..., Any], forward_state: _ForwardState
) -> Callable[..., Any]:
    """Return the replacement for `nn.Module.__call__`.

    A model calls hundreds of layers, and one more frame for each costs 1% of a fast step. So inside
    a recorded forward pass, the replacement does the work of torch's `__call__` itself and does not
    call it, provided that torch's still has the body that we know.
    """
    is_known = original.__code__.co_names == ("_compiled_call_impl", "_call_impl")

    @functools.wraps(original)
    def __call__(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            return original(self, *args, **kwargs)
        if not forward_state.skip_submodules:
            try:
                return watched(self, *args, **kwargs)
            finally:
                forward_state.skip_submodules = False  # even if an interrupt lands in the recorder
        if is_known and self._compiled_call_impl is None:
            return self._call_impl(*args, **kwargs)
        return original(self, *args, **kwargs)

    never_compile(__call__, skip_callees=False)
    return __call__


def install(job: Job, probe: Probe) -> None:
    require(DropoutBase, NormBase)
    modules = _ModuleProbe(job)

    def on_parameter(module: nn.Module, name: str, parameter: object) -> None:
        if not is_dynamo_compiling() and not is_compiling():
            probe.guard(modules.parameter_registered, module, name)

    def on_child(module: nn.Module, name: str, child: nn.Module | None) -> None:
        if not is_dynamo_compiling() and not is_compiling():
            probe.guard(modules.child_registered, module, child)

    never_compile(on_parameter, skip_callees=True)
    never_compile(on_child, skip_callees=True)
    module_hooks.register_module_parameter_registration_hook(on_parameter)
    module_hooks.register_module_module_registration_hook(on_child)
    probe.patch(nn.Module, "__setstate__", modules.on_setstate)
    call = nn.Module.__call__
    quick = _module_call(call, probe.wrap(call, modules.on_call), modules.forward_state)
    nn.Module.__call__ = quick  # type: ignore[method-assign]
    probe.patch(nn.Module, "train", modules.on_train)
    probe.patch(nn.Module, "zero_grad", modules.on_zero_grad)
    probe.patch(nn.Module, "load_state_dict", modules.on_load)
    probe.at_fork(modules.reset)
