"""Keeps a tape of the current micro-batch: from its batch or its forward, up to its backward."""

import functools
import re
import sys
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
from torch import nn

from ....traces.records import captures, events, ops
from ... import libraries
from ...core import notices
from ...core.guard import Recorder
from ...core.plans import Plan
from ...core.python_core import Call
from ...torch_compat import DYNAMO, is_forward_ad_enabled
from ...tracking import accelerator, safe_inspect
from ...tracking.model_registry import ModelRegistry
from ...tracking.op_log import CurrentWindow, OperatorInfo, OperatorTable, tensors_of
from ...tracking.patching import Probe
from ...tracking.planner import Describe, Phase
from ..ops.observer import INTERRUPTING_CALLS, LOWER_KEY, OpObserver, is_busy
from ..ops.redispatch import schema_of
from .forward_cache import Forward, ForwardCache, plain_variables
from .tape import Tape

# A job that goes beyond these without a backward is evaluating, and its tape starts again.
_MAX_ROWS, _MAX_BATCHES = 1_000_000, 8

# These compute nothing.
_IGNORED_PREFIXES = (
    "profiler::",
    "prim::",
    "aten::record_stream",
    "aten::is_pinned",
    "aten::detach_",
)

_READS_ONLY_SHAPES = re.compile(r"aten::(new_|\w+_like)")

# The shapes of their results depend on values. So does that of an index by a mask.
_DATA_DEPENDENT = ("nonzero", "masked_select", "unique", "bincount", "repeat_interleave")

# Batch norm updates its statistics, though its schema does not say so.
_UNDECLARED_WRITES = dict.fromkeys(
    ("aten::native_batch_norm", "aten::cudnn_batch_norm"), ((3, "running_mean"), (4, "running_var"))
)


