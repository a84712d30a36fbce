"""Keeps track of the job's modules, optimizers and parameters, and gives each an id.

The recorder never holds a reference to a parameter. A strong one would keep its memory alive after
the job has dropped it. A weak one makes `torch.utils.swap_tensors` raise, and torch uses that
function in `Module.to` and `load_state_dict` for sharded and other subclassed tensors. So a
parameter is known by its `id()`, and is reached through its owner, a module or an optimizer, which
can be weakly referenced. Python reuses addresses, so an `id()` is trusted only for as long as an
owner still holds a parameter at that address.

Probes set `outdated` when a model may have changed, and the next `update` scans all modules.
"""

import time
import weakref
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from ...traces.records import definitions, events
from ..core.bounded import put_bounded
from ..core.event_writer import EventWriter
from ..core.exceptions import type_name
from ..core.stacks import StackTable
from . import safe_inspect
from .model_structure import children_of, inner_optimizers, own_parameters, parameter_lists, walk
from .parameters import Parameters
from .safe_inspect import IdentityMap

# A job that builds modules at every step must not be scanned at every step. Once scans have taken
# this many seconds in all, they are limited to this fraction of the running time.
_UNTHROTTLED_SECONDS = 1.0
_MAX_TIME_FRACTION = 0.01

_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.ParameterList, nn.ParameterDict)

# Between scans, a list of tensors is recognised by a fingerprint. For a long list that is its
# length and every 16th tensor.
_MAX_FULLY_COMPARED = 64
_FINGERPRINT_SPACING = 16
_MAX_CACHED_LISTS = 64


@dataclass(eq=False)
class KnownModule:
    """A module, the stack that built it, and its path and layout at the last scan."""

    reference: "weakref.ref[nn.Module]"
    stack: int
    copied: bool = False
    id: int = 0  # given when an event first names it
    registration_stacks: dict[str, int] = field(default_factory=dict)  # parameter name to stack
    path: str = ""
    layout: definitions.Layout | None = None


@dataclass(eq=False)
class KnownOptimizer:
    """An optimizer, with the addresses and ids of its parameters at the last `refresh`."""

    reference: "weakref.ref[Any]"
    id: int
    addresses: list[int] = field(default_factory=list)
    fingerprint: list[int] = field(default_factory=list)
    parameters: list[int] = field(default_factory=list)
    param_groups: events.ParamGroups | None = None
    has_stepped: bool = False
    changes_gradients: bool = False


@dataclass(eq=False)
class _KnownParameter:
    """A parameter's id and its owners."""

    id: int
    module: tuple[KnownModule, str] | None = None
    optimizer: KnownOptimizer | None = None
    described: definitions.Parameter | None = None

    def is_at(self, address: int) -> bool:
        """Return whether an owner still holds this parameter at `address`."""
        if self.optimizer is not None and self.optimizer.reference() is not None:
            return True  # `refresh` unlinks a parameter that has left its optimizer
        return self.module is not None and id(_parameter_of(*self.module)) == address


