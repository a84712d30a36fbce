"""Records a few elements of a tensor, without making a healthy step wait for a device.

Values on the host are written at once, with ticket 0. For those on a device, a `Placeholder` with
a ticket number marks the place in the stream, and a later `collect` writes each value that has
arrived under its ticket, perhaps several steps late.

A read that could disturb the job is left out, and a failure here switches off only the samples
probe, whichever probe asked.
"""

import ctypes
import functools
import math
import re
from collections.abc import Callable, Container, Iterable, Sequence
from typing import Any

import torch

from ...traces.records import events
from ...traces.records.kinds import Record
from ..core import notices
from ..core.guard import Recorder
from ..core.plans import Reader, ReadScalar, row_start
from ..schedule import Schedule
from ..torch_compat import in_functorch_transform, is_jit_tracing, is_profiling, no_dispatch
from . import accelerator, safe_inspect
from .device_copies import DeviceCopies
from .tensor_samples import Sample, digests, sample_of
from .unusual_values import UnusualValues

PROBE = "samples"

# Enough to tell whether a tensor has changed, and far too few to rebuild it.
_SAMPLED_ELEMENTS = 32

# How long to wait for a device where waiting is allowed. One that takes longer may be hung.
_PATIENCE_SECONDS = 3.0

# From a ticket, and the elements of each part that was read.
_MakeEvents = Callable[[int, list[list[float]]], Iterable[Record]]


