"""Records modules: their construction, outermost calls, modes, `zero_grad` and weight loading.

Patches go on `nn.Module` itself. Hooks on instances would be pickled and copied with them, and
global forward hooks are slow and make torch.compile warn.
"""

import functools
import operator
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from types import MethodType
from typing import Any

import torch
from torch import nn
from torch.compiler import is_compiling, is_dynamo_compiling
from torch.nn.modules import module as module_hooks

from ....traces.records import events
from ...core import notices
from ...core.guard import Recorder
from ...core.plans import (
    Action,
    Flags,
    Plan,
    ScanGradients,
    WriteIfChanged,
    argument,
    result_of,
    row_start,
)
from ...core.python_core import Call, Site
from ...schedule import MIN_STEPS_BETWEEN_MODE_SCANS
from ...torch_compat import DropoutBase, NormBase, never_compile, require
from ...tracking import model_structure, safe_inspect
from ...tracking.autograd_sequence import AutogradSequence
from ...tracking.forward_inputs import ForwardInputs
from ...tracking.input_sizes import InputSizes
from ...tracking.model_registry import ModelRegistry
from ...tracking.op_log import CurrentWindow
from ...tracking.patching import Probe, after
from ...tracking.planner import Description, given
from ...tracking.safe_inspect import IdentityMap

_TRAINING = argument(0).then("training")
_SYNCS = argument(0).then("require_backward_grad_sync")


@dataclass
class _ModuleContents:
    """What was under a module at one model scan, and what has been recorded about it.

    `parameters` is the id of the set of `ids`. `mode_layers` holds the layers that may act
    differently in training mode.
    """

    generation: int = -1
    parameters: int = 0
    ids: list[int] = field(default_factory=list)
    mode_layers: list["weakref.ref[nn.Module]"] = field(default_factory=list)
    recorded_parameters: int = 0