class ModelRegistry:
    """Defines modules, optimizers and parameters, and records which belong to which.

    `generation` counts the scans, so that probes know when their own caches are out of date.
    """

    def __init__(self, writer: EventWriter, stacks: StackTable) -> None:
        self._writer = writer
        self._stacks = stacks
        self.modules: IdentityMap[KnownModule] = IdentityMap(self._module_died)
        self.optimizers: IdentityMap[KnownOptimizer] = IdentityMap(self._optimizer_died)
        self.outdated = True
        self.generation = 0
        self.trainable_changes = 0  # how often the set of trainable parameters has changed
        self._parameters: dict[int, _KnownParameter] = {}
        self._next_parameter = 0
        self._cached_lists: dict[tuple[int, ...], list[int]] = {}
        self._unoptimized: list[tuple[int, KnownModule, str, int]] = []
        self._dead_optimizers: list[int] = []
        self._layouts: tuple[int, ...] | None = None
        self._trainable: set[int] = set()
        self._trainable_set: int | None = None
        self._clock = time.monotonic
        self._started = self._clock()
        self._scan_seconds = 0.0

    @property
    def has_modules(self) -> bool:
        return bool(self._layouts)

    def invalidate(self) -> None:
        """Have the next scan write everything again, as a forked child's new stream needs."""
        self.outdated = True
        self._layouts = self._trainable_set = None
        for _, known in self.optimizers.items():
            known.param_groups = None

    def module(self, module: nn.Module, copied: bool = False) -> KnownModule:
        return self.modules.get(module) or self.modules.add(
            module, KnownModule(weakref.ref(module), self._stacks.current_stack(), copied)
        )

    def module_id(self, module: nn.Module) -> int:
        known = self.module(module)
        if not known.id:
            known.id = self._writer.new_id()
            name = type_name(type(module))
            self._writer.define(definitions.Module(known.id, known.stack, name, known.copied))
        return known.id

    def optimizer(self, optimizer: Any, built_at: int = 0) -> KnownOptimizer:
        known = self.optimizers.get(optimizer)
        if known is None:
            known = KnownOptimizer(weakref.ref(optimizer), self._writer.new_id())
            self.optimizers.add(optimizer, known)
            defaults = safe_inspect.settings(
                safe_inspect.attributes(optimizer).get("defaults") or {}
            )
            name = type_name(type(optimizer))
            self._writer.define(definitions.Optimizer(known.id, built_at, name, defaults))
            self.outdated = True
        return known

    def innermost(self, known: KnownOptimizer) -> KnownOptimizer:
        """Return the optimizer at the bottom of a wrapper, or the first if there are several."""
        if known.has_stepped and known.param_groups is not None and not known.param_groups.wraps:
            return known
        chain = [known]
        while (inner := inner_optimizers(chain[-1].reference())) and self.optimizer(
            inner[0]
        ) not in chain:
            chain.append(self.optimizer(inner[0]))
        return chain[-1]

    def parameter_id(self, tensor: torch.Tensor) -> int | None:
        known = self._parameters.get(id(tensor))
        return known.id if known is not None and known.is_at(id(tensor)) else None

    def parameters_under(self, module: nn.Module) -> list[int]:
        found = (
            self.parameter_id(parameter)
            for _, submodule in walk(module)
            for _, parameter in own_parameters(submodule)
        )
        return [parameter for parameter in found if parameter is not None]

    def parameters_of(self, optimizer: Any) -> Parameters:
        """Return an optimizer's parameters.

        A change in a group's length, first tensor or last tensor is noticed at once. Any other
        change is noticed at the next scan.
        """
        known = self.optimizers.get(optimizer) or self.optimizer(optimizer)
        groups, fingerprint = parameter_lists(optimizer)
        if known.param_groups is None or fingerprint != known.fingerprint:
            self.refresh(optimizer)
            self.outdated = True
        return Parameters(known.parameters, groups)

    def known_among(self, tensors: list[torch.Tensor]) -> Parameters:
        """Return those of the tensors that are known parameters."""
        compared = (
            tensors[::_FINGERPRINT_SPACING] if len(tensors) > _MAX_FULLY_COMPARED else tensors
        )
        fingerprint = (self.generation, len(tensors), *map(id, compared))
        if not self.outdated and (listed := self._cached_lists.get(fingerprint)) is not None:
            return Parameters(listed, [tensors])
        found = list(map(self.parameter_id, tensors))
        ids = [parameter for parameter in found if parameter is not None]
        if len(ids) == len(tensors):
            put_bounded(self._cached_lists, fingerprint, ids, _MAX_CACHED_LISTS)
        known = [tensor for tensor, p in zip(tensors, found, strict=True) if p is not None]
        return Parameters(ids, [known])

    def all_parameters(self) -> Parameters:
        """Return every optimizer's parameters, then the trainable ones that no optimizer has."""
        optimizers = self.optimizers.items()
        if len(optimizers) == 1 and not self._unoptimized:
            return self.parameters_of(optimizers[0][0])
        all_held = [self.parameters_of(optimizer) for optimizer, _ in optimizers]
        found = Parameters([], [])
        unoptimized = []
        for held in all_held:
            found.ids.extend(held.ids)
            found.groups.extend(held.groups)
        for parameter, owner, name, address in self._unoptimized:
            if id(tensor := _parameter_of(owner, name)) == address:
                found.ids.append(parameter)
                unoptimized.append(tensor)
        found.groups.append(unoptimized)
        return found

    def update(self) -> None:
        """Scan the modules if they may have changed, and the time limit allows."""
        if self.outdated:
            started = self._clock()
            if self._scan_seconds <= _UNTHROTTLED_SECONDS + _MAX_TIME_FRACTION * (
                started - self._started
            ):
                self._scan()
                self._scan_seconds += self._clock() - started

    def refresh(self, optimizer: Any) -> None:
        """Record an optimizer's parameter groups and inner optimizers, if they have changed."""
        known = self.optimizer(optimizer)
        groups, known.fingerprint = parameter_lists(optimizer)
        addresses = [id(tensor) for group in groups for tensor in group]
        for address in set(known.addresses).difference(addresses):
            if (gone := self._parameters.get(address)) is not None and gone.optimizer is known:
                gone.optimizer = None
        ids = [[self._register(tensor, optimizer=known).id for tensor in group] for group in groups]
        known.addresses = addresses
        known.parameters = [parameter for group in ids for parameter in group]
        wraps = tuple(self.optimizer(inner).id for inner in inner_optimizers(optimizer))
        param_groups = events.ParamGroups(
            known.id, tuple(map(self._writer.parameter_set, ids)), wraps
        )
        if param_groups != known.param_groups:
            known.param_groups = param_groups
            self._writer.emit(param_groups)
        self._write_trainable()

    def _scan(self) -> None:
        """Walk all models and optimizers, record what has changed, and drop dead parameters."""
        self.generation += 1
        while self._dead_optimizers:
            self._writer.emit(events.ParamGroups(self._dead_optimizers.pop(), (), ()))
        modules = [module for module, _ in self.modules.items()]
        children = {id(child) for module in modules for _, child in children_of(module)}
        seen: dict[int, _KnownParameter] = {}
        layouts = [
            self._define_layout(module, seen) for module in modules if id(module) not in children
        ]
        if (described := tuple(filter(None, layouts))) != self._layouts:
            self._layouts = described
            self._writer.emit(events.ModelLayouts(described))
        held: set[int] = set()
        for optimizer, known in self.optimizers.items():
            self.refresh(optimizer)
            held.update(known.addresses)
        self._unoptimized = [
            (known.id, *known.module, address)
            for address, known in seen.items()
            if address not in held and known.module and known.id in self._trainable
        ]
        kept = held.union(seen)
        self._parameters = {a: known for a, known in self._parameters.items() if a in kept}
        self._trainable &= {known.id for known in self._parameters.values()}
        self._write_trainable()
        self.outdated = False

    def _define_layout(self, root: nn.Module, seen: dict[int, _KnownParameter]) -> int:
        """Return the id of a model's layout, or 0 if it has no parameters. Add those to `seen`."""
        paths, parameters, containers = [], [], []
        classes: set[type] = set()
        for path, module in walk(root):
            owner = self.module(module)
            owner.path = path
            classes.add(type(module))
            if safe_inspect.is_a(module, _CONTAINERS):
                containers.append(path)
            for name, tensor in own_parameters(module):
                seen[id(tensor)] = known = self._register(tensor, module=(owner, name))
                paths.append(f"{path}.{name}" if path else name)
                parameters.append(known.id)
        if not parameters:
            return 0
        names = sorted({type_name(base) for cls in classes for base in cls.__mro__[:-1]})
        layout = definitions.Layout(
            0,
            self.module_id(root),
            tuple(paths),
            tuple(parameters),
            tuple(containers),
            tuple(names),
        )
        owner = self.module(root)
        if owner.layout is None or owner.layout._replace(id=0) != layout:
            owner.layout = layout._replace(id=self._writer.new_id())
            self._writer.define(owner.layout)
        return owner.layout.id

    def _register(
        self,
        tensor: torch.Tensor,
        module: tuple[KnownModule, str] | None = None,
        optimizer: KnownOptimizer | None = None,
    ) -> _KnownParameter:
        """Give a parameter an id and an owner, and define it if it is new or has changed."""
        known = self._parameters.get(id(tensor))
        if known is None or not known.is_at(id(tensor)):
            known = self._parameters[id(tensor)] = _KnownParameter(self._next_parameter)
            self._next_parameter += 1
        known.module = module or known.module
        known.optimizer = optimizer or known.optimizer
        stack = 0
        if known.module is not None:
            owner, name = known.module
            stack = owner.registration_stacks.get(name, owner.stack)
        described = definitions.Parameter(
            known.id,
            stack,
            safe_inspect.shape_of(tensor),
            safe_inspect.dtype_of(tensor),
            str(tensor.device),
            type(tensor).__name__,
            tuple(safe_inspect.attributes(tensor)),
        )
        if described != known.described:
            known.described = described
            self._writer.define(described)
        (self._trainable.add if tensor.requires_grad else self._trainable.discard)(known.id)
        return known

    def _write_trainable(self) -> None:
        trainable = self._writer.parameter_set(self._trainable)
        if trainable != self._trainable_set:
            self._trainable_set = trainable
            self.trainable_changes += 1
            self._writer.emit(events.Trainable(trainable))

    # These two run when an object is collected, on any thread and outside the guard, so they must
    # not write events.

    def _module_died(self, known: KnownModule) -> None:
        if known.layout is not None:
            self.outdated = True

    def _optimizer_died(self, known: KnownOptimizer) -> None:
        self._dead_optimizers.append(known.id)
        self.outdated = True


def _parameter_of(owner: KnownModule, name: str) -> Any:
    parameters = safe_inspect.attributes(owner.reference()).get("_parameters", ())
    return parameters[name] if name in parameters else None  # noqa: SIM401  (TorchScript's lacks get)
