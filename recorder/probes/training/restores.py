"""Records what a checkpoint holds, and which weights a `load_state_dict` really changed."""

import weakref
from collections.abc import Iterator
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch import nn

from ....traces.records import events
from ...core.guard import Recorder
from ...core.plans import Flags, Plan
from ...core.python_core import Call
from ...schedule import Backoff, Schedule
from ...tracking import model_structure, safe_inspect
from ...tracking.learning_rates import host_value
from ...tracking.live_storages import address_of
from ...tracking.model_registry import ModelRegistry
from ...tracking.patching import Probe, after
from ...tracking.planner import Phase, given
from ...tracking.safe_inspect import IdentityMap
from ...tracking.tensor_reader import TensorReader

# A checkpoint's parts are near its top, as in `{"optimizer_states": [{...}]}`.
_MAX_DEPTH = 3
_MAX_BREADTH = 32

_SAMPLED_WEIGHTS = 64


class _Taken(NamedTuple):
    """A call of `state_dict`."""

    stack: int
    step: int


class RestoreProbe:
    def __init__(
        self,
        probe: Probe,
        recorder: Recorder,
        schedule: Schedule,
        models: ModelRegistry,
        tensor_reader: TensorReader,
    ) -> None:
        self._schedule = schedule
        self._reader = tensor_reader
        self._loaded: weakref.ref[nn.Module] | None = None  # and not used since
        self._recorder = recorder
        self._writer = recorder.writer
        self._models = models
        self._backoff = Backoff()
        self._taken: IdentityMap[_Taken] = IdentityMap()  # by dictionary
        self._last_taken: _Taken | None = None
        taking = Plan(returned=(self._after_state_dict,), flags=Flags.IGNORES_NESTED)
        probe.patch(nn.Module, "state_dict", lambda description: taking)
        probe.patch(nn.Module, "load_state_dict", after(self._after_load_weights))
        probe.listen(Phase.BEGUN, self._before_forward, events.Forward)
        # The checkpoints probe has just written the event that these add to.
        probe.patch(torch.serialization, "save", after(self._after_save), torch)
        probe.patch(torch.serialization, "load", after(self._after_load), torch)

    def _after_save(self, call: Call) -> None:
        if self._writer.is_open:
            self._record_parts(given(call, 0, "obj"))

    def _after_load(self, call: Call) -> None:
        if not self._recorder.is_inside(events.Batch):
            self._record_parts(call.result)

    def _record_parts(self, checkpoint: Any) -> None:
        for part in _parts(checkpoint, _MAX_DEPTH) if safe_inspect.is_a(checkpoint, dict) else ():
            self._writer.emit(part)

    def _after_state_dict(self, call: Call) -> None:
        self._last_taken = _Taken(self._recorder.stacks.current_stack(), self._recorder.core.step)
        self._taken.add(call.result, self._last_taken)

    def _after_load_weights(self, call: Call) -> None:
        state = given(call, 1, "state_dict")
        self._loaded = None
        if not self._backoff.is_due(self._recorder.stacks.current_stack()):
            return
        if not safe_inspect.is_a(state, dict) or not safe_inspect.is_a(call.result, tuple):
            return
        own = _named_parameters(call.args[0])
        missing_keys, ignored_keys = call.result
        missing = {key: own[key] for key in missing_keys if key in own}
        renamed = _renamed(missing, {key: dict.get(state, key) for key in ignored_keys})
        self._writer.emit(
            events.WeightsLoaded(
                dict.__len__(state),
                len(ignored_keys),
                self._set_of(list(missing.values())),
                self._set_of([missing[key] for key in renamed]),
                next(iter(renamed.values()), ""),
            )
        )
        taken = self._taken.get(state) or self._last_taken
        if taken is not None and given(call, 3, "assign") is not True:
            shared = [p for key, p in own.items() if _shares_memory(p, dict.get(state, key))]
            if shared:
                self._writer.emit(events.LoadedItself(self._set_of(shared), *taken))
        self._sample(events.LOADED_WEIGHTS, own)
        self._loaded = weakref.ref(call.args[0])
        self._schedule.inspect()

    def _before_forward(self, call: Call) -> None:
        module, self._loaded = self._loaded() if self._loaded else None, None
        if module is not None:
            self._sample(events.WEIGHTS_AT_FIRST_USE, _named_parameters(module))

    def _sample(self, subject: str, parameters: dict[str, torch.Tensor]) -> None:
        # An odd spacing reaches both weights and biases.
        chosen = list(parameters.values())[:: len(parameters) // _SAMPLED_WEIGHTS | 1]
        pairs = zip(map(self._models.parameter_id, chosen), chosen, strict=True)
        self._reader.values(subject, [(id, tensor) for id, tensor in pairs if id is not None])

    def _set_of(self, parameters: list[torch.Tensor]) -> int:
        ids = map(self._models.parameter_id, parameters)
        return self._writer.parameter_set(each for each in ids if each is not None)


def _named_parameters(root: nn.Module) -> dict[str, torch.Tensor]:
    return {
        f"{path}.{name}" if path else name: parameter
        for path, module in model_structure.walk(root)
        for name, parameter in model_structure.own_parameters(module)
    }


def _parts(value: Any, depth: int) -> Iterator[events.SavedOptimizer | events.SavedSchedule]:
    """Find the states of optimizers and schedulers, by the keys that torch gives them."""
    members: Any = value if type(value) in (list, tuple) else ()
    if safe_inspect.is_a(value, dict):
        state, groups = dict.get(value, "state"), dict.get(value, "param_groups")
        if safe_inspect.is_a(state, dict) and type(groups) is list:
            yield _optimizer(state, [group for group in groups if type(group) is dict])
            return
        position = safe_inspect.integer(dict.get(value, "last_epoch"))
        if position is not None and dict.__contains__(value, "_last_lr"):
            yield events.SavedSchedule(position)
            return
        members = dict.values(value)
    for member in islice(members, _MAX_BREADTH if depth else 0):
        yield from _parts(member, depth - 1)


def _optimizer(state: Any, groups: list[dict[str, Any]]) -> events.SavedOptimizer:
    def highest(key: str) -> float | None:
        rates = (host_value(group.get(key)) for group in groups)
        return max((rate for rate in rates if rate is not None), default=None)

    lists = [group.get("params") for group in groups]
    sizes = tuple(len(each) if type(each) is list else 0 for each in lists)
    return events.SavedOptimizer(dict.__len__(state), sizes, highest("lr"), highest("initial_lr"))


def _renamed(missing: dict[str, torch.Tensor], ignored: dict[str, Any]) -> dict[str, str]:
    """Pair each missing key with an ignored one that is the same apart from a prefix."""
    tensors = {key: t for key, t in ignored.items() if safe_inspect.is_a(t, torch.Tensor)}
    by_ending = {ending: key for key in tensors for ending in _endings(key)}
    pairs = {}
    for key, parameter in missing.items():
        other = by_ending.get(key) or next(filter(tensors.__contains__, _endings(key)), None)
        if other and safe_inspect.shape_of(tensors[other]) == safe_inspect.shape_of(parameter):
            pairs[key] = other
    return pairs


def _endings(key: str) -> list[str]:
    """Return `a.b.c`, `b.c` and `c` for `a.b.c`."""
    parts = key.split(".")
    return [".".join(parts[start:]) for start in range(len(parts))]


def _shares_memory(parameter: torch.Tensor, value: Any) -> bool:
    if not safe_inspect.is_a(value, torch.Tensor) or not (address := address_of(value)):
        return False
    return address == address_of(parameter) and value.storage_offset() == parameter.storage_offset()


install = RestoreProbe
