"""Keeps track of the job's modules, optimizers and parameters, and gives each an id.

The recorder never holds a reference to a parameter. A strong one would keep its memory alive after
the job has dropped it. A weak one makes `torch.utils.swap_tensors` raise, and torch uses that
function in `Module.to` and `load_state_dict` for sharded and other subclassed tensors. So a
parameter is known by its `id()`, and is reached through its owner, a module or an optimizer, which
can be weakly referenced. Python reuses addresses, so an `id()` is trusted only for as long as an
owner still holds a parameter at that address.

Probes call `invalidate` when a model may have changed, and the next `update` scans all modules.
Plans hold ids and addresses from here, so every change empties the core's cache.
"""

import operator
import time
import weakref
from array import array
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

import torch
from torch import nn

from ...traces.records import definitions, events
from .. import libraries
from ..core import limits, notices
from ..core.exceptions import type_name
from ..core.guard import WRITER_PROBE, Recorder
from ..core.plans import ParameterList, Reader, result_of
from . import safe_inspect
from .model_structure import children_of, inner_optimizers, own_parameters, parameter_lists, walk
from .parameters import Parameters
from .process_groups import ProcessGroups
from .safe_inspect import IdentityMap, comes_from_torch
from .thread_claims import ThreadClaims

# A job that builds modules at every step must not be scanned at every step. Once scans have taken
# this many seconds in all, they are limited to this fraction of the running time.
_UNTHROTTLED_SECONDS = 1.0
_MAX_TIME_FRACTION = 0.01

_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.ParameterList, nn.ParameterDict)

# Reads a value for a call that is being described, and makes a guard of it.
_Read = Callable[[Reader], Any]


@dataclass(eq=False)
class KnownModule:
    """A module, the stack that built it, and its path and layout at the last scan."""

    reference: "weakref.ref[nn.Module]"
    stack: int
    copied: bool = False
    id: int = 0  # given when an event first names it
    registration_stacks: dict[str, int] = field(default_factory=dict)  # parameter name to stack
    is_scanned: bool = False
    path: str = ""
    layout: definitions.Layout | None = None