class ModuleProbe:
    def __init__(
        self,
        probe: Probe,
        recorder: Recorder,
        models: ModelRegistry,
        sequences: AutogradSequence,
        input_sizes: InputSizes,
        forward_inputs: ForwardInputs,
        window: CurrentWindow,
    ) -> None:
        require(DropoutBase, NormBase)
        self._recorder = recorder
        self._core = recorder.core
        self._writer = recorder.writer
        self._models = models
        self._sequences = sequences
        self._input_sizes = input_sizes
        self._forward_inputs = forward_inputs
        self._contents: IdentityMap[_ModuleContents] = IdentityMap()
        self._phase_start, self._next_scan_step = 0, MIN_STEPS_BETWEEN_MODE_SCANS

        on_parameter = _registration_hook(probe, self._parameter_registered)
        probe.on_removal(
            module_hooks.register_module_parameter_registration_hook(on_parameter).remove
        )
        on_child = _registration_hook(probe, self._child_registered)
        probe.on_removal(module_hooks.register_module_module_registration_hook(on_child).remove)
        site = probe.site(self._describe_forward, is_method=True, cached=True)
        probe.set(nn.Module, "__call__", call := _module_call(nn.Module.__call__, site))
        window.module_call = call.__code__
        probe.patch(nn.Module, "__setstate__", after(self._after_copy))
        probe.patch(nn.Module, "train", self._describe_train)
        probe.patch(nn.Module, "zero_grad", self._describe_zero_grad, cached=True)
        probe.patch(nn.Module, "load_state_dict", self._describe_load)
        probe.subscribe(notices.Forked, self._after_fork)
        probe.subscribe(notices.OptimizerReady, self._begin_phase)

    def _begin_phase(self, notice: notices.OptimizerReady) -> None:
        self._phase_start = self._core.step
        self._next_scan_step = self._phase_start + MIN_STEPS_BETWEEN_MODE_SCANS

    def _after_fork(self, notice: notices.Forked) -> None:
        self._contents = IdentityMap()

    def _parameter_registered(self, module: nn.Module, name: str, parameter: object) -> None:
        stack = self._recorder.stacks.current_stack()
        self._models.module(module).registration_stacks[name] = stack
        self._models.invalidate()

    def _child_registered(self, module: nn.Module, name: str, child: nn.Module | None) -> None:
        parent, known = self._models.module(module), self._models.modules.get(child)
        # Slicing a `Sequential` in a forward pass makes a new one of known layers, in every step.
        is_slice = not parent.is_scanned and known is not None and known.is_scanned
        if is_slice and self._recorder.is_inside(events.Forward):
            return
        if parent.is_scanned or (
            child is not None and not model_structure.has_no_parameters(child)
        ):
            self._models.invalidate()

    def _after_copy(self, call: Call) -> None:
        if not model_structure.has_no_parameters(call.args[0]):
            self._models.module(call.args[0], copied=True)
            self._models.invalidate()

    def _describe_forward(self, description: Description) -> Plan | None:
        module, read = description.args[0], description.read
        contents = self._contents_of(module)
        if not contents.parameters:
            # DataParallel runs each of its replicas on a thread of its own.
            if safe_inspect.attributes(module).get("_is_replica"):
                self._sequences.record_thread()
            return Plan()
        module_id, stack = self._record_parameters(module, contents), description.stack
        before: list[Action] = []
        if safe_inspect.is_a(module, nn.parallel.DistributedDataParallel):
            fields = row_start(events.GradientSync, module_id)
            self._core.last_values.setdefault(fields, True)
            before.append(WriteIfChanged(fields, bool(read(_SYNCS))))
        if grad_enabled := read(result_of(torch.is_grad_enabled)):
            self._models.claims.claim(contents.ids)
            self._input_sizes.guard(description)
            if not self._core.backward_passes:
                before.append(self._sequences.mark_forward(stack))
                before += self._forward_inputs.remember(description.call)
        training = bool(read(_TRAINING))
        active = self._count_active(contents, description)
        call = events.Forward(stack, module_id, grad_enabled, training, active)
        return Plan(call, before=tuple(before), flags=Flags.IGNORES_NESTED)

    def _count_active(self, contents: _ModuleContents, description: Description) -> int:
        """Return how many mode-sensitive layers are in training mode."""
        alive = [reference for reference in contents.mode_layers if reference() is not None]
        dropouts = [reference for reference in alive if safe_inspect.is_a(reference(), DropoutBase)]
        for references, attribute in ((alive, "training"), (dropouts, "p")):
            if references:
                layers = result_of(functools.partial(map, weakref.ref.__call__, references))
                values = layers.then(functools.partial(map, operator.attrgetter(attribute)))
                description.read(values.then(functools.partial(map, bool), bytes))
        return sum(_is_active(reference()) for reference in alive)

    def _describe_train(self, description: Description) -> Plan:
        return Plan(returned=(self._after_train,), flags=Flags.IGNORES_NESTED)

    def _after_train(self, call: Call) -> None:
        module, step = call.args[0], self._core.step
        # Layers are frozen and unfrozen between epochs, and give no notice.
        if step >= self._next_scan_step:
            self._models.invalidate()
            gap = (step - self._phase_start) // 4 + MIN_STEPS_BETWEEN_MODE_SCANS
            self._next_scan_step = step + gap
        # Before the first event, `train` only confirms the mode that every module starts in.
        if self._writer.is_open or not module.training:
            is_empty = model_structure.has_no_parameters(module)
            contents = _ModuleContents() if is_empty else self._contents_of(module)
            stack, module_id = self._recorder.stacks.current_stack(), self._models.module_id(module)
            training = bool(module.training)
            layers = 0 if training else sum(_has_modes(ref()) for ref in contents.mode_layers)
            event = events.SetMode(stack, module_id, contents.parameters, training, layers)
            self._writer.emit(event)

    def _describe_zero_grad(self, description: Description) -> Plan:
        module = description.args[0]
        contents = self._contents_of(module)
        module_id = self._record_parameters(module, contents)
        self._models.claims.claim(contents.ids)
        scan = (ScanGradients(self._models.all_lists(description.read), by_call=True),)
        return Plan(events.ZeroGrad(description.stack, 0, module_id), returned=scan, raised=scan)

    def _describe_load(self, description: Description) -> Plan:
        module = description.args[0]
        parameters, module_id = self._contents_of(module).parameters, self._models.module_id(module)
        assign = given(description.call, 3, "assign") is True
        return Plan(events.LoadWeights(description.stack, module_id, parameters, assign))

    def _record_parameters(self, module: nn.Module, contents: _ModuleContents) -> int:
        """Record a module's parameter set if it has changed, and return the module's id."""
        module_id = self._models.module_id(module)
        if contents.recorded_parameters != contents.parameters:
            contents.recorded_parameters = contents.parameters
            self._writer.emit(events.ModuleParameters(module_id, contents.parameters))
        return module_id

    def _contents_of(self, module: nn.Module) -> _ModuleContents:
        contents = self._contents.get(module)
        if contents is None:
            contents = self._contents.add(module, _ModuleContents())
            if self._models.modules.get(module) is None:
                self._models.module(module)
                self._models.invalidate()
        # Inside a forward or backward, sharding engines have stand-ins in the parameters' places.
        if not self._core.backward_passes and not self._recorder.is_inside(events.Forward):
            self._models.update()
        if contents.generation != self._models.generation:
            contents.generation = self._models.generation
            contents.ids = self._models.parameters_under(module)
            contents.parameters = self._writer.parameter_set(contents.ids)
            contents.mode_layers = [
                weakref.ref(layer)
                for _, layer in model_structure.walk(module)
                if safe_inspect.is_a(
                    layer, (DropoutBase, NormBase, nn.RNNBase, nn.MultiheadAttention)
                )
            ]
        return contents