class TensorReader:
    """Writes `Scalar` and `Values` events."""

    def __init__(self, recorder: Recorder, schedule: Schedule) -> None:
        self._recorder = recorder
        self._writer = recorder.writer
        self._schedule = schedule
        self._copies = DeviceCopies()
        self._unusual = UnusualValues(recorder)
        self._tickets = 0
        # After some errors every use of the device raises again, and then no step ends any more.
        self._step_of_device_error = -1
        # Probes watch this count, and take more samples when it rises.
        self.non_finite_count = 0
        # The number of CUDA graphs being captured. Querying an event on any thread would break a
        # capture.
        self.captures = 0
        recorder.subscribe(PROBE, notices.Forked, self._after_fork)
        recorder.subscribe(PROBE, notices.DeviceFailed, lambda notice: self._leave_device())
        recorder.subscribe(PROBE, notices.StepEnded, lambda notice: self.collect())
        recorder.subscribe(PROBE, notices.Stalled, lambda notice: self.collect())

    def _after_fork(self, notice: notices.Forked) -> None:
        """Abandon the parent's copies in a forked child.

        They are leaked on purpose: freeing an event or pinned memory calls CUDA, which aborts
        there.
        """
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._copies))
        self._copies = DeviceCopies()

    def may_read(self) -> bool:
        """Return False while our ops would end up in a CUDA graph, trace, transform or profile."""
        return not (
            self._step_of_device_error == self._recorder.core.step
            or self.captures
            or is_profiling()
            or is_jit_tracing()
            or in_functorch_transform()
            or accelerator.is_capturing()
        )

    def read_scalar(
        self,
        reader: Reader,
        subject: str,
        stack: int = 0,
        fallback: Callable[[Any], Any] | None = None,
    ) -> tuple[ReadScalar, ...]:
        """Return the actions that record a scalar which the call is using, such as the loss.

        With a `stack`, the values from that call are watched for unusual ones. The core reads the
        usual case. For any other it calls `fallback`, by default `scalar`.
        """
        if not self._recorder.is_on(PROBE):
            return ()
        fallback = fallback or self._recorder.callback(
            PROBE, functools.partial(self._scalar, subject, stack=stack)
        )
        start = row_start(events.Scalar, 0, subject)
        return (ReadScalar(reader, start, fallback, self._unusual.band(stack)),)

    def scalar(
        self,
        subject: str,
        tensor: torch.Tensor,
        stack: int = 0,
        weight: tuple[int, torch.Tensor] | None = None,
    ) -> None:
        """Record a scalar and, if it is on a device and not finite, this parameter at that time."""
        self._recorder.attempt(PROBE, self._scalar, subject, tensor, stack, weight)

    def values(
        self, subject: str, tensors: Iterable[tuple[int, torch.Tensor]], in_use: Container[int] = ()
    ) -> None:
        """Record a digest of a few elements of each tensor, under the key that comes with it.

        `in_use` has the keys of the tensors that the job's current call reads or writes.
        """
        self._recorder.attempt(PROBE, self._values, subject, tensors, in_use)

    def magnitude(self, subject: str, tensor: torch.Tensor) -> None:
        """Record the root mean square of a few elements of a tensor in use."""

        def make_events(ticket: int, parts: list[list[float]]) -> list[Record]:
            return [events.Scalar(ticket, subject, math.hypot(*parts[0]) / len(parts[0]) ** 0.5)]

        if self.may_read() and isinstance(
            sample := sample_of(tensor, _SAMPLED_ELEMENTS, True), Sample
        ):
            self._recorder.attempt(PROBE, self._read, subject, [[sample]], make_events)

    def numbers(
        self, subject: str, scalars: Sequence[torch.Tensor], make_events: _MakeEvents
    ) -> bool:
        """Record what `make_events` makes of some scalars on one device, or else return False."""
        return bool(self._recorder.attempt(PROBE, self._numbers, subject, scalars, make_events))

    def read_now(
        self, tensor: torch.Tensor, summarize: Callable[[torch.Tensor], torch.Tensor]
    ) -> list[float] | None:
        """Return a short summary of a tensor in use, or None if it cannot be read.

        This waits for the tensor's device.
        """
        sample = sample_of(tensor, 1, True)
        if not isinstance(sample, Sample) or not self.may_read():
            return None
        parts: list[list[float]] = []

        def read() -> None:
            summary = summarize(sample.tensor.detach())
            if summary.is_cpu:
                parts.append(summary.tolist())
            else:
                self._copies.start([summary], parts.extend)

        self._on_device(read)
        self.collect(waits=not sample.tensor.is_cpu)
        return parts[0] if parts else None

    def collect(self, waits: bool = False) -> None:
        """Record the reads that have arrived or, if it `waits`, that arrive in a few seconds."""
        if self._copies.pending and self.may_read():
            collect = functools.partial(self._copies.collect, waits * _PATIENCE_SECONDS)
            self._recorder.attempt(PROBE, self._on_device, collect)

    def _scalar(
        self,
        subject: str,
        tensor: Any,
        stack: int = 0,
        weight: tuple[int, torch.Tensor] | None = None,
    ) -> None:
        is_scalar = safe_inspect.is_a(tensor, torch.Tensor) and tensor.numel() == 1
        if not is_scalar or not self.may_read() or not (sample := self._sample(subject, tensor, 1)):
            return
        if subject == events.GRADIENT_NORM and _is_partial(tensor):
            subject = events.LOCAL_GRADIENT_NORM
        parts, key = [[sample]], weight[0] if weight else -1
        beside = sample_of(weight[1], _SAMPLED_ELEMENTS, False) if weight else None
        if isinstance(beside, Sample) and beside.tensor.device == sample.tensor.device:
            parts.append([beside])
        origin = (stack, self._recorder.core.step)
        self._read(subject, parts, functools.partial(self._scalar_events, subject, key, origin))

    def _scalar_events(
        self, subject: str, key: int, origin: tuple[int, int], ticket: int, parts: list[list[float]]
    ) -> Iterable[Record]:
        (value,), *weights = parts
        yield events.Scalar(ticket, subject, float(value))
        self._unusual.check(*origin, value)
        if not math.isfinite(value):
            self.non_finite_count += 1
            self._schedule.inspect(1)
            for elements in weights:
                yield digests(ticket, events.WEIGHTS, {key: len(elements)}, elements)

    def _values(
        self, subject: str, tensors: Iterable[tuple[int, torch.Tensor]], in_use: Container[int]
    ) -> None:
        if not self.may_read():
            return
        by_device_and_dtype: dict[tuple[torch.device, torch.dtype], dict[int, Sample]] = {}
        for key, tensor in tensors:
            if sample := self._sample(subject, tensor, _SAMPLED_ELEMENTS, key in in_use):
                kind = (sample.tensor.device, sample.tensor.dtype)
                by_device_and_dtype.setdefault(kind, {})[key] = sample
        for samples in by_device_and_dtype.values():
            lengths = {key: sample.length for key, sample in samples.items()}
            make_events = functools.partial(_digest_events, subject, lengths)
            self._read(subject, [list(samples.values())], make_events)

    def _numbers(
        self, subject: str, scalars: Sequence[torch.Tensor], make_events: _MakeEvents
    ) -> bool:
        if not self.may_read() or len({scalar.device for scalar in scalars}) != 1:
            return False
        parts = [[sample] for scalar in scalars if (sample := self._sample(subject, scalar, 1))]
        return len(parts) == len(scalars) and self._read(subject, parts, make_events)

    def _sample(
        self, subject: str, tensor: torch.Tensor, elements: int, is_in_use: bool = True
    ) -> Sample | None:
        sample = sample_of(tensor, elements, is_in_use)
        if not isinstance(sample, str):
            return sample
        # A batch's other tensors tell it apart well enough without those.
        if subject != events.BATCH:
            self._writer.unseen(subject, sample)
        return None

    def _read(self, subject: str, parts: list[list[Sample]], make_events: _MakeEvents) -> bool:
        """Record samples of one device. Those in each part have one dtype, and are joined."""

        def emit(ticket: int, elements: list[list[float]]) -> None:
            for event in make_events(ticket, elements):
                self._writer.emit(event)

        if parts[0][0].tensor.is_cpu:
            emit(0, [[e for sample in part for e in sample.read_on_host()] for part in parts])
            return True

        def start() -> bool:
            self._copies.collect()
            self._tickets += 1
            views = [[sample.view() for sample in part] for part in parts]
            joined = [torch.cat(part) if len(part) > 1 else part[0] for part in views]
            if self._copies.start(joined, functools.partial(emit, self._tickets)):
                self._writer.emit(events.Placeholder(self._tickets, subject))
                return True
            self._writer.unseen(subject, f"the device was too far behind to read the {subject}")
            return False

        return bool(self._on_device(start))

    def _on_device(self, work: Callable[[], Any]) -> Any:
        """Run ops on a device. An earlier kernel's error is left for the job's own next use."""
        try:
            with no_dispatch():
                return work()
        except RuntimeError as error:
            is_ours = isinstance(error, torch.OutOfMemoryError)
            if not is_ours and not re.search(events.DEVICE_ERROR_PATTERN, str(error)):
                raise
            self._leave_device()
            return None

    def _leave_device(self) -> None:
        self._step_of_device_error = self._recorder.core.step


def _is_partial(tensor: Any) -> bool:
    """Return whether this rank holds only its own term of a tensor's value."""
    return safe_inspect.is_distributed(tensor) and any(p.is_partial() for p in tensor.placements)


def _digest_events(
    subject: str, lengths: dict[int, int], ticket: int, parts: list[list[float]]
) -> list[Record]:
    return [digests(ticket, subject, lengths, parts[0])]