@dataclass(eq=False)
class KnownOptimizer:
    """An optimizer, with the addresses and ids of its parameters at the last `refresh`."""

    reference: "weakref.ref[Any]"
    id: int
    built_in_step: int
    addresses: list[int] = field(default_factory=list)
    parameters: list[int] = field(default_factory=list)
    param_groups: events.ParamGroups | None = None
    has_stepped: bool = False
    follows_load: bool = False  # weights were loaded since its last inspected step
    inspected_steps: int = 0
    sampled_step: int = 0  # its gradients need no sample up to this step
    steps_that_only_read: float = 0  # the gradients; minus infinity once one has written any
    listed: ParameterList | None = None
    # ZeRO 3 hands its optimizer a partition only for the length of a step. These are the ids of
    # those that it has had, by their address, that of their memory, and their size.
    partitions: dict[tuple[int, int, int], int] = field(default_factory=dict)

    @property
    def wraps(self) -> bool:
        return self.param_groups is not None and bool(self.param_groups.wraps)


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
    `is_behind` means that a scan is due, and has been put off to save time.
    """

    def __init__(self, recorder: Recorder, groups: ProcessGroups) -> None:
        self._groups = groups
        self._core = recorder.core
        self._writer = recorder.writer
        self._stacks = recorder.stacks
        self.claims = ThreadClaims(recorder.core)
        self.modules: IdentityMap[KnownModule] = IdentityMap(self._module_died)
        self.optimizers: IdentityMap[KnownOptimizer] = IdentityMap(self._optimizer_died)
        self.optimizer_ids: set[int] = set()  # of those that are alive
        self._outdated = True
        self.is_behind = False
        self.generation = 0
        self.trainable_changes = 0  # how often the set of trainable parameters has changed
        self._parameters: dict[int, _KnownParameter] = {}
        self._next_parameter = 0
        self._unoptimized: list[tuple[int, KnownModule, str, int]] = []
        self._unoptimized_lists: list[ParameterList] = []
        self._dead_optimizers: list[int] = []
        self._layouts: tuple[int, ...] | None = None
        self._trainable: set[int] = set()
        self._trainable_set: int | None = None
        self._clock = time.monotonic
        self._started = self._clock()
        self._scan_seconds = 0.0
        recorder.subscribe(WRITER_PROBE, notices.Forked, self._after_fork)

    @property
    def has_modules(self) -> bool:
        return bool(self._layouts)

    @property
    def structure(self) -> object:
        """A value that changes when a model gains or loses a layer, or one is frozen."""
        return self._layouts, self.trainable_changes

    def invalidate(self) -> None:
        self._outdated = True
        self._core.forget_plans()

    def _after_fork(self, notice: notices.Forked) -> None:
        """Have the next scan write everything again, for the child's new stream."""
        self.invalidate()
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
            known = KnownOptimizer(weakref.ref(optimizer), self._writer.new_id(), self._core.step)
            self.optimizers.add(optimizer, known)
            self.optimizer_ids.add(known.id)
            defaults = safe_inspect.settings(
                safe_inspect.attributes(optimizer).get("defaults") or {}
            )
            name, inherits = type_name(type(optimizer)), comes_from_torch(optimizer, "step")
            self._writer.define(definitions.Optimizer(known.id, built_at, name, defaults, inherits))
            self.invalidate()
        return known

    def innermost(self, known: KnownOptimizer) -> KnownOptimizer:
        """Return the optimizer at the bottom of a wrapper, or the first if there are several."""
        if known.has_stepped and not known.wraps:
            return known
        nested = [known]
        while (inner := inner_optimizers(nested[-1].reference())) and self.optimizer(
            inner[0]
        ) not in nested:
            nested.append(self.optimizer(inner[0]))
        return nested[-1]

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
        known = self.optimizers.get(optimizer) or self.optimizer(optimizer)
        groups = parameter_lists(optimizer)
        if known.param_groups is None or known.addresses != list(map(id, chain(*groups))):
            self.refresh(optimizer)
            self.invalidate()
        return Parameters(known.parameters, groups)

    def param_groups_reader(self, optimizer: Any) -> Reader:
        """Return a reader for an optimizer's `param_groups`.

        A wrapper's is often a property that returns an inner optimizer's. The reader then goes to
        that one directly, and runs no Python code.
        """
        inner = self.innermost(self.optimizer(optimizer))
        shared = safe_inspect.attributes(inner.reference()).get("param_groups")
        is_shared = shared is getattr(optimizer, "param_groups", None)
        owner = inner if is_shared else self.optimizer(optimizer)
        return result_of(owner.reference).then("param_groups")

    def claim(self, optimizer: Any, read: _Read) -> ParameterList:
        """Claim an optimizer's parameters for this thread, and return them for a plan."""
        listed = self._list_of(optimizer, read)
        self.claims.claim(self.optimizer(optimizer).parameters)
        return listed

    def _list_of(self, optimizer: Any, read: _Read) -> ParameterList:
        """Return an optimizer's parameters for a plan, which `read` guards against changes."""
        known = self.optimizers.get(optimizer) or self.optimizer(optimizer)
        reader = known.listed.reader if known.listed else self.param_groups_reader(optimizer)
        addresses = read(reader.then(self._core.addresses)) or b""
        if known.listed is None or known.listed.addresses != addresses or not known.param_groups:
            self.parameters_of(optimizer)
            known.listed = self.list_at(reader, addresses)
        return known.listed

    def list_at(self, reader: Reader, addresses: bytes) -> ParameterList:
        """Return the known parameters among some tensors, for a plan."""
        found = [(a, self._parameters.get(a)) for a in memoryview(addresses).cast("Q")]
        ids = [known.id if known and known.is_at(address) else -1 for address, known in found]
        return ParameterList(reader, addresses, array("i", ids).tobytes())

    def all_lists(self, read: _Read) -> tuple[ParameterList, ...]:
        """Return the parameters of `all_parameters` for a plan."""
        held = (self._list_of(optimizer, read) for optimizer, _ in self.optimizers.items())
        distinct = {listed.addresses: listed for listed in held}  # wrappers share theirs
        return (*distinct.values(), *self._unoptimized_lists)

    def all_parameters(self, even_if_shared: bool = True) -> Parameters:
        """Return every optimizer's parameters, then the trainable ones that no optimizer has.

        Those that only other threads train are left out. Pass False if this thread may not be
        training at all, to leave out every one that another thread does.
        """
        found = self._all_parameters()
        if foreign := self.claims.of_other_threads(not even_if_shared):
            own = {p: tensor for p, tensor in found.pairs() if p not in foreign}
            return Parameters(list(own), [list(own.values())])
        return found

    def _all_parameters(self) -> Parameters:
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

    def frozen_parameters(self) -> list[tuple[int, torch.Tensor]]:
        """Return the parameters of modules that `all_parameters` leaves out."""
        return [
            (known.id, tensor)
            for address, known in self._parameters.items()
            if known.module and known.optimizer is None and known.id not in self._trainable
            if id(tensor := _parameter_of(*known.module)) == address
        ]

    def update(self) -> None:
        """Scan the modules if they may have changed, and the time limit allows."""
        if self._outdated:
            started = self._clock()
            allowed = _UNTHROTTLED_SECONDS + _MAX_TIME_FRACTION * (started - self._started)
            self.is_behind = self._scan_seconds > allowed
            if not self.is_behind:
                self._scan()
                self._scan_seconds += self._clock() - started

    def refresh(self, optimizer: Any) -> None:
        """Record an optimizer's parameter groups and inner optimizers, if they have changed."""
        known = self.optimizer(optimizer)
        groups = parameter_lists(optimizer)
        addresses = [id(tensor) for group in groups for tensor in group]
        for address in set(known.addresses).difference(addresses):
            if (gone := self._parameters.get(address)) is not None and gone.optimizer is known:
                gone.optimizer = None
        ids = [[self._register(tensor, optimizer=known).id for tensor in group] for group in groups]
        known.addresses = addresses
        known.parameters = [parameter for group in ids for parameter in group]
        known.listed = None
        wraps = tuple(self.optimizer(inner).id for inner in inner_optimizers(optimizer))
        repeated = [parameter for parameter, n in Counter(known.parameters).items() if n > 1]
        *sets, repeated_set = map(self._writer.parameter_set, [*ids, repeated])
        param_groups = events.ParamGroups(known.id, tuple(sets), wraps, repeated_set)
        if param_groups != known.param_groups:
            known.param_groups = param_groups
            self._core.forget_plans()
            self._writer.emit(param_groups)
        self._write_trainable()

    def _scan(self) -> None:
        """Walk all models and optimizers, record what has changed, and drop dead parameters."""
        self.generation += 1
        while self._dead_optimizers:
            dead = self._dead_optimizers.pop()
            self._writer.emit(events.ParamGroups(dead, (), ()))
            self._writer.forget(definitions.Optimizer, dead)
        if len(self._core.last_values) > limits.MAX_LAST_VALUES:
            self._core.last_values.clear()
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
        self._unoptimized_lists = [
            _one_parameter(parameter, owner, name, address)
            for parameter, owner, name, address in self._unoptimized
        ]
        kept = held.union(seen)
        self._parameters = {a: known for a, known in self._parameters.items() if a in kept}
        self._trainable &= {known.id for known in self._parameters.values()}
        self._write_trainable()
        self._outdated = False
        self._core.forget_plans()

    def _define_layout(self, root: nn.Module, seen: dict[int, _KnownParameter]) -> int:
        """Return the id of a model's layout, or 0 if it has no parameters. Add those to `seen`."""
        paths, parameters, containers, flagged = [], [], [], []
        classes: set[type] = set()
        for path, module in walk(root):
            owner = self.module(module)
            owner.path, owner.is_scanned = path, True
            classes.add(type(module))
            if safe_inspect.is_a(module, _CONTAINERS):
                containers.append(path)
            if safe_inspect.attributes(module).get("requires_grad") is False:
                flagged.append(module)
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
            self._writer.parameter_set(p for each in flagged for p in self.parameters_under(each)),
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
            known = self._parameters[id(tensor)] = _KnownParameter(self._id_for(tensor, optimizer))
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
            self._groups.placements(tensor),
        )
        if described != known.described:
            known.described = described
            self._writer.define(described)
        (self._trainable.add if tensor.requires_grad else self._trainable.discard)(known.id)
        return known

    def _id_for(self, tensor: torch.Tensor, optimizer: KnownOptimizer | None) -> int:
        """Return a new id, unless the optimizer has had this very partition before."""
        new = self._next_parameter
        if optimizer is not None and libraries.is_partition(safe_inspect.attributes(tensor)):
            key = (id(tensor), tensor.data_ptr(), tensor.numel())
            if (known := optimizer.partitions.setdefault(key, new)) != new:
                return known
        self._next_parameter += 1
        return new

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
            self.invalidate()

    def _optimizer_died(self, known: KnownOptimizer) -> None:
        self._dead_optimizers.append(known.id)
        self.optimizer_ids.discard(known.id)
        self.invalidate()


def _one_parameter(parameter: int, owner: KnownModule, name: str, address: int) -> ParameterList:
    # With two keys, `itemgetter` returns a tuple.
    getters = ("_parameters", operator.itemgetter(name, name))
    reader = result_of(owner.reference).then(*getters)
    return ParameterList(reader, array("Q", [address]).tobytes(), array("i", [parameter]).tobytes())


def _parameter_of(owner: KnownModule, name: str) -> Any:
    parameters = safe_inspect.attributes(owner.reference()).get("_parameters", ())
    return parameters[name] if name in parameters else None  # noqa: SIM401  (TorchScript's lacks get)
