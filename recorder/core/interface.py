"""The types and settings that the two cores share.

The core is the part of the recorder that runs in every training step. It finds a call's plan, runs
it, and appends events to the ring buffer. `_core` is written in C, and `python_core` is its twin
for where that is not built. The twin is also the reference: its docstrings describe both.
"""

import enum
from collections.abc import Callable
from typing import Any, NamedTuple

from ...traces.format import clock
from ...traces.format.codec import TICK_MICROSECONDS, Encoder
from ...traces.records.events import Clock, Return, StepEnd
from .interrupts import is_the_jobs
from .plans import NATIVE_ACTIONS, row_start

# `on_step` is called at least this often, if steps end at all.
_WAKE_SECONDS = 0.25


class GradientState(enum.IntEnum):
    """What the last scan found in a parameter's `.grad`."""

    NONE = 0
    FRESH = 1
    USED = 2  # by an optimizer step, and not cleared or replaced since


class TensorAccess(NamedTuple):
    """The parts of torch that the core uses. Most are attributes of the class `Tensor`."""

    tensor_type: Any
    float32: Any
    grad: Any
    version: Any
    dtype: Any
    is_cpu: Any
    ndim: Any
    storage_offset: Callable[[Any], Any]
    data_ptr: Callable[[Any], int]
    next_sequence: Callable[[], int]
    no_overrides: Callable[[], Any]  # makes a context manager that turns off `__torch_function__`


class CoreSettings(NamedTuple):
    """What the C core takes from Python, so that it repeats none of it."""

    pack: Callable[[Any], bytes]
    return_row: bytes
    clock_start: bytes
    step_end_start: bytes
    action_types: tuple[type, ...]
    tick_microseconds: int
    ticks_between_clocks: int
    wake_ticks: int
    is_the_jobs: Callable[[BaseException], bool]


def ticks(seconds: float) -> int:
    return round(seconds * 1e6 / TICK_MICROSECONDS)


def core_settings() -> CoreSettings:
    encoder = Encoder()
    return CoreSettings(
        encoder.pack,
        encoder.encode(Return()),
        row_start(Clock),
        row_start(StepEnd),
        NATIVE_ACTIONS,
        TICK_MICROSECONDS,
        clock.TICKS_BETWEEN_CLOCKS,
        ticks(_WAKE_SECONDS),
        is_the_jobs,
    )