class TapeRecorder:
    """`tape` is None between micro-batches, and `why_none` then says if one could not be taped."""

    def __init__(
        self, probe: Probe, recorder: Recorder, models: ModelRegistry, window: CurrentWindow
    ) -> None:
        self.tape: Tape | None = None
        self.why_none = "no module's forward came before it"
        self._probe, self._recorder, self._models, self._window = probe, recorder, models, window
        self._core = recorder.core
        self._operators = OperatorTable(recorder.writer, schema_of)
        self._interrupt = functools.partial(probe.guard, self._give_up)
        self._observer = OpObserver(LOWER_KEY, self._on_op, self._interrupt)
        self._cache = ForwardCache()
        self._forward: Forward | None = None
        self._codes: set[int] = set()  # the addresses of the code that the tape has looked at
        self._paused_by: int | None = None  # the address of a call
        self._thread: int | None = None
        self._uses_compile = self._has_forwards = False

        probe.attach(Phase.BEGUN, self._before_forward, events.Forward)
        probe.attach(Phase.ENDING, self._after_forward, events.Forward)
        untaped = (events.Batch, events.LoaderPass, events.ZeroGrad)
        probe.attach(Phase.BEGUN, self._pause, *untaped)
        probe.attach(Phase.ENDING, self._resume, *untaped)
        probe.attach(Phase.ENDING, self._after_batch, events.Batch)
        probe.attach(Phase.BEGUN, self._before_step, events.Step)
        probe.attach(Phase.ENDING, self._after_step, events.Step)
        probe.subscribe(notices.CompileRequested, self._before_compile)
        probe.subscribe(notices.Forked, lambda notice: self._stop())
        probe.on_removal(self._stop)
        probe.before_import(DYNAMO, self._stop)
        for owner, name, reason in INTERRUPTING_CALLS:
            if owner is not torch.inference_mode:
                probe.patch(owner, name, self._giving_up(reason))

    @property
    def is_owner(self) -> bool:
        return self._thread == threading.get_ident()

    @property
    def is_on_other_thread(self) -> bool:
        return self._thread is not None and not self.is_owner

    def close(self, roots: list[torch.Tensor]) -> None:
        """End the tape at a backward pass."""
        if (tape := self.tape) is not None and tape.is_closed:
            self.tape = None
        elif tape is not None:
            plain = filter(safe_inspect.has_own_storage, roots)
            tape.rows.append(ops.Roots(tuple([(tape.use(r), ops.HAS_HISTORY) for r in plain])))
            tape.is_closed = True
        self._observer.pause()

    def drop(self) -> None:
        self.tape = self._forward = self._paused_by = None
        self._observer.pause()

    def _give_up(self, reason: str) -> None:
        if self.is_owner:
            self.why_none = f"its ops cannot be followed under {reason}"
            self.drop()

    def _giving_up(self, reason: str) -> Describe:
        return lambda description: Plan(before=(lambda call: self._give_up(reason),))

    def _stop(self) -> None:
        self.drop()
        self._observer.stop(at_once=True)
        self._thread = None

    def _before_compile(self, notice: notices.CompileRequested) -> None:
        """Tape no more, since dynamo would compile again for our dispatch key."""
        self._uses_compile, self.why_none = True, "torch.compile hides its ops"
        self._stop()

    def _start(self) -> None:
        self.drop()
        if not (self._uses_compile or is_busy() or torch.is_inference_mode_enabled()):
            self.tape, self._codes = Tape(), set()
            self._observer.start()
            self._note_generators()

    def _note_generators(self) -> None:
        assert self.tape is not None
        self.tape.add_generator(captures.GENERATOR, torch.default_generator.get_state())
        if device_type := accelerator.started_type():
            state = accelerator.module_of(device_type).get_rng_state()
            self.tape.add_generator(captures.DEVICE_GENERATOR, state)

    def _pause(self, call: Call) -> None:
        if self.is_owner and self._paused_by is None:
            self._paused_by = id(call)
            self._observer.pause()

    def _resume(self, call: Call) -> None:
        if self._paused_by == id(call):
            self._paused_by = None
            if self.tape is not None and not self.tape.is_closed:
                self._note_generators()
                self._observer.resume()

    def _after_batch(self, call: Call) -> None:
        if not self.is_owner or self._paused_by is not None or self._core.backward_passes:
            return
        tape = self.tape
        if call.error is not None:
            if tape is not None and not tape.forwards:
                self.drop()
        elif tape is None or tape.is_closed or not tape.forwards or tape.batches >= _MAX_BATCHES:
            self._start()
        else:
            tape.batches += 1

    def _before_step(self, call: Call) -> None:
        if self.is_owner and not call.event.closure:
            self.drop()

    def _after_step(self, call: Call) -> None:
        """A job that calls no module has no forward for a tape to start at."""
        if not self._has_forwards and call.error is None:
            self._thread = threading.get_ident()
            self._start()

    def _before_forward(self, call: Call) -> None:
        if self._core.backward_passes or self._paused_by is not None:
            return
        is_free = not self.is_owner and self._thread not in sys._current_frames()
        if is_free and call.event.grad_enabled:
            self._thread = threading.get_ident()
        if not self.is_owner:
            return
        if not call.event.grad_enabled:
            if self.tape is not None and not self.tape.forwards:
                self.drop()
            self._pause(call)
            return
        if self.tape is None or self.tape.is_closed or self._observer.is_paused:
            self._start()
        if (tape := self.tape) is None:
            return
        tape.forwards, self._has_forwards = tape.forwards + 1, True
        device_type = accelerator.started_type() or "cpu"
        autocast = torch.is_autocast_enabled(device_type) and torch.get_autocast_dtype(device_type)
        may_reuse = self._core.step not in self._recorder.settings.capture_steps
        context = (self._models.structure, autocast)
        self._forward, self._codes = self._cache.begin(call, tape, context, may_reuse), set()
        if self._forward.template is not None:
            self._pause(call)

    def _after_forward(self, call: Call) -> None:
        if not self.is_owner or self._core.backward_passes:
            return
        if self._paused_by in (None, id(call)):
            forward, self._forward = self._forward, None
            if self.tape is not None and call.error is not None:
                self.tape.is_closed = True
                self._observer.pause()
            elif self.tape is not None and forward is not None:
                self._cache.end(forward, call, self.tape)
        self._resume(call)

    def _on_op(
        self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any], run: Callable[[], Any]
    ) -> Any:
        """Run an op for the observer, and put it on the tape. The op runs outside the guard."""
        if self._core.thread.in_recorder or name.startswith(_IGNORED_PREFIXES):
            return run()
        tape, guard = self.tape, self._probe.guard
        if tape is None or tape.is_closed or not self._probe.is_on:
            self._observer.pause()  # as after inference mode, which restores the dispatch keys
            return run()
        op: ops.Op | None = guard(self._begin_op, tape, name, args, kwargs)
        if op is None:
            return run()
        try:
            result = run()
        except Exception:
            tape.rows += (op, ops.OpFailure(0))
            tape.surprises += 1
            raise
        guard(self._end_op, tape, name, op, result)
        return result

    def _begin_op(
        self, tape: Tape, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> ops.Op | None:
        """Return an op for the tape, or None if its results must be taken as they come."""
        if len(tape.rows) > _MAX_ROWS or tape.held_bytes > self._recorder.settings.capture_limit:
            self.why_none = "its inputs alone exceed --capture-limit, or it has too many ops"
            self.drop()
            return None
        if (modules := self._callers()) is None:
            return None
        operator, given = self._operators.describe(name), [*args, *kwargs.values()]
        tensors = list(tensors_of(given))
        written = _written(name, operator, args, kwargs)
        is_plain = all(map(_is_plain, tensors)) and torch.Generator not in map(type, given)
        if not (is_plain and name.startswith("aten::")):
            tape.surprises += 1
            for tensor in filter(safe_inspect.has_own_storage, written):
                tape.forget(tensor)
            return None
        is_masked = name.startswith("aten::index.") and torch.bool in [t.dtype for t in tensors]
        tape.surprises += is_masked or name.removeprefix("aten::").lstrip("_").startswith(
            _DATA_DEPENDENT
        )
        paths = (known.path for m in modules if (known := self._models.modules.get(m)))
        in_function = not is_forward_ad_enabled()
        op = ops.Op(
            self._recorder.stacks.current_stack(),
            operator.id,
            next(filter(None, paths), ""),
            torch.is_grad_enabled() or in_function,
            *((), (), (), ()),
            inferred=in_function,
        )
        if not (operator.is_view or _READS_ONLY_SHAPES.match(name)):
            for tensor in (t for t in tensors if not any(t is each for each in written)):
                tape.before_read(tensor)
        op = tape.begin_op(op, args, kwargs, modules)
        for tensor in written:
            tape.before_write(tensor)
        return op

    def _end_op(self, tape: Tape, name: str, op: ops.Op, result: Any) -> None:
        if type(result) in (bool, int, float, complex) or not all(
            map(_is_plain, tensors_of(result))
        ):
            tape.surprises += 1
        else:
            tape.end_op(op, result, is_blank="empty" in name)

    def _callers(self) -> list[nn.Module] | None:
        """Return the modules that are being called, or None if a wrapper is moving weights about.

        This also notes the globals that the forward's functions name.
        """
        modules: list[nn.Module] = []
        frame: FrameType | None = sys._getframe(1)
        forward, module_call = self._forward, self._window.module_call
        while frame is not None:
            code = frame.f_code
            if code is module_call:
                modules.append(frame.f_locals["self"])
            elif not modules and id(code) not in self._codes:
                if libraries.moves_weights(code):
                    return None
                self._codes.add(id(code))
                if forward is not None and self._recorder.stacks.is_users(frame):
                    for namespace, key in plain_variables(frame.f_globals, code.co_names):
                        forward.variables[id(namespace), key] = (namespace, key)
            frame = frame.f_back
        return modules


def _is_plain(tensor: torch.Tensor) -> bool:
    has_flags = tensor.is_conj() or tensor.is_neg()
    return safe_inspect.has_own_storage(tensor) and not has_flags and not tensor.is_meta


def _written(
    name: str, operator: OperatorInfo, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> list[torch.Tensor]:
    places = operator.written or _UNDECLARED_WRITES.get(name, ())
    return list(tensors_of([args[n] if n < len(args) else kwargs.get(key) for n, key in places]))
