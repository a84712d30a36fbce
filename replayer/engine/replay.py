"""Applies one process's events to its `State`, in bounded memory, and notifies an observer."""

from collections.abc import Callable, Iterable
from types import MappingProxyType
from typing import Any, get_args

from ...traces.format.block import Block, Timed
from ...traces.records import definitions, events, ops
from ...traces.records.kinds import Record
from .. import torch_errors
from ..bounded_dict import BoundedDict
from ..state.calls import TRAINING_CALLS, Failure, Location
from ..state.op_window import Window
from ..state.ops import Op
from ..state.training_state import ModeChange, State
from .data_memory_events import DataMemoryEvents
from .folding.folder import Folder
from .observer import Observer
from .training_events import TrainingEvents

# Events refer to an exception by its id soon after it is raised, so old ones can be dropped.
_MAX_FAILURES = 64


class Replay:
    """Dispatches each event to its handler.

    Calls, exceptions and op windows are handled here, gradients in `TrainingEvents`, and loaders,
    memory and collectives in `DataMemoryEvents`. Pass the events to `advance` or `fold`, in any
    number of parts, and then `finish`.
    """

    def __init__(self, state: State, observer: Observer) -> None:
        self._state = state
        self._definitions = state.definitions
        self._observer = observer
        self._training = TrainingEvents(state, observer)
        self._data_memory = DataMemoryEvents(state, observer, self._locate)
        self._failures: BoundedDict[int, Failure] = BoundedDict(_MAX_FAILURES)
        self._step_of_last_train_call = -1
        self._step_failure: events.StepFailure | None = None
        handlers: dict[type, Callable[[Any], None]] = {
            **dict.fromkeys(get_args(events.CallEvent), self._begin_call),
            events.Return: self._end_call,
            events.Raise: self._end_call,
            events.Thread: self._switch_thread,
            events.Gap: self._gap,
            events.ProbeOff: self._probe_off,
            events.Compiled: self._compiled,
            events.GraphReplay: self._graph_replay,
            events.Unseen: self._unseen,
            events.Placeholder: self._never_arrived,
            events.StepEnd: self._step_end,
            events.Rank: self._rank,
            events.ModelLayouts: self._layouts,
            events.Trainable: self._trainable,
            events.ModuleParameters: self._module_parameters,
            events.SetMode: self._set_mode,
            events.ParamGroups: state.optimizers.on_param_groups,
            events.Attachments: state.optimizers.on_attachments,
            events.OptimizerBuilt: self._optimizer_built,
            events.Values: self._values,
            events.SamplerPass: lambda e: state.data.begin_sampling(
                e, self._locate_as_last_seen(e.stack)
            ),
            events.Failure: self._failure,
            events.StepFailure: self._record_step_failure,
            events.Uncaught: self._uncaught,
            events.ExitCall: self._exit_call,
            events.Exit: self._exit,
            events.Stall: self._stall,
            events.ThreadStack: self._thread_stack,
            ops.WindowOpen: self._open_window,
            ops.WindowClose: lambda event: self._close_window(event.reason),
            **dict.fromkeys(
                (ops.Tensor, ops.Op, ops.OpResult, ops.OpFailure, ops.Free, ops.Wait),
                self._in_window,
            ),
            **self._training.handlers,
            **self._data_memory.handlers,
        }
        for kind in observer.event_types:
            handlers[kind] = self._also_reporting(handlers.get(kind))
        self._handlers = MappingProxyType(handlers)
        self._folder = Folder(state, [self, *observer.parts()], self.advance)

    def fold(self, block: Block) -> None:
        """Like `advance`, and much quicker where steps repeat. See `Folder` for what it assumes."""
        self._folder.advance(block)

    def advance(self, chunk: Iterable[Timed]) -> None:
        """Apply the next events, which must have passed through `reorder_async`."""
        state, handler_of = self._state, self._handlers.get
        for state.time, event in chunk:
            state.order += 1
            if (handler := handler_of(type(event))) is not None:
                handler(event)

    def finish(self) -> None:
        """Close whatever was still open when the events ended."""
        state = self._state
        self._close_window("the end of the trace")
        state.data.close()
        state.replicas.close(state.gradients.ever_written | state.parameters.changed)
        for restart in state.checkpoints.restarts:
            restart.schedules = {o: state.schedules.driving(o) for o in restart.starts}
        state.ending.open_calls = state.calls.still_open()

    def _also_reporting(self, handler: Callable[[Any], None] | None) -> Callable[[Any], None]:
        """Wrap a handler so that `on_event` follows it. Other events then pay nothing for that."""

        def apply_and_report(event: Record) -> None:
            if handler is not None:
                handler(event)
            self._observer.on_event(event)

        return apply_and_report

    def _locate(self, stack: int) -> Location:
        state = self._state
        return Location(
            state.calls.full_stack(self._definitions.stack(stack)), state.step, state.order
        )

    def _locate_as_last_seen(self, stack: int) -> Location:
        """Locate the current event, and record it as the last place where the job was seen."""
        self._state.ending.last_seen = location = self._locate(stack)
        return location

    # Calls

    def _begin_call(self, event: Any) -> None:
        state = self._state
        call = state.calls.begin(
            event, self._definitions.stack(event.stack), state.step, state.order
        )
        state.counts[kind := type(event)] += 1
        state.time_of_last_call = state.time
        state.timing.on_call(call, state.calls.thread, state.time)
        state.ending.last_seen, state.ending.stall = call, None
        if kind in TRAINING_CALLS:
            state.ending.exit_call = None  # the job caught that SystemExit
        if kind is events.Forward:
            contents = state.contents.get(event.module, 0)
            state.parameters.called |= contents
            state.replicas.on_forward(event)
            state.data.on_forward(event)
            if not event.training:
                state.parameters.in_eval |= contents
        elif kind is events.Collective:
            call.handling = self._failures.get(event.handling)
        self._data_memory.on_call(call)
        self._training.on_call(call)
        self._observer.on_call(call)
        state.last[kind] = call

    def _end_call(self, event: events.Return | events.Raise) -> None:
        call = self._state.calls.end()
        if call is None:
            return
        self._state.timing.on_call_end(call, self._state.calls.thread, self._state.time)
        failure = call.failure = (
            self._failures.get(event.failure) if type(event) is events.Raise else None
        )
        if failure is not None and failure.raised_in is None:
            failure.raised_in = call
            if self._step_failure is not None:
                self._state.step_failures = {failure: self._step_failure}
        self._step_failure = None
        self._training.on_call_end(call)
        self._observer.on_call_end(call)
        if failure is not None:
            self._observer.on_failure(call)

    def _switch_thread(self, event: events.Thread) -> None:
        self._state.calls.thread = event.id

    # Gaps, failed probes and code that runs unseen

    def _gap(self, event: events.Gap) -> None:
        """Drop the state that the missing events may have changed."""
        self._close_window("a gap")
        self._observer.on_gap(None)
        self._state.gaps += 1
        self._state.calls.reset()
        self._state.timing.on_gap()
        self._state.data.record_training()
        self._training.reset()

    def _probe_off(self, event: events.ProbeOff) -> None:
        if event.probe == "windows":
            self._close_window("a failed probe")
        self._observer.on_gap(event.probe)
        self._state.probes_off[event.probe] = event.reason

    def _compiled(self, event: events.Compiled) -> None:
        self._state.compiled = True
        self._state.compiled_loop |= self._may_hide_calls()

    def _graph_replay(self, event: events.GraphReplay) -> None:
        state, location = self._state, self._locate_as_last_seen(event.stack)
        state.has_replayed, state.time_of_last_call, state.ending.stall = True, state.time, None
        if self._may_hide_calls():
            state.data.record_training()
            if event.trains:
                state.training_replay = location
            else:
                state.has_replayed_forward = True

    def _may_hide_calls(self) -> bool:
        """Whether code that starts here could be the loop itself, and not just a model's layers."""
        call = self._state.calls.innermost
        return call is None or getattr(call.event, "closure", False)

    def _unseen(self, event: events.Unseen) -> None:
        self._state.unseen.setdefault(event.subject, event.reason)

    def _never_arrived(self, event: events.Placeholder) -> None:
        what = f"a reading of the {event.subject}" if event.subject else "a reading"
        self._unseen(events.Unseen(event.subject, f"{what} never arrived from the device"))

    # State

    def _step_end(self, event: events.StepEnd) -> None:
        state = self._state
        ended, state.step = state.step, event.step
        if state.window is not None:
            state.timing.skip_step()
        state.timing.on_step_end(ended, state.calls.thread, state.time)
        self._observer.on_step_end(ended)

    def _rank(self, event: events.Rank) -> None:
        self._state.rank, self._state.world_size = event

    def _layouts(self, event: events.ModelLayouts) -> None:
        self._state.parameters.on_layouts(event)
        self._state.replicas.on_layouts()

    def _trainable(self, event: events.Trainable) -> None:
        self._state.parameters.on_trainable(self._definitions.mask(event.parameters))

    def _module_parameters(self, event: events.ModuleParameters) -> None:
        self._state.contents[event.module] = self._definitions.mask(event.parameters)

    def _set_mode(self, event: events.SetMode) -> None:
        state = self._state
        location, parameters = (
            self._locate_as_last_seen(event.stack),
            self._definitions.mask(event.parameters),
        )
        change = ModeChange(
            *(location.stack, location.step, location.order),
            module=event.module,
            parameters=parameters,
            training=event.training,
            layers=event.layers,
        )
        if event.training:
            state.parameters.in_eval &= ~parameters
            if self._step_of_last_train_call != state.step:
                state.returns_to_training += 1
            self._step_of_last_train_call = state.step
        else:
            state.parameters.in_eval |= parameters
        state.record_mode_change(change)
        self._observer.on_mode_change(change)

    def _optimizer_built(self, event: events.OptimizerBuilt) -> None:
        optimizer = self._state.optimizers[event.optimizer]
        optimizer.built = self._locate_as_last_seen(event.stack)
        optimizer.passes_at_last_step = self._state.backward_passes
        self._observer.on_build(optimizer)

    def _values(self, values: events.Values) -> None:
        state = self._state
        self._observer.on_values(values)
        if (
            values.subject in (events.WEIGHTS, events.FROZEN_WEIGHTS)
            and state.collectives.has_joined
        ):
            state.replicas.on_weights(state.step, values)
        if values.subject == events.BATCH:
            state.data.on_batch_sample(values)
        elif values.subject == events.WEIGHTS:
            sample = state.parameters.on_sample(values)
            if sample.became_non_finite and state.step:
                state.record_non_finite(state.step - 1)
            self._observer.on_weights(sample, self._locate(0))
        elif values.subject == events.USED_GRADIENTS:
            state.gradients.on_used_sample(values)
        elif values.subject == events.CARRIED_GRADIENTS:
            state.gradients.on_carried_sample(values)
        elif values.subject in (events.BEFORE_WRITE, events.AFTER_WRITE) and state.window:
            state.window.on_write_sample(values)

    # Failures and endings

    def _failure(self, event: events.Failure) -> None:
        if torch_errors.is_control_flow(event.type_name):
            return  # the calls that it ends count as having returned
        location = self._locate(event.stack)
        self._failures[event.id] = Failure(
            *(location.stack, location.step, location.order),
            type_name=event.type_name,
            message=event.message,
            time=self._state.time,
            cause=self._failures.get(event.cause),
            event=event,
        )

    def _record_step_failure(self, event: events.StepFailure) -> None:
        self._step_failure = event

    def _uncaught(self, event: events.Uncaught) -> None:
        self._state.ending.uncaught = self._failures.get(event.failure)

    def _exit_call(self, event: events.ExitCall) -> None:
        ending = self._state.ending
        ending.exit_call, ending.exit_status = self._locate(event.stack), event.status
        ending.uncaught = ending.uncaught or self._failures.get(event.failure)

    def _exit(self, event: events.Exit) -> None:
        self._state.ending.script_ended = True

    def _stall(self, event: events.Stall) -> None:
        # Not `_locate`: the thread that reports a stall must not inherit an open backward's stack.
        state = self._state
        state.ending.stall = Location(self._definitions.stack(event.stack), state.step, state.order)
        state.ending.other_threads.clear()

    def _thread_stack(self, event: events.ThreadStack) -> None:
        self._state.ending.other_threads.append((event.name, self._locate(event.stack)))

    # Op windows

    def _open_window(self, event: ops.WindowOpen) -> None:
        self._close_window("a gap")
        self._state.window = Window(event)
        self._state.windows += 1

    def _close_window(self, reason: str) -> None:
        window, self._state.window = self._state.window, None
        if window is not None:
            window.closed_by = reason
            self._state.timing.skip_step()
            self._data_memory.on_window(window)
            self._observer.on_window(window)

    def _record_functional_dropout(self, op: Op) -> None:
        """Record a module that calls `F.dropout` in training mode, but has no dropout layer."""
        forward = op.within(events.Forward)
        if forward is None or not any(s.module == "torch.nn.functional" for s in op.stack[:1]):
            return
        if forward.event.training and not forward.event.active:
            self._state.functional_dropout.add(forward.event.module)

    def _in_window(self, event: Record) -> None:
        window, calls = self._state.window, self._state.calls
        if window is None:
            return
        if isinstance(event, ops.Tensor):
            window.tensors[event.id] = event
        elif isinstance(event, ops.Op):
            operator = self._definitions.get(definitions.Operator, event.operator)
            name = operator.name if operator else "unknown"
            window.begin_op(
                event, name, self._locate_as_last_seen(event.stack), calls.innermost, calls.thread
            )
            if "dropout" in name or name.startswith("aten.bernoulli_."):
                self._record_functional_dropout(window.ops[-1])
        elif isinstance(event, ops.OpResult):
            window.end_op(event, calls.thread)
        elif isinstance(event, ops.OpFailure):
            window.fail_op(self._failures.get(event.failure), calls.thread)
        elif isinstance(event, ops.Free):
            window.record_freed(event)
        elif isinstance(event, ops.Wait):
            window.waits_before.add(len(window.ops))
