"""Checks each backward pass, and saves its micro-batch if it has gone wrong.

That is after the pass and before any update, so the weights are still those that it ran on.
"""

import contextlib
import math
import os
from collections import defaultdict
from typing import Any

import torch
import torch.distributed as dist

from ....traces.records import captures, events
from ....traces.spikes import Series
from ...core import limits, notices
from ...core.guard import Recorder
from ...core.plans import Flags
from ...core.python_core import Call
from ...torch_compat import no_dispatch, norms_of
from ...tracking import safe_inspect
from ...tracking.model_registry import ModelRegistry
from ...tracking.op_log import CurrentWindow
from ...tracking.patching import Probe
from ...tracking.planner import Phase, given
from ...tracking.tensor_reader import TensorReader
from .capture_file import CannotCapture, CaptureFile
from .tape_recorder import TapeRecorder


class CaptureProbe:
    def __init__(
        self,
        probe: Probe,
        recorder: Recorder,
        models: ModelRegistry,
        tensor_reader: TensorReader,
        window: CurrentWindow,
    ) -> None:
        self._recorder, self._models, self._reader = recorder, models, tensor_reader
        self._settings = recorder.settings
        self._tapes = TapeRecorder(probe, recorder, models, window)
        self._series: dict[tuple[str, int], Series] = {}
        self._done: set[object] = set()
        self._unscaled: torch.Tensor | None = None  # the loss that a GradScaler was last given
        self._is_scaled = False

        probe.attach(Phase.BEGUN, self._before_scaler_call, events.ScalerCall)
        probe.attach(Phase.BEGUN, self._before_backward, events.Backward)
        probe.attach(Phase.ENDING, self._after_backward, events.Backward)
        probe.subscribe(notices.Failed, self._after_failure)

    def _before_scaler_call(self, call: Call) -> None:
        if call.event.method == "scale":
            loss, self._is_scaled = given(call, 1, "outputs"), True
            self._unscaled = loss.detach() if _is_scalar(loss) else None

    def _ends_tape(self, call: Call) -> bool:
        is_outermost = bool(call.flags & Flags.BACKWARD)
        return is_outermost and call.event.accumulates and not self._tapes.is_on_other_thread

    def _before_backward(self, call: Call) -> None:
        if self._ends_tape(call):
            self._tapes.close([r for r in call.args[0] if safe_inspect.is_a(r, torch.Tensor)])

    def _after_backward(self, call: Call) -> None:
        if not self._ends_tape(call) or call.error is not None:
            return  # the tape stays, in case the exception ends the job
        if self._reader.may_read():
            with no_dispatch(), torch.no_grad():
                self._check(call)
        self._unscaled = None
        self._tapes.drop()

    def _check(self, call: Call) -> None:
        roots, stack = call.args[0], call.event.stack
        # Under a scaler, gradients that overflow are routine.
        gradients = [] if self._is_scaled else self._gradients()
        norm = _norm(gradients)
        loss = roots[0].item() if len(roots) == 1 and _is_scalar(roots[0]) else None
        unscaled = loss if self._unscaled is None else self._unscaled.item()
        if unscaled is not None and not math.isfinite(unscaled):
            self._save(captures.NON_FINITE_LOSS, loss)
        elif not math.isfinite(norm):
            is_new = captures.NON_FINITE_LOSS not in self._done
            if is_new and not all(gradient.isfinite().all() for gradient in gradients):
                self._save(captures.NON_FINITE_GRADIENT, loss)
        else:
            for reason, value in ((captures.LOSS_SPIKE, unscaled), (captures.NORM_SPIKE, norm)):
                if value is not None and self._is_spike((reason, stack), value):
                    self._save(reason, loss)
        if self._recorder.core.step in self._settings.capture_steps:
            self._save(captures.REQUESTED, loss)

    def _gradients(self) -> list[torch.Tensor]:
        found = [tensor.grad for tensor in self._models.all_parameters().tensors()]
        local = [g if type(g) is torch.Tensor else _local(g) for g in found if g is not None]
        return [g._values() if g.is_sparse else g for g in local]

    def _is_spike(self, key: tuple[str, int], value: float) -> bool:
        if key not in self._series:
            limits.put_bounded(self._series, key, Series(), limits.MAX_SERIES)
        jump = self._series[key].add(value)
        return jump is not None and jump.is_spike

    def _after_failure(self, notice: notices.Failed) -> None:
        if self._tapes.tape is not None and self._tapes.tape.forwards and self._reader.may_read():
            with no_dispatch(), torch.no_grad():
                self._save(captures.EXCEPTION, None)
            self._tapes.drop()

    def _save(self, reason: str, loss: float | None) -> None:
        tape, step = self._tapes.tape, self._recorder.core.step
        kind = step if reason == captures.REQUESTED else captures.KINDS.get(reason, reason)
        if kind in self._done:
            return
        self._done.add(kind)
        event = captures.Captured(reason, loss, 0, 0, tape is not None and tape.is_reused)
        try:
            if tape is None:
                raise CannotCapture(self._tapes.why_none)
            file = CaptureFile(tape, self._models)
            if file.size > self._settings.capture_limit:
                needed = math.ceil(file.size / 2**20)
                raise CannotCapture(f"it is over the limit; give --capture-limit {needed}MiB")
            path, checksum = file.write(self._settings.capture, step, _rank())
            event = event._replace(checksum=checksum, size=os.path.getsize(path))
            self._recorder.publish(notices.UnusualValue(step))  # for the batch's indices
            message = f"step {step} was captured in {path}, for {reason}"
        except (CannotCapture, OSError) as error:
            problem = error.strerror if isinstance(error, OSError) else str(error)
            event = event._replace(problem=problem or "its file could not be written")
            message = f"step {step} was not captured, for {reason}: {event.problem}"
        self._recorder.writer.emit(event)
        with contextlib.suppress(OSError):
            os.write(2, f"tracerec: {message}\n".encode(errors="replace"))


def _local(gradient: Any) -> Any:
    return gradient._local_tensor if safe_inspect.is_distributed(gradient) else gradient


def _is_scalar(value: Any) -> bool:
    is_tensor = safe_inspect.is_a(value, torch.Tensor) and safe_inspect.has_own_storage(value)
    return bool(
        is_tensor and value.numel() == 1 and value.is_floating_point() and not value.is_meta
    )


def _norm(gradients: list[torch.Tensor]) -> float:
    """Return the norm of some tensors together. This waits for their devices."""
    by_device: dict[torch.device, list[torch.Tensor]] = defaultdict(list)
    for gradient in gradients:
        by_device[gradient.device].append(gradient)
    by_device.pop(torch.device("meta"), None)
    norms = (torch.stack(norms_of(each)).tolist() for each in by_device.values())
    return math.hypot(*[norm for each in norms for norm in each])


def _rank() -> int:
    return dist.get_rank() if dist.is_available() and dist.is_initialized() else 0


install = CaptureProbe
