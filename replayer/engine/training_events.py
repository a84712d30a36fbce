"""Applies backward passes, clips, clears and optimizer steps to the state.

`state/gradients.py` describes the model of gradients that these handlers maintain.
"""

from collections.abc import Callable
from typing import Any

from ...traces.records import events, ops
from ...traces.records.captures import Captured
from ..foldable import is_finite
from ..state.calls import Call
from ..state.clipping import Clipping
from ..state.collectives import elements
from ..state.gradients import Contribution, Gradients, parameters_of
from ..state.op_window import BackwardPass
from ..state.ops import Use
from ..state.optimizers import Optimizer, PerSampleReuse, Update
from ..state.training_state import MAX_RECENT_PASSES, State
from .observer import Observer

# The number of distinct forwards that are kept as the possible sources of one backward.
_MAX_FORWARDS = 64

# How many ops upstream of a loss to search for GradScaler's multiplication.
_MAX_SCALE_DEPTH = 4


class TrainingEvents:
    """The event handlers for gradients, optimizers, schedulers and GradScaler."""

    def __init__(self, state: State, observer: Observer) -> None:
        self._state = state
        self._observer = observer
        self.handlers: dict[type, Callable[[Any], None]] = {
            events.Gradients: self._gradients,
            events.Scalar: self._scalar,
            Captured: self._captured,
            events.LearningRates: self._learning_rates,
            events.OptimizerState: self._optimizer_state,
            events.ScheduleStart: state.schedules.on_start,
            **dict.fromkeys(
                (
                    events.Graph,
                    events.SavedTensor,
                    events.CarriedNode,
                    events.NonFiniteTensor,
                    events.GraphNode,
                    ops.Roots,
                    ops.GradientTensors,
                ),
                self._in_backward,
            ),
        }
        self.reset()

    def reset(self) -> None:
        """Start from no known gradients, at the beginning and after a gap."""
        state = self._state
        ever_written, state.gradients = state.gradients.ever_written, Gradients()
        state.gradients.ever_written = ever_written
        state.last_backward = None
        for optimizer in state.optimizers.all():
            optimizer.used_per_sample = frozenset()
        self._passes: dict[Call[Any], BackwardPass] = {}
        self._consumed: dict[Call[Any], list[Contribution]] = {}  # what each open step found
        self._stepped: set[Call[Any]] = set()  # open calls inside which an optimizer has stepped
        self._forwards: dict[events.Forward, Call[events.Forward]] = {}
        self._pending_scales = 0  # `scale` calls that no backward has followed yet
        self._scaling = False  # whether `scale` was called since the last `update`

    def on_call(self, call: Call[Any]) -> None:
        state, event = self._state, call.event
        if isinstance(event, events.Forward):
            builds_graph = event.grad_enabled and call.enclosing(events.Backward) is None
            if builds_graph and (len(self._forwards) < _MAX_FORWARDS or event in self._forwards):
                self._forwards[event] = call
        elif isinstance(event, events.Backward):
            if call.enclosing(events.Backward) is call:
                self._begin_backward(call)
        elif isinstance(event, events.Step):
            if not event.closure:
                self._use_gradients(call)
        elif isinstance(event, events.Collective):
            self._record_reduction(call)
        elif isinstance(event, events.ZeroGrad):
            state.clears.append(call)
        elif isinstance(event, events.Clip):
            state.clippings.append(
                clipping := Clipping(call, state.definitions.mask(event.parameters))
            )
            state.gradients.drop_used_sample(clipping.parameters)
            for contribution in state.gradients.split(clipping.parameters):
                contribution.clipping = clipping
        elif isinstance(event, events.SchedulerStep):
            optimizer = state.optimizers[event.optimizer]
            state.schedules.on_step(call, optimizer, state.optimizers.updates, state.counts.total())
        elif isinstance(event, events.LoadOptimizerState):
            optimizer = state.optimizers.innermost(event.optimizer)
            optimizer.loaded = call if event.entries else optimizer.loaded
            optimizer.restored = optimizer.restored if optimizer.updates else call

    def on_call_end(self, call: Call[Any]) -> None:
        event = call.event
        if (backward := self._passes.pop(call, None)) is not None:
            if backward.window is not None and not backward.roots:
                backward.window.opaque = True
            self._state.replicas.on_backward(backward)
            self._observer.on_backward(backward)
            self._state.last_backward = backward
            self._state.recent_passes.append(backward)
        elif isinstance(event, events.Step):
            self._end_step(call)
        elif isinstance(event, events.ScalerCall) and call.failure is None:
            self._end_scaler_call(call)
        elif isinstance(event, events.SchedulerStep):
            self._observer.on_schedule(self._state.schedules.on_step_end(call), call)
        self._stepped.discard(call)
        self._consumed.pop(call, None)

    # Backward

    def _begin_backward(self, call: Call[events.Backward]) -> None:
        state = self._state
        scaled: bool | None = self._pending_scales > 0
        if self._scaling and not scaled:
            scaled = None  # one scaled loss may feed several passes; only an op window can tell
        self._pending_scales = max(0, self._pending_scales - 1)
        backward = BackwardPass(call, list(self._forwards.values()), state.window, scaled)
        self._passes[call] = backward
        if state.window is not None:
            state.window.passes.append(backward)
        if call.event.accumulates:
            self._forwards.clear()
            state.backward_passes += 1
            state.gradients.begin_backward()
            backward.batches = state.batches.on_backward()
            if first := state.data.record_backward():
                state.checkpoints.on_first_backward(*first)

    def _record_reduction(self, call: Call[events.Collective]) -> None:
        """Mark the open backward as reduced or, if the job reduces by hand, the last one."""
        last = self._state.last_backward
        if (backward := self._open_pass()) is not None:
            backward.reduced = True
        elif last is not None and not last.stepped_by and "reduce" in call.event.operation:
            # A scalar that is reduced after backward is a loss or a count, not a gradient.
            last.reduced |= elements(call.event) > 1

    def _open_pass(self) -> BackwardPass | None:
        """Return the outermost backward that the current event is inside, if any."""
        call = self._state.calls.innermost
        outermost = call.enclosing(events.Backward) if call is not None else None
        return self._passes.get(outermost) if outermost is not None else None

    def _held_back_pass(self) -> BackwardPass | None:
        """Return the last backward, if its gradients reach their shards late, as in a pipeline."""
        last, replicas = self._state.last_backward, self._state.replicas
        is_pending = last is not None and last.reduced and not (last.written or last.stepped_by)
        return last if is_pending and replicas.meshes.keys() & replicas.data_parallel else None

    def _in_backward(self, event: Any) -> None:
        backward = self._open_pass()
        if backward is None:
            return
        window = backward.window
        if isinstance(event, events.Graph):
            backward.graph = event
        elif isinstance(event, events.SavedTensor):
            backward.saved.append(event)
        elif isinstance(event, events.NonFiniteTensor):
            backward.non_finite = event
        elif isinstance(event, events.GraphNode):
            backward.suspects.append(event)
        elif isinstance(event, events.CarriedNode):
            backward.carried = event
        elif isinstance(event, ops.GradientTensors) and window is not None:
            window.on_gradient_tensors(event, backward)
        elif isinstance(event, ops.Roots) and window is not None:
            backward.roots = [window.use(*root) for root in event.tensors]
            if backward.scaled is None and all(root.sources for root in backward.roots):
                backward.scaled = any(_comes_from_scaler(root) for root in backward.roots)

    def _captured(self, event: Captured) -> None:
        state, backward = self._state, self._open_pass()
        batches = backward.batches if backward else state.batches.on_backward()
        state.captures.append((event, state.step, batches))

    def _scalar(self, scalar: events.Scalar) -> None:
        # Under a GradScaler, gradients that overflow are routine.
        is_telling = scalar.subject == events.LOSS or (_is_whole_norm(scalar) and not self._scaling)
        if is_telling and not is_finite(scalar.value):
            self._state.record_non_finite(self._state.step)
        if scalar.subject == events.LOSS and (backward := self._open_pass()) is not None:
            backward.loss, backward.is_loss_late = scalar.value, bool(scalar.ticket)
        elif _is_whole_norm(scalar) and self._state.clippings:
            self._state.clippings[-1].norm = scalar.value
        elif scalar.subject == events.LOSS_SCALE:
            self._state.loss_scale = scalar.value

    # Effects on gradients

    def _gradients(self, event: events.Gradients) -> None:
        """Attribute a change of `.grad` to the call that made it, or else to the job's own code.

        A write by `zero_grad` is a clear. A write by a step, a clip or a scaler only rescales a
        gradient, so it adds no contribution.
        """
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
            for backward in reversed(state.recent_passes):
                if backward.cleared_at < state.order:
                    break
                if backward.written & removed:
                    backward.cleared_at = state.order
            self._observer.on_clear(cleared, call)
        if not written or author in (events.Step, events.Clip, events.ScalerCall):
            return
        if (source := self._open_pass() or self._held_back_pass()) is not None:
            source.written |= written
            state.gradients.accumulate(written, source)
        else:
            state.gradients.write_by_hand(written)

    # Steps

    def _use_gradients(self, call: Call[events.Step]) -> None:
        """Record, once, which contributions a step consumes.

        That is known as the step begins. With a closure it is known only later, since the closure
        runs backward inside the step.
        """
        optimizer = self._state.optimizers[call.event.optimizer]
        if not optimizer.wraps and call not in self._consumed:
            self._consumed[call] = self._use(optimizer, call)

    def _use(self, optimizer: Optimizer, call: Call[Any]) -> list[Contribution]:
        self._state.gradients.drop_used_sample(optimizer.parameters)
        return self._state.gradients.use(optimizer.parameters, optimizer.id, _outermost_step(call))

    def _end_step(self, call: Call[events.Step]) -> None:
        """Report an inner optimizer's update, or track a wrapper's per-sample gradients."""
        optimizer = self._state.optimizers[call.event.optimizer]
        wraps_directly = any(not self._state.optimizers[inner].wraps for inner in optimizer.wraps)
        attempted = call in self._stepped or call.failure is not None
        reuses_per_sample = bool(optimizer.used_per_sample) and wraps_directly and attempted
        if reuses_per_sample and optimizer.last_step is not None:
            reuse = PerSampleReuse(optimizer, call, optimizer.last_step, optimizer.used_per_sample)
            self._observer.on_per_sample_reuse(reuse)
        if call.failure is not None:
            return
        if not optimizer.wraps:
            self._use_gradients(call)
            self._update(optimizer, call, self._consumed[call], skipped=False)
        elif call in self._stepped:
            optimizer.used_per_sample = optimizer.per_sample
            optimizer.last_step = _outermost_step(call)

    def _end_scaler_call(self, call: Call[events.ScalerCall]) -> None:
        state, method = self._state, call.event.method
        if call.enclosing(events.ScalerCall) is call:
            state.scaler_calls.append(call)
        if method == "scale":
            self._pending_scales += 1
            self._scaling = True
        elif method == "update":
            self._pending_scales, self._scaling = 0, False
        elif method == "unscale_":
            parameters = state.optimizers[call.event.optimizer].parameters
            for contribution in state.gradients.split(parameters):
                if contribution.unscaled_by is None:
                    contribution.unscaled_by = call
                else:
                    contribution.unscaled_again_by = call
        elif method == "step" and call.event.optimizer and call not in self._stepped:
            # No optimizer stepped inside it, so the scaler found an overflow and skipped the step.
            optimizer = state.optimizers.innermost(call.event.optimizer)
            self._update(optimizer, call, self._use(optimizer, call), skipped=True)

    def _update(
        self,
        optimizer: Optimizer,
        call: Call[Any],
        contributions: list[Contribution],
        skipped: bool,
    ) -> None:
        """Record an update that consumed these contributions, and report it."""
        state, previous = self._state, optimizer.last_step
        since = previous.order if previous is not None else 0
        update = Update(
            optimizer,
            _outermost_step(call),
            previous,
            contributions,
            clears=_after(since, state.clears, lambda clear: clear.order),
            clippings=_after(since, state.clippings, lambda clipping: clipping.call.order),
            recent_passes=_after(since, state.recent_passes, lambda backward: backward.call.order),
            backward_passes=state.backward_passes - optimizer.passes_at_last_step,
            through_scaler=call.enclosing(events.ScalerCall) is not None,
            skipped=skipped,
        )
        optimizer.passes_at_last_step = state.backward_passes
        optimizer.skipped_at_start += skipped and optimizer.skipped_at_start == optimizer.updates
        optimizer.updates += 1
        state.optimizers.updates += 1
        optimizer.last_step = update.call
        optimizer.last_updated = 0 if skipped else parameters_of(contributions)
        state.data.record_update(optimizer.id)
        state.checkpoints.on_update(optimizer, update.call)
        parameters = state.parameters
        parameters.trained_in_train_mode |= state.gradients.present & ~parameters.in_eval
        if state.collectives.groups:
            state.replicas.on_update(update, events.LEARNING_RATES not in state.unseen)
        caller = call.parent
        while caller is not None:
            self._stepped.add(caller)
            caller = caller.parent
        self._observer.on_update(update)
        self._drop_old_evidence()

    def _drop_old_evidence(self) -> None:
        """Keep the latest of each kind, and all since the last step of any optimizer in use."""
        state = self._state
        idle_from = state.backward_passes - MAX_RECENT_PASSES
        in_use = [o for o in state.optimizers.holding(-1) if o.passes_at_last_step > idle_from]
        since = min([o.last_step.order if o.last_step else 0 for o in in_use], default=0)
        while len(state.clears) > 1 and state.clears[0].order <= since:
            state.clears.popleft()
        for recent in (state.clippings, state.recent_passes):
            while len(recent) > 1 and recent[0].call.order <= since:
                recent.popleft()

    def _learning_rates(self, event: events.LearningRates) -> None:
        optimizer, call = self._state.optimizers[event.optimizer], self._state.calls.innermost
        if optimizer.learning_rates not in ((), event.rates):
            optimizer.lr_changes += 1
            if call is not None and isinstance(call.event, events.SchedulerStep):
                self._state.schedules.of(call).changes_lr = True
        optimizer.set_rates(event.rates)

    def _optimizer_state(self, event: events.OptimizerState) -> None:
        optimizer, call = self._state.optimizers[event.optimizer], self._state.calls.innermost
        optimizer.state_entries = event.entries
        step = call.event if call is not None and isinstance(call.event, events.Step) else None
        if step is None or step.optimizer != optimizer.id:
            optimizer.state_before_step = event.entries
            if not optimizer.updates:
                optimizer.state_at_start = event.entries


def _is_whole_norm(scalar: events.Scalar) -> bool:
    """A shard's norm says nothing of the whole, unless it is not finite."""
    is_spoiled = scalar.subject == events.LOCAL_GRADIENT_NORM and not is_finite(scalar.value)
    return scalar.subject == events.GRADIENT_NORM or is_spoiled


def _after(order: int, recent: Any, order_of: Callable[[Any], int]) -> list[Any]:
    """Return the items of `recent` that came after event number `order`, oldest first."""
    later = []
    for item in reversed(recent):
        if order_of(item) <= order:
            break
        later.append(item)
    return later[::-1]


def _outermost_step(call: Call[Any]) -> Call[Any]:
    """Return the call that the user made, outside any wrapper's or scaler's `step`."""
    while call.parent is not None and isinstance(
        call.parent.event, (events.Step, events.ScalerCall)
    ):
        call = call.parent
    return call


def _comes_from_scaler(root: Use) -> bool:
    """Whether `GradScaler.scale` produced this loss, or one of its recent inputs."""
    recent = list(root.sources)
    for _ in range(_MAX_SCALE_DEPTH):
        if any(op.within(events.ScalerCall) for op in recent):
            return True
        recent = [parent for op in recent for parent in op.parents]
    return False
