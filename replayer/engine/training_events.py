"""The part of a replay that follows gradients through backward passes, clips, clears and steps."""

from collections.abc import Callable
from typing import Any

from ...traces.records import events, ops
from ..state.calls import Call
from ..state.clipping import Clipping
from ..state.collectives import elements
from ..state.gradients import Contribution, Gradients, parameters_of
from ..state.op_window import BackwardPass
from ..state.ops import Use
from ..state.optimizers import Optimizer, PerSampleReuse, Update
from ..state.training_state import State
from .observer import Observer

_MAX_FORWARDS = 64

# How far behind a loss to look for the scaler's multiplication.
_SCALE_DEPTH = 4


class Training:
    def __init__(self, state: State, observer: Observer) -> None:
        self._state = state
        self._observer = observer
        self.handlers: dict[type, Callable[[Any], None]] = {
            events.Gradients: self._gradients,
            events.Scalar: self._scalar,
            events.LearningRates: self._rates,
            events.OptimizerState: self._optimizer_state,
            **dict.fromkeys(
                (
                    events.Graph,
                    events.SavedTensor,
                    events.CarriedNode,
                    ops.Roots,
                    ops.GradientTensors,
                ),
                self._in_backward,
            ),
        }
        self._passes_at_last_step: dict[int, int] = {}
        self.forget()

    def forget(self) -> None:
        """Begin, or begin again after a gap."""
        state = self._state
        ever_written, state.gradients = state.gradients.ever_written, Gradients()
        state.gradients.ever_written = ever_written
        state.last_backward = None
        for optimizer in state.optimizers.all():
            optimizer.used_per_sample = frozenset()
        self._passes: dict[Call[Any], BackwardPass] = {}
        self._found: dict[Call[Any], list[Contribution]] = {}  # by each open step
        self._stepped: set[Call[Any]] = set()  # open calls inside which an optimizer has stepped
        self._forwards: dict[events.Forward, Call[events.Forward]] = {}
        self._unspent_scales = 0
        self._scaling = False  # whether a loss has been scaled since the scaler's last update

    def begin(self, call: Call[Any]) -> None:
        state, event = self._state, call.event
        if isinstance(event, events.Forward):
            builds = event.grad_enabled and call.enclosing(events.Backward) is None
            if builds and (len(self._forwards) < _MAX_FORWARDS or event in self._forwards):
                self._forwards[event] = call
        elif isinstance(event, events.Backward):
            if call.enclosing(events.Backward) is call:
                self._begin_backward(call)
        elif isinstance(event, events.Step):
            if not event.closure:
                self._use_gradients(call)
        elif isinstance(event, events.Collective):
            self._note_reduction(call)
        elif isinstance(event, events.ZeroGrad):
            state.clears.append(call)
        elif isinstance(event, events.Clip):
            state.clippings.append(
                clipping := Clipping(call, state.definitions.mask(event.parameters))
            )
            state.gradients.forget_used_sample(clipping.parameters)
            for contribution in state.gradients.split(clipping.parameters):
                contribution.clipping = clipping
        elif isinstance(event, events.SchedulerStep):
            optimizer = state.optimizers[event.optimizer]
            state.schedules.take_step(
                call, optimizer, state.optimizers.updates, state.counts.total()
            )
        elif isinstance(event, events.LoadOptimizerState) and event.entries:
            state.optimizers.innermost(event.optimizer).loaded = call

    def end(self, call: Call[Any]) -> None:
        event = call.event
        if (backward := self._passes.pop(call, None)) is not None:
            if backward.window is not None and not backward.roots:
                backward.window.opaque = True
            self._state.replicas.take_backward(backward)
            self._observer.on_backward(backward)
            self._state.last_backward = backward
        elif isinstance(event, events.Step):
            self._end_step(call)
        elif isinstance(event, events.ScalerCall) and call.failure is None:
            self._end_scaler_call(call)
        elif isinstance(event, events.SchedulerStep):
            self._observer.on_schedule(self._state.schedules.of(call), call)
        self._stepped.discard(call)
        self._found.pop(call, None)

    # Backward

    def _begin_backward(self, call: Call[events.Backward]) -> None:
        state = self._state
        scaled = True if self._unspent_scales else None if self._scaling else False
        self._unspent_scales = max(0, self._unspent_scales - 1)
        backward = BackwardPass(call, list(self._forwards.values()), state.window, scaled)
        self._passes[call] = backward
        if state.window is not None:
            state.window.passes.append(backward)
        if call.event.accumulates:
            self._forwards.clear()
            state.backward_passes += 1
            state.gradients.begin_backward()
            state.data.note_backward()

    def _note_reduction(self, call: Call[events.Collective]) -> None:
        """A scalar that is reduced after backward is a loss or a count, and no gradient."""
        last = self._state.last_backward
        if (backward := self._open_pass()) is not None:
            backward.reduced = True
        elif last is not None and "reduce" in call.event.operation and elements(call.event) > 1:
            last.reduced |= not last.stepped_by

    def _open_pass(self) -> BackwardPass | None:
        call = self._state.calls.innermost
        outermost = call.enclosing(events.Backward) if call is not None else None
        return self._passes.get(outermost) if outermost is not None else None

    def _in_backward(self, event: Any) -> None:
        backward = self._open_pass()
        if backward is None:
            return
        window = backward.window
        if isinstance(event, events.Graph):
            backward.graph = event
        elif isinstance(event, events.SavedTensor):
            backward.saved.append(event)
        elif isinstance(event, events.CarriedNode):
            backward.carried = event
        elif isinstance(event, ops.GradientTensors) and window is not None:
            window.name_gradients(event, backward)
        elif isinstance(event, ops.Roots) and window is not None:
            backward.roots = [window.use(*root) for root in event.tensors]
            if backward.scaled is None and all(root.sources for root in backward.roots):
                backward.scaled = any(_comes_from_scaler(root) for root in backward.roots)

    def _scalar(self, scalar: events.Scalar) -> None:
        if scalar.subject == events.LOSS and (backward := self._open_pass()) is not None:
            backward.loss = scalar.value
        elif scalar.subject == events.GRADIENT_NORM and self._state.clippings:
            self._state.clippings[-1].norm = scalar.value
        elif scalar.subject == events.LOSS_SCALE:
            self._state.loss_scale = scalar.value

    # Effects on gradients

    def _gradients(self, event: events.Gradients) -> None:
        state = self._state
        written, removed = (
            state.definitions.mask(event.written),
            state.definitions.mask(event.removed),
        )
        state.gradients.present = state.gradients.present & ~removed | written
        call = state.calls.innermost
        author = type(call.event) if event.by_call and call is not None else None
        if author is events.Step and call is not None:
            self._use_gradients(call)
        if author is events.ZeroGrad:
            written, removed = 0, removed | written
        if removed and (cleared := state.gradients.clear(removed)):
            self._observer.on_clear(cleared, call)
        if not written or author in (events.Step, events.Clip, events.ScalerCall):
            return
        if (backward := self._open_pass()) is not None:
            backward.written |= written
            state.gradients.accumulate(written, backward)
        else:
            state.gradients.write_by_hand(written)

    # Steps

    def _use_gradients(self, call: Call[events.Step]) -> None:
        """As a step begins or, since a closure runs first, as a step with one ends."""
        optimizer = self._state.optimizers[call.event.optimizer]
        if not optimizer.wraps and call not in self._found:
            self._found[call] = self._use(optimizer, call)

    def _use(self, optimizer: Optimizer, call: Call[Any]) -> list[Contribution]:
        self._state.gradients.forget_used_sample(optimizer.parameters)
        return self._state.gradients.use(optimizer.parameters, optimizer.id, _outermost_step(call))

    def _end_step(self, call: Call[events.Step]) -> None:
        optimizer = self._state.optimizers[call.event.optimizer]
        wraps_directly = any(not self._state.optimizers[inner].wraps for inner in optimizer.wraps)
        attempted = call in self._stepped or call.failure is not None
        if optimizer.used_per_sample and optimizer.last_step and wraps_directly and attempted:
            reuse = PerSampleReuse(optimizer, call, optimizer.last_step, optimizer.used_per_sample)
            self._observer.on_per_sample_reuse(reuse)
        if call.failure is not None:
            return
        if not optimizer.wraps:
            self._use_gradients(call)
            self._update(optimizer, call, self._found[call], skipped=False)
        elif call in self._stepped:
            optimizer.used_per_sample = optimizer.per_sample
            optimizer.last_step = _outermost_step(call)

    def _end_scaler_call(self, call: Call[events.ScalerCall]) -> None:
        state, method = self._state, call.event.method
        if call.enclosing(events.ScalerCall) is call:
            state.scaler_calls.append(call)
        if method == "scale":
            self._unspent_scales += 1
            self._scaling = True
        elif method == "update":
            self._unspent_scales, self._scaling = 0, False
        elif method == "unscale_":
            parameters = state.optimizers[call.event.optimizer].parameters
            for contribution in state.gradients.split(parameters):
                if contribution.unscaled_by is None:
                    contribution.unscaled_by = call
                else:
                    contribution.unscaled_again_by = call
        elif method == "step" and call.event.optimizer and call not in self._stepped:
            optimizer = state.optimizers.innermost(call.event.optimizer)
            self._update(optimizer, call, self._use(optimizer, call), skipped=True)

    def _update(
        self, optimizer: Optimizer, call: Call[Any], found: list[Contribution], skipped: bool
    ) -> None:
        state, previous = self._state, optimizer.last_step
        since = previous.order if previous is not None else 0
        update = Update(
            optimizer,
            _outermost_step(call),
            previous,
            found,
            clears=_after(since, state.clears, lambda clear: clear.order),
            clippings=_after(since, state.clippings, lambda clipping: clipping.call.order),
            backward_passes=state.backward_passes - self._passes_at_last_step.get(optimizer.id, 0),
            through_scaler=call.enclosing(events.ScalerCall) is not None,
            skipped=skipped,
        )
        self._passes_at_last_step[optimizer.id] = state.backward_passes
        optimizer.updates += 1
        state.optimizers.updates += 1
        optimizer.last_step = update.call
        optimizer.last_updated = 0 if skipped else parameters_of(found)
        state.data.note_update(optimizer.id)
        if optimizer.parameters & state.replicas.parameters:
            state.replicas.unsynced += bool(update.unreduced(state.replicas.parameters))
            if state.replicas.wrappers:
                state.replicas.learning_rates.add(optimizer.learning_rates)
        caller = call.parent
        while caller is not None:
            self._stepped.add(caller)
            caller = caller.parent
        self._observer.on_update(update)

    def _rates(self, event: events.LearningRates) -> None:
        optimizer, call = self._state.optimizers[event.optimizer], self._state.calls.innermost
        if optimizer.learning_rates:
            optimizer.lr_changes += 1
            if call is not None and isinstance(call.event, events.SchedulerStep):
                self._state.schedules.of(call).changes_lr = True
        optimizer.learning_rates = event.rates

    def _optimizer_state(self, event: events.OptimizerState) -> None:
        optimizer, call = self._state.optimizers[event.optimizer], self._state.calls.innermost
        optimizer.state_entries = event.entries
        step = call.event if call is not None and isinstance(call.event, events.Step) else None
        if not optimizer.updates and (step is None or step.optimizer != optimizer.id):
            optimizer.state_at_start = event.entries


def _after(order: int, recent: Any, order_of: Callable[[Any], int]) -> list[Any]:
    found = []
    for item in reversed(recent):
        if order_of(item) <= order:
            break
        found.append(item)
    return found[::-1]


def _outermost_step(call: Call[Any]) -> Call[Any]:
    while call.parent is not None and isinstance(
        call.parent.event, (events.Step, events.ScalerCall)
    ):
        call = call.parent
    return call


def _comes_from_scaler(root: Use) -> bool:
    recent = list(root.sources)
    for _ in range(_SCALE_DEPTH):
        if any(op.within(events.ScalerCall) for op in recent):
            return True
        recent = [parent for op in recent for parent in op.parents]
    return False
