"""The text and the user's line for each call in a timeline or a comparison."""

from collections.abc import Iterable
from typing import Any

from ...traces.records import definitions, events
from ...traces.records.definitions import Site
from .. import formatting
from ..bounded_dict import BoundedDict
from ..locations import Locator
from ..state.calls import Call, Failure, Location
from ..state.definitions import Stack
from ..state.optimizers import Optimizer
from ..state.training_state import ModeChange, State

# Steady training repeats a few dozen calls, so their labels and lines are cached.
_CACHE_SIZE = 4096


class CallLabels:
    """Describes the calls of one process as the user would have written them."""

    def __init__(self, state: State, locator: Locator) -> None:
        self._state = state
        self._locator = locator
        self._names: BoundedDict[tuple[type, Any], str] = BoundedDict(_CACHE_SIZE)
        # By identity, since hashing a deep stack is slow. Holding the stack keeps its id unique.
        self._sites: BoundedDict[int, tuple[Stack, Site | None]] = BoundedDict(_CACHE_SIZE)

    def site(self, location: Location) -> Site | None:
        """Return the user's line.

        Its id is zeroed, so that lines compare equal across processes.
        """
        stack = location.stack
        if id(stack) not in self._sites:
            site = self._locator.line(stack)._replace(id=0) if stack else None
            self._sites[id(stack)] = (stack, site)
        return self._sites[id(stack)][1]

    def call(self, call: Call[Any]) -> str:
        key = (type(call.event), call.event)
        if key not in self._names:
            self._names[key] = self._name(call)
        return self._names[key]

    def result(self, call: Call[Any], numbers: bool) -> str:
        """Return the suffix for a call that has just ended, with its `numbers` if asked."""
        if call.failure is not None:
            return f" raised {call.failure.name}"
        if isinstance(call.event, events.Batch):
            current = self._state.data.loader(call.event.loader).current
            if current is not None and current.ended:
                return " found no more"
        return f": {text}" if numbers and (text := self._numbers(call)) else ""

    def mode_change(self, change: ModeChange) -> str:
        method = "train" if change.training else "eval"
        return f"{self._state.module_name(change.module)}.{method}()"

    def build(self, optimizer: Optimizer) -> str:
        return f"new {optimizer.name}"

    def failure(self, failure: Failure) -> str:
        return formatting.quote(failure)

    def _name(self, call: Call[Any]) -> str:
        state, event = self._state, call.event
        match event:
            case events.Forward():
                name = f"{state.module_name(event.module)}.forward"
                return f"{name}(){forward_mode(event)}"
            case events.Backward():
                options = _flags(retain_graph=event.retain_graph, create_graph=event.create_graph)
                options += ["inputs=..."] if event.limited and event.accumulates else []
                name = "backward" if event.accumulates else "autograd.grad"
                return f"{name}({', '.join(options)})"
            case events.Step():
                name = state.optimizers[event.optimizer].name
                return f"{name}.step({'closure' if event.closure else ''})"
            case events.ZeroGrad():
                return formatting.clear(state, call)
            case events.Clip():
                return "clip_grad_value_()" if event.by_value else "clip_grad_norm_()"
            case events.ScalerCall():
                return f"GradScaler.{event.method}()"
            case events.SchedulerStep():
                name = state.definitions.class_name(definitions.Scheduler, event.scheduler)
                return f"{name}.step({'epoch' if event.explicit else ''})"
            case events.LoadWeights():
                options = _flags(assign=event.assign)
                return f"{state.module_name(event.module)}.load_state_dict({', '.join(options)})"
            case events.LoadOptimizerState():
                return f"{state.optimizers[event.optimizer].name}.load_state_dict()"
            case events.LoaderPass():
                return "iter(loader)"
            case events.Batch():
                return "next(loader)"
            case events.Collective():
                return f"{formatting.collective(event.operation)}()"
        return "init_process_group()"

    def _numbers(self, call: Call[Any]) -> str:
        state, event = self._state, call.event
        backward = state.last_backward
        clipping = state.clippings[-1] if state.clippings else None
        if backward is not None and backward.call is call:
            loss = "" if backward.loss is None else f"loss {backward.loss:.6g}, "
            return f"{loss}wrote {formatting.plural(backward.written.bit_count(), 'gradient')}"
        if clipping is not None and clipping.call is call:
            norm = "" if clipping.norm is None else f"norm {clipping.norm:.6g}, "
            return f"{norm}limit {event.limit:g}"
        if isinstance(event, events.Step | events.SchedulerStep):
            found = state.optimizers[event.optimizer].learning_rates
            return f"lr {rates(found)}" if found else ""
        if isinstance(event, events.Collective) and event.shapes:
            return f"{event.dtype} {shapes(event.shapes)}"
        return ""


def forward_mode(event: events.Forward) -> str:
    """Return a suffix such as " in eval mode", or nothing for an ordinary training forward."""
    modes = [] if event.training else ["in eval mode"]
    modes += [] if event.grad_enabled else ["without grad"]
    return f" {', '.join(modes)}" if modes else ""


def rates(values: Iterable[float | None]) -> str:
    return ", ".join("unknown" if lr is None else f"{lr:.6g}" for lr in values)


def shapes(values: Iterable[tuple[int, ...]]) -> str:
    return ", ".join(str(list(shape)) for shape in values)


def _flags(**flags: bool) -> list[str]:
    return [f"{name}=True" for name, is_set in flags.items() if is_set]
