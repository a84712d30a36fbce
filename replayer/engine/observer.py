"""The interface through which rules and reports follow a replay."""

from collections.abc import Callable
from typing import Any, ClassVar, get_args

from ...traces.records import events
from ...traces.records.kinds import Record
from ..state.calls import Call, Location
from ..state.dataloaders import Exhaustion
from ..state.gradients import Contribution
from ..state.op_window import BackwardPass, Window
from ..state.optimizers import Optimizer, PerSampleReuse, Update
from ..state.parameters import WeightSample
from ..state.schedulers import Schedule
from ..state.training_state import ModeChange

_CALL_METHODS = ("on_call", "on_call_end")


class Observer:
    """Receives callbacks during a replay. Override the methods that you need.

    Each method is called after the state has been updated, except for `on_gap`.
    """

    # The types of call that `on_call` and `on_call_end` are for. `Broadcast` skips all others.
    call_types: ClassVar[tuple[type, ...]] = get_args(events.CallEvent)

    # The types of event that `on_event` is for. A replay reads this once, as it starts.
    event_types: tuple[type, ...] = ()

    def parts(self) -> list["Observer"]:
        """Return the observers that the callbacks reach. Only `Broadcast` overrides this."""
        return [self]

    def on_event(self, event: Record) -> None:
        """An event of one of `event_types` was applied. Prefer a more specific method."""

    def on_call(self, call: Call[Any]) -> None:
        """A call began."""

    def on_call_end(self, call: Call[Any]) -> None:
        """A call returned, or raised `call.failure`."""

    def on_failure(self, call: Call[Any]) -> None:
        """A call raised `call.failure`."""

    def on_backward(self, backward: BackwardPass) -> None:
        """An outermost backward ended."""

    def on_update(self, update: Update) -> None:
        """An optimizer stepped, or a scaler skipped its step."""

    def on_step_end(self, step: int) -> None:
        """This step's update finished. After a gap, `State.step` may have jumped by several."""

    def on_per_sample_reuse(self, reuse: PerSampleReuse) -> None:
        """A differentially private optimizer stepped on per-sample gradients that it had used."""

    def on_clear(self, cleared: list[Contribution], call: Call[Any] | None) -> None:
        """Gradients were set to None or zeroed. `call` is the innermost open call, if any."""

    def on_schedule(self, schedule: Schedule, call: Call[Any]) -> None:
        """A scheduler's step returned or raised."""

    def on_mode_change(self, change: ModeChange) -> None:
        """`train` or `eval` was called."""

    def on_build(self, optimizer: Optimizer) -> None:
        """An optimizer was constructed."""

    def on_weights(self, sample: WeightSample, location: Location) -> None:
        """Some weights were sampled."""

    def on_window(self, window: Window) -> None:
        """An op window closed, or the events ended inside one."""

    def on_exhaustion(self, exhaustion: Exhaustion) -> None:
        """A sampler or loader was run to its end with no training in between."""

    def on_graphs_alive(self, count: events.GraphsAlive, at: Location) -> None:
        """The recorder counted how many graphs from earlier calls of a line are still alive."""

    def on_input(self, shapes: events.InputShapes) -> None:
        """The forward that has just begun was given tensors of these shapes."""

    def on_memory(self) -> None:
        """Memory was sampled."""

    def on_unused_checkpoint(self, unused: events.UnusedCheckpoint, at: Location) -> None:
        """The checkpoint that was loaded at `at` is no longer used, but still takes memory."""

    def on_values(self, values: events.Values) -> None:
        """Digests of some tensors were sampled, for any subject."""

    def on_gap(self, probe: str | None) -> None:
        """A probe was turned off or, if `probe` is None, events are missing.

        This is called before the state is reset, so an observer can still draw conclusions from it.
        """


class Broadcast(Observer):
    """Forwards each callback to the observers that override it."""

    def __init__(self, observers: list[Observer]) -> None:
        self.event_types = tuple({kind for observer in observers for kind in observer.event_types})
        for name in vars(Observer):
            if name.startswith("on_"):
                setattr(self, name, _fan_out(name, observers))
        self._parts = [part for observer in observers for part in observer.parts()]

    def parts(self) -> list[Observer]:
        return self._parts


def _fan_out(name: str, observers: list[Observer]) -> Callable[..., None]:
    """Return a function that calls the method `name` on each observer that overrides it."""
    default = getattr(Observer, name)
    listeners = [o for o in observers if getattr(type(o), name) is not default]
    methods = [getattr(listener, name) for listener in listeners]
    by_call_type = {
        kind: [getattr(o, name) for o in listeners if kind in o.call_types]
        for kind in (Observer.call_types if name in _CALL_METHODS else ())
    }

    by_event_type = {
        kind: [o.on_event for o in listeners if kind in o.event_types]
        for listener in listeners
        for kind in (listener.event_types if name == "on_event" else ())
    }

    def report(*arguments: Any) -> None:
        for method in methods:
            method(*arguments)

    def report_call(call: Call[Any]) -> None:
        for method in by_call_type[type(call.event)]:
            method(call)

    def report_event(event: Record) -> None:
        for method in by_event_type.get(type(event), ()):
            method(event)

    if name == "on_event":
        return report_event
    return report_call if name in _CALL_METHODS else report
