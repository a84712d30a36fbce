"""Knows the job's modules, optimizers and parameters, and gives each its id.

No parameter is held, even weakly: a weak reference makes `torch.utils.swap_tensors` raise. A
parameter is known by its address, for as long as an owner that we know still has it there.
"""

import time
import weakref
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from ...traces.records import definitions, events
from ..core.event_writer import EventWriter
from ..core.exceptions import type_name
from ..core.stacks import StackTable
from . import safe_inspect
from .parameters import Parameters
from .safe_inspect import IdentityMap

# A job that builds modules at every step gets a census only this often: after the first seconds'
# worth, censuses take at most this share of the time.
_UNTHROTTLED_SECONDS = 1.0
_MAX_TIME_FRACTION = 0.01

_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.ParameterList, nn.ParameterDict)
_MAX_WRAPPED = 1024

# Until the next census, a list of more than a few tensors is known by its length and every so many.
_MAX_FULLY_COMPARED = 64
_FINGERPRINT_SPACING = 16
_MAX_CACHED_LISTS = 64


@dataclass(eq=False)
class KnownModule:
    reference: "weakref.ref[nn.Module]"
    stack: int
    copied: bool = False
    id: int = 0  # given when an event first names it
    registration_stacks: dict[str, int] = field(default_factory=dict)  # parameter name to stack
    path: str = ""
    layout: definitions.Layout | None = None


@dataclass(eq=False)
class KnownOptimizer:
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
    id: int
    module: tuple[KnownModule, str] | None = None
    optimizer: KnownOptimizer | None = None
    described: definitions.Parameter | None = None

    def is_at(self, address: int) -> bool:
        if self.optimizer is not None and self.optimizer.reference() is not None:
            return True  # `refresh` unlinks a parameter that has left its optimizer
        return self.module is not None and id(_parameter_of(*self.module)) == address


class ModelRegistry:
    def __init__(self, writer: EventWriter, stacks: StackTable) -> None:
        self._writer = writer
        self._stacks = stacks
        self.modules: IdentityMap[KnownModule] = IdentityMap(self._module_died)
        self.optimizers: IdentityMap[KnownOptimizer] = IdentityMap(self._optimizer_died)
        self.outdated = True
        self.generation = 0
        self.trainable_changes = 0  # counts changes in which parameters are trainable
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
        """Have everything written again, as a forked child's new stream needs."""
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
        """The optimizer at the bottom of a wrapper, or the first if there are several."""
        if known.has_stepped and known.param_groups is not None and not known.param_groups.wraps:
            return known
        chain = [known]
        while (inner := _wrapped(chain[-1].reference())) and self.optimizer(inner[0]) not in chain:
            chain.append(self.optimizer(inner[0]))
        return chain[-1]

    def parameter_id(self, tensor: torch.Tensor) -> int | None:
        known = self._parameters.get(id(tensor))
        return known.id if known is not None and known.is_at(id(tensor)) else None

    def parameters_under(self, module: nn.Module) -> list[int]:
        found = (
            self.parameter_id(parameter)
            for _, submodule in walk(module)
            for _, parameter in _own_parameters(submodule)
        )
        return [parameter for parameter in found if parameter is not None]

    def parameters_of(self, optimizer: Any) -> Parameters:
        """Notices at once if a group's length or ends have changed, and at a census if more has."""
        known = self.optimizers.get(optimizer) or self.optimizer(optimizer)
        groups, fingerprint = _groups(optimizer)
        if known.param_groups is None or fingerprint != known.fingerprint:
            self.refresh(optimizer)
            self.outdated = True
        return Parameters(known.parameters, groups)

    def known_among(self, tensors: list[torch.Tensor]) -> Parameters:
        """Those of these tensors that are known parameters."""
        compared = (
            tensors[::_FINGERPRINT_SPACING] if len(tensors) > _MAX_FULLY_COMPARED else tensors
        )
        fingerprint = (self.generation, len(tensors), *map(id, compared))
        if not self.outdated and (listed := self._cached_lists.get(fingerprint)) is not None:
            return Parameters(listed, [tensors])
        found = list(map(self.parameter_id, tensors))
        ids = [parameter for parameter in found if parameter is not None]
        if len(ids) == len(tensors):
            if len(self._cached_lists) >= _MAX_CACHED_LISTS:
                self._cached_lists.clear()
            self._cached_lists[fingerprint] = ids
        known = [tensor for tensor, p in zip(tensors, found, strict=True) if p is not None]
        return Parameters(ids, [known])

    def all_parameters(self) -> Parameters:
        """Every optimizer's parameters, then the trainable ones that no optimizer holds."""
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
        """Take a census if the modules may have changed, and there is time for one."""
        if self.outdated:
            started = self._clock()
            if self._scan_seconds <= _UNTHROTTLED_SECONDS + _MAX_TIME_FRACTION * (
                started - self._started
            ):
                self._scan()
                self._scan_seconds += self._clock() - started

    def refresh(self, optimizer: Any) -> None:
        """Record what an optimizer holds and wraps, if that has changed."""
        known = self.optimizer(optimizer)
        groups, known.fingerprint = _groups(optimizer)
        addresses = [id(tensor) for group in groups for tensor in group]
        for address in set(known.addresses).difference(addresses):
            if (gone := self._parameters.get(address)) is not None and gone.optimizer is known:
                gone.optimizer = None
        ids = [[self._register(tensor, optimizer=known).id for tensor in group] for group in groups]
        known.addresses = addresses
        known.parameters = [parameter for group in ids for parameter in group]
        wraps = tuple(self.optimizer(inner).id for inner in _wrapped(optimizer))
        param_groups = events.ParamGroups(
            known.id, tuple(map(self._writer.parameter_set, ids)), wraps
        )
        if param_groups != known.param_groups:
            known.param_groups = param_groups
            self._writer.emit(param_groups)
        self._write_trainable()

    def _scan(self) -> None:
        self.generation += 1
        while self._dead_optimizers:
            self._writer.emit(events.ParamGroups(self._dead_optimizers.pop(), (), ()))
        modules = [module for module, _ in self.modules.items()]
        children = {id(child) for module in modules for _, child in _children(module)}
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
        paths, parameters, containers = [], [], []
        classes: set[type] = set()
        for path, module in walk(root):
            owner = self.module(module)
            owner.path = path
            classes.add(type(module))
            if safe_inspect.is_a(module, _CONTAINERS):
                containers.append(path)
            for name, tensor in _own_parameters(module):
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

    # These two run whenever an object is collected, on any thread, so they only take a note.

    def _module_died(self, known: KnownModule) -> None:
        if known.layout is not None:
            self.outdated = True

    def _optimizer_died(self, known: KnownOptimizer) -> None:
        self._dead_optimizers.append(known.id)
        self.outdated = True