def _is_active(layer: Any) -> bool:
    """Return whether a layer now acts differently than it would in evaluation mode."""
    return bool(safe_inspect.attributes(layer).get("training")) and _has_modes(layer)


def _has_modes(layer: Any) -> bool:
    fields = safe_inspect.attributes(layer)
    if safe_inspect.is_a(layer, DropoutBase):
        differs = fields.get("p")
    elif safe_inspect.is_a(layer, NormBase):
        differs = fields.get("track_running_stats")
    else:
        is_single = safe_inspect.is_a(layer, nn.RNNBase) and fields.get("num_layers") == 1
        differs = not is_single and fields.get("dropout")
    return bool(differs)


def _registration_hook(probe: Probe, action: Callable[..., None]) -> Callable[..., None]:
    def hook(module: nn.Module, name: str, member: object) -> None:
        if not is_dynamo_compiling() and not is_compiling():
            probe.guard(action, module, name, member)

    never_compile(hook, skip_callees=True)
    return hook


def _module_call(original: Callable[..., Any], site: Site) -> Callable[..., Any]:
    """Return the replacement for `nn.Module.__call__`, which records the outermost call.

    A model calls hundreds of layers. One more frame for each would cost 1% of a fast step, and
    would take recursion depth from a recursive model. So the replacement does the work of torch's
    `__call__` itself, if that has the body that we know.
    """
    is_known = original.__code__.co_names == ("_compiled_call_impl", "_call_impl")

    @functools.wraps(original)
    def __call__(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            return original(self, *args, **kwargs)
        if is_known and site.is_ignoring and self._compiled_call_impl is None:
            return self._call_impl(*args, **kwargs)
        is_plain = is_known and self._compiled_call_impl is None
        call: Any = self._call_impl if is_plain else MethodType(original, self)
        fields = self.__dict__  # for `has_no_parameters`, without its frame
        if not fields.get("_modules") and not fields.get("_parameters"):
            return call(*args, **kwargs)
        try:
            site.begin((self, *args), kwargs)
            return site.end(call(*args, **kwargs))
        except BaseException as error:
            site.fail(error)
            raise

    __call__.__qualname__ = "Module.__call__"  # under which pickle finds it
    never_compile(__call__, skip_callees=False)
    return __call__


install = ModuleProbe