def walk(root: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """Like `named_modules`, which the job may have overridden."""
    seen = set()
    pending = [("", root)]
    while pending:
        path, module = pending.pop()
        if id(module) not in seen:
            seen.add(id(module))
            yield path, module
            below = [(f"{path}.{n}" if path else n, child) for n, child in _children(module)]
            pending += reversed(below)


def has_no_parameters(module: nn.Module) -> bool:
    """Whether it plainly has no parameters, like a loss or an activation."""
    fields = safe_inspect.attributes(module)
    return not fields.get("_parameters") and not fields.get("_modules")


def _members(module: nn.Module, table: str, cls: type) -> list[tuple[str, Any]]:
    members = safe_inspect.attributes(module).get(table)
    items = list(members.items()) if members is not None else []
    return [(str(name), member) for name, member in items if safe_inspect.is_a(member, cls)]


def _children(module: nn.Module) -> list[tuple[str, nn.Module]]:
    return _members(module, "_modules", nn.Module)


def _own_parameters(module: nn.Module) -> list[tuple[str, torch.Tensor]]:
    # functional_call puts tensors with a history in the parameters' places.
    return [(n, p) for n, p in _members(module, "_parameters", torch.Tensor) if p.is_leaf]


def _parameter_of(owner: KnownModule, name: str) -> Any:
    parameters = safe_inspect.attributes(owner.reference()).get("_parameters", ())
    return parameters[name] if name in parameters else None  # noqa: SIM401  (TorchScript's lacks get)


def _groups(optimizer: Any) -> tuple[list[list[torch.Tensor]], list[int]]:
    """Its lists of parameters, and their outline: the length and both ends of each."""
    groups = []
    fingerprint: list[int] = []
    for group in getattr(optimizer, "param_groups", None) or ():
        if issubclass(type(tensors := group.get("params")), (list, tuple)):
            groups.append(tensors)
            fingerprint += (len(tensors), id(tensors[0]), id(tensors[-1])) if tensors else (0,)
    return groups, fingerprint


def _wrapped(optimizer: Any) -> list[torch.optim.Optimizer]:
    """The optimizers among its attributes, or in a list or dictionary that is one."""
    found = {}
    for name, value in safe_inspect.attributes(optimizer).copy().items():
        if name == "state":
            continue
        members = list(value.values()) if type(value) is dict else value
        for member in members[:_MAX_WRAPPED] if type(members) in (list, tuple) else [value]:
            if safe_inspect.is_a(member, torch.optim.Optimizer) and member is not optimizer:
                found[id(member)] = member
    return list(found.values())
